"""What the three ledgers say: the GCS's tables, a raylet's dump, and a worker itself.

Ids are in hex. An id that Ray has not set is None.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from lease_reaper.core.resources import Resources

Shape = frozenset[tuple[str, float]]


@dataclass(frozen=True, slots=True)
class Gcs:
    cluster_id: str
    pid: str
    dump_period: float = 10
    # How long a dead actor may take to shut down, where the cluster sets that.
    graceful_shutdown: float = 0
    # `worker_max_resource_analysis_iteration`: how many workers, idle ones too, a dump looks at.
    listed_workers: int = 128


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    address: str
    raylet_port: int = 0
    agent_port: int = 0
    resources: Resources = field(default_factory=dict)
    started: float = 0
    is_head: bool = False
    draining: bool = False


class ActorState(StrEnum):
    DEPENDENCIES_UNREADY = "DEPENDENCIES_UNREADY"
    PENDING_CREATION = "PENDING_CREATION"
    RESTARTING = "RESTARTING"
    ALIVE = "ALIVE"
    DEAD = "DEAD"


@dataclass(frozen=True, slots=True)
class Actor:
    id: str
    state: ActorState
    worker_id: str | None = None
    node_id: str | None = None
    name: str = ""
    # What it waits for. Empty once it is bound: a large cluster has tens of thousands of those.
    resources: Resources = field(default_factory=dict)


class LiveActors:
    """The actors that are not DEAD, by the worker they are bound to or the node they wait for."""

    def __init__(self, actors: Iterable[Actor] = ()) -> None:
        self.bound: dict[str, Actor] = {}
        self.waiting: dict[str, list[Actor]] = {}
        for actor in actors:
            self.add(actor)

    def add(self, actor: Actor) -> None:
        if actor.state is ActorState.DEAD:
            return
        if actor.worker_id:
            self.bound[actor.worker_id] = actor
        elif actor.node_id:
            self.waiting.setdefault(actor.node_id, []).append(actor)


@dataclass(frozen=True, slots=True)
class PlacementGroup:
    id: str
    name: str
    age: float
    # What it reserves, by node id.
    reserved: Mapping[str, Resources]


@dataclass(frozen=True, slots=True)
class Load:
    """A raylet's resources, and how many requests of each shape it has queued."""

    queued: Mapping[Shape, int] = field(default_factory=dict)
    available: Resources = field(default_factory=dict)
    total: Resources = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Lease:
    language: str
    function: str
    pid: int
    worker_id: str | None
    resources: Resources

    @property
    def class_name(self) -> str | None:
        """Set for a Python constructor lease. A plain task may be called `__init__` too."""
        name, _, method = self.function.rpartition(".")
        return name if self.language == "PYTHON" and name and method == "__init__" else None


@dataclass(frozen=True, slots=True)
class Dump:
    """A raylet's `debug_state.txt`."""

    node_id: str
    # Tells one dump from the next.
    digest: str
    leases: tuple[Lease, ...] = ()
    queued: int = 0
    # Requests that have been given their resources, and wait for a worker to start.
    starting: int = 0
    draining: bool = False
    workers: int = 0
    idle_workers: int = 0
    gcs_restarts: int = 0
    # When it was written, on the reader's clock.
    written: float = 0

    def may_omit_leases(self, gcs: Gcs) -> bool:
        return self.workers > max(gcs.listed_workers, self.idle_workers + len(self.leases))


@dataclass(frozen=True, slots=True)
class Worker:
    """What a worker says about itself."""

    id: str
    actor_id: str | None = None
    # False for a driver and for Ray's own I/O workers.
    runs_tasks: bool = True
    tasks_run: int = 0
    tasks_running: int = 0
    owned: int = 0

    @property
    def pristine(self) -> bool:
        return not (self.actor_id or self.tasks_run or self.tasks_running or self.owned)
