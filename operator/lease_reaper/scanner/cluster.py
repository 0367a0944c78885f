"""Scans one cluster, from GCS to GCS.

It connects, keeps one `NodeScanner` running for each live node, and has them all look once a scan.
When the GCS is lost it connects again. The findings stay, and their graces begin anew.
"""

import asyncio
import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lease_reaper.checks.check import Check
from lease_reaper.model.errors import Cause, ReadError, internal
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Credit, Finding, Outcome
from lease_reaper.model.gcs_restarts import GcsRestartDetector
from lease_reaper.model.limits import Breaker
from lease_reaper.model.policy import PolicySource
from lease_reaper.model.remedies import PublishDeaths
from lease_reaper.model.tracked_finding import State, TrackedFinding
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.ports import Connect, Dormant
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events
from lease_reaper.scanner.node import NodeScanner
from lease_reaper.scanner.pace import Pace
from lease_reaper.scanner.reap import Journal, Reaper
from lease_reaper.scanner.status import Status, Tally

log = logging.getLogger(__name__)

# A GCS that is away may be back at any moment. A wrong token takes a person to mend.
_RETRY_SOON = 3
_RETRY_LATER = 15
_LEAST_PAUSE = 0.5
# Between two reads of the node table, however many pods change.
_NODE_TABLE_PAUSE = 2
# A new GCS answers before its head and the other raylets have registered.
_SETTLING = 30
# One dump and a kill, within the 30 s that Kubernetes allows a pod to stop.
_LAST_VERIFICATION = 20


class _Reconnect(Exception):
    """The way to the GCS has changed."""


class ClusterScanner:
    """The CLI, the operator and the sidecar differ only in what they pass to this class."""

    def __init__(
        self,
        connect: Connect,
        checks: Sequence[Check],
        policy: PolicySource,
        tuning: Tuning,
        listeners: Sequence[events.Listener] = (),
        journal: Journal | None = None,
    ) -> None:
        self._connect = connect
        self._checks = checks
        self._tuning = tuning
        kinds = frozenset(check.kind for check in checks)
        self._tally = Tally(kinds, [*listeners, self._feed_breaker, self._share_notices])
        self._reaper = Reaper(policy, tuning, self._tally.emit, journal)
        self._nodes: dict[str, NodeScanner] = {}
        self._error: ReadError | None = None
        self._advice_error: ReadError | None = None
        self._dormant: str | None = None
        self._has_no_nodes = False
        self._restarts = GcsRestartDetector()
        self._retries = {each: tasks.Backoff(1, each) for each in (_RETRY_SOON, _RETRY_LATER)}
        self._prompted = asyncio.Event()
        self._reconnect = False
        self._task: asyncio.Task[object] | None = None
        self._stopped: asyncio.Task[None] | None = None

    # What its owner may ask of it

    def start(self, *, once: bool = False, patience: float = 0) -> asyncio.Task[object]:
        """Scan until `stop`. With `once` the task ends when the first findings are settled, or
        when a GCS that was there has been away for `patience` seconds.
        """
        if once:
            self._task = asyncio.create_task(self._run_once(patience))
        else:
            self._task = tasks.supervise("scan", self._run)
        return self._task

    def stop(self) -> asyncio.Future[None]:
        """Safety rule 10. From this call on no kill starts. It may be called again."""
        self._reaper.stopping = True
        self._stopped = self._stopped or asyncio.create_task(self._stop())
        return asyncio.shield(self._stopped)

    def prompt(self, *, reconnect: bool = False) -> None:
        """The nodes may have changed or, with `reconnect`, the way to the GCS has."""
        self._reconnect |= reconnect
        self._prompted.set()

    def restore(self, stored: Finding, killed_by: str | None) -> None:
        """Before `start`: keep an earlier leader's finding on show until it has been judged."""
        self._scanner_of(stored.node).findings.restore(stored, killed_by)

    def hand_over(self, node_id: str, subject: str) -> None:
        """A sidecar has taken over a leak that this scanner has lost sight of."""
        if node := self._nodes.get(node_id):
            finding = node.findings.open.get(subject)
            if finding and finding.state is State.UNCONFIRMED and not node.status.judged:
                node.hand_over(finding)

    @property
    def breaker(self) -> Breaker:
        return self._reaper.breaker

    def reset_breaker(self) -> None:
        """Nothing is replayed: each leak that was held has to be proven again."""
        self.breaker.reset()
        for node in self._nodes.values():
            node.findings.restart_clocks()

    def status(self) -> Status:
        findings = list(self._findings())
        leaked: Credit = defaultdict(float)
        for finding in findings:
            if finding.is_leaking and finding.shown:
                evidence = finding.shown.evidence
                for name, amount in evidence.resources.items():
                    leaked[evidence.kind, name] += amount
        shown = [finding.shown for finding in findings if finding.shown]
        return Status(
            policy=self._reaper.source.policy,
            tally=self._tally,
            error=self._error,
            dormant=self._dormant,
            has_no_nodes=bool(self._dormant) and self._has_no_nodes,
            nodes=[node.status for node in self._nodes.values()],
            findings=[*self._tally.recently_reaped(clock.now()), *shown],
            leaked=leaked,
            pending_kills=[kill for finding in findings if (kill := finding.pending_kill)],
            breaker_open=self.breaker.is_open,
        )

    # From GCS to GCS

    async def _run(self) -> None:
        while True:
            pause = await self._run_session(once=False)
            await asyncio.sleep(_LEAST_PAUSE)
            await clock.wait(self._prompted, pause - _LEAST_PAUSE)

    async def _run_once(self, patience: float) -> None:
        deadline = math.inf
        while pause := await self._run_session(once=True):
            deadline = min(deadline, clock.now() + patience)
            is_away = self._error and self._error.cause is Cause.UNREACHABLE
            if not (self._restarts.has_begun and is_away and clock.now() + pause < deadline):
                return
            await asyncio.sleep(pause)

    async def _run_session(self, *, once: bool) -> float:
        """Scan for as long as one GCS lasts. Returns how long to wait before the next try."""
        self._prompted.clear()
        self._reconnect = False
        try:
            async with self._connect() as ray:
                with contextlib.closing(Session(ray, self._tuning)) as session:
                    await self._serve(session, once=once)
        except Exception as error:
            return self._lose_gcs(error)
        return 0

    def _lose_gcs(self, error: Exception) -> float:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Dormant):
            self._error, self._dormant = None, str(error)
            self._has_no_nodes = not error.nodes_remain
            while self._nodes:
                self._nodes.popitem()[1].findings.close(node_remains=error.nodes_remain)
            return _RETRY_LATER
        for node in self._nodes.values():
            node.sight.lose()
        if isinstance(error, _Reconnect):
            return _LEAST_PAUSE
        if not isinstance(error, ReadError):
            log.error("Could not inspect the cluster", exc_info=error)
            error = internal(error)
        self._tally.errors[error.cause] += 1
        if not self._error or self._error.cause is not error.cause:
            self._tally.emit(events.NotInspected(None, error))
        self._error, self._dormant = error.without_traceback(), None
        passing = error.cause in (Cause.UNREACHABLE, Cause.NO_PROCESSES)
        return self._retries[_RETRY_SOON if passing else _RETRY_LATER].next()

    async def _stop(self) -> None:
        def killed() -> list[TrackedFinding]:
            return [finding for finding in self._findings() if finding.state is State.KILLED]

        def awaits_a_result() -> bool:
            # Without a GCS there is no chance of seeing what comes of a kill.
            just_reaped = any(node.findings.just_reaped for node in self._nodes.values())
            return bool(killed() or just_reaped) and not self._error

        if self._task:
            deadline = clock.now() + _LAST_VERIFICATION
            while awaits_a_result() and not self._task.done() and clock.now() < deadline:
                await asyncio.wait([self._task], timeout=0.25)
            await tasks.cancel(self._task)
        for finding in killed():
            assert finding.shown
            self._tally.emit(events.KillUnverified(finding.shown, still_pending=True))
        for node in self._nodes.values():
            node.findings.count_all_freed()

    # Under one GCS

    async def _serve(self, session: Session, *, once: bool) -> None:
        """Whatever any of its tasks raises ends the session."""
        paces: dict[str, Pace] = {}
        running: dict[str, asyncio.Task[None]] = {}
        settling = session.started + (_SETTLING if self._restarts.has_begun else 0)

        async with asyncio.TaskGroup() as group:

            async def follow_node_table() -> None:
                new_head = await self._read_nodes(session)
                for gone in [node_id for node_id in running if node_id not in self._nodes]:
                    running.pop(gone).cancel()
                    paces.pop(gone).looked.set()
                for node_id, node in self._nodes.items():
                    if node_id not in running:
                        paces[node_id] = Pace(node, session)
                        running[node_id] = group.create_task(paces[node_id].run(once=once))
                    elif new_head:
                        # Only its row shows which nodes are exposed, and it may come late.
                        paces[node_id].wake()

            async def scan() -> None:
                began = clock.now()
                await session.begin_scan()
                await follow_node_table()
                await self._look_at_every_node(list(paces.values()), began)

            async def scan_for_ever() -> None:
                while True:
                    await scan()
                    await asyncio.sleep(self._tuning.scan_interval)

            lifeline = group.create_task(session.ray.until_broken())
            if once:
                await scan()
                await asyncio.gather(*running.values())
                self._notice_missing_advice()
                lifeline.cancel()
                return
            group.create_task(scan_for_ever())
            while True:
                await asyncio.sleep(_NODE_TABLE_PAUSE)
                if not self._nodes:
                    settling = clock.now() + _SETTLING
                if clock.now() > settling:
                    await self._prompted.wait()
                self._prompted.clear()
                if self._reconnect:
                    raise _Reconnect
                await follow_node_table()

    async def _read_nodes(self, session: Session) -> bool:
        """Returns whether the head is a new one."""
        nodes = await session.nodes.fresh()
        self._error = self._dormant = None
        new_head = self._restarts.is_new_head(session.head)
        if self._restarts.observe(session.ray.gcs, session.head):
            self._tally.emit(events.GcsRestarted())
        for gone in [node_id for node_id in self._nodes if node_id not in nodes]:
            self._nodes.pop(gone).findings.close(node_remains=False)
        for node in nodes.values():
            self._scanner_of(node).node = node
        return new_head

    async def _look_at_every_node(self, paces: Sequence[Pace], began: float) -> None:
        for pace in paces:
            pace.look_again()
        for pace in paces:
            await pace.looked.wait()
        for retries in self._retries.values():
            retries.reset()
        self._notice_missing_advice()
        self._tally.last_scan = clock.now()
        self._tally.scan_duration.observe(clock.now() - began)
        if paces and all(node.status.inspected for node in self._nodes.values()):
            self._tally.last_complete_scan = clock.now()

    def _notice_missing_advice(self) -> None:
        """Once for the cluster: the reads that advice needs are shared by all its nodes."""
        before, self._advice_error = self._advice_error, self.status().advice_error
        if self._advice_error and (not before or before.cause is not self._advice_error.cause):
            self._tally.emit(events.AdviceMissing(self._advice_error))

    def _feed_breaker(self, event: events.Event) -> None:
        if not isinstance(event, events.FindingChanged):
            return
        tracked = self._tracked(event.finding)
        # One call that fails is one failure, however many findings it was to cure.
        is_shared = tracked is not None and tracked.shares_kill_of is not None
        if event.finding.outcome in (Outcome.REAPED, Outcome.FAILED) and not is_shared:
            was_open = self.breaker.is_open
            self.breaker.record(freed=event.finding.outcome is Outcome.REAPED)
            if self.breaker.is_open and not was_open:
                self._tally.emit(events.BreakerOpened())

    def _share_notices(self, event: events.Event) -> None:
        """Death notices reach every raylet, so they count as sent for each leak that they fit."""
        if not isinstance(event, events.KillSent) or event.is_shared:
            return
        sent, sender = event.finding.evidence.remedy, self._tracked(event.finding)
        for finding in list(self._findings()) if isinstance(sent, PublishDeaths) else ():
            if finding.is_cured_by(sent):
                killed = finding.record_kill(self._reaper.name, clock.now(), sender)
                self._tally.emit(events.KillSent(killed, is_shared=True))

    def _tracked(self, finding: Finding) -> TrackedFinding | None:
        node = self._nodes.get(finding.node.id)
        return node.findings.open.get(finding.evidence.subject) if node else None

    def _scanner_of(self, node: Node) -> NodeScanner:
        if node.id not in self._nodes:
            self._nodes[node.id] = NodeScanner(node, self._checks, self._reaper, self._tally)
        return self._nodes[node.id]

    def _findings(self) -> Iterator[TrackedFinding]:
        for node in self._nodes.values():
            yield from node.findings.open.values()
