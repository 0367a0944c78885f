"""What the GCS's tables and the workers say. What a raylet says is in `dump.py`.

Ids are in hex. An id that Ray has not set is None.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from lease_reaper.model.labels import Selectors
from lease_reaper.model.resources import ACCELERATOR_TYPE, Resources, added, shape

Shape = frozenset[tuple[str, float]]
# Of the tasks that wait for the same resources, only this many are kept by name. That is still
# far more than the number of requests that a raylet queues for them.
MOST_WAITING_OF_A_SHAPE = 10_000


class _Nothing(dict[str, Any]):
    """An empty mapping that a dataclass accepts as a default, so that all rows can share it."""

    __hash__ = object.__hash__  # type: ignore[assignment]


_NOTHING = _Nothing()


def _job_of(ray_id: str) -> str:
    """The id of an actor or a placement group ends with the id of the job that made it."""
    return ray_id[-8:]


def actor_in(ray_id: str) -> str | None:
    """The id of a task ends with that of its actor. In place of no actor, Ray puts only `f`s."""
    return ray_id[-32:] if ray_id[-32:-8].strip("f") else None


@dataclass(frozen=True, slots=True)
class Gcs:
    """Which GCS this is, and the parts of its system config that matter here."""

    cluster_id: str
    pid: str
    # The seconds between two dumps. A raylet may have its own value, which shows in its dumps.
    dump_period: float = 10
    # How long a dead actor may take to shut down, where the cluster sets that.
    graceful_shutdown: float = 0
    # A raylet drops a connection whose data has gone unacknowledged for this long.
    keepalive_timeout: float = 20


@dataclass(frozen=True, slots=True)
class Node:
    """A row of the GCS's node table."""

    id: str
    address: str
    raylet_port: int = 0
    agent_port: int = 0
    resources: Resources = field(default_factory=dict)
    started: float = 0
    is_head: bool = False
    draining: bool = False
    pod: str | None = None
    has_sidecar: bool = False
    labels: Mapping[str, str] = _NOTHING
    # The name of its worker group in the RayCluster, or of its node type in Ray's autoscaler.
    worker_group: str | None = None
    # Whether its pod sets CUDA_VISIBLE_DEVICES, so that Ray's slots are not the cards' numbers.
    renumbers_gpus: bool = False

    @property
    def gpu_model(self) -> str | None:
        """The model as Ray names it, such as H100. Ray gives a node a resource with that name."""
        models = (x for x in self.resources if x.startswith(ACCELERATOR_TYPE))
        return next(models, "").removeprefix(ACCELERATOR_TYPE) or None

    @property
    def raylet_address(self) -> str:
        """Where the GCS calls the raylet, as `HOST:PORT`."""
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.raylet_port}"


class ActorState(StrEnum):
    """The states of an actor, as the GCS's actor table spells them."""

    DEPENDENCIES_UNREADY = "DEPENDENCIES_UNREADY"
    PENDING_CREATION = "PENDING_CREATION"
    RESTARTING = "RESTARTING"
    ALIVE = "ALIVE"
    DEAD = "DEAD"


# A frozen dataclass takes four times as long to make, and a scan reads tens of thousands of rows.
@dataclass(slots=True)
class Actor:
    """A row of the GCS's actor table."""

    id: str
    state: ActorState
    worker_id: str | None = None
    node_id: str | None = None
    name: str = ""
    # An actor that has a worker gets the other fields only if it is detached, or on request.
    resources: Resources = _NOTHING
    class_name: str = ""
    namespace: str = ""
    detached: bool = False
    pid: int = 0
    started: float = 0
    devices: Mapping[str, Sequence[int]] = _NOTHING
    restarts: int = 0
    # The worker or driver that made it.
    creator: str | None = None
    # The Python module of its class.
    module: str = ""
    # -1 means no limit.
    max_restarts: int = 0
    # The placement group that it is inside.
    group_id: str | None = None
    selectors: Selectors = ()

    @property
    def job_id(self) -> str:
        return _job_of(self.id)

    @property
    def belongs_to_serve(self) -> bool:
        """Whether it is Serve's controller, or a proxy or replica of that."""
        return self.namespace == "serve" and self.name.startswith("SERVE_")

    @property
    def deployment(self) -> str | None:
        """The deployment of a Serve replica, whose class is `ServeReplica:APP:DEPLOYMENT`."""
        is_a_replica = self.belongs_to_serve and self.class_name.startswith("ServeReplica:")
        return self.class_name.rpartition(":")[2] if is_a_replica else None

    @property
    def application(self) -> str | None:
        """The application of a Serve replica. Two applications may name a deployment alike."""
        return ":".join(self.class_name.split(":")[1:-1]) or None if self.deployment else None


class LiveActors:
    """The actors that are not DEAD, by the worker they are bound to or the node they wait for."""

    def __init__(self, actors: Iterable[Actor] = ()) -> None:
        self.bound: dict[str, Actor] = {}
        self.waiting: dict[str, list[Actor]] = {}
        self.detached: list[Actor] = []
        # Those that have asked for nothing yet, because their arguments are not ready.
        self.unready: list[Actor] = []
        for actor in actors:
            self.add(actor)

    def add(self, actor: Actor) -> None:
        if actor.state is ActorState.DEAD:
            return
        if actor.detached:
            self.detached.append(actor)
        if actor.state is ActorState.DEPENDENCIES_UNREADY:
            self.unready.append(actor)
        if actor.worker_id:
            self.bound[actor.worker_id] = actor
        elif actor.node_id:
            self.waiting.setdefault(actor.node_id, []).append(actor)


@dataclass(frozen=True, slots=True)
class Bundle:
    """The part of a placement group that one node reserves."""

    index: int
    node_id: str | None
    resources: Resources
    selectors: Selectors = ()


@dataclass(frozen=True, slots=True)
class PlacementGroup:
    """A row of the GCS's table of placement groups."""

    id: str
    name: str
    # On the GCS's clock. An old Ray leaves it 0.
    created: float
    bundles: Sequence[Bundle]
    state: str = "CREATED"
    detached: bool = False
    strategy: str = "PACK"
    # A label in which all its nodes must agree, from its `topology_strategy`.
    same_label: str | None = None
    # The id of the actor that made it. None if a driver or a task did.
    creator: str | None = None

    @property
    def job_id(self) -> str:
        return _job_of(self.id)

    def may_be_reserved_on(self, node_id: str) -> bool:
        """While a placement group is being placed, its row does not say where yet."""
        return node_id in self.reserved if self.state == "CREATED" else self.state != "REMOVED"

    @property
    def unplaced(self) -> list[Resources]:
        """The resources of each bundle that has no node yet."""
        return [bundle.resources for bundle in self.bundles if not bundle.node_id]

    @property
    def reserved(self) -> Mapping[str, Resources]:
        """The resources of the placed bundles, by the id of their node."""
        homes = {bundle.node_id for bundle in self.bundles if bundle.node_id}
        return {x: added(b.resources for b in self.bundles if b.node_id == x) for x in homes}


@dataclass(frozen=True, slots=True)
class Demand:
    """The alike requests in one raylet's queue. All counts are 0 while their workers start."""

    shape: Shape
    selectors: Selectors = ()
    ready: int = 0
    # The requests that the raylet knows no possible node for.
    infeasible: int = 0
    # The tasks that their owners have not asked a raylet for yet.
    backlog: int = 0


@dataclass(frozen=True, slots=True)
class Load:
    """A raylet's resources, and how many requests of each shape it has queued."""

    queued: Mapping[Shape, int] = field(default_factory=dict)
    available: Resources = field(default_factory=dict)
    total: Resources = field(default_factory=dict)
    # The queue in more detail. A raylet leaves out the requests that have a node affinity.
    demands: Sequence[Demand] = ()


class Loads(dict[str, Load]):
    """The loads by node id, and the waiting placement groups, which are in no raylet's queue."""

    def __init__(
        self, nodes: Mapping[str, Load], waiting_groups: Sequence[PlacementGroup] = ()
    ) -> None:
        super().__init__(nodes)
        self.waiting_groups = waiting_groups

    @property
    def wanted(self) -> list[Resources]:
        """Each shape that something waits for, once."""
        shapes = {key for load in self.values() for key in load.queued}
        shapes |= {shape(part) for group in self.waiting_groups for part in group.unplaced}
        return [dict(each) for each in sorted(map(sorted, shapes))]


@dataclass(frozen=True, slots=True)
class Task:
    """A task or a constructor, as its owner or the GCS's task events have it."""

    id: str
    name: str
    resources: Resources
    # When it came into its present state.
    since: float | None = None
    worker_id: str | None = None
    job_id: str | None = None
    # Set for a constructor.
    actor_id: str | None = None
    selectors: Selectors = ()
    # The id of the task that submitted it, and the node that it runs on.
    parent_id: str | None = None
    node_id: str | None = None


@dataclass(frozen=True, slots=True)
class WorkerRow:
    """A row of the GCS's worker table."""

    id: str
    dead: bool = False
    node_id: str | None = None
    port: int = 0
    # The reaper that the cause of its death names.
    reaped_by: str | None = None
    # An old Ray does not record the job, and no Ray does for a worker that was started in advance.
    job_id: str | None = None
    is_driver: bool = False
    ended: float = 0
    # On its node's clock.
    started: float = 0

    def may_be_of(self, job_id: str | None) -> bool:
        return job_id is None or self.job_id in (None, job_id)


@dataclass(frozen=True, slots=True)
class NodeTable:
    """The GCS's whole node table. A sidecar, which otherwise sees one node, gets all of it too."""

    alive: Mapping[str, Node]
    # When each head has started, dead ones too.
    head_starts: Sequence[float]


@dataclass(frozen=True, slots=True)
class WorkerStats:
    """What a worker says about itself."""

    id: str
    actor_id: str | None = None
    # False for a driver and for Ray's own I/O workers.
    runs_tasks: bool = True
    tasks_run: int = 0
    tasks_running: int = 0
    owned: int = 0
    pid: int = 0
    language: str = "PYTHON"
    job_id: str | None = None
    # What it holds for the actor or the task that it is running.
    resources: Resources = field(default_factory=dict)
    devices: Mapping[str, Sequence[int]] = _NOTHING
    group_id: str | None = None

    @property
    def is_at_work(self) -> bool:
        return bool(self.actor_id or self.tasks_running)

    @property
    def is_past_its_constructor(self) -> bool:
        """An actor's constructor is its first task, and Ray counts a task when it starts."""
        return self.tasks_run > 1 or (self.tasks_run == 1 and not self.tasks_running)

    @property
    def is_unused(self) -> bool:
        """Whether the worker has never run anything, and owns no object, actor or task."""
        return not (self.actor_id or self.tasks_run or self.tasks_running or self.owned)

    def details(self) -> dict[str, object]:
        """The fields that a finding's evidence shows."""
        return {
            "actor_id": self.actor_id,
            "tasks_run": self.tasks_run,
            "tasks_running": self.tasks_running,
            "owned": self.owned,
        }


@dataclass(frozen=True, slots=True)
class NodeStats:
    """What all the workers of a node say, as their raylet has collected it."""

    workers: Mapping[str, WorkerStats] = field(default_factory=dict)
    # How many workers did not answer. Usually they have just exited.
    silent: int = 0


@dataclass(frozen=True, slots=True)
class WorkerTasks:
    """The ids of the tasks that a worker runs, and of those it owns that may be running."""

    running: frozenset[str] = frozenset()
    owned: frozenset[str] = frozenset()
    # False if the worker owns more tasks than it was asked to list.
    is_whole: bool = True
    # The worker's own tasks that wait for a lease. Constructors are not among them.
    waiting: Sequence[Task] = ()
