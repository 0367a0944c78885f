"""Runs the scanner of one RayCluster, and keeps its LeaseReport.

A controller lasts for one term as leader. It begins by loading the report, which has all that
outlives a process: the totals, the breaker, the leaks on show and the kills still to be verified.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lease_reaper.checks.lists import remote_checks
from lease_reaper.controller.cache import Cache
from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.head import HeadConnector, OpenRay
from lease_reaper.controller.informer import Watch
from lease_reaper.controller.manual_reaps import ManualReapReader
from lease_reaper.controller.outages import BlindSpells
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.controller.policy_events import PolicyNews
from lease_reaper.controller.sidecars import AskSidecar, Sidecars, ask_sidecar
from lease_reaper.kube.api import Api, ApiError
from lease_reaper.kube.objects import Cluster, Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.findings import PendingKill
from lease_reaper.raycluster.client import RayClient
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reporting.documents import total
from lease_reaper.reporting.log import audit_trail, journal, manual_reap
from lease_reaper.reports import build
from lease_reaper.reports.conditions import conditions
from lease_reaper.reports.history import History
from lease_reaper.reports.models import Condition, ReportStatus, StoredBreaker
from lease_reaper.reports.store import LeaseReportStore
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.scanner.status import Status
from lease_reaper.settings import Settings

log = logging.getLogger(__name__)

# How often the status is compared with the report, and the least time between two such writes.
_REPORT_INTERVAL = 5
_REPORT_PAUSE = 1
_LAST_WRITE = 3
# When a leak ends without our kill, a person's command may post its result within this time.
_MANUAL_RESULT_SECONDS = 40


@dataclass(frozen=True)
class Connections:
    """All that the operator talks to. The simulation replaces each of them."""

    api: Api
    watch: Watch
    open_ray: OpenRay = RayClient
    ask_sidecar: AskSidecar = ask_sidecar


class RayClusterController:
    """It starts its tasks when it is made, and `stop` ends them."""

    def __init__(
        self,
        cluster: Cluster,
        connections: Connections,
        cache: Cache,
        recorder: EventRecorder,
        manual_reaps: ManualReapReader,
        settings: Settings,
        leads: Callable[[], bool],
    ) -> None:
        self.cluster = cluster
        self.leads = leads
        self._recorder = recorder
        self._manual_reaps = manual_reaps
        self._settings = settings
        self._expects_manual_reap_until = 0.0
        api = connections.api
        self._source = AnnotationPolicy(cluster, api, cache, settings, leads)
        self._head = HeadConnector(cluster, api, connections.open_ray, self._source, settings)
        self._sidecars = Sidecars(connections.ask_sidecar, settings.sweep_interval_seconds)
        self._store = LeaseReportStore(api, cluster, leads)
        owner = cluster.owner and {"kind": cluster.owner.kind, "name": cluster.owner.name}
        self._log_fields = {"namespace": cluster.namespace, "cluster": cluster.name, "owner": owner}
        trail = audit_trail(self._log_fields)
        self._write_to_the_log = journal(trail)
        self._scanner = ClusterScanner(
            self._head.connect,
            remote_checks(),
            self._source,
            settings.tuning(),
            [trail, self._record],
            journal=self._write_ahead,
        )
        self._history = History(ReportStatus())
        self._blind_spells = BlindSpells()
        self._conditions: list[Condition] = []
        self._last_reset = ""
        self._route: object = None
        self._decision = self._source.decision
        self._policy_news = PolicyNews(self._source, recorder, None)
        # Why the scanner is not running, before it has started and after it has stopped.
        self._not_scanning: str | None = "Its LeaseReport is being loaded."
        self._loaded = asyncio.Event()
        self._news = asyncio.Event()
        self._writes = SharedRead(self._write)
        name = "/".join(cluster.place)
        self._tasks = [
            tasks.supervise(f"report of {name}", self._keep_report),
            tasks.supervise(f"sidecars of {name}", self._follow_sidecars),
            tasks.supervise(f"manual reaps of {name}", self._count_manual_reaps),
        ]

    def update(self, cluster: Cluster, pods: Sequence[Pod]) -> None:
        """Take in the present state of the cache. A change is only a prompt: Ray confirms it."""
        pods_changed, self.cluster = pods != self._head.pods, cluster
        self._head.update(cluster, pods)
        route, decision = self._head.route, self._source.decision
        if pods_changed or route != self._route:
            self._scanner.prompt(reconnect=route != self._route)
        if decision != self._decision:
            self._news.set()
        self._route, self._decision = route, decision

    def status(self) -> Status:
        status = self._scanner.status()
        if self._not_scanning is None:
            return status
        error = ReadError(Cause.NOT_SCANNED, self._not_scanning)
        return replace(status, dormant=None, has_no_nodes=False, error=error)

    def blind_sidecars(self) -> dict[str, str | None]:
        return self._sidecars.blind_spots(() if self._head.dormant else self._head.pods)

    def stop(self) -> asyncio.Task[None]:
        """No kill starts after this call. The task ends once the last report is written."""
        self._not_scanning = "The operator has stopped, or is handing over to another replica."
        for task in self._tasks:
            task.cancel()
        return asyncio.create_task(self._finish(self._scanner.stop()))

    async def _finish(self, scanner_stopped: asyncio.Future[None]) -> None:
        await scanner_stopped
        await asyncio.wait(self._tasks)
        if self._loaded.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._writes.fresh(), _LAST_WRITE)

    def _record(self, event: events.Event) -> None:
        self._history.record(event)
        self._recorder.record(self.cluster, event)
        if isinstance(event, events.FindingCleared) and event.finding.outcome.is_leaking:
            self._expects_manual_reap_until = clock.now() + _MANUAL_RESULT_SECONDS
        self._news.set()

    async def _keep_report(self) -> None:
        if not self._loaded.is_set():
            self._resume(await self._load())
        backoff = tasks.Backoff(_REPORT_PAUSE, 2 * _REPORT_INTERVAL)
        while True:
            await asyncio.sleep(_REPORT_PAUSE)
            self._news.clear()
            if (reset := self._source.annotations.reset_breaker) and reset != self._last_reset:
                self._last_reset = reset
                self._scanner.reset_breaker()
                self._recorder.post(self.cluster, "BreakerReset", "Kills may go on.", warning=False)
            self._warn_of_blind_spells()
            await self._source.poll()
            self._policy_news.tell(self.cluster)
            if await self._writes.fresh() is None:
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()
                await clock.wait(self._news, _REPORT_INTERVAL)

    def _warn_of_blind_spells(self) -> None:
        head = self._head.hosts.head
        runs = bool(head and not head.terminating)
        if news := self._blind_spells.news(self._scanner.status(), clock.now(), head_runs=runs):
            self._recorder.post(self.cluster, "NotInspected", news)

    async def _load(self) -> ReportStatus:
        backoff = tasks.Backoff()
        while True:
            try:
                # The Namespace may say `off`.
                await self._source.poll()
                return await self._store.load()
            except ApiError as error:
                self._not_scanning = f"Its LeaseReport cannot be loaded. {error}"
                log.warning("%s is not scanned. %s", self.cluster.name, self._not_scanning)
                await asyncio.sleep(backoff.next())

    def _resume(self, stored: ReportStatus) -> None:
        """The scanner starts only now, since an open breaker must be known before any kill."""
        self._history = History(stored)
        self._conditions = stored.conditions
        if stored.cluster_uid == self.cluster.uid:
            self._policy_news = PolicyNews(self._source, self._recorder, stored.mode)
        self._source.remembered = stored.annotated_ancestors
        breaker = stored.breaker or StoredBreaker(open=False)
        self._scanner.breaker.is_open = breaker.open
        self._scanner.breaker.failures = breaker.failures
        # With no record of the last reset, the current annotation must not count as a new one.
        current_reset = self._source.annotations.reset_breaker
        self._last_reset = current_reset if breaker.last_reset is None else breaker.last_reset
        for finding, killed_by in build.stored_leaks(stored):
            self._scanner.restore(finding, killed_by)
        self._scanner.start()
        self._not_scanning = None
        self._loaded.set()

    async def _write_ahead(self, kill: PendingKill) -> bool:
        """One write serves all the kills that are asked for at the same time."""
        written = await self._writes.fresh()
        key = kill.finding.node.id, kill.finding.evidence.subject
        if written is None or not written.has_pending_kill(key):
            return False
        return bool(self._store.uid) or await self._write_to_the_log(kill)

    async def _write(self) -> ReportStatus | None:
        """The status that is now stored, or None if it could not be."""
        status, breaker, sidecars = self.status(), self._scanner.breaker, self._sidecars
        decision, blind = self._source.decision, self.blind_sidecars()
        dry_run = self._settings.dry_run
        self._conditions = conditions(status, decision, blind, self._conditions, dry_run=dry_run)
        report = build.current_status(status, sidecars.findings)
        self._history.write_to(report, total(status.tally.leaked_seconds))
        report.sidecars = build.sidecar_counts(self._head.pods, blind)
        report.mode_source = self._source.mode_source
        report.annotated_ancestors = self._source.annotated_ancestors
        report.conditions = self._conditions
        report.breaker = StoredBreaker(
            open=breaker.is_open, failures=breaker.failures, last_reset=self._last_reset
        )
        report.state = build.state_of(report)
        return report if await self._store.write(report) else None

    async def _count_manual_reaps(self) -> None:
        """A list of Events is costly for the API server, so it is usually made once a scan."""
        await self._loaded.wait()
        while True:
            is_expected = clock.now() < self._expects_manual_reap_until
            max_age = _REPORT_INTERVAL if is_expected else self._settings.sweep_interval_seconds
            posted = await self._manual_reaps.read(self.cluster, max_age)
            for each in self._history.record_manual_reaps(posted):
                manual_reap(self._log_fields, each.result.user, each.message)
                self._news.set()
            await asyncio.sleep(_REPORT_INTERVAL)

    async def _follow_sidecars(self) -> None:
        await self._loaded.wait()
        while True:
            pods = () if self._head.dormant else self._head.pods
            if await self._sidecars.poll(pods, self._store.uid):
                self._history.record_sidecars(self._sidecars.findings)
                for node_id, subject in self._sidecars.taken_over():
                    self._scanner.hand_over(node_id, subject)
                self._news.set()
            await asyncio.sleep(_REPORT_INTERVAL)
