"""What Ray's autoscaler has told the GCS, and what the GCS tells the autoscaler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lease_reaper.model.facts import Shape


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """The autoscaler's latest report. The defaults stand for no autoscaler."""

    is_adding_nodes: bool = False
    # The shapes that fit none of the nodes that it could add. Only autoscaler v2 reports these.
    infeasible: frozenset[Shape] = frozenset()
    # How many nodes it is adding, by the name of their worker group.
    launching: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class NodeActivity:
    """Whether Ray counts a node as idle. The autoscaler removes only idle nodes."""

    # None for a node that is not idle.
    idle_seconds: float | None = None
    # Ray's own sentences on what makes the node busy.
    reasons: Sequence[str] = ()

    @property
    def has_busy_workers(self) -> bool:
        return any("workers" in each for each in self.reasons)

    @property
    def stores_objects(self) -> bool:
        return any("object_store_memory" in each for each in self.reasons)


@dataclass(frozen=True, slots=True)
class Activity:
    """The facts from which the autoscaler decides which nodes to remove."""

    # By node id. Empty if this Ray does not say.
    nodes: Mapping[str, NodeActivity] = field(default_factory=dict)
    # The bundles of the last call to `request_resources`, and how many there are of each.
    requested: Mapping[Shape, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class OwnedObjects:
    """Where one worker's objects are stored. An object keeps the node that it was created on."""

    job_id: str | None = None
    bytes_by_node: Mapping[str, int] = field(default_factory=dict)
