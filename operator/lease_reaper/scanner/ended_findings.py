"""Remembers a node's findings that have just seemed to end, and passes their age on to new ones.

A leak that the dump does not list is known only by its amount. A worker that exits can hide it for
one dump, and it may then come back as a finding of another kind, with a new grace period. The leak
is really as old as the first finding. So the node stops counting as clean once the two findings
together have lasted for a grace period.
"""

from collections.abc import Iterable

from lease_reaper.model.dump import Dump
from lease_reaper.scanner.tracker import TrackedFinding


class EndedFindings:
    """A node's cleared or shrunken findings. Each is kept until a later dump has been checked."""

    def __init__(self) -> None:
        # Each has the digest of the first dump that was checked without it.
        self._cleared: dict[TrackedFinding, str | None] = {}

    def add(self, cleared: TrackedFinding, still_open: Iterable[TrackedFinding]) -> None:
        """The finding that replaces it may be open already, since the dump before."""
        if cleared.reported or _is_old(cleared):
            self._cleared[cleared] = None
        for finding in still_open if cleared.reported else ():
            _pass_age_on(cleared, finding)

    def pass_age_on_to(self, new: TrackedFinding) -> None:
        for cleared in self._cleared:
            _pass_age_on(cleared, new)

    @property
    def has_an_unlisted_leak(self) -> bool:
        return any(each.evidence.unlisted for each in self._cleared)

    @property
    def may_come_back_overdue(self) -> bool:
        return any(each.evidence.unlisted and _is_old(each) for each in self._cleared)

    def forget_after(self, checked: Dump) -> None:
        """A finding that only inherited its age, and was never reported, is forgotten at once.

        A busy node always has such a finding, and would otherwise never be clean again.
        """
        self._cleared = {
            finding: checked.digest
            for finding, digest in self._cleared.items()
            if (finding.reported or finding.earlier_finding_seen is None)
            and digest in (None, checked.digest)
        }


def _is_old(finding: TrackedFinding) -> bool:
    return finding.may_be_overdue or finding.is_leaking


def _pass_age_on(cleared: TrackedFinding, later: TrackedFinding) -> None:
    """Two findings can be the same leak only if the dump left out at least one of them."""
    if cleared.evidence.unlisted or later.evidence.unlisted:
        times = cleared.first_seen, cleared.earlier_finding_seen, later.earlier_finding_seen
        later.earlier_finding_seen = min(each for each in times if each is not None)
        later.may_be_overdue |= _is_old(cleared)
