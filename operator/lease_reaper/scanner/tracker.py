"""Follows one finding through its life, from the first `Leak` verdict to a final state.

                 grace, then the last check             kill                 Gone
    Leak -> SUSPECT ----------------------> PROVEN ------------> KILLED ------------> REAPED
               |                            |   ^                  | still there
               | its grace has passed,      |   | grace again,     v
               | but with gaps      Unknown |   | last check     FAILED
               |                            v   |                  | five minutes later
               +-------------------------> UNCONFIRMED <-----------+

Under `enforce`, the last check leads straight to KILLED. `Healthy` or `Gone` closes any other open
finding as CLEARED. `Unknown` never closes a finding. It restarts the grace period, so the leak must
be proven again before a kill. Meanwhile, a leak that was reported stays reported.

This module only keeps the state. `reporting.py` keeps what people are told. `reap.py` makes the
last check, and kills.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Self

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, Kind
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.dump import Dump
from lease_reaper.model.endings import Ending
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.remedies.remedy import HOLD_TIMEOUT_SECONDS, SECONDS_FOR_RAY_TO_KILL, Remedy
from lease_reaper.runtime import clock
from lease_reaper.scanner.finding import Finding, PendingKill
from lease_reaper.scanner.grace import GracePeriod
from lease_reaper.scanner.reporting import ReportableFinding

# A failed kill is not repeated. After this long, the leak may be proven again from the start.
COOL_OFF_SECONDS = 300


class State(Enum):
    """Where a finding is in its life. `TRANSITIONS` says which state may follow which."""

    # Its grace period is running.
    SUSPECT = auto()
    # It passed the last check, and was not killed: because of `audit`, a hold, or being advice.
    PROVEN = auto()
    # Its proof was interrupted. It is reported as a held leak while the proof is made again.
    UNCONFIRMED = auto()
    # A kill was sent, and its result has not been seen yet.
    KILLED = auto()
    # A kill was sent, and the leak is still there.
    FAILED = auto()

    # The other states are final.
    REAPED = auto()
    # It was no leak, or it ended without this reaper's kill.
    CLEARED = auto()
    # It may have been killed, and the result can no longer be seen.
    UNVERIFIED = auto()
    # It may still be there, but this reaper has stopped watching it.
    UNWATCHED = auto()


_WAITING = {State.SUSPECT, State.PROVEN, State.UNCONFIRMED}
_CLOSED = {State.CLEARED, State.UNWATCHED}
_RESULTS = {State.REAPED, State.UNVERIFIED}
TRANSITIONS = {
    State.SUSPECT: {State.PROVEN, State.KILLED, State.UNCONFIRMED, *_CLOSED},
    State.PROVEN: {State.KILLED, State.UNCONFIRMED, *_CLOSED},
    # A result can follow here if an earlier leader sent the kill: see `restored`.
    State.UNCONFIRMED: {State.PROVEN, State.KILLED, *_RESULTS, *_CLOSED},
    # PROVEN follows a remedy that was sent despite a hold, and had no effect.
    State.KILLED: {State.FAILED, State.PROVEN, *_RESULTS, State.CLEARED},
    State.FAILED: {State.UNCONFIRMED, *_CLOSED},
}


def subject_prefix(kind: Kind) -> str:
    """Advice gets subjects of its own, so that it can never take the place of a leak's finding."""
    return f"{kind.name} " if kind.is_advice else ""


class TrackedFinding(ReportableFinding):
    """The state of one finding: one subject on one node."""

    def __init__(
        self, kind: Kind, subject: str, evidence: Evidence, node: Node, now: float
    ) -> None:
        super().__init__(kind, subject, evidence, node, now)
        self.state = State.SUSPECT
        # The leak may really be older than its grace period, as when it appeared after an outage.
        self.may_be_overdue = False
        # It may be the same leak as a finding first seen at this time. That never shortens a grace.
        self.earlier_finding_seen: float | None = None
        # Whether it appeared just as a reap freed resources.
        self.follows_a_reap = False
        # The reaper whose kill has not been verified yet, and when that kill was sent.
        self.killed_by: str | None = None
        self.killed_at = 0.0
        # Why the kill may not have arrived.
        self.kill_error: str | None = None
        # The finding whose remedy, when it was sent, did this finding's remedy too.
        self.shares_kill_of: TrackedFinding | None = None
        self._about_to_be_killed_by: str | None = None
        self._grace = GracePeriod()
        self._grace_was_restarted = False
        self._first_digest: str | None = None
        self._failed_at = 0.0
        # Set once a failure has shown that the same remedy is not worth another try.
        self._hold_after_failure: Hold | None = None
        # The remedy was sent despite a hold and had no effect, so the hold may be justified.
        self._has_survived_despite_hold = False

    @classmethod
    def restored(cls, stored: Finding, killed_by: str | None, now: float) -> Self:
        """A leak from an earlier leader's report. It must be proven again before any kill."""
        finding = cls(stored.kind, stored.subject, stored.evidence, stored.node, stored.first_seen)
        finding.killed_by, finding.killed_at = killed_by, now
        finding._take_context_from(stored)
        finding._unconfirm(now)
        return finding

    @property
    def own_subject(self) -> str:
        """The subject as its kind knows it."""
        return self.subject.removeprefix(subject_prefix(self.kind))

    @property
    def is_open(self) -> bool:
        return self.state in TRANSITIONS

    @property
    def needs_last_check(self) -> bool:
        """Advice needs no last check, and a proven leak that is only reported has passed one."""
        return self.state is not State.PROVEN and not self.kind.is_advice

    @property
    def is_leaking(self) -> bool:
        return self.state is State.KILLED or self.is_reported_as_a_leak

    @property
    def pending_kill(self) -> PendingKill | None:
        reaper = self._about_to_be_killed_by or self.killed_by
        if not (self.reported and reaper):
            return None
        return PendingKill(self.reported, reaper, sent=self.killed_by is not None)

    def as_earlier(self, snapshot: NodeSnapshot) -> Earlier:
        """All that a kind may know of this finding."""
        longest = snapshot.graces.longest_for_a_lease
        has_lasted = self._grace.has_lasted(longest, snapshot.dump, clock.now())
        is_old = has_lasted or self.state is State.FAILED
        return Earlier(self.evidence, is_reported=self.reported is not None, is_old=is_old)

    def seconds_left(self, dump: Dump, now: float) -> float | None:
        """Seconds until the grace period is over, or None if that takes a later dump."""
        wait = self._grace.seconds_left(dump, now, raylet_confirms=self.evidence.raylet_confirms)
        return None if wait is None else max(wait, self.evidence.not_before - now)

    def is_due(self, dump: Dump, now: float) -> bool:
        """Whether the grace period is over, so that the last check may be made."""
        return self.state in _WAITING and self.seconds_left(dump, now) == 0

    def is_cured_by(self, sent: Remedy[Any]) -> bool:
        """Whether a remedy that was sent for another finding counts as this finding's too."""
        is_waiting = self.state in _WAITING and bool(self.reported)
        is_held = self.evidence.hold and not self._hold_can_time_out
        return is_waiting and not is_held and sent.also_does(self.evidence.remedy)

    def has_outlasted_its_hold(self, now: float) -> bool:
        """Whether it is time to send a harmless remedy once, although the evidence has a hold."""
        is_untried = self._hold_can_time_out and not self._has_survived_despite_hold
        return is_untried and now - self.first_seen >= HOLD_TIMEOUT_SECONDS

    @property
    def _hold_can_time_out(self) -> bool:
        return self.evidence.remedy.is_harmless_despite(self.evidence.hold)

    # Changes that a check of the node makes

    def observe(self, kind: Kind, verdict: Verdict, dump: Dump, now: float) -> None:
        match verdict:
            case _ if not self.is_open:
                # The finding was handed over while its last check was under way.
                return
            case Healthy():
                self._note_ending(verdict)
                self._move(State.CLEARED)
            case Gone(reaped_by):
                self._note_ending(verdict)
                self._end(reaped_by, now)
            case Unknown():
                self.restart_grace(now)
            case Leak() if self.state is State.KILLED:
                if dump.written > self.killed_at + self.evidence.remedy.timeout_seconds:
                    self._fail(now)
            case Leak(evidence):
                if self.state is not State.FAILED or now > self._failed_at + COOL_OFF_SECONDS:
                    self._see_again(kind, evidence, dump, now)

    def restart_grace(self, now: float) -> None:
        """Called after a failed read, under a new GCS, and when the breaker is reset."""
        self._grace.stop()
        self._grace_was_restarted = True
        if self._hold_after_failure is Hold.NO_RECORDED_DEATH:
            # The raylet may have been cut off, and have missed our death notices too.
            self._hold_after_failure = None
        self._has_survived_despite_hold = False
        if self.state is State.PROVEN:
            self._unconfirm(now)

    def abandon(self, *, still_there: bool) -> None:
        """Close the finding because its node has gone, or this reaper has stopped watching it."""
        self.ending = self.ending or (Ending.UNWATCHED if still_there else Ending.NODE_GONE)
        if self.killed_by:
            self._move(State.UNVERIFIED)
        else:
            self._move(State.UNWATCHED if still_there else State.CLEARED)
        self.inherited = {}

    # Changes that the reaper makes

    @contextlib.contextmanager
    def about_to_be_killed(self, reaper: str) -> Iterator[PendingKill]:
        """While the last check lasts, the finding counts as a kill whose result is unknown."""
        assert self.reported
        self._about_to_be_killed_by = reaper
        try:
            yield PendingKill(self.reported, reaper, sent=False)
        finally:
            self._about_to_be_killed_by = None

    async def judge_again(self, snapshot: NodeSnapshot) -> Verdict:
        earlier = Earlier(self.evidence, is_reported=self.reported is not None)
        return await self.kind.judge(snapshot, self.own_subject, earlier)

    def passes_last_check(
        self, verdict: Verdict, is_unchanged: bool, dump: Dump, now: float
    ) -> bool:
        """Take in the result of the last check. Return whether the same leak is still due."""
        if not (isinstance(verdict, Leak | Gone) and is_unchanged):
            # The subject may be healthy, or have missed one call. The next check will tell.
            self.restart_grace(now)
            return False
        # Evidence with another remedy or a longer grace period makes the finding wait again.
        self.observe(self.kind, verdict, dump, now)
        return self.is_due(dump, now)

    def spare(self, outcome: Outcome, hold: Hold | None, now: float) -> None:
        self._move(State.PROVEN)
        self.killed_by = None
        self._report_spared(outcome, hold, now)

    def record_kill(self, reaper: str, now: float, sender: Self | None = None) -> Finding:
        assert self.reported
        self._move(State.KILLED)
        self.killed_by, self.killed_at, self.kill_error = reaper, now, None
        self.shares_kill_of = sender
        self.reported = replace(self.reported, kind=self.kind, evidence=self.evidence)
        return self.reported

    # The transitions

    def _see_again(self, kind: Kind, evidence: Evidence, dump: Dump, now: float) -> None:
        if self._hold_after_failure:
            evidence = replace(evidence, hold=self._hold_after_failure)
        # Time under another kind or remedy does not count, and nor does time under a hold.
        is_different = (kind.name, evidence.remedy) != (self.kind.name, self.evidence.remedy)
        if is_different or (self.evidence.hold and not evidence.hold):
            self._grace.stop()
            self._grace_was_restarted = True
        self._grace.keep_running(evidence.grace, dump, now)
        self.kind, self.evidence = kind, evidence
        if dump.written > self.killed_at + SECONDS_FOR_RAY_TO_KILL:
            # If an earlier leader had sent its kill, that would have shown by now.
            self.killed_by = None
        earlier_seen = self.earlier_finding_seen
        if earlier_seen is not None and now - earlier_seen >= evidence.grace:
            self.may_be_overdue = True

        self._first_digest = self._first_digest or dump.digest
        first_digest = self._grace.first_dump.digest if self.reported else self._first_digest
        if evidence.tentative and dump.digest == first_digest:
            return
        if self.is_due(dump, now):
            # The last check comes next, and decides what is reported.
            if not (self.reported or kind.is_advice):
                self._report(Outcome.SUSPECT, None, now)
        elif self.state in (State.PROVEN, State.FAILED):
            self._unconfirm(now)
        elif self.state is State.SUSPECT and not kind.is_advice:
            self._report(Outcome.SUSPECT, None, now)
            # Reads that fail more often than once per grace period must not hide a leak for ever.
            if self._grace_was_restarted and now - self.first_seen >= evidence.grace:
                self._unconfirm(now)

    def _unconfirm(self, now: float) -> None:
        self._move(State.UNCONFIRMED)
        if not self.kind.is_advice:
            self._report(Outcome.HELD, Hold.UNCONFIRMED, now, like=self.reported)

    def _end(self, reaped_by: str | None, now: float) -> None:
        """A reap counts once its subject is gone, and only for the reaper that did it (rule 7)."""
        if reaped_by not in (None, self.killed_by):
            # The other reaper counts the resources, including any that our earlier reaps freed.
            self.inherited = {}
            self._move(State.CLEARED)
        elif reaped_by or self.state is State.KILLED:
            self._move(State.REAPED)
            self._report_reaped(now)
        else:
            self._move(State.UNVERIFIED if self.killed_by else State.CLEARED)

    def _fail(self, now: float) -> None:
        error = (self.shares_kill_of or self).kill_error
        if self._hold_can_time_out and not error:
            # The lease may well be healthy, so this is no failure, and must not open the breaker.
            self._has_survived_despite_hold = True
            self.spare(Outcome.HELD, self.evidence.hold, now)
            return
        self._move(State.FAILED)
        self._grace.stop()
        self._failed_at, self.killed_by = now, None
        if error:
            reason = f"{self.evidence.reason} The kill did not get through: {error}"
            self.evidence = replace(self.evidence, reason=reason)
        else:
            self._hold_after_failure = self.evidence.remedy.hold_after_failure
        self._report(Outcome.FAILED, None, now)

    def _move(self, state: State) -> None:
        assert state is self.state or state in TRANSITIONS[self.state], f"{self.state} -> {state}"
        self.state = state
