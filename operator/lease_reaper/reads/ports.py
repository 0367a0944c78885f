"""The interfaces through which the scanner reaches Ray. `raycluster` and the tests implement them.

`Ray` has only reads, and is all that a kind gets. `RayControl` adds the calls that can change a
cluster, and only a remedy gets it. A read that fails raises `ReadError`, and never returns a guess.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Protocol, TypeVar

from lease_reaper.model.autoscaler import Activity, Autoscaler, OwnedObjects
from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import (
    Actor,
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
from lease_reaper.model.jobs import Job, Submission
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.model.last_use import TaskRecord
from lease_reaper.model.replies import Link
from lease_reaper.model.use import Sample

T = TypeVar("T")


class Server(Protocol):
    """The GCS or a raylet."""

    async def first_offered(self, *names: str) -> str | None:
        """The first of these calls that this version of Ray has."""


class Worker(Protocol):
    """A connection to one worker."""

    async def get_stats(self) -> WorkerStats | None:
        """What the worker says about itself, or None if it does not answer."""


class Rpc(Server, Protocol):
    """One of Ray's servers, with the means to make any call to it."""

    async def request_fields(self, name: str) -> set[str]: ...

    async def call(
        self, name: str, read: Callable[[Any], T], patience: float = 1, /, **fields: object
    ) -> T: ...


class WorkerControl(Worker, Rpc, Protocol):
    """A connection to one worker, with the means to make any call to it."""


class Samples(Protocol):
    """A subscription to the samples of GPU use that the nodes' agents publish."""

    async def next(self, node_ids: Collection[str]) -> Sequence[Sample]:
        """Wait for the next samples of these nodes. Empty if none has come for some time."""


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
        """The actors that have asked for a worker, and have none yet."""

    async def tasks(self, state: str) -> Sequence[Task]:
        """The tasks in a state, from Ray's lossy task events. Empty if Ray cannot filter those."""

    async def jobs(self, user_key: str) -> Mapping[str, Job]:
        """Every job by its id. `user_key` is the key of a job's metadata that names its user."""

    async def submission(self, submission_id: str, user_key: str) -> Submission | None:
        """What the Jobs API says of a submitted job."""

    async def task_record(self, actor_id: str | None = None) -> TaskRecord:
        """Ray's task events for one actor, or else for the cluster. This read is expensive."""

    async def autoscaler(self) -> Autoscaler: ...

    async def activity(self) -> Activity:
        """Which nodes Ray counts as idle, and the standing call to `request_resources`."""

    async def owned_objects(self, node: Node, row: WorkerRow) -> OwnedObjects:
        """On which nodes a worker's objects are."""

    async def kubernetes(self) -> KubernetesView | None:
        """The cluster as Kubernetes sees it. None for a cluster that is known only by address."""

    async def actor(self, actor_id: str) -> Actor | None: ...

    async def worker_row(self, worker_id: str) -> WorkerRow | None: ...

    async def live_workers(self) -> Sequence[WorkerRow]:
        """The live workers and drivers. The GCS has to read its store to answer."""

    async def dead_workers(self, near: Sequence[float], most: int) -> Sequence[WorkerRow]:
        """The workers that died nearest to any of these times. This is the most expensive read."""

    async def placement_group(self, group_id: str) -> PlacementGroup | None: ...

    async def placement_groups(self) -> Sequence[PlacementGroup]:
        """The placement groups that have not been removed."""

    async def loads(self) -> Loads:
        """Each node's load, as the GCS last heard it."""

    async def links(self) -> Mapping[str, Link]:
        """The GCS's counters of its calls to each raylet, by `Node.raylet_address`."""

    def samples(self) -> AbstractAsyncContextManager[Samples]: ...

    async def load(self, node: Node) -> Load:
        """A node's load, from its raylet."""

    async def dump(self, node: Node) -> Dump: ...

    async def node_stats(self, node: Node) -> NodeStats:
        """What all the node's workers say. The call fails while any of them is frozen."""

    async def node_state(self, node: Node) -> tuple[Load, NodeStats]:
        """`load` and `node_stats` together, on a connection that is then closed."""

    async def worker_tasks(self, node: Node, row: WorkerRow, most_owned: int) -> WorkerTasks | None:
        """The tasks that a worker runs and owns, or None if it does not answer."""

    async def live_pids(self, node: Node) -> set[int] | None:
        """The pids of the workers that a raylet counts as alive. None if this Ray cannot say."""

    async def is_worker_dead(self, node: Node, worker_id: str) -> bool:
        """Whether a raylet says that it has dropped this worker, and so its lease."""

    async def supports_kill_local_actor(self, node: Node) -> bool:
        """Whether the raylet has a compare-and-kill call of its own."""

    @property
    def gcs_rpc(self) -> Server: ...

    def raylet(self, node: Node) -> Server: ...

    def worker(self, node: Node, row: WorkerRow) -> AbstractAsyncContextManager[Worker]:
        """The connection is made at the first call."""


class RayControl(Ray, Protocol):
    """The same connection, with the means to change the cluster."""

    @property
    def gcs_rpc(self) -> Rpc: ...

    def raylet(self, node: Node) -> Rpc: ...

    def worker(self, node: Node, row: WorkerRow) -> AbstractAsyncContextManager[WorkerControl]: ...


Connect = Callable[[], AbstractAsyncContextManager[RayControl]]


class Dormant(Exception):
    """Raised by a `Connect` when there is nothing to inspect, and that is no fault."""

    def __init__(self, why: str, *, nodes_remain: bool) -> None:
        super().__init__(why)
        self.nodes_remain = nodes_remain
