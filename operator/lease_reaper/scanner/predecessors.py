"""Remembers the findings of a node that have just seemed to end, and passes their age on.

A leak that the dump leaves out is known only by its amount. A worker that exits can hide it for one
dump, and it may then come back as a finding of another kind, with a new grace. That finding is as
old as the first, and the node is not clean once their time together is over a grace.
"""

from collections.abc import Iterable

from lease_reaper.model.dump import Dump
from lease_reaper.model.tracked_finding import TrackedFinding


class Predecessors:
    """Each is kept until a later dump has been judged."""

    def __init__(self) -> None:
        # With the digest of the first dump that was judged without it.
        self._cleared: dict[TrackedFinding, str | None] = {}

    def add(self, cleared: TrackedFinding, still_open: Iterable[TrackedFinding]) -> None:
        """Its successor may have opened a dump before it closed."""
        if cleared.shown or _is_old(cleared):
            self._cleared[cleared] = None
        for finding in still_open if cleared.shown else ():
            _pass_on(cleared, finding)

    def pass_on_to(self, new: TrackedFinding) -> None:
        for cleared in self._cleared:
            _pass_on(cleared, new)

    @property
    def has_an_unlisted_one(self) -> bool:
        return any(each.evidence.unlisted for each in self._cleared)

    @property
    def may_come_back_overdue(self) -> bool:
        return any(each.evidence.unlisted and _is_old(each) for each in self._cleared)

    def forget_after(self, judged: Dump) -> None:
        """One that only followed another, and never showed on two dumps, goes at once.

        A busy node always has such a one, and would never be clean again.
        """
        self._cleared = {
            finding: judged.digest
            for finding, digest in self._cleared.items()
            if (finding.shown or finding.predecessor_seen is None)
            and digest in (None, judged.digest)
        }


def _is_old(finding: TrackedFinding) -> bool:
    return finding.may_be_overdue or finding.is_leaking


def _pass_on(cleared: TrackedFinding, successor: TrackedFinding) -> None:
    """Two findings that each name their worker cannot be one leak."""
    if cleared.evidence.unlisted or successor.evidence.unlisted:
        times = cleared.first_seen, cleared.predecessor_seen, successor.predecessor_seen
        successor.predecessor_seen = min(each for each in times if each is not None)
        successor.may_be_overdue |= _is_old(cleared)
