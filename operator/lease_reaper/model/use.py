"""How much a holder really uses its GPUs, as far as that has been measured."""

from dataclasses import dataclass
from enum import StrEnum


class UseState(StrEnum):
    """Whether a holder's GPUs are working."""

    # One of its cards read above 0% in the window.
    BUSY = "busy"
    # All its cards read 0% through the whole window, with no gap in the samples.
    IDLE = "idle"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Use:
    """The use of one holder's cards. A figure that was not measured is None."""

    state: UseState = UseState.UNKNOWN
    # In percent.
    utilization: float | None = None
    memory_mib: float | None = None
    idle_seconds: float | None = None
