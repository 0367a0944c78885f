"""This is the only place that kills, for the CLI, the operator and the sidecar alike.

`Reaper.reap` is called for a finding whose grace is over. It reads everything again, decides, and
sends the kill. An audit takes the same path, and differs only in the decision (safety rule 1).
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from lease_reaper.checks.check import Check
from lease_reaper.model.errors import KillRefused
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Evidence, Hold, Kind, Outcome, PendingKill
from lease_reaper.model.limits import Breaker, Budget
from lease_reaper.model.policy import Mode, Policy, PolicySource
from lease_reaper.model.remedies import (
    KillWorker,
    NoRemedy,
    PublishDeaths,
    ReleaseBundles,
    ReleaseLease,
    SignalProcess,
)
from lease_reaper.model.tracked_finding import TrackedFinding
from lease_reaper.model.tuning import Tuning
from lease_reaper.model.verdicts import Gone, Leak
from lease_reaper.processes.signals import terminate
from lease_reaper.processes.table import Process
from lease_reaper.raycluster.death_cause import death_cause
from lease_reaper.raycluster.kill import (
    drop_worker,
    kill_worker,
    publish_deaths,
    release_bundles,
    resubscribe,
)
from lease_reaper.reads.look import Look
from lease_reaper.reads.ports import DROP_WORKER_CALL
from lease_reaper.runtime import clock
from lease_reaper.scanner import events

# Stores a kill that is about to be sent, so that it outlives a crash. Says whether it was stored.
Journal = Callable[[PendingKill], Awaitable[bool]]


@dataclass(frozen=True)
class Kill:
    """The decision to carry out a finding's remedy."""


@dataclass(frozen=True)
class Spare:
    """The decision to leave a proven finding alone, and what to report instead."""

    outcome: Outcome
    hold: Hold | None = None


def decide(
    evidence: Evidence, policy: Policy, *, draining: bool, brake: Hold | None
) -> Kill | Spare:
    """The mode comes after all that the evidence decides, so an audit shows what enforce would do.

    `brake` is the reaper's own reason not to kill just now.
    """
    if evidence.kind.is_advice:
        return Spare(Outcome.ADVICE)
    if draining:
        return Spare(Outcome.HELD, Hold.NODE_DRAINING)
    if evidence.hold:
        return Spare(Outcome.HELD, evidence.hold)
    if not policy.reaps(evidence.kind):
        return Spare(Outcome.HELD, Hold.NOT_ENABLED)
    if policy.mode is not Mode.ENFORCE:
        return Spare(Outcome.WOULD_REAP)
    if evidence.kind in policy.delegated:
        return Spare(Outcome.HELD, Hold.HANDED_OVER)
    if hold := policy.hold or brake:
        return Spare(Outcome.HELD, hold)
    return Kill()


class Reaper:
    """Acts on the findings of one cluster, within its policy, its budget and its breaker."""

    def __init__(
        self, source: PolicySource, tuning: Tuning, emit: events.Listener, journal: Journal | None
    ) -> None:
        # Ray's record of each death names it. No two reapers have the same.
        self.name = f"{socket.gethostname()[:63]}/{secrets.token_hex(4)}"
        self.source = source
        self.breaker = Breaker(tuning.breaker_threshold)
        self.stopping = False
        self._budget = Budget(tuning.reaps_per_minute)
        self._emit = emit
        self._journal = journal

    async def reap(self, finding: TrackedFinding, check: Check, look: Look) -> None:
        """Make the last check (safety rule 5). If a read raises ReadError, nothing is killed."""
        subject, remedy = finding.evidence.subject, finding.evidence.remedy
        draining = look.node.draining or look.dump.draining

        # 1. What would be decided if nothing has changed? A policy that could not be read last
        #    time may turn out to allow the kill.
        expected = self._decide(finding, draining=draining)
        may_kill = isinstance(expected, Kill) or expected.hold is Hold.POLICY_UNKNOWN
        # To spare advice, or a leak that has passed this check before, takes no more reads.
        if isinstance(expected, Spare) and not (finding.needs_proof or may_kill):
            finding.spare(expected.outcome, expected.hold, clock.now())
            return

        async with contextlib.AsyncExitStack() as stack:
            # 2. The operator writes the kill down first, so that a crash cannot lose it.
            recorded = self._journal is None
            if self._journal and may_kill:
                pending = stack.enter_context(finding.about_to_be_killed(self.name))
                recorded = await self._journal(pending)

            # 3. The policy and the node are read again: a watch may lag, and a node may drain.
            await self.source.refresh()
            node = (await look.session.nodes.fresh()).get(look.node.id)
            draining = draining or node is None or node.draining

            # 4. A Look remembers its reads, so a new one is made. It takes over the dump, and no
            #    later answer. Whatever the kill itself needs is fetched now, and not at the end.
            look = Look(
                look.session,
                look.node,
                look.dump,
                exposed=look.exposed,
                delegated=self.source.policy.delegated,
                findings=look.findings,
                shown=look.shown,
                censuses=look.censuses,
                is_last_check=True,
            )
            if await check.is_delegated(look, subject):
                # This is a sidecar, and the operator has just taken the node back.
                return
            if isinstance(remedy, KillWorker | ReleaseLease):
                row = await look.worker_row(remedy.worker_id)
                worker = await stack.enter_async_context(look.ray.worker(look.node, row))
                supported = await look.ray.supports_kill_local_actor(look.node)
                raylet = look.ray.raylet(look.node) if supported else None
                can_drop = raylet and await raylet.first_offered(DROP_WORKER_CALL)

            # 5. The proof is made again: the worker, then the GCS, then the worker once more, in
            #    case it was put to use while the GCS was being read.
            before = after = None
            is_ghost = finding.evidence.kind is Kind.GHOST_LEASE
            if isinstance(remedy, KillWorker | ReleaseLease) and not (is_ghost or row.dead):
                before = await look.worker_stats(subject)
                verdict = await check.judge(look, subject)
                after = await worker.get_stats()
            else:
                verdict = await check.judge(look, subject)

            # 6. From here until the kill is sent no other task runs, so the policy cannot change.
            now = clock.now()
            if not (isinstance(verdict, Leak | Gone) and _same(before, after)):
                # It may be healthy, or have missed one call. The next look, by every check, tells.
                finding.restart_clock(now)
                return
            # Evidence of another remedy or a longer grace makes the finding wait again.
            finding.observe(verdict, look.dump, now)
            if not finding.is_due(look.dump, now):
                return
            evidence = finding.evidence
            decision = self._decide(finding, draining=draining, recorded=recorded)
            if isinstance(decision, Spare):
                finding.spare(decision.outcome, decision.hold, now)
                return

            # 7. The kill is sent once. A later look shows what has come of it (safety rule 7).
            self._budget.spend(now)
            killed = finding.record_kill(self.name, now)
            self._emit(events.KillSent(killed))
            try:
                match evidence.remedy:
                    case ReleaseLease() as remedy if raylet and can_drop:
                        finding.kill_error = await drop_worker(raylet, remedy)
                    case KillWorker() | ReleaseLease() as remedy:
                        finding.kill_error = await kill_worker(
                            raylet=raylet,
                            worker=worker,
                            worker_id=remedy.worker_id,
                            actor_id=remedy.actor_id,
                            cause=death_cause(self.name, evidence.kind, evidence.reason),
                        )
                    case PublishDeaths() as remedy:
                        finding.kill_error = await _publish(look, remedy)
                    case ReleaseBundles() as remedy:
                        holder = look.ray.raylet(look.node)
                        finding.kill_error = await release_bundles(holder, remedy)
                    case SignalProcess(pid, start):
                        terminate(Process(pid, start))
                    case NoRemedy():
                        raise KillRefused(f"{evidence.kind} has no remedy. Please report this.")
            except KillRefused as refusal:
                finding.kill_error = str(refusal)
                self._emit(events.KillRefused(killed, str(refusal)))
            except asyncio.CancelledError:
                # As when the GCS goes away. A call that may not have arrived is worth another try.
                finding.kill_error = "The call was interrupted."
                raise

    def _decide(
        self, finding: TrackedFinding, *, draining: bool, recorded: bool = True
    ) -> Kill | Spare:
        brake = None
        if self.stopping:
            brake = Hold.SHUTTING_DOWN
        elif self.breaker.is_open:
            brake = Hold.BREAKER_OPEN
        elif self._budget.is_spent(clock.now()):
            brake = Hold.BUDGET_SPENT
        elif not recorded:
            brake = Hold.NOT_RECORDED
        evidence, policy = finding.evidence, self.source.policy
        if finding.has_waited_for_a_silent_owner(clock.now()):
            # The notices are true, so they cannot end a lease whose owner is alive. If they are
            # not sent, the finding stays held: nobody may be told that it is a proven leak.
            unheld = decide(replace(evidence, hold=None), policy, draining=draining, brake=brake)
            if isinstance(unheld, Kill):
                return unheld
        return decide(evidence, policy, draining=draining, brake=brake)


async def _publish(look: Look, remedy: PublishDeaths) -> str | None:
    """The notices go out even if this raylet cannot be told, since others may be cured by them."""
    error = await resubscribe(look.ray.raylet(look.node)) if remedy.resubscribe else None
    return await publish_deaths(look.ray.gcs_rpc, remedy) or error


def _same(before: WorkerStats | None, after: WorkerStats | None) -> bool:
    """A zombie may go on counting tasks. Any other change means that the worker is in use."""
    if before and after and before.actor_id:
        return before.actor_id == after.actor_id
    return before == after
