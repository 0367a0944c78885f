"""Checks one node: takes a snapshot, has the kinds judge it, and acts on their verdicts.

A stale lease passes through `check` like this. `raycluster/dump.py` parses it from the raylet's
dump, and `kinds/stale_lease.py` gives it the verdict `Leak`. That opens a finding, which waits out
its grace period over several checks in `tracker.py`. Then `reap.py` takes over.

Advice takes the same steps in `advise`. It runs apart from the leaks, so that it cannot delay a
reap. `schedule.py` decides when to call the two methods.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from lease_reaper.account.node import DumpAccount
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unlisted_workers import UnlistedHistory
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Leak, Unknown
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import GcsError, ReadError, internal
from lease_reaper.model.facts import Node
from lease_reaper.model.names import ClusterNames
from lease_reaper.reads.ports import RayControl
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.context import failover_behind, find_blocked_work
from lease_reaper.scanner.coverage import Coverage, FailedReads
from lease_reaper.scanner.finding_jobs import JobFinder
from lease_reaper.scanner.judging import Judgement, judge_node, verify_kills
from lease_reaper.scanner.open_findings import OpenFindings
from lease_reaper.scanner.reap import Reaper
from lease_reaper.scanner.status import NodeStatus, Tally
from lease_reaper.scanner.tracker import State, TrackedFinding
from lease_reaper.scanner.wrong_kills import WrongKillCheck

log = logging.getLogger(__name__)


class NodeScanner:
    """Checks one node, and keeps its findings.

    It outlives a GCS, so that a leak stays reported, and a kill is verified, after a failover.
    """

    def __init__(
        self,
        node: Node,
        kinds: Sequence[Kind],
        reaper: Reaper,
        tally: Tally,
        names: Callable[[], ClusterNames],
    ) -> None:
        self.node = node
        self.findings = OpenFindings(tally)
        self.jobs = JobFinder()
        self.coverage = Coverage(tally, self.findings, reaper.source)
        # The time from one dump to the next, once a dump has been read.
        self.dump_period: float | None = None
        # The node has outlived a GCS, and may still have that GCS's requests in its queue. Only
        # there is a stale lease likely enough to get the short grace period.
        self.exposed = False
        self._kinds = kinds
        self._reaper = reaper
        self._tally = tally
        self._names = names
        self._wrong_kills = WrongKillCheck()
        self._unlisted_history = UnlistedHistory()
        self._account: DumpAccount | None = None
        # The GCS under which the raylet's queue was last seen empty, and its count of failovers.
        self._queue_emptied_under: object = None
        self._restarts_when_empty: int | None = None
        # The GCS under which the running tasks' owners were checked, if no outage has followed.
        self._owners_checked_under: object = None
        # How many leaks a sidecar has taken over: so far, and before the last successful check.
        self._handed_over = self._handed_over_when_checked = 0

    async def check(self, session: Session, ray: RayControl) -> NodeSnapshot | None:
        """Look for leaks, and reap those that are due. Returns None if the node cannot be read."""
        failures, handed_over = FailedReads(), self._handed_over
        try:
            async with session.lanes.take():
                dump = await session.current_dump(self.node)
                delegated = self._reaper.source.policy.delegated
                after_outage = self.coverage.has_a_gap(delegated) or self._has_lost_track
                snapshot = self._take_snapshot(session, dump, after_outage=after_outage)
                kinds = self._kinds_to_run(delegated, advice=False)
                judgements = await verify_kills(snapshot, self.findings)
                judgements |= await judge_node(snapshot, kinds, self.findings, failures)
            self.coverage.leave_to_operator(delegated)
            self._hand_over_to_operator(delegated, advice=False)
            self._observe(judgements, snapshot, failures)
            self.findings.ended.forget_after(dump)
            await self._check_for_wrong_kills(snapshot, failures)
            self.findings.count_reclaimed(dump, has_failed_reads=bool(failures.errors))
            await self._act(snapshot, ray, failures, advice=False)
        except GcsError:
            # The GCS is lost, which affects every node. `cluster.py` connects again.
            raise
        except ReadError as error:
            self.coverage.record_failure(self.node, error.without_traceback())
            return None
        except Exception as bug:
            log.exception("Could not inspect node %s", self.node.id)
            self.coverage.record_failure(self.node, internal(bug))
            return None

        found_a_leak = any(isinstance(each.verdict, Leak) for each in judgements.values())
        self.coverage.record(snapshot, delegated, failures, found_a_leak=found_a_leak)
        self._notice_an_empty_queue(snapshot)
        leaks = {key: x for key, x in self.findings.known_leaks().items() if x.is_reported}
        self._account = DumpAccount(dump, snapshot.unlisted_workers_if_read, leaks)
        if not failures.errors:
            self._owners_checked_under = _which_gcs(session, dump)
            self._handed_over_when_checked = handed_over
        return snapshot

    async def advise(self, snapshot: NodeSnapshot, ray: RayControl) -> None:
        """Look for advice, and for the work that each finding blocks."""
        failures, delegated = FailedReads(), self._reaper.source.policy.delegated
        try:
            kinds = self._kinds_to_run(delegated, advice=True)
            judgements = await judge_node(snapshot, kinds, self.findings, failures)
            self._hand_over_to_operator(delegated, advice=True)
            self._observe(judgements, snapshot, failures)
            try:
                for finding in list(self.findings.open.values()):
                    await find_blocked_work(finding, snapshot)
                    self.jobs.name_blocked_work(finding)
            except ReadError as error:
                failures.add(error)
            await self._act(snapshot, ray, failures, advice=True)
        except Exception as bug:
            log.exception("Could not give advice on node %s", self.node.id)
            failures.add(internal(bug))
        self.coverage.advice_error = next(iter(failures.errors), None)

    def hand_over_to_sidecar(self, finding: TrackedFinding) -> None:
        """The sidecar may not cure the leak, so the node is not clean until it is checked again."""
        self.findings.hand_over(finding)
        self._handed_over += 1

    @property
    def status(self) -> NodeStatus:
        status = self.coverage.status(self.node, self._account, exposed=self.exposed)
        return replace(status, undecided=True) if self._has_lost_track else status

    @property
    def _has_lost_track(self) -> bool:
        return self._handed_over != self._handed_over_when_checked

    def _kinds_to_run(self, delegated: frozenset[str], *, advice: bool) -> list[Kind]:
        return [x for x in self._kinds if x.is_advice == advice and x.name not in delegated]

    def _hand_over_to_operator(self, delegated: frozenset[str], *, advice: bool) -> None:
        """A sidecar drops the findings of kinds that it no longer runs, except after a kill."""
        for finding in self.findings.of(advice=advice):
            if finding.kind.name in delegated and finding.state is not State.KILLED:
                self.findings.hand_over(finding)

    def _take_snapshot(self, session: Session, dump: Dump, *, after_outage: bool) -> NodeSnapshot:
        self.dump_period = dump.period
        has_outlived_a_gcs = session.outlived_a_gcs(self.node) or dump.gcs_restarts > 0
        gcs = _which_gcs(session, dump)
        self.exposed = has_outlived_a_gcs and self._queue_emptied_under != gcs
        if after_outage:
            self._owners_checked_under = None
        if after_outage or not dump.unlisted_workers:
            self._unlisted_history = UnlistedHistory()

        may_have_missed_deaths = has_outlived_a_gcs and self._owners_checked_under != gcs
        is_first_of_scan = self.coverage.is_full_check_due(session, after_outage=after_outage)
        is_full = (
            may_have_missed_deaths
            # A large cluster's nodes take turns, but an exposed node has its turn in every scan.
            or (is_first_of_scan and (self.exposed or session.is_turn_of(self.node)))
            # A queue that has just emptied may have granted the request of a dead owner.
            or (self.exposed and not dump.queued)
            # A lease that the last dump left out may be listed in this one.
            or self.findings.has_an_unlisted_leak
        )
        return NodeSnapshot(
            session,
            self.node,
            dump,
            exposed=self.exposed,
            is_full=is_full,
            may_have_missed_deaths=may_have_missed_deaths,
            follows_an_outage=after_outage,
            history=self._unlisted_history,
            known_leaks=self.findings.known_leaks(),
        )

    def _observe(
        self, judgements: Mapping[str, Judgement], snapshot: NodeSnapshot, failures: FailedReads
    ) -> None:
        """Give each open finding its verdict, and then open a finding for each new leak."""
        now, new = clock.now(), dict(judgements)
        for subject, (_, verdict) in judgements.items():
            if isinstance(verdict, Unknown):
                failures.add(verdict.why, of_a_finding=subject in self.findings.open)
        for finding in [each for each in self.findings.open.values() if each.subject in new]:
            finding.name(self._names(), finding.job)
            finding.observe(*new.pop(finding.subject), snapshot.dump, now)
            self.findings.publish(finding)
        for subject, (kind, verdict) in new.items():
            if isinstance(verdict, Leak):
                finding = self.findings.add(kind, subject, verdict.evidence, self.node)
                finding.name(self._names(), None)
                was_empty = self._restarts_when_empty == snapshot.dump.gcs_restarts - 1
                finding.failover = failover_behind(kind, snapshot, queue_was_empty_before=was_empty)
                finding.may_be_overdue |= snapshot.follows_an_outage
                finding.observe(kind, verdict, snapshot.dump, now)
                self.findings.publish(finding)

    async def _act(
        self, snapshot: NodeSnapshot, ray: RayControl, failures: FailedReads, *, advice: bool
    ) -> None:
        """Take each finding whose grace period is over to the reaper."""
        # The last check of a silent worker is slow. Findings that miss this wait for a newer dump.
        deadline = clock.now() + snapshot.dump.period
        for finding in self.findings.of(advice=advice):
            is_due = finding.is_due(snapshot.dump, clock.now())
            if is_due and clock.now() > deadline:
                finding.may_be_overdue = True
            elif is_due:
                try:
                    await self._reaper.reap(finding, snapshot, ray)
                except ReadError as error:
                    finding.restart_grace(clock.now())
                    failures.add(error, of_a_finding=True)
                if finding.state is State.KILLED and finding.reported:
                    self._wrong_kills.watch(finding.reported)
            self.findings.publish(finding)

    async def _check_for_wrong_kills(self, snapshot: NodeSnapshot, failures: FailedReads) -> None:
        """Safety rule 8. This runs before the check's own kills, so that it can stop them."""
        try:
            async for wrong_kill in self._wrong_kills.find(snapshot, self.findings):
                self._reaper.breaker.is_open = True
                self._tally.emit(events.BreakerOpened(wrong_kill))
        except ReadError as error:
            failures.add(error)

    def _notice_an_empty_queue(self, snapshot: NodeSnapshot) -> None:
        """With no queued request and no suspect, nothing from a dead GCS is left on the node."""
        dump, session = snapshot.dump, snapshot.session
        bound = session.known_actors.bound
        # A failed read can hide a stale lease only if some lease has no known actor.
        may_hide_one = dump.unlisted_workers or any(x.subject not in bound for x in dump.leases)
        has_suspects = any(x.subject not in bound for x in self.findings.of(advice=False))
        is_clear = not (dump.queued or has_suspects or (self.coverage.error and may_hide_one))
        if is_clear and dump.written > session.started:
            self._queue_emptied_under, self.exposed = _which_gcs(session, dump), False
            self._restarts_when_empty = dump.gcs_restarts


def _which_gcs(session: Session, dump: Dump) -> object:
    """A value that changes with each failover, whichever of its parts shows the failover first."""
    gcs = session.ray.gcs
    return gcs.cluster_id, gcs.pid, session.head and session.head.id, dump.gcs_restarts
