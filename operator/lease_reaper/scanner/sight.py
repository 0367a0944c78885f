"""Keeps track of how much of one node has been seen, so that a blind spot never reads as clean.

A node counts as inspected only while its latest look is recent and left nothing unknown. Even then
a suspect may be an old leak, if it turned up just as the node came back into sight.
"""

import math
from dataclasses import dataclass, field

from lease_reaper.allocation.shares import Shares
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Kind
from lease_reaper.model.policy import PolicySource
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.findings import NodeFindings
from lease_reaper.scanner.status import NodeStatus, Tally

# Beyond three scans' time. A node with many silent workers takes a while.
_LONGEST_LOOK = 120


@dataclass
class BlindSpots:
    """The reads that have failed during one look."""

    errors: list[ReadError] = field(default_factory=list)
    # One of them has restarted the grace of an open finding.
    hit_a_finding: bool = False

    def add(self, error: ReadError, *, of_a_finding: bool = False) -> None:
        self.errors.append(error.without_traceback())
        self.hit_a_finding |= of_a_finding


class Sight:
    """It is told how each look has ended, and tells listeners of each new cause of failure."""

    def __init__(self, tally: Tally, findings: NodeFindings, source: PolicySource) -> None:
        self.error: ReadError | None = None
        self.advice_error: ReadError | None = None
        # The looks that have failed as a whole, or for an open finding.
        self.setbacks = 0
        self._tally = tally
        self._findings = findings
        self._source = source
        # Until when the last look counts. None if it failed as a whole, or there has been none.
        self._counts_until: float | None = None
        self._stuck = False
        self._delegated: frozenset[Kind] = frozenset()
        self._thorough_in: object = None

    def record(self, look: Look, blind: BlindSpots, *, found_a_leak: bool) -> None:
        session = look.session
        self._counts_until = clock.now() + 3 * session.tuning.scan_interval + _LONGEST_LOOK
        self._stuck = bool(blind.errors) and not found_a_leak
        self._delegated = look.delegated
        self.setbacks += blind.hit_a_finding
        if blind.errors:
            self._complain(look.node, blind.errors[0])
            return
        if look.thorough:
            self._thorough_in = _which_scan(session)
        if self.error:
            self.error = None
            # Any of them may have been in the part that could not be seen.
            for finding in self._findings.open.values():
                finding.may_be_overdue = True

    def leave_to_operator(self, kinds: frozenset[Kind]) -> None:
        """Before their findings are handed over. The operator may go away before the look ends."""
        self._delegated |= kinds

    def record_failure(self, node: Node, error: ReadError) -> None:
        self.setbacks += 1
        self.lose()
        self._complain(node, error)

    def lose(self) -> None:
        """Safety rule 3: after a failed read, or under a new GCS, every grace begins anew."""
        self._counts_until = None
        self._findings.restart_clocks()

    def keep(self) -> None:
        """`scan` is done with this node. Its last look counts however long the others take."""
        if self._counts_until is not None:
            self._counts_until = math.inf

    @property
    def _is_current(self) -> bool:
        return self._counts_until is not None and clock.now() < self._counts_until

    def was_blind(self, delegated: frozenset[Kind]) -> bool:
        """Whether a look that leaves these kinds to the operator may find what is long there."""
        return not self._is_current or delegated != self._delegated

    def is_thorough_look_due(self, session: Session, *, was_blind: bool) -> bool:
        """Once a scan and after a blind spell, and again until one has left nothing unknown."""
        if was_blind:
            self._thorough_in = None
        return self._thorough_in != _which_scan(session)

    def status(self, node: Node, shares: Shares | None, *, exposed: bool) -> NodeStatus:
        error, is_current = self.error, self._is_current
        if self._counts_until is not None and not is_current:
            error = ReadError(Cause.OUTDATED, "No look at it has ended for several scans.")
        # A sidecar has just taken kinds over from the operator, and has not looked for them yet.
        took_over = bool(self._delegated and self._delegated - self._source.policy.delegated)
        return NodeStatus(
            node,
            judged=is_current and not self._stuck,
            exposed=exposed,
            undecided=took_over or self._findings.may_hide_an_overdue_leak,
            error=error,
            advice_error=self.advice_error,
            shares=shares if is_current else None,
        )

    def _complain(self, node: Node, error: ReadError) -> None:
        self._tally.errors[error.cause] += 1
        if not self.error or self.error.cause is not error.cause:
            self._tally.emit(events.NotInspected(node, error))
        self.error = error


def _which_scan(session: Session) -> object:
    return session.started, session.scans
