"""Tracks how much of one node has been seen, so that a failed read is never reported as "clean".

A node counts as inspected only while its latest check is recent and had no failed read. Even then,
a suspect that appeared right after an outage may be an old leak.
"""

import math
from dataclasses import dataclass, field

from lease_reaper.account.node import DumpAccount
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.policy import PolicySource
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.open_findings import OpenFindings
from lease_reaper.scanner.status import NodeStatus, Tally

# A check counts for three scans and this long. A node with many silent workers is slow to check.
_LONGEST_CHECK_SECONDS = 120


@dataclass
class FailedReads:
    """The reads that have failed during one check of a node."""

    errors: list[ReadError] = field(default_factory=list)
    # Whether one of them has restarted the grace period of an open finding.
    hit_a_finding: bool = False

    def add(self, error: ReadError, *, of_a_finding: bool = False) -> None:
        self.errors.append(error.without_traceback())
        self.hit_a_finding |= of_a_finding


class Coverage:
    """Records how each check of a node has ended, and reports each new cause of failure."""

    def __init__(self, tally: Tally, findings: OpenFindings, source: PolicySource) -> None:
        self.error: ReadError | None = None
        self.advice_error: ReadError | None = None
        # How many checks have failed, either as a whole or for an open finding.
        self.failed_checks = 0
        self._tally = tally
        self._findings = findings
        self._source = source
        # When the last check expires. None if it failed as a whole, or there has been none.
        self._valid_until: float | None = None
        # Reads failed in the last check, and it found no leak either.
        self._made_no_progress = False
        # The kinds that the last check left to the operator.
        self._delegated: frozenset[str] = frozenset()
        # The last scan in which a check of the node succeeded.
        self._checked_in: object = None
        self._checking_in: object = None

    def record(
        self,
        snapshot: NodeSnapshot,
        delegated: frozenset[str],
        failures: FailedReads,
        *,
        found_a_leak: bool,
    ) -> None:
        session = snapshot.session
        self._valid_until = clock.now() + 3 * session.tuning.scan_interval + _LONGEST_CHECK_SECONDS
        self._made_no_progress = bool(failures.errors) and not found_a_leak
        self._delegated = delegated
        self.failed_checks += failures.hit_a_finding
        if failures.errors:
            self._report(snapshot.node, failures.errors[0])
            return
        self._checked_in = self._checking_in
        if self.error:
            self.error = None
            # Any of the findings may have existed for long in the part that could not be seen.
            for finding in self._findings.open.values():
                finding.may_be_overdue = True

    def leave_to_operator(self, kinds: frozenset[str]) -> None:
        """Call this before handing findings over: the operator may vanish before the check ends."""
        self._delegated |= kinds

    def record_failure(self, node: Node, error: ReadError) -> None:
        self.failed_checks += 1
        self.begin_outage()
        self._report(node, error)

    def begin_outage(self) -> None:
        """After a failed read, or under a new GCS, every grace period starts again (rule 3)."""
        self._valid_until = None
        self._findings.restart_graces()

    def keep_for_ever(self) -> None:
        """The command `scan` is done with this node, however long the other nodes may take."""
        if self._valid_until is not None:
            self._valid_until = math.inf

    def has_a_gap(self, delegated: frozenset[str]) -> bool:
        """Whether the next check, which leaves out these kinds, may find a leak of any age."""
        return not self._is_current or delegated != self._delegated

    def is_full_check_due(self, session: Session, *, after_outage: bool) -> bool:
        """True in each new scan and after an outage, until a check has had no failed read."""
        if after_outage:
            self._checked_in = None
        self._checking_in = session.started, session.scans
        return self._checked_in != self._checking_in

    def status(self, node: Node, account: DumpAccount | None, *, exposed: bool) -> NodeStatus:
        error, is_current = self.error, self._is_current
        if self._valid_until is not None and not is_current:
            error = ReadError(Cause.OUTDATED, "No check of the node has ended for several scans.")
        # A sidecar has just taken kinds over from the operator, and has not looked for them yet.
        took_over = bool(self._delegated and self._delegated - self._source.policy.delegated)
        return NodeStatus(
            node,
            judged=is_current and not self._made_no_progress,
            exposed=exposed,
            undecided=took_over or self._findings.may_hide_an_overdue_leak,
            error=error,
            advice_error=self.advice_error,
            account=account if is_current else None,
        )

    @property
    def _is_current(self) -> bool:
        return self._valid_until is not None and clock.now() < self._valid_until

    def _report(self, node: Node, error: ReadError) -> None:
        self._tally.errors[error.cause] += 1
        if not self.error or self.error.cause is not error.cause:
            self._tally.emit(events.NotInspected(node, error))
        self.error = error
