"""Helpers for the kinds of advice that need to know what is free, and what waits, on each node."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import queues_of
from lease_reaper.kinds.kind import Earlier
from lease_reaper.model.facts import Loads
from lease_reaper.model.resources import accelerators
from lease_reaper.model.rooms import Rooms
from lease_reaper.model.why.reasons import Explanation
from lease_reaper.reads.session import Session

T = TypeVar("T")

# The kinds run within moments of each other, so they can share one read of the loads.
_SHARE_FOR_SECONDS = 0.5


async def shared_loads(session: Session) -> Loads:
    return await session.shared(_read_loads).recent(age=_SHARE_FOR_SECONDS)


async def _read_loads(session: Session) -> Loads:
    if not session.tuning.reads_one_node:
        return await session.loads.fresh()
    # A sidecar asks only its own raylet, so it does not see the requests that wait on other nodes.
    nodes = await session.nodes.recent()
    return Loads({node_id: await session.load_of(x, fresh=True) for node_id, x in nodes.items()})


async def read_unmet_requests(session: Session) -> tuple[Rooms, list[Explanation]]:
    """Each different request in the loads, explained. Empty while no accelerator is free."""
    loads = await shared_loads(session)
    is_any_queued = loads.waiting_groups or any(load.queued for load in loads.values())
    if not (is_any_queued and any(accelerators(load.available) for load in loads.values())):
        return Rooms(), []
    queues = queues_of(session, loads, (await session.nodes.recent()).values())
    return queues.rooms, list(queues.explain_all())


def has_accelerators_to_give(snapshot: NodeSnapshot) -> bool:
    return bool(accelerators(snapshot.node.resources)) and not snapshot.node.draining


async def read_for_advice(
    snapshot: NodeSnapshot, earlier: Earlier | None, read: Callable[[Session], Awaitable[T]]
) -> T:
    """One read serves a whole scan. But new advice must be seen twice, in two separate reads."""
    shared = snapshot.session.shared(read)
    return await (shared.fresh() if earlier and not earlier.is_reported else shared.recent())
