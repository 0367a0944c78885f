"""Works out from a raylet's dumps which calls have reached it lately.

The GCS polls each raylet for its load once a second. Without TLS it does so on the connection that
also carries its lease requests and their replies. A dump counts the polls, and they stop when that
connection stalls. So they show for how long the GCS has been able to hear of a grant.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lease_reaper.model.dump import Dump

# A shorter span would be all rounding.
_LEAST_POLLS = 6
# Of the polls that seem to come after a stall, one was on its way, one is rounding, and one may be
# a reaper's call whose marker was counted a dump earlier.
_POLLS_AFTER_A_STALL = 3
# A busy GCS polls a little less often.
_MOST_MISSING = 0.3


@dataclass(frozen=True, slots=True)
class Traffic:
    """What reached a raylet in the seconds that end with one dump."""

    seconds: float
    # For so many of them no poll came.
    silence: float
    # The GCS heard the raylet so many seconds before the dump, or later.
    heard_ago: float
    # Too many of its polls are missing for a connection that works.
    has_stalled: bool
    lease_requests: int


class _Counts(NamedTuple):
    written: float
    polls: int
    lease_requests: int
    # Polls wait out a stall, and then all arrive at once. So many seconds of them may be to come.
    backlog: float = 0


class TrafficLog:
    """The counts of one raylet's last few dumps, under one GCS."""

    __slots__ = ("_counts", "_poll_period")

    def __init__(self, poll_period: float) -> None:
        self._poll_period = poll_period
        self._counts: list[_Counts] = []

    def record(self, dump: Dump) -> None:
        if dump.polls is None or (self._counts and self._counts[-1].written == dump.written):
            return
        latest = _Counts(dump.written, dump.polls, dump.lease_requests)
        earlier = [each for each in self._counts if each.written < dump.written]
        cutoff = dump.written - _LEAST_POLLS * self._poll_period
        old_enough = sum(each.written <= cutoff for each in earlier)
        self._counts = [*earlier[max(0, old_enough - 1) :], latest]
        if traffic := self.up_to(dump):
            # One that is missing may be rounding. A stall may be older than these counts.
            missing = max(0, traffic.silence - self._poll_period)
            self._counts[-1] = latest._replace(backlog=math.inf if traffic.has_stalled else missing)

    def up_to(self, dump: Dump) -> Traffic | None:
        """None until there is an earlier dump to compare with."""
        if not self._counts or self._counts[-1].written != dump.written:
            return None
        first, last = self._counts[0], self._counts[-1]
        seconds = last.written - first.written
        if seconds < _LEAST_POLLS * self._poll_period:
            return None
        silence = max(0, seconds - (last.polls - first.polls) * self._poll_period)
        return Traffic(
            seconds,
            silence,
            heard_ago=silence + first.backlog + _POLLS_AFTER_A_STALL * self._poll_period,
            has_stalled=silence > _MOST_MISSING * seconds,
            lease_requests=last.lease_requests - first.lease_requests,
        )
