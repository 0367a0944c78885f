"""One claim, followed from look to look, and the clock that its grace runs on (safety rule 3)."""

from dataclasses import dataclass

from lease_reaper.core.facts import Dump
from lease_reaper.core.findings import Claim, Credit, Finding


@dataclass(frozen=True)
class _Clock:
    grace: float
    started: float
    first_dump: Dump

    def remaining(self, dump: Dump, now: float) -> float | None:
        """Seconds still to wait, or None if it takes a later dump than this one."""
        first = self.first_dump
        # A millisecond of slack, for stamps that have been through floating point.
        if dump.digest == first.digest or dump.written - first.written < self.grace - 0.001:
            return None
        # The stamps come from another machine, whose clock may jump. Ours must agree.
        return max(0, self.started + self.grace - now)


class Case:
    def __init__(self, claim: Claim, now: float) -> None:
        self.claim = claim
        self.opened = now
        # What was last reported.
        self.finding: Finding | None = None
        self.killed: float | None = None
        self.failed: float | None = None
        # The leak has been added to the lost resource-seconds up to here.
        self.charged = now
        # Resources that came straight from a reaped lease, and so were not reclaimed after all.
        self.inherited: Credit = {}
        self._clocks: list[_Clock] = []

    def see(self, claim: Claim, dump: Dump, now: float) -> None:
        # A worker that was held as in use may only have missed one call.
        hold_lifted = self.claim.hold and not claim.hold
        if hold_lifted or (claim.kind, claim.actor_id) != (self.claim.kind, self.claim.actor_id):
            self.restart_clock()
        self.claim = claim
        # A short grace counts only while every look allows it. A long one counts from the first.
        clocks = [clock for clock in self._clocks if clock.grace >= claim.grace]
        if not any(clock.grace == claim.grace for clock in clocks):
            stretched = self._clocks[0] if self._clocks and not clocks else None
            start = (stretched.started, stretched.first_dump) if stretched else (now, dump)
            clocks.append(_Clock(claim.grace, *start))
        self._clocks = clocks

    def restart_clock(self) -> None:
        self._clocks = []

    def remaining(self, dump: Dump, now: float) -> float | None:
        """Seconds until the claim is proven, or None if it takes a later dump than this one."""
        waits = (clock.remaining(dump, now) for clock in self._clocks)
        return min((wait for wait in waits if wait is not None), default=None)

    def is_proven(self, dump: Dump, now: float) -> bool:
        return self.remaining(dump, now) == 0

    def watched_for(self, now: float) -> float:
        return now - self._clocks[0].started if self._clocks else 0
