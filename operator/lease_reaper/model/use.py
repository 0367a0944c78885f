"""How much a holder really uses its GPUs, and the samples from which that is measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class UseState(StrEnum):
    """Whether a holder's GPUs are working."""

    # One of its cards read above 0% in the window.
    BUSY = "busy"
    # All its cards read 0% through the whole window, with no gap, and it got no call.
    IDLE = "idle"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Use:
    """The use of one holder's cards. A figure that was not measured is None."""

    state: UseState = UseState.UNKNOWN
    # In percent: the mean over its cards and over the window.
    utilization: float | None = None
    # The memory in use on its cards, by any process.
    memory_mib: float | None = None
    idle_seconds: float | None = None
    # Why the state is unknown. None if it is known, or if nothing tried to measure it.
    reason: str | None = None
    # An idle holder can be in the middle of one long call, which does not use the GPU.
    is_in_a_call: bool = False


class Card(NamedTuple):
    """What a node's agent read from one GPU."""

    # The driver's number for the card.
    number: int
    model: str
    # In percent. None if the driver does not say.
    utilization: int | None
    memory_mib: int | None = None
    # These may be the host's pids, which mean nothing inside a pod.
    pids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Sample:
    """The GPUs in one report of a node's agent. An agent reports about every five seconds."""

    node_id: str
    cards: Sequence[Card]
