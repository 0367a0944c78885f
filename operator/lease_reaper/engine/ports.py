"""What the engine needs from the world. A read raises ReadError rather than return a guess."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from lease_reaper.core.docket import Inspection
from lease_reaper.core.facts import Actor, Dump, Gcs, Load, Node, PlacementGroup, Worker
from lease_reaper.core.findings import Claim, Kind
from lease_reaper.core.policy import Policy


class WorkerLine(Protocol):
    """A connection to one worker."""

    @property
    def written_off(self) -> bool:
        """Whether the GCS's row for the worker says that it is dead."""

    async def ask(self) -> Worker | None:
        """None if this worker does not answer."""

    async def kill(self, actor_id: str | None) -> None:
        """Ray's compare-and-kill: end the worker only if it is that actor, or no actor."""


class Ray(Protocol):
    """One unbroken connection to one GCS, and through it to the cluster."""

    @property
    def gcs(self) -> Gcs: ...

    async def until_broken(self) -> NoReturn:
        """Raise GcsError as soon as the GCS is lost."""

    async def nodes(self) -> Sequence[Node]:
        """The nodes that are alive."""

    async def live_actors(self) -> Sequence[Actor]: ...

    async def actor(self, actor_id: str) -> Actor | None: ...

    async def placement_groups(self) -> Sequence[PlacementGroup]: ...

    async def loads(self) -> Mapping[str, Load]:
        """Each node's load, as the GCS last heard it."""

    async def load(self, node: Node) -> Load:
        """A node's load, from its raylet."""

    async def dump(self, node: Node) -> Dump: ...

    async def raylet_kills(self, node: Node) -> bool:
        """Whether the raylet has a compare-and-kill call of its own."""

    def worker(self, node: Node, worker_id: str) -> AbstractAsyncContextManager[WorkerLine]: ...


Connect = Callable[[], AbstractAsyncContextManager[Ray]]


class Dormant(Exception):
    """Raised by a `Connect` when there is rightly nothing to inspect."""


class Warden(Protocol):
    """Says what is allowed in one cluster."""

    @property
    def policy(self) -> Policy:
        """As of this instant. It is read once more right before each kill."""

    async def refresh(self) -> None:
        """Ask the source of the policy again. If that fails, `policy` must hold kills."""


@dataclass(frozen=True)
class FixedWarden:
    policy: Policy

    async def refresh(self) -> None:
        """Flags do not change."""


@dataclass(frozen=True)
class Look:
    node: Node
    dump: Dump
    exposed: bool = False
    # Subjects proven long ago, which are not worth a fresh read of the GCS at every dump.
    settled: frozenset[str] = frozenset()
    # By subject, the claims whose kill has not been verified yet.
    killed: Mapping[str, Claim] = field(default_factory=dict)
    # Subjects inside their grace.
    suspects: frozenset[str] = frozenset()


Approve = Callable[[Claim | None], bool]


class Inspector(Protocol):
    """Finds some kinds of claim on a node."""

    @property
    def kinds(self) -> frozenset[Kind]: ...

    async def prepare(self) -> None:
        """Read what the nodes share, before each sweep."""

    async def inspect(self, look: Look) -> Inspection: ...

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        """Judge the subject again from fresh reads, and kill it at once if that is approved."""
