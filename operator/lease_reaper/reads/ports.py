"""Declares what the scanner needs from Ray. `raycluster` provides it, as does the tests' model.

A read that fails raises ReadError. None returns a guess.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Protocol, TypeVar

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import (
    Actor,
    Autoscaler,
    Gcs,
    Load,
    Loads,
    Node,
    NodeStats,
    NodeTable,
    PlacementGroup,
    Task,
    WorkerRow,
    WorkerStats,
    WorkerTasks,
)
from lease_reaper.model.replies import Link

T = TypeVar("T")

# The names that two remedies' calls have had, the newest first.
PUBLISH_CALLS = ("ControlPlanePubSubGcsService/GcsPublish", "InternalPubSubGcsService/GcsPublish")
RELEASE_BUNDLE_CALLS = (
    "NodeManagerService/RemovePlacementGroupBundles",
    "NodeManagerService/CancelResourceReserve",
)
DROP_WORKER_CALL = "NodeManagerService/CancelLocalTask"


class Rpc(Protocol):
    """A connection to one of Ray's servers, on which `raycluster/kill.py` makes its call."""

    async def first_offered(self, *names: str) -> str | None: ...

    async def request_fields(self, name: str) -> set[str]: ...

    async def call(
        self, name: str, read: Callable[[Any], T], patience: float = 1, /, **fields: object
    ) -> T: ...


class WorkerConnection(Rpc, Protocol):
    """A connection to one worker."""

    async def get_stats(self) -> WorkerStats | None:
        """None if this worker does not answer."""


class Ray(Protocol):
    """One unbroken connection to one GCS, and through it to the cluster."""

    @property
    def gcs(self) -> Gcs: ...

    async def until_broken(self) -> NoReturn:
        """Raise GcsError as soon as the GCS is lost."""

    async def nodes(self) -> Sequence[Node]:
        """The nodes that are alive."""

    async def node_table(self) -> NodeTable: ...

    async def live_actors(self, *, whole: bool = False) -> Sequence[Actor]: ...

    async def waiting_actors(self) -> Sequence[Actor]:
        """Those that have asked for a worker, and have none yet."""

    async def tasks(self, state: str) -> Sequence[Task]:
        """From Ray's task events, which are lossy. Empty on a Ray that cannot pick them out."""

    async def finished_jobs(self) -> dict[str, bool]:
        """By the id of every job: whether it has finished."""

    async def autoscaler(self) -> Autoscaler: ...

    async def actor(self, actor_id: str) -> Actor | None: ...

    async def worker_row(self, worker_id: str) -> WorkerRow | None: ...

    async def live_workers(self) -> Sequence[WorkerRow]:
        """With the drivers. The GCS reads its store for it."""

    async def dead_workers(self, near: Sequence[float], most: int) -> Sequence[WorkerRow]:
        """Those that died nearest to any of these moments. This is the dearest read."""

    async def placement_group(self, group_id: str) -> PlacementGroup | None: ...

    async def placement_groups(self) -> Sequence[PlacementGroup]:
        """Those that have not been removed."""

    async def loads(self) -> Loads:
        """Each node's load, as the GCS last heard it."""

    async def links(self) -> Mapping[str, Link]:
        """The GCS's counters of its calls to each raylet, by `Node.raylet_address`."""

    async def load(self, node: Node) -> Load:
        """A node's load, from its raylet."""

    async def dump(self, node: Node) -> Dump: ...

    async def node_stats(self, node: Node) -> NodeStats:
        """It fails while any worker of the node is frozen."""

    async def node_state(self, node: Node) -> tuple[Load, NodeStats]:
        """Both at once, on a connection that is not kept."""

    async def worker_tasks(self, node: Node, row: WorkerRow, most_owned: int) -> WorkerTasks | None:
        """None if this worker does not answer."""

    async def live_pids(self, node: Node) -> set[int] | None:
        """The workers that a raylet takes to be alive. None if this Ray cannot say."""

    async def is_worker_dead(self, node: Node, worker_id: str) -> bool:
        """Whether a raylet says that it has dropped this worker, and so its lease."""

    async def supports_kill_local_actor(self, node: Node) -> bool:
        """Whether the raylet has a compare-and-kill call of its own."""

    @property
    def gcs_rpc(self) -> Rpc: ...

    def raylet(self, node: Node) -> Rpc: ...

    def worker(self, node: Node, row: WorkerRow) -> AbstractAsyncContextManager[WorkerConnection]:
        """It connects at the first call."""


Connect = Callable[[], AbstractAsyncContextManager[Ray]]


class Dormant(Exception):
    """Raised by a `Connect` when there is rightly nothing to inspect."""

    def __init__(self, why: str, *, nodes_remain: bool) -> None:
        super().__init__(why)
        self.nodes_remain = nodes_remain
