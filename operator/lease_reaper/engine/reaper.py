"""The one place that approves a kill."""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.core.case import Case
from lease_reaper.core.docket import Docket
from lease_reaper.core.facts import Node
from lease_reaper.core.findings import Claim, Finding, Hold, Outcome
from lease_reaper.core.limits import Breaker, Budget
from lease_reaper.core.policy import decide
from lease_reaper.engine import clock
from lease_reaper.engine.events import (
    BreakerOpened,
    Event,
    FindingChanged,
    FindingCleared,
    KillSent,
    Listener,
)
from lease_reaper.engine.ports import Inspector, Look, Warden
from lease_reaper.engine.session import Session
from lease_reaper.engine.status import Tally
from lease_reaper.engine.tuning import Tuning


class Reaper:
    """Settles the cases of one cluster, within its policy, budget and breaker."""

    def __init__(
        self, warden: Warden, tuning: Tuning, tally: Tally, listeners: Sequence[Listener]
    ) -> None:
        self.warden = warden
        self.tally = tally
        self.breaker = Breaker(tuning.breaker_threshold)
        self.stopping = False
        self._budget = Budget(tuning.reaps_per_minute)
        self._listeners = [self.tally.record, *listeners]

    async def settle(
        self, case: Case, docket: Docket, look: Look, inspector: Inspector, session: Session
    ) -> None:
        if not case.is_proven(look.dump, clock.now()):
            self.report(case, look.node, Outcome.SUSPECT)
            return
        claim = _spared_if(look.dump.draining or look.node.draining, case.claim)
        verdict = self._decide(claim)
        confirmed = case.finding is not None and case.finding.outcome is not Outcome.SUSPECT
        ask_again = verdict == (Outcome.HELD, Hold.POLICY_UNKNOWN)
        if verdict and not ask_again and (confirmed or claim.kind.is_advice):
            self.report(case, look.node, *verdict)
            return

        # An audit comes this way too, once for each finding (safety rule 1).
        await self.warden.refresh()
        node = (await session.nodes.fresh()).get(look.node.id)
        leaving = node is None or node.draining or look.dump.draining

        def approve(fresh: Claim | None) -> bool:
            # Not a coroutine: nothing can change between these checks and the kill.
            if fresh is None:
                self.clear(docket.dismiss(case))
                return False
            case.see(fresh, look.dump, clock.now())
            if not case.is_proven(look.dump, clock.now()):
                self.report(case, look.node, Outcome.SUSPECT)
                return False
            if verdict := self._decide(_spared_if(leaving, fresh)):
                self.report(case, look.node, *verdict)
                return False
            case.killed = clock.now()
            self._budget.spend(case.killed)
            assert case.finding
            self.emit(KillSent(replace(case.finding, claim=fresh)))
            return True

        await inspector.reap(look, claim, approve)

    def verified(self, case: Case, node: Node, *, freed: bool) -> None:
        was_open = self.breaker.is_open
        self.breaker.record(freed=freed)
        if freed and case.killed is not None:
            self.tally.time_to_reclaim.observe(case.killed - case.opened)
        self.report(case, node, Outcome.REAPED if freed else Outcome.FAILED)
        if self.breaker.is_open and not was_open:
            self.emit(BreakerOpened())

    def report(self, case: Case, node: Node, outcome: Outcome, hold: Hold | None = None) -> None:
        last, kind = case.finding, case.claim.kind
        if last and (last.claim.kind, last.outcome, last.hold) == (kind, outcome, hold):
            if outcome is Outcome.SUSPECT and last.claim.grace != case.claim.grace:
                # No news for the log, but whoever asks is told the wait that applies now.
                case.finding = replace(last, claim=case.claim)
            return
        times = case.opened, clock.now()
        case.finding = Finding(case.claim, node, outcome, hold, *times, case.inherited)
        if is_shown(case.finding):
            self.emit(FindingChanged(case.finding, last.outcome if last else None))

    def clear(self, case: Case) -> None:
        if case.finding and is_shown(case.finding):
            self.emit(FindingCleared(case.finding))

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _decide(self, claim: Claim) -> tuple[Outcome, Hold | None] | None:
        brake = None
        if self.stopping:
            brake = Hold.SHUTTING_DOWN
        elif self.breaker.is_open:
            brake = Hold.BREAKER_OPEN
        elif self._budget.is_spent(clock.now()):
            brake = Hold.BUDGET_SPENT
        return decide(claim, self.warden.policy, brake)


def is_shown(finding: Finding) -> bool:
    """Advice is not given on one look, and accuses nobody meanwhile."""
    return not (finding.claim.kind.is_advice and finding.outcome is Outcome.SUSPECT)


def _spared_if(leaving: bool, claim: Claim) -> Claim:
    """Safety rule 6."""
    return replace(claim, hold=Hold.NODE_DRAINING) if leaving else claim
