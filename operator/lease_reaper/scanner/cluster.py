"""Scans one cluster, across failovers of its GCS.

It connects, keeps one `NodeScanner` running for each live node, and has each check its node once
per scan. When the GCS is lost, it connects again. Findings stay, and grace periods restart.
"""

import asyncio
import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lease_reaper.kinds.kind import Kind
from lease_reaper.model.errors import Cause, ReadError, internal
from lease_reaper.model.facts import Node
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import PolicySource
from lease_reaper.model.tuning import Tuning
from lease_reaper.processes.node import NodeProcesses
from lease_reaper.reads.ports import Connect, Dormant, RayControl
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import AmountsByKind, Finding
from lease_reaper.scanner.gcs_restarts import GcsRestartDetector
from lease_reaper.scanner.limits import Breaker
from lease_reaper.scanner.node import NodeScanner
from lease_reaper.scanner.reap import Journal, Reaper
from lease_reaper.scanner.schedule import NodeLoop
from lease_reaper.scanner.status import Status, Tally
from lease_reaper.scanner.tracker import State, TrackedFinding

log = logging.getLogger(__name__)

# An unreachable GCS may be back at any moment, but a person has to fix a wrong token.
_RETRY_SOON_SECONDS = 3
_RETRY_LATER_SECONDS = 15
_LEAST_PAUSE_SECONDS = 0.5
# The least time between two reads of the node table, however many pods change.
_NODE_TABLE_PAUSE_SECONDS = 2
# A new GCS answers before the raylets have registered, so the node table is polled for this long.
_SETTLING_SECONDS = 30
# How long a stop waits for the results of kills: a dump and a kill, within
# the 30 s that Kubernetes allows a pod to stop.
_LAST_VERIFICATION_SECONDS = 20


class _Reconnect(Exception):
    """Raised to connect again, because the GCS's address or credentials have changed."""


class ClusterScanner:
    """Scans one cluster. The commands, the operator and the sidecar each use this class."""

    def __init__(
        self,
        connect: Connect,
        kinds: Sequence[Kind],
        policy: PolicySource,
        tuning: Tuning,
        listeners: Sequence[events.Listener] = (),
        journal: Journal | None = None,
        processes: NodeProcesses | None = None,
        names: Callable[[], ClusterNames] = ClusterNames,
    ) -> None:
        self._connect = connect
        self._names = names
        self._kinds = kinds
        self._processes = processes
        self._tuning = tuning
        self._tally = Tally(kinds, [*listeners, self._feed_breaker, self._share_notices])
        self._reaper = Reaper(policy, tuning, self._tally.emit, journal)
        self._nodes: dict[str, NodeScanner] = {}
        self._error: ReadError | None = None
        self._advice_error: ReadError | None = None
        self._dormant: str | None = None
        self._has_no_nodes = False
        self._restarts = GcsRestartDetector()
        self._retries = {
            each: tasks.Backoff(1, each) for each in (_RETRY_SOON_SECONDS, _RETRY_LATER_SECONDS)
        }
        self._prompted = asyncio.Event()
        self._reconnect = False
        self._task: asyncio.Task[object] | None = None
        self._stopped: asyncio.Task[None] | None = None

    # Public methods

    def start(self, *, once: bool = False, patience: float = 0) -> asyncio.Task[object]:
        """Scan until `stop` is called.

        With `once`, the task ends when the first findings are decided, or when a GCS that has
        answered before stays unreachable for `patience` seconds.
        """
        if once:
            self._task = asyncio.create_task(self._run_once(patience))
        else:
            self._task = tasks.supervise("scan", self._run)
        return self._task

    def stop(self) -> asyncio.Future[None]:
        """Start no more kills, and wait for those under way (rule 10). It is safe to call twice."""
        self._reaper.stopping = True
        self._stopped = self._stopped or asyncio.create_task(self._stop())
        return asyncio.shield(self._stopped)

    def prompt(self, *, reconnect: bool = False) -> None:
        """Say that the nodes may have changed or, with `reconnect`, the way to the GCS has."""
        self._reconnect |= reconnect
        self._prompted.set()

    def restore(self, stored: Finding, killed_by: str | None) -> None:
        """Keep reporting an earlier leader's finding until it is judged. Call before `start`."""
        named = replace(stored, cluster=self._names())
        self._scanner_of(stored.node).findings.restore(named, killed_by)

    def hand_over(self, node_id: str, subject: str) -> None:
        """Leave a leak to the node's sidecar, if this scanner can no longer read that node."""
        if node := self._nodes.get(node_id):
            finding = node.findings.open.get(subject)
            if finding and finding.state is State.UNCONFIRMED and not node.status.judged:
                node.hand_over_to_sidecar(finding)

    @property
    def breaker(self) -> Breaker:
        return self._reaper.breaker

    def reset_breaker(self) -> None:
        """Close the breaker. Each leak that it held has to be proven again before a kill."""
        self.breaker.reset()
        for node in self._nodes.values():
            node.findings.restart_graces()

    def status(self) -> Status:
        findings = list(self._findings())
        leaked: AmountsByKind = defaultdict(float)
        for finding in findings:
            if finding.is_leaking and finding.reported:
                for key, amount in finding.reported.amounts.items():
                    leaked[key] += amount
        reported = [finding.reported for finding in findings if finding.reported]
        return Status(
            policy=self._reaper.source.policy,
            tally=self._tally,
            error=self._error,
            dormant=self._dormant,
            has_no_nodes=bool(self._dormant) and self._has_no_nodes,
            nodes=[node.status for node in self._nodes.values()],
            findings=[*self._tally.recently_reaped(clock.now()), *reported],
            leaked=leaked,
            pending_kills=[kill for finding in findings if (kill := finding.pending_kill)],
            breaker_open=self.breaker.is_open,
            names=self._names(),
        )

    # Connecting

    async def _run(self) -> None:
        while True:
            pause = await self._run_session(once=False)
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)
            await clock.wait(self._prompted, pause - _LEAST_PAUSE_SECONDS)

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
                with contextlib.closing(Session(ray, self._tuning, self._processes)) as session:
                    await self._serve(session, ray, once=once)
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
            return _RETRY_LATER_SECONDS
        for node in self._nodes.values():
            node.coverage.begin_outage()
        if isinstance(error, _Reconnect):
            return _LEAST_PAUSE_SECONDS
        if not isinstance(error, ReadError):
            log.error("Could not inspect the cluster", exc_info=error)
            error = internal(error)
        self._tally.errors[error.cause] += 1
        if not self._error or self._error.cause is not error.cause:
            self._tally.emit(events.NotInspected(None, error))
        self._error, self._dormant = error.without_traceback(), None
        passing = error.cause in (Cause.UNREACHABLE, Cause.NO_PROCESSES)
        return self._retries[_RETRY_SOON_SECONDS if passing else _RETRY_LATER_SECONDS].next()

    async def _stop(self) -> None:
        def killed() -> list[TrackedFinding]:
            return [finding for finding in self._findings() if finding.state is State.KILLED]

        def awaits_a_result() -> bool:
            # Without a GCS there is no chance of seeing what comes of a kill.
            just_reaped = any(node.findings.just_reaped for node in self._nodes.values())
            return bool(killed() or just_reaped) and not self._error

        if self._task:
            deadline = clock.now() + _LAST_VERIFICATION_SECONDS
            while awaits_a_result() and not self._task.done() and clock.now() < deadline:
                await asyncio.wait([self._task], timeout=0.25)
            await tasks.cancel(self._task)
        for finding in killed():
            assert finding.reported
            self._tally.emit(events.KillUnverified(finding.reported, still_pending=True))
        for node in self._nodes.values():
            node.findings.count_all_freed()

    # Scanning while one GCS lasts

    async def _serve(self, session: Session, ray: RayControl, *, once: bool) -> None:
        """Run the nodes' loops and the scans. An exception in any of them ends the session."""
        loops: dict[str, NodeLoop] = {}
        running: dict[str, asyncio.Task[None]] = {}
        settling = session.started + (_SETTLING_SECONDS if self._restarts.has_begun else 0)

        async with asyncio.TaskGroup() as group:

            async def follow_node_table() -> None:
                new_head = await self._read_nodes(session)
                for gone in [node_id for node_id in running if node_id not in self._nodes]:
                    running.pop(gone).cancel()
                    loops.pop(gone).checked.set()
                for node_id, node in self._nodes.items():
                    if node_id not in running:
                        loops[node_id] = NodeLoop(node, session, ray)
                        running[node_id] = group.create_task(loops[node_id].run(once=once))
                    elif new_head:
                        # Only the new head's row shows which nodes are exposed, and it can be late.
                        loops[node_id].wake()

            async def scan() -> None:
                began = clock.now()
                await session.begin_scan()
                await follow_node_table()
                await self._check_every_node(list(loops.values()), began)

            async def scan_for_ever() -> None:
                while True:
                    await scan()
                    await asyncio.sleep(self._tuning.scan_interval)

            connection = group.create_task(session.ray.until_broken())
            if once:
                await scan()
                await asyncio.gather(*running.values())
                self._notice_missing_advice()
                connection.cancel()
                return
            group.create_task(scan_for_ever())
            while True:
                await asyncio.sleep(_NODE_TABLE_PAUSE_SECONDS)
                if not self._nodes:
                    settling = clock.now() + _SETTLING_SECONDS
                if clock.now() > settling:
                    await self._prompted.wait()
                self._prompted.clear()
                if self._reconnect:
                    raise _Reconnect
                await follow_node_table()

    async def _read_nodes(self, session: Session) -> bool:
        """Update the nodes' scanners from the node table. Returns whether the head is new."""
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

    async def _check_every_node(self, loops: Sequence[NodeLoop], began: float) -> None:
        for loop in loops:
            loop.check_for_a_new_scan()
        for loop in loops:
            await loop.checked.wait()
        for retries in self._retries.values():
            retries.reset()
        self._notice_missing_advice()
        self._tally.last_scan = clock.now()
        self._tally.scan_duration.observe(clock.now() - began)
        if loops and all(node.status.inspected for node in self._nodes.values()):
            self._tally.last_complete_scan = clock.now()

    def _notice_missing_advice(self) -> None:
        """Report a failed read for advice once per cluster, since all nodes share those reads."""
        before, self._advice_error = self._advice_error, self.status().advice_error
        if self._advice_error and (not before or before.cause is not self._advice_error.cause):
            self._tally.emit(events.AdviceMissing(self._advice_error))

    def _feed_breaker(self, event: events.Event) -> None:
        if not isinstance(event, events.FindingChanged):
            return
        tracked = self._tracked(event.finding)
        # One call that fails is one failure, however many findings it was to cure.
        is_shared = tracked is not None and tracked.shares_kill_of is not None
        has_arrived = tracked is not None and not tracked.kill_error
        is_harmless = has_arrived and not event.finding.evidence.remedy.failure_counts_for_breaker
        has_failed = event.finding.outcome is Outcome.FAILED and not is_harmless
        if (event.finding.outcome is Outcome.REAPED or has_failed) and not is_shared:
            was_open = self.breaker.is_open
            self.breaker.record(freed=event.finding.outcome is Outcome.REAPED)
            if self.breaker.is_open and not was_open:
                self._tally.emit(events.BreakerOpened())

    def _share_notices(self, event: events.Event) -> None:
        """Death notices reach every raylet, so they count as sent for each leak that they fit."""
        if not isinstance(event, events.KillSent) or event.is_shared:
            return
        sent, sender = event.finding.evidence.remedy, self._tracked(event.finding)
        for finding in list(self._findings()):
            if finding.is_cured_by(sent):
                killed = finding.record_kill(self._reaper.name, clock.now(), sender)
                self._tally.emit(events.KillSent(killed, is_shared=True))

    def _tracked(self, finding: Finding) -> TrackedFinding | None:
        node = self._nodes.get(finding.node.id)
        return node.findings.open.get(finding.subject) if node else None

    def _scanner_of(self, node: Node) -> NodeScanner:
        if node.id not in self._nodes:
            parts = self._kinds, self._reaper, self._tally, self._names
            self._nodes[node.id] = NodeScanner(node, *parts)
        return self._nodes[node.id]

    def _findings(self) -> Iterator[TrackedFinding]:
        for node in self._nodes.values():
            yield from node.findings.open.values()
