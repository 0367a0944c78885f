"""Counts how a cluster's would-be reaps have ended, for `totals.wouldBeReaps` in its report.

A would-be reap is a leak that an audit has proven, and that `enforce` would have reaped. The
operator, a sidecar and a person's command can each report the end of the same one. It counts once,
under the ending that says most.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from lease_reaper.model.endings import Ending
from lease_reaper.reports.models import FindingKey, StoredFinding

_MAX_REMEMBERED = 1000
# `Ending` lists the endings that say most first.
_RANKS: dict[str, int] = {ending: rank for rank, ending in enumerate(Ending)}
# After these, the leak may still exist.
_NOT_FINAL = (Ending.UNWATCHED, Ending.UNKNOWN)


class EndingCounts:
    """The number of would-be reaps with each ending, continued from a stored report."""

    def __init__(self, stored: Mapping[str, int], ended: Iterable[StoredFinding]) -> None:
        self._counts = Counter(stored)
        self._counted = {x.key: x.ending for x in ended if x.is_a_would_be_reap and x.ending}

    @property
    def counts(self) -> dict[str, int]:
        return dict(+self._counts)

    def add(self, ended: StoredFinding) -> None:
        """Count a finding's ending, if this or an earlier report of it was a would-be reap."""
        earlier = self._counted.get(ended.key)
        if not (ended.ending and (earlier or ended.is_a_would_be_reap)):
            return
        if earlier:
            if _RANKS.get(earlier, 0) <= _RANKS.get(ended.ending, 0):
                return
            self._counts[earlier] -= 1
        self._counts[ended.ending] += 1
        self._counted[ended.key] = ended.ending
        if len(self._counted) > _MAX_REMEMBERED:
            del self._counted[next(iter(self._counted))]

    def take_back(self, current: Iterable[StoredFinding]) -> set[FindingKey]:
        """Stop counting the leaks that were lost from sight and are back. Return their keys."""
        back = set()
        for finding in (each for each in current if each.is_a_would_be_reap):
            if (earlier := self._counted.get(finding.key)) in _NOT_FINAL:
                self._counts[str(earlier)] -= 1
                back.add(finding.key)
            if finding.key in back or not finding.worker_id:
                # A subject that is not a worker can leak a second time, which counts again.
                self._counted.pop(finding.key, None)
        return back
