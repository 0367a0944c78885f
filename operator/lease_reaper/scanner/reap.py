"""The only code that sends a kill, for the commands, the operator and the sidecar alike.

`Reaper.reap` is called for a finding whose grace period is over. It checks the finding once more,
asks `decide`, and sends the remedy. An audit takes the same path, and differs only in what `decide`
answers (safety rule 1).
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.errors import KillRefused
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy, PolicySource
from lease_reaper.model.tuning import Tuning
from lease_reaper.raycluster.death_cause import death_cause
from lease_reaper.reads.ports import RayControl
from lease_reaper.remedies.remedy import NoRemedy
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.scanner.limits import Breaker, Budget
from lease_reaper.scanner.tracker import TrackedFinding

# Records a kill before it is sent, so that a crash cannot lose it. Returns whether that worked.
Journal = Callable[[PendingKill], Awaitable[bool]]


@dataclass(frozen=True)
class Kill:
    """The decision to send a finding's remedy."""


@dataclass(frozen=True)
class Spare:
    """The decision to leave a proven finding alone, and what to report instead."""

    outcome: Outcome
    hold: Hold | None = None


def decide(
    kind: Kind, evidence: Evidence, policy: Policy, *, draining: bool, limit: Hold | None
) -> Kill | Spare:
    """Whether to kill a proven finding. `limit` is the reaper's own reason not to kill just now.

    The mode is tested after the evidence, so that an audit shows exactly what `enforce` would do.
    """
    if kind.is_advice:
        return Spare(Outcome.ADVICE)
    if draining:
        return Spare(Outcome.HELD, Hold.NODE_DRAINING)
    if evidence.hold:
        return Spare(Outcome.HELD, evidence.hold)
    if isinstance(evidence.remedy, NoRemedy):
        return Spare(Outcome.HELD, Hold.NO_REMEDY)
    if not kind.is_enabled(policy):
        return Spare(Outcome.HELD, Hold.NOT_ENABLED)
    if policy.mode is not Mode.ENFORCE:
        return Spare(Outcome.WOULD_REAP)
    if kind.name in policy.delegated:
        return Spare(Outcome.HELD, Hold.HANDED_OVER)
    if hold := policy.hold or limit:
        return Spare(Outcome.HELD, hold)
    return Kill()


class Reaper:
    """Acts on the findings of one cluster, within its policy, its budget and its breaker."""

    def __init__(
        self, source: PolicySource, tuning: Tuning, emit: events.Listener, journal: Journal | None
    ) -> None:
        # Ray's record of each death gets this name. No two reapers have the same name.
        self.name = f"{socket.gethostname()[:63]}/{secrets.token_hex(4)}"
        self.source = source
        self.breaker = Breaker(tuning.breaker_threshold)
        self.stopping = False
        self._budget = Budget(tuning.reaps_per_minute)
        self._emit = emit
        self._journal = journal

    async def reap(self, finding: TrackedFinding, snapshot: NodeSnapshot, ray: RayControl) -> None:
        """Check a finding once more, then send its remedy unless something forbids it (rule 5).

        If a read raises `ReadError`, nothing is killed.
        """
        draining = snapshot.node.draining or snapshot.dump.draining
        expected = self._decide(finding, draining=draining)
        # A policy that could not be read last time may turn out to allow the kill.
        may_kill = isinstance(expected, Kill) or expected.hold is Hold.POLICY_UNKNOWN
        if isinstance(expected, Spare) and not (may_kill or finding.needs_last_check):
            finding.spare(expected.outcome, expected.hold, clock.now())
            return

        async with self._recording(finding, may_kill=may_kill) as is_recorded:
            await self.source.refresh()
            node = (await snapshot.session.nodes.fresh()).get(snapshot.node.id)
            draining = draining or node is None or node.draining
            snapshot, remedy = snapshot.for_the_last_check(), finding.evidence.remedy

            # Connect first, because nothing may wait between the last check and the kill.
            async with remedy.prepare(ray, snapshot) as connection:
                verdict = await finding.judge_again(snapshot)
                is_unchanged = await remedy.is_target_unchanged(connection)

                # No other task runs from here until the kill is sent, so no policy can change.
                now = clock.now()
                if not finding.passes_last_check(verdict, is_unchanged, snapshot.dump, now):
                    return
                match self._decide(finding, draining=draining, is_recorded=is_recorded):
                    case Spare(outcome, hold):
                        finding.spare(outcome, hold, now)
                    case Kill():
                        await self._send(finding, connection)

    @contextlib.asynccontextmanager
    async def _recording(self, finding: TrackedFinding, *, may_kill: bool) -> AsyncIterator[bool]:
        """Write a possible kill to the journal first. Yields whether a kill may be sent."""
        if self._journal is None:
            yield True
        elif may_kill:
            with finding.about_to_be_killed(self.name) as pending:
                yield await self._journal(pending)
        else:
            yield False

    def _decide(
        self, finding: TrackedFinding, *, draining: bool, is_recorded: bool = True
    ) -> Kill | Spare:
        limit = self._limit() or (None if is_recorded else Hold.NOT_RECORDED)
        kind, evidence, policy = finding.kind, finding.evidence, self.source.policy
        if finding.has_outlasted_its_hold(clock.now()):
            # Only a remedy that can do no harm gets here: see `Remedy.is_harmless_despite`. If it
            # is not sent, the hold stays, because the leak is not proven.
            unheld = replace(evidence, hold=None)
            if decide(kind, unheld, policy, draining=draining, limit=limit) == Kill():
                return Kill()
        return decide(kind, evidence, policy, draining=draining, limit=limit)

    def _limit(self) -> Hold | None:
        if self.stopping:
            return Hold.SHUTTING_DOWN
        if self.breaker.is_open:
            return Hold.BREAKER_OPEN
        return Hold.BUDGET_SPENT if self._budget.is_spent(clock.now()) else None

    async def _send(self, finding: TrackedFinding, connection: object) -> None:
        """Send the remedy of the last check, once. A later snapshot shows the result (rule 7)."""
        evidence, now = finding.evidence, clock.now()
        self._budget.spend(now)
        killed = finding.record_kill(self.name, now)
        self._emit(events.KillSent(killed))
        cause = death_cause(self.name, finding.kind.name, evidence.reason)
        try:
            finding.kill_error = await evidence.remedy.send(connection, cause)
        except KillRefused as refusal:
            finding.kill_error = str(refusal)
            self._emit(events.KillRefused(killed, str(refusal)))
        except asyncio.CancelledError:
            # The GCS may have gone away. With an error on record, the leak may be proven again.
            finding.kill_error = "The call was interrupted."
            raise
