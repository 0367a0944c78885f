"""Follows one node. Each has its own task, so a dead or frozen node delays no other."""

import asyncio
import logging
from collections.abc import Sequence

from lease_reaper.core.case import Case
from lease_reaper.core.docket import Docket, Inspection
from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.facts import Dump, Gcs, Node
from lease_reaper.core.findings import Hold, Outcome
from lease_reaper.engine import clock
from lease_reaper.engine.events import KillUnverified, NotInspected, Reclaimed
from lease_reaper.engine.ports import Inspector, Look
from lease_reaper.engine.reaper import Reaper
from lease_reaper.engine.session import Session
from lease_reaper.engine.status import NodeStatus

log = logging.getLogger(__name__)


def is_leaking(case: Case) -> bool:
    return case.killed is not None or bool(case.finding and case.finding.outcome.is_leaking)


class NodeWatch:
    """Outlives a GCS, so that a kill is still verified after a failover."""

    def __init__(self, node: Node, reaper: Reaper) -> None:
        self.node = node
        self.docket = Docket()
        self.looked = asyncio.Event()
        self._reaper = reaper
        self._wake = asyncio.Event()
        self._judged = False
        self._error: ReadError | None = None
        self._exposed = False
        self._drained = False

    @property
    def status(self) -> NodeStatus:
        return NodeStatus(self.node, self._judged, self._exposed, self._error)

    @property
    def kills_under_way(self) -> list[Case]:
        return [case for case in self.docket.cases.values() if case.killed is not None]

    def look_again(self) -> None:
        if self.looked.is_set():
            self.looked.clear()
            self._wake.set()

    def wake(self) -> None:
        """Look again, even if a look is under way: it may have begun before the news."""
        self._wake.set()

    async def run(self, session: Session, inspectors: Sequence[Inspector], *, once: bool) -> None:
        """Look until cancelled or, if `once`, until what the first look found is settled."""
        first: set[str] | None = None
        try:
            while True:
                self._wake.clear()
                pause = await self._try_to_look(session, inspectors)
                self.looked.set()
                first = set(self.docket.cases) if first is None else first
                if once and not (self._judged and self._awaits_more(first)):
                    return
                await clock.wait(self._wake, pause)
        finally:
            self.looked.set()

    def lose_sight(self) -> None:
        """Safety rule 3: the next GCS, or the next good read, starts every clock anew."""
        self.docket.restart_clocks()
        self._judged = self._drained = False

    def close(self) -> None:
        """The node is gone, or the reaper is stopping."""
        for case in list(self.docket.cases.values()):
            if case.killed is not None and case.finding:
                self._reaper.emit(KillUnverified(case.finding))
            elif not self._reaper.stopping:
                self._reaper.clear(self.docket.dismiss(case))
        if self.docket.freed:
            self._reaper.emit(Reclaimed(self.docket.freed))
            self.docket.freed = {}

    async def _try_to_look(self, session: Session, inspectors: Sequence[Inspector]) -> float | None:
        """How long until the next look, or None to wait for the sweep."""
        try:
            dump = await self._look(session, inspectors)
        except GcsError:
            raise
        except ReadError as error:
            self._fail(error)
        except Exception as bug:
            log.exception("Could not inspect node %s", self.node.id)
            self._fail(ReadError(Cause.INTERNAL, f"{bug!r}. Please report this as a bug."))
        else:
            return self._pause(session, dump)
        return session.ray.gcs.dump_period

    async def _look(self, session: Session, inspectors: Sequence[Inspector]) -> Dump:
        async with session.lane():
            look = self._frame(session, await session.ray.dump(self.node))
            inspection = Inspection()
            for inspector in inspectors:
                inspection += await inspector.inspect(look)
        self._review(inspection, look.dump)

        for case in list(self.docket.cases.values()):
            if case.killed is None and case.failed is None:
                finder = next(each for each in inspectors if case.claim.kind in each.kinds)
                await self._reaper.settle(case, self.docket, look, finder, session)
            if is_leaking(case):
                self._charge(case)

        self._judged, dump = True, look.dump
        if dump.may_omit_leases(session.ray.gcs):
            self._complain(_too_many_workers(session.ray.gcs))
            return dump
        if dump.written > session.started and not (dump.queued or self._leases_in_doubt):
            self._drained, self._exposed = True, False
        self._error = None
        return dump

    def _frame(self, session: Session, dump: Dump) -> Look:
        """Check that a dump may be judged (safety rule 2), and add what is known of the node."""
        if dump.node_id != self.node.id:
            raise ReadError(
                Cause.WRONG_NODE,
                f"Its dump is that of node {dump.node_id}. Give each raylet its own --temp-dir.",
            )
        now = clock.now()
        if now - dump.written > oldest_dump(session.ray.gcs.dump_period):
            raise ReadError(
                Cause.OUTDATED,
                f"Its dump is {now - dump.written:.0f} s old. Check that the raylet is running.",
            )
        outlived = session.outlived_a_gcs(self.node) or dump.gcs_restarts > 0
        self._exposed = outlived and not self._drained
        graces = session.tuning.graces
        long = max(graces.stale_lease, graces.unresponsive_worker)
        settled = (
            subject
            for subject, case in self.docket.cases.items()
            if case.failed is not None or case.watched_for(now) > long
        )
        killed = {case.claim.subject: case.claim for case in self.kills_under_way}
        suspects = (
            subject
            for subject, case in self.docket.cases.items()
            if case.finding and case.finding.outcome is Outcome.SUSPECT
        )
        return Look(self.node, dump, self._exposed, frozenset(settled), killed, frozenset(suspects))

    def _review(self, inspection: Inspection, dump: Dump) -> None:
        review = self.docket.review(inspection, dump, clock.now())
        for case in review.cleared:
            self._reaper.clear(case)
        for case in review.reaped:
            self._reaper.verified(case, self.node, freed=True)
        for case in review.failed:
            self._reaper.verified(case, self.node, freed=False)
        if review.reclaimed:
            self._reaper.emit(Reclaimed(review.reclaimed))

    def _charge(self, case: Case) -> None:
        """Add a proven leak to the lost time, from when it was first seen until its kill."""
        until = case.killed or clock.now()
        for name, amount in case.claim.resources.items():
            lost = amount * max(0, until - case.charged)
            self._reaper.tally.leaked_seconds[case.claim.kind, name] += lost
        case.charged = until

    def _fail(self, error: ReadError) -> None:
        self.lose_sight()
        self._complain(error)

    def _complain(self, error: ReadError) -> None:
        self._reaper.tally.errors[error.cause] += 1
        if not self._error or self._error.cause is not error.cause:
            self._reaper.emit(NotInspected(self.node, error))
        self._error = error.bare()

    @property
    def _leases_in_doubt(self) -> bool:
        return any(not case.claim.kind.is_advice for case in self.docket.cases.values())

    def _pause(self, session: Session, dump: Dump) -> float | None:
        if session.tuning.look_interval:
            return session.tuning.look_interval
        cases = self.docket.cases.values()
        open_cases = any(not c.finding or c.finding.outcome is not Outcome.ADVICE for c in cases)
        if not (self._exposed or open_cases or self.docket.freed):
            return None
        now, period = clock.now(), session.ray.gcs.dump_period
        # `Last-Modified` is cut to whole seconds, so the next dump may be due a second later.
        next_dump = max(dump.written + period + 1 - now, min(1, period / 2))
        return min([next_dump, *filter(None, (case.remaining(dump, now) for case in cases))])

    def _awaits_more(self, first: set[str]) -> bool:
        """A busy node always has a new suspect. A scan waits only for the first and their heirs."""
        for subject, case in self.docket.cases.items():
            assert case.finding
            undecided = case.finding.outcome is Outcome.SUSPECT
            if case.killed is not None or case.finding.hold is Hold.BUDGET_SPENT:
                first.update(self.docket.cases)
                return True
            if undecided and (subject in first or case.inherited):
                return True
        return bool(self.docket.freed)


def _too_many_workers(gcs: Gcs) -> ReadError:
    return ReadError(
        Cause.PARTIAL,
        f"It has over {gcs.listed_workers} workers, so its dump may leave out some leases. "
        "Raise worker_max_resource_analysis_iteration in the head's --system-config.",
    )


def oldest_dump(period: float) -> float:
    """A raylet that has missed a whole dump is frozen, dead or too busy to be judged."""
    return 2 * period + 3
