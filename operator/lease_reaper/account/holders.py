"""The answer of `lease-reaper gpus`: each node's account of one resource, with names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.rooms import Room
from lease_reaper.model.use import Use
from lease_reaper.model.waiting import Type, Waiting


@dataclass(frozen=True, slots=True)
class Holder:
    """An actor, a task, a placement group, or what looks like a leak."""

    type: Type
    # The name that it was given, or else its class or function.
    name: str
    amount: float
    # Empty for a resource that has no devices, and if Ray does not say which devices they are.
    devices: Sequence[int] = ()
    # The id of the actor or the placement group. For other holders, the id of the worker.
    id: str | None = None
    pid: int | None = None
    job_id: str | None = None
    job_finished: bool | None = None
    # The job's id in the Jobs API, and the user that the job's metadata names.
    submission_id: str | None = None
    user: str | None = None
    detached: bool = False
    since: float | None = None
    # For a Serve replica.
    deployment: str | None = None
    application: str | None = None
    use: Use = field(default_factory=Use)
    # It has been given the resources, and its worker has not started yet.
    starting: bool = False
    # For a leak: the kind of finding that it becomes if `scan` proves it.
    kind: str | None = None
    # For a placement group: the work that runs inside its bundles.
    inside: Sequence["Holder"] = ()
    # The part of Ray that starts and ends it. None if a user does.
    managed_by: Manager | None = None
    # For a job's supervisor, which is shown as the job: its status in the Jobs API.
    job_status: str | None = None

    @property
    def has_a_leak(self) -> bool:
        return self.type is Type.LEAK or any(each.has_a_leak for each in self.inside)

    @property
    def may_be_forgotten(self) -> bool:
        """Ray's own holders never count: they are meant to outlive the job that started them."""
        is_empty = self.type is Type.PLACEMENT_GROUP and not self.inside
        return not self.managed_by and (is_empty or bool(self.job_finished))


@dataclass(frozen=True, slots=True)
class Keeper:
    """Something that keeps a node from scaling down, although the node uses no GPU."""

    # A short fixed code, and a sentence for people.
    cause: str
    reason: str
    # The actor or placement group, if it is one, and whose it is.
    name: str | None = None
    id: str | None = None
    job_id: str | None = None
    submission_id: str | None = None
    user: str | None = None
    since: float | None = None


@dataclass(frozen=True, slots=True)
class NodeAllocation:
    """One node's account. `total` is the sum of `free`, `unaccounted` and the holders' amounts."""

    node: Node
    total: float
    free: float
    unaccounted: float
    holders: Sequence[Holder]
    device_count: int = 0
    # By device: how much is in use by holders that do not say which devices they have.
    unclaimed: Mapping[int, float] = field(default_factory=dict)
    error: ReadError | None = None
    # The devices that are working although no holder has them.
    busy_without_a_holder: Sequence[int] = ()
    # Empty if some work has the resource. An empty placement group does not count as work.
    kept_by: Sequence[Keeper] = ()
    # Whether a finding reports the unaccounted amount as a leak.
    unaccounted_is_a_leak: bool = False
    # False while a question about its workers could keep a frozen one from being reaped.
    may_ask_raylet: bool = True


@dataclass(frozen=True)
class Allocation:
    """The accounts of all the nodes of a cluster, and the work that waits."""

    resource: str
    nodes: Sequence[NodeAllocation] = ()
    waiting: Sequence[Waiting] = ()
    # The resources that the nodes do have, for a user who has asked for one that none has.
    other_resources: Sequence[str] = ()
    # The reads from the GCS that have failed.
    errors: Sequence[ReadError] = ()
    # How many requests wait besides those in `waiting`, whose list is cut if it is very long.
    waiting_not_listed: int = 0
    # Sentences about the cluster as a whole, such as a pod with GPUs that Ray does not use.
    notices: Sequence[str] = ()
    # For an account from a GpuReport: when the operator read the cluster. None for a live read.
    reported_at: float | None = None
    # The work that waits and does not want `resource`. Only `why` shows it.
    other_waiting: Sequence[Waiting] = ()
    other_waiting_not_listed: int = 0
    # What every node has free, those without `resource` too. Empty if nothing waits.
    rooms: Sequence[Room] = ()

    @property
    def complete(self) -> bool:
        return not (self.errors or any(each.error for each in self.nodes))
