"""What Ray's autoscaler has told the GCS."""

from dataclasses import dataclass

from lease_reaper.model.facts import Shape


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """The autoscaler's latest report. The defaults stand for no autoscaler."""

    is_adding_nodes: bool = False
    # The shapes that fit none of the nodes that it could add. Only autoscaler v2 reports these.
    infeasible: frozenset[Shape] = frozenset()
