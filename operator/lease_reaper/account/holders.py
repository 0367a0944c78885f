"""Defines the answer of `lease-reaper gpus`. All amounts in it are of one resource."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.waiting import Type, Waiting


@dataclass(frozen=True, slots=True)
class Holder:
    """An actor, a task, a placement group, or what looks like a leak."""

    type: Type
    # The name that it was given, or else its class or function.
    name: str
    amount: float
    # Empty for a resource that has no devices, and where Ray does not say which they are.
    devices: Sequence[int] = ()
    # An actor's or a group's own. Otherwise that of the worker.
    id: str | None = None
    pid: int | None = None
    job_id: str | None = None
    job_finished: bool | None = None
    detached: bool = False
    since: float | None = None
    deployment: str | None = None
    # It has the resources, and its worker has not started yet.
    starting: bool = False
    # The finding that a leak would become, if `scan` proves it.
    kind: str | None = None
    inside: Sequence["Holder"] = ()

    @property
    def has_a_leak(self) -> bool:
        return self.type is Type.LEAK or any(each.has_a_leak for each in self.inside)

    @property
    def may_be_forgotten(self) -> bool:
        """Serve's replicas outlive the job that deployed them by design."""
        is_empty = self.type is Type.PLACEMENT_GROUP and not self.inside
        belongs_to_serve = any(each.deployment for each in (self, *self.inside))
        return is_empty or (bool(self.job_finished) and not belongs_to_serve)


@dataclass(frozen=True, slots=True)
class NodeAllocation:
    """`total` is `free`, the holders' amounts and `unaccounted` together."""

    node: Node
    total: float
    free: float
    unaccounted: float
    holders: Sequence[Holder]
    device_count: int = 0
    # How much of each device is in use by none of the holders that name their devices.
    unclaimed: Mapping[int, float] = field(default_factory=dict)
    error: ReadError | None = None


@dataclass(frozen=True)
class Allocation:
    """One cluster's account."""

    resource: str
    nodes: Sequence[NodeAllocation] = ()
    waiting: Sequence[Waiting] = ()
    # What the nodes do have, for a user who has asked for something else.
    other_resources: Sequence[str] = ()
    # The reads from the GCS that have failed.
    errors: Sequence[ReadError] = ()

    @property
    def complete(self) -> bool:
        return not (self.errors or any(each.error for each in self.nodes))
