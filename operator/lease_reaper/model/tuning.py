"""The numbers that a scanner runs on: its grace periods, its limits and its intervals."""

from dataclasses import dataclass, field

from lease_reaper.model.graces import Graces


@dataclass(frozen=True)
class Tuning:
    """A scanner's numbers, by default those of the operator. A sidecar changes the last three."""

    graces: Graces = field(default_factory=Graces)
    reaps_per_minute: int = 60
    breaker_threshold: int = 3
    # Seconds between two checks of a quiet node. An exposed or suspect one is checked at each dump.
    scan_interval: float = 60
    # The key of a job's metadata that names its user.
    user_key: str = "user"
    # Seconds over which the operator judges whether a holder's GPUs are busy or idle.
    use_window: float = 300
    # Seconds for which a holder must have been idle before the advice `idle-gpu` is given.
    idle_gpu: float = 1800
    # How many nodes get the expensive reads in each scan, in turn, unless they are exposed. None
    # means every node.
    nodes_in_turn: int | None = 64
    # Seconds after which a slow node makes room for the next. A healthy one takes milliseconds.
    slow_node: float = 0.25
    # A sidecar checks its node this often, because it must see a child while the parent lives.
    check_interval: float | None = None
    # Workers are called concurrently, so that a frozen one does not delay the others.
    workers_at_once: int = 32
    # A sidecar avoids reads of the whole cluster, because a thousand sidecars may share one GCS.
    # It calls each actor's worker instead of reading the table of live actors in every scan.
    reads_one_node: bool = False
