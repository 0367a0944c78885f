"""Gathers the numbers that a scanner runs on: its graces, its limits and its pace."""

from dataclasses import dataclass, field

from lease_reaper.model.graces import Graces


@dataclass(frozen=True)
class Tuning:
    """The defaults are those of the operator and the CLI. A sidecar changes the last three."""

    graces: Graces = field(default_factory=Graces)
    reaps_per_minute: int = 60
    breaker_threshold: int = 3
    # For quiet nodes. An exposed or suspect node is followed dump by dump.
    scan_interval: float = 60
    # Where no GCS has been lost, the workers of tasks and the rows of busy groups are read on so
    # many nodes a scan, in turn. None means on every node.
    nodes_in_turn: int | None = 64
    # A node that takes longer to read makes room for the next. A healthy one takes milliseconds.
    slow_node: float = 0.25
    # The sidecar's pace. It has one node, and must see a child while its parent still lives.
    check_interval: float | None = None
    # So that one frozen worker does not hold up the others of its node.
    workers_at_once: int = 32
    # A sidecar avoids reads of the whole cluster, because a thousand sidecars may share one GCS.
    # It calls each actor's worker instead of reading the table of live actors in every scan.
    reads_one_node: bool = False
