"""The engine's numbers."""

from dataclasses import dataclass, field

from lease_reaper.core.grace import Graces


@dataclass(frozen=True)
class Tuning:
    graces: Graces = field(default_factory=Graces)
    reaps_per_minute: int = 60
    breaker_threshold: int = 3
    # For quiet nodes. An exposed or suspect node is followed dump by dump.
    sweep_interval: float = 60
    # The sidecar's pace. It has one node, and must see a child while its parent still lives.
    look_interval: float | None = None
