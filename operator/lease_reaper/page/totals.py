"""The six states as the page names them, and totals in which unknown never looks like zero."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from lease_reaper.account.states import GpuState
from lease_reaper.reports.usage_sums import Hours

# The order of the tiles and of the bars.
MEANINGS = {
    GpuState.BUSY: "Held and working",
    GpuState.IDLE: "Held, reading 0%",
    GpuState.LEAKED: "Held for no live work",
    GpuState.FREE: "Nobody holds them",
    GpuState.UNMEASURED: "Held, use unknown",
    GpuState.UNINSPECTED: "Could not be read",
}
_UNKNOWN_STATES = (GpuState.UNMEASURED, GpuState.UNINSPECTED)
# Every pod is unread for its first seconds, so a week's hours always have some unknown ones.
_NEGLIGIBLE_SHARE_OF_HOURS = 0.01


class Segment(NamedTuple):
    """One state's part of a bar, in percent of the bar's length."""

    state: GpuState
    start: float
    length: float

    @property
    def layer(self) -> int:
        """The parts with an outline are drawn last, so that a leak shows however small it is."""
        return {GpuState.FREE: 1, GpuState.LEAKED: 2}.get(self.state, 0)


@dataclass(frozen=True)
class Totals:
    """GPUs or GPU-hours by state."""

    by_state: Mapping[GpuState, float]
    # False if there may be GPUs that are not counted at all.
    is_complete: bool = True
    # Unknown amounts up to this share of the total do not make a 0 unknown.
    negligible_share: float = 0

    @classmethod
    def of_hours(cls, hours: Hours, is_complete: bool = True) -> Self:
        return cls(hours.by_state, is_complete, _NEGLIGIBLE_SHARE_OF_HOURS)

    @property
    def total(self) -> float:
        return sum(self.by_state.values())

    @property
    def states(self) -> list[GpuState]:
        """The states worth a tile or a column."""
        return [x for x in MEANINGS if x not in _UNKNOWN_STATES or self.by_state[x]]

    def is_unknown(self, state: GpuState) -> bool:
        """Whether none was seen in this state, although some of the unknown ones may be in it."""
        if self.by_state[state] or state in _UNKNOWN_STATES:
            return False
        is_about_use = state in (GpuState.BUSY, GpuState.IDLE)
        hiding = _UNKNOWN_STATES if is_about_use else (GpuState.UNINSPECTED,)
        hidden = sum(self.by_state[each] for each in hiding)
        return not self.is_complete or hidden > self.negligible_share * self.total

    def segments(self, whole: float = 0) -> Iterator[Segment]:
        """The parts of a bar whose full length stands for `whole`, or else for the total."""
        start = 0.0
        for state in MEANINGS:
            if amount := self.by_state[state]:
                length = 100 * amount / max(whole, self.total)
                yield Segment(state, round(start, 2), round(length, 2))
                start += length
