"""Follows a finding through its life: its states, every transition, and the clock of its grace.

                 grace, then the last check             kill                 Gone
    Leak -> SUSPECT ----------------------> PROVEN ------------> KILLED ------------> REAPED
               |                            |   ^                  | still there
               | its grace has passed,      |   | grace again,     v
               | but with gaps      Unknown |   | last check     FAILED
               |                            v   |                  | five minutes later
               +-------------------------> UNCONFIRMED <-----------+

Under `enforce` the last check leads straight to KILLED. `Healthy` or `Gone` closes any other open
finding as CLEARED. `Unknown` never closes one: it restarts the clock, so that the leak has to be
proven afresh before a kill, and meanwhile a leak that was on show stays on show.

This module only keeps the state. `scanner/reap.py` makes the last check, and kills.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Credit, Evidence, Finding, Hold, Outcome, PendingKill
from lease_reaper.model.remedies import RAYS_KILL_TAKES, PublishDeaths, Remedy, SignalProcess
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.waiting import Waiting

# A failed kill is not retried. After this long the leak may be proven afresh.
COOL_OFF = 300
# A worker that is silent for this long may stay so, and must not hold back the death notices.
SILENT_OWNER_TIMEOUT_SECONDS = 300
# A file's time moves in ticks of the kernel, of up to 10 ms. So two dumps that are a grace apart
# can seem to be a little less.
_STAMP_SLACK = 0.011


class State(Enum):
    """`TRANSITIONS` says which may follow which."""

    # Inside its grace.
    SUSPECT = auto()
    # It passed the last check and was spared: by audit, by a hold, or as advice.
    PROVEN = auto()
    # Shown as a held leak, while its proof is made again.
    UNCONFIRMED = auto()
    # A kill was sent, and the raylet has not shown its result yet.
    KILLED = auto()
    FAILED = auto()

    # The rest are final.
    REAPED = auto()
    # It was no leak, or it ended by some other means.
    CLEARED = auto()
    # It may have been killed, and the result can no longer be seen.
    UNVERIFIED = auto()
    # It may well still be there, but this reaper has stopped looking.
    UNWATCHED = auto()


_WAITING = {State.SUSPECT, State.PROVEN, State.UNCONFIRMED}
_CLOSED = {State.CLEARED, State.UNWATCHED}
_RESULTS = {State.REAPED, State.UNVERIFIED}
TRANSITIONS = {
    State.SUSPECT: {State.PROVEN, State.KILLED, State.UNCONFIRMED, *_CLOSED},
    State.PROVEN: {State.KILLED, State.UNCONFIRMED, *_CLOSED},
    # A result here is that of a kill by an earlier leader: see `restored`.
    State.UNCONFIRMED: {State.PROVEN, State.KILLED, *_RESULTS, *_CLOSED},
    # PROVEN follows death notices that were sent though a silent worker may own the lease.
    State.KILLED: {State.FAILED, State.PROVEN, *_RESULTS, State.CLEARED},
    State.FAILED: {State.UNCONFIRMED, *_CLOSED},
}


@dataclass(frozen=True)
class _Clock:
    """Safety rule 3: it takes two witnesses, a grace apart, with no Unknown in between.

    The first is a dump. The second is a later dump, or else the raylet's live balance.
    """

    grace: float
    started: float
    first_dump: Dump

    def remaining(self, dump: Dump, now: float, *, witnessed_live: bool = False) -> float | None:
        """Seconds still to wait, or None if it takes a later dump than this one."""
        first = self.first_dump
        is_later = dump.written - first.written >= self.grace - _STAMP_SLACK
        if not (witnessed_live or (is_later and dump.digest != first.digest)):
            return None
        # The stamps come from another machine, whose clock may jump. Ours must agree.
        return max(0, self.started + self.grace - now)


class TrackedFinding:
    """One subject on one node, followed from its first `Leak` to a final state."""

    def __init__(self, evidence: Evidence, node: Node, now: float) -> None:
        self.state = State.SUSPECT
        # What the latest look showed.
        self.evidence = evidence
        # What people are told. Advice and tentative evidence begin with nothing.
        self.shown: Finding | None = None
        self.first_seen = now
        # As a suspect it may be past its grace already, as when it turned up after a blind spell.
        self.may_be_overdue = False
        # It may be a leak that was first seen at this time, under another subject or kind. That
        # never shortens its grace.
        self.predecessor_seen: float | None = None
        # It appeared as a reap freed resources, and these are the ones that it took over.
        self.follows_a_reap = False
        self.inherited: Credit = {}
        self.blocks: Sequence[Waiting] = ()
        self.failover: float | None = None
        # The reaper whose kill is still to be verified, and when that kill was sent.
        self.killed_by: str | None = None
        self.killed_at = 0.0
        # Why the kill may not have arrived.
        self.kill_error: str | None = None
        # The finding whose death notices stand for this one's too.
        self.shares_kill_of: TrackedFinding | None = None
        self._about_to_be_killed_by: str | None = None
        self._node = node
        self._clocks: list[_Clock] = []
        self._had_gaps = False
        self._first_digest: str | None = None
        self._failed_at = 0.0
        # Set once a failure has shown that the same remedy is not worth another try.
        self._futile: Hold | None = None
        # The lease has outlasted death notices, so a silent worker may really be its owner.
        self._has_outlasted_notices = False

    @classmethod
    def restored(cls, stored: Finding, killed_by: str | None, now: float) -> Self:
        """A leak from an earlier leader's report. Its clock has not begun, so it proves nothing."""
        finding = cls(stored.evidence, stored.node, stored.first_seen)
        finding.killed_by, finding.killed_at = killed_by, now
        finding.blocks, finding.failover = stored.blocks, stored.failover
        finding._unconfirm(now)
        return finding

    @property
    def is_open(self) -> bool:
        return self.state in TRANSITIONS

    @property
    def needs_proof(self) -> bool:
        """Advice needs no last check, and a proven leak has passed one."""
        return self.state is not State.PROVEN and not self.evidence.kind.is_advice

    @property
    def is_shown_as_a_leak(self) -> bool:
        return bool(self.shown and self.shown.outcome.is_leaking)

    @property
    def is_leaking(self) -> bool:
        return self.state is State.KILLED or self.is_shown_as_a_leak

    @property
    def pending_kill(self) -> PendingKill | None:
        reaper = self._about_to_be_killed_by or self.killed_by
        if not (self.shown and reaper):
            return None
        return PendingKill(self.shown, reaper, sent=self.killed_by is not None)

    def is_due(self, dump: Dump, now: float) -> bool:
        """Whether its grace is over, so that the last check may be made."""
        return self.state in _WAITING and self.remaining(dump, now) == 0

    def is_cured_by(self, sent: Remedy) -> bool:
        """Whether another finding's death notices include all that this one would send."""
        own = self.evidence.remedy
        if not (isinstance(own, PublishDeaths) and isinstance(sent, PublishDeaths)):
            return False
        fits = bool(own.worker_ids) and set(own.worker_ids) <= set(sent.worker_ids)
        would_hear = own.resubscribe in (None, sent.resubscribe)
        is_waiting = self.state in _WAITING and bool(self.shown)
        return (
            fits and would_hear and is_waiting and self.evidence.hold in (None, Hold.OWNER_SILENT)
        )

    def has_waited_for_a_silent_owner(self, now: float) -> bool:
        """Whether it is time to send the death notices once, and let the raylet decide."""
        remedy = self.evidence.remedy
        return (
            self.evidence.hold is Hold.OWNER_SILENT
            and isinstance(remedy, PublishDeaths)
            and bool(remedy.worker_ids)
            and not self._has_outlasted_notices
            and now - self.first_seen >= SILENT_OWNER_TIMEOUT_SECONDS
        )

    def remaining(self, dump: Dump, now: float) -> float | None:
        """Seconds until its grace is over, or None if that takes a later dump than this one."""
        live = self.evidence.witnessed_live
        waits = (clock.remaining(dump, now, witnessed_live=live) for clock in self._clocks)
        wait = min((wait for wait in waits if wait is not None), default=None)
        return None if wait is None else max(wait, self.evidence.not_before - now)

    def has_lasted(self, seconds: float, dump: Dump, now: float) -> bool:
        return any(replace(each, grace=seconds).remaining(dump, now) == 0 for each in self._clocks)

    # What a look does to it

    def observe(self, verdict: Verdict, dump: Dump, now: float) -> None:
        match verdict:
            case _ if not self.is_open:
                # It was handed over while its last check was under way.
                return
            case Healthy():
                self._move(State.CLEARED)
            case Gone(reaped_by):
                self._end(reaped_by, now)
            case Unknown():
                self.restart_clock(now)
            case Leak() if self.state is State.KILLED:
                if dump.written > self.killed_at + self.evidence.remedy.takes:
                    self._fail(now)
            case Leak(evidence):
                if self.state is not State.FAILED or now > self._failed_at + COOL_OFF:
                    self._see(evidence, dump, now)

    def restart_clock(self, now: float) -> None:
        """After a failed read, under a new GCS, or when the breaker is reset."""
        self._clocks, self._had_gaps = [], True
        if self._futile is Hold.NO_RECORDED_DEATH:
            # The raylet may have been cut off, and have missed our notices too.
            self._futile = None
        self._has_outlasted_notices = False
        if self.state is State.PROVEN:
            self._unconfirm(now)

    def block(self, waiting: Sequence[Waiting]) -> None:
        self.blocks = waiting
        self.shown = self.shown and replace(self.shown, blocks=waiting)

    def abandon(self, *, still_there: bool) -> None:
        """Nobody will look at it again: its node has gone, or the reaper has stopped watching."""
        if self.killed_by:
            self._move(State.UNVERIFIED)
        else:
            self._move(State.UNWATCHED if still_there else State.CLEARED)
        self.inherited = {}

    # What the last check does to it

    @contextlib.contextmanager
    def about_to_be_killed(self, reaper: str) -> Iterator[PendingKill]:
        """While the last check lasts, it counts among the kills whose result is still unknown."""
        assert self.shown
        self._about_to_be_killed_by = reaper
        try:
            yield PendingKill(self.shown, reaper, sent=False)
        finally:
            self._about_to_be_killed_by = None

    def spare(self, outcome: Outcome, hold: Hold | None, now: float) -> None:
        self._move(State.PROVEN)
        self.killed_by = None
        self._show(self.evidence, outcome, hold, now)

    def record_kill(self, reaper: str, now: float, sender: Self | None = None) -> Finding:
        assert self.shown
        self._move(State.KILLED)
        self.killed_by, self.killed_at, self.kill_error = reaper, now, None
        self.shares_kill_of = sender
        self.shown = replace(self.shown, evidence=self.evidence)
        return self.shown

    # The transitions themselves

    def _see(self, evidence: Evidence, dump: Dump, now: float) -> None:
        if self._futile:
            evidence = replace(evidence, hold=self._futile)
        self._run_clock(evidence, dump, now)
        self.evidence = evidence
        if dump.written > self.killed_at + RAYS_KILL_TAKES:
            # An earlier leader's kill would have shown by now.
            self.killed_by = None

        if self.predecessor_seen is not None and now - self.predecessor_seen >= evidence.grace:
            self.may_be_overdue = True

        self._first_digest = self._first_digest or dump.digest
        first = self._clocks[0].first_dump.digest if self.shown else self._first_digest
        if evidence.tentative and dump.digest == first:
            return
        if self.is_due(dump, now):
            # The last check comes next, and decides what is shown.
            if not (self.shown or evidence.kind.is_advice):
                self._show(evidence, Outcome.SUSPECT, None, now)
            return
        if self.state in (State.PROVEN, State.FAILED):
            self._unconfirm(now)
        elif self.state is State.SUSPECT and not evidence.kind.is_advice:
            self._show(evidence, Outcome.SUSPECT, None, now)
            # Reads that fail more often than a grace lasts must not hide a leak for ever.
            if self._had_gaps and now - self.first_seen >= evidence.grace:
                self._unconfirm(now)

    def _run_clock(self, evidence: Evidence, dump: Dump, now: float) -> None:
        """There is a clock for each grace that every look since its start has allowed.

        Say a lease is first seen with the grace of 10 s, and the next look asks for 120 s. The one
        clock is stretched to 120 s, from the first sight. If a later look allows 10 s again, a
        second clock starts then. Whichever runs out first ends the grace.
        """
        before = self.evidence
        # Time under other evidence does not count, and nor does time in which the worker was held.
        other = (evidence.kind, evidence.remedy) != (before.kind, before.remedy)
        if other or (before.hold and not evidence.hold):
            self._clocks, self._had_gaps = [], True
        clocks = [clock for clock in self._clocks if clock.grace >= evidence.grace]
        if self._clocks and not clocks:
            clocks = [replace(self._clocks[0], grace=evidence.grace)]
        elif not any(clock.grace == evidence.grace for clock in clocks):
            clocks.append(_Clock(evidence.grace, now, dump))
        self._clocks = clocks

    def _unconfirm(self, now: float) -> None:
        self._move(State.UNCONFIRMED)
        evidence = self.shown.evidence if self.shown else self.evidence
        if not evidence.kind.is_advice:
            self._show(evidence, Outcome.HELD, Hold.UNCONFIRMED, now)

    def _end(self, reaped_by: str | None, now: float) -> None:
        """Safety rule 7: a reap counts once the subject is gone, and only for whoever did it."""
        if reaped_by not in (None, self.killed_by):
            # That reaper counts the resources, along with any that we had freed before.
            self.inherited = {}
            self._move(State.CLEARED)
        elif reaped_by or self.state is State.KILLED:
            assert self.shown
            self._move(State.REAPED)
            self._show(self.shown.evidence, Outcome.REAPED, None, now)
        else:
            self._move(State.UNVERIFIED if self.killed_by else State.CLEARED)

    def _fail(self, now: float) -> None:
        error = (self.shares_kill_of or self).kill_error
        if self.evidence.hold is Hold.OWNER_SILENT and not error:
            # This is no failure, and must not open the breaker: the lease may well be healthy.
            self._has_outlasted_notices = True
            self.spare(Outcome.HELD, Hold.OWNER_SILENT, now)
            return
        self._move(State.FAILED)
        self._clocks, self._failed_at, self.killed_by = [], now, None
        evidence = self.evidence
        if error:
            reason = f"{evidence.reason} The kill did not get through: {error}"
            evidence = replace(evidence, reason=reason)
        elif isinstance(evidence.remedy, SignalProcess):
            self._futile = Hold.SURVIVED_SIGKILL
        elif isinstance(evidence.remedy, PublishDeaths):
            self._futile = Hold.NO_RECORDED_DEATH
        self._show(evidence, Outcome.FAILED, None, now)

    def _move(self, state: State) -> None:
        assert state is self.state or state in TRANSITIONS[self.state], f"{self.state} -> {state}"
        self.state = state

    def _show(self, evidence: Evidence, outcome: Outcome, hold: Hold | None, now: float) -> None:
        rest = self.first_seen, now, self.inherited, self.blocks, self.failover
        shown = Finding(evidence, self._node, outcome, hold, *rest)
        if not self.shown or self.shown.gist != shown.gist:
            self.shown = shown
        elif outcome is Outcome.SUSPECT or evidence.resources != self.shown.evidence.resources:
            # Whoever asks is told the grace and the amounts that apply now.
            self.shown = replace(self.shown, evidence=evidence)
