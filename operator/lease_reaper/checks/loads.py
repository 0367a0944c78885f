"""Tells the checks that give advice what is free, and what waits, on each node."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from lease_reaper.model.facts import Loads
from lease_reaper.model.resources import accelerators
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session

T = TypeVar("T")

ReadLoads = Callable[[Session], Awaitable[Loads]]


async def loads_from_gcs(session: Session) -> Loads:
    return await session.loads.fresh()


async def loads_from_raylets(session: Session) -> Loads:
    """For a sidecar, which knows one node. It does not see the requests that wait on others."""
    nodes = await session.nodes.recent()
    return Loads({node_id: await session.load_of(x, fresh=True) for node_id, x in nodes.items()})


def has_accelerators_to_give(look: Look) -> bool:
    return bool(accelerators(look.node.resources)) and not look.node.draining


async def read_for(look: Look, subject: str, read: Callable[[Session], Awaitable[T]]) -> T:
    """One read serves a whole scan. But advice takes two looks, which must not share theirs."""
    shared = look.session.shared(read)
    return await (shared.fresh() if subject in look.suspects else shared.recent())


async def shared_loads(session: Session, read: ReadLoads) -> Loads:
    """The checks of one look come within moments of each other, and need not each read these."""
    return await session.shared(read).recent(age=0.5)
