"""The controller of one RayCluster, which runs its scanner and keeps its reports up to date.

A controller lives for one term as leader. It begins by loading the report, which holds everything
that must outlive a process: the totals, the breaker, the reported leaks, and the kills whose result
is still to be verified.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.gpus import ClusterGpus, leaks_of_sidecars
from lease_reaper.controller.head import HeadConnector, OpenRay
from lease_reaper.controller.informer import Watch
from lease_reaper.controller.kinds import operator_kinds
from lease_reaper.controller.manual_reaps import ManualReapReader
from lease_reaper.controller.outages import OutageWarnings
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.controller.policy_events import PolicyEvents
from lease_reaper.controller.sidecars import AskSidecar, Sidecars, ask_sidecar
from lease_reaper.kube.api import Api, ApiError
from lease_reaper.kube.objects import Cluster, Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.names import ClusterNames, RayName, arguments_for
from lease_reaper.raycluster.client import RayClient
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reports import build
from lease_reaper.reports.action_needed import action_needed
from lease_reaper.reports.conditions import conditions
from lease_reaper.reports.gpu_store import GpuReportStore
from lease_reaper.reports.history import History
from lease_reaper.reports.models import Condition, ReportStatus, StoredBreaker
from lease_reaper.reports.store import LeaseReportStore
from lease_reaper.runtime import clock, tasks
from lease_reaper.runtime.pace import Pace
from lease_reaper.scanner import events
from lease_reaper.scanner.accountant import Accountant
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.scanner.status import Status
from lease_reaper.settings import Settings
from lease_reaper.views.documents import total
from lease_reaper.views.log import audit_trail, journal, manual_reap

log = logging.getLogger(__name__)

# How often the scanner's status is compared with the stored report.
_REPORT_INTERVAL_SECONDS = 5
# The shortest time between two routine writes. The write before a kill does not wait for it.
_MIN_WRITE_GAP_SECONDS = 1
# The time allowed for the last write, when the controller stops.
_FINAL_WRITE_SECONDS = 3
# When a leak ends without our kill, a person may have reaped it. For this long, the Events that
# carry the results of manual reaps are listed more often.
_MANUAL_RESULT_SECONDS = 40
# The longest time for which the accountant waits for the first scan.
_FIRST_SCAN_SECONDS = 30
# A new leader starts its clusters one after another, and their later scans then stay apart too.
# Reading thousands of nodes at once would take twice the memory, and the reads would time out.
_FIRST_SCAN_SECONDS_PER_POD = 0.025
# One cluster never reads more nodes at once than this, so a larger one delays the next no longer.
_MOST_PODS_PACED = 64


@dataclass(frozen=True)
class Connections:
    """The operator's connections to Kubernetes, Ray and the sidecars. The simulation fakes them."""

    api: Api
    watch: Watch
    open_ray: OpenRay = RayClient
    ask_sidecar: AskSidecar = ask_sidecar


@dataclass(frozen=True)
class Paces:
    """The limits that the controllers of all clusters share."""

    first_scans: Pace = field(default_factory=Pace)
    early_reads: Pace = field(default_factory=Pace)


class RayClusterController:
    """Scans one RayCluster and reports on it. Its tasks run from its creation until `stop`."""

    def __init__(
        self,
        cluster: Cluster,
        connections: Connections,
        cache: Cache,
        recorder: EventRecorder,
        manual_reaps: ManualReapReader,
        settings: Settings,
        leads: Callable[[], bool],
        paces: Paces,
    ) -> None:
        self.cluster = cluster
        self.leads = leads
        self._recorder = recorder
        self._manual_reaps = manual_reaps
        self._settings = settings
        self._first_scans = paces.first_scans
        self._expects_manual_reap_until = 0.0
        api = connections.api
        self._source = AnnotationPolicy(cluster, api, cache, settings, leads)
        open_ray = connections.open_ray
        self._head = HeadConnector(cluster, api, open_ray, self._source, settings, cache)
        self._sidecars = Sidecars(connections.ask_sidecar, settings.sweep_interval_seconds)
        self._store = LeaseReportStore(api, cluster, leads)
        owner = cluster.owner and {"kind": cluster.owner.kind, "name": cluster.owner.name}
        self._log_fields = {"namespace": cluster.namespace, "cluster": cluster.name, "owner": owner}
        trail = audit_trail(self._log_fields)
        self._write_to_the_log = journal(trail)
        self._scanner = ClusterScanner(
            self._head.connect,
            operator_kinds(lambda: self._accountant.latest, self._source),
            self._source,
            settings.tuning(),
            [trail, self._record],
            journal=self._write_ahead,
            names=self._names,
        )
        interval = settings.gpu_report_interval_seconds
        self._accountant = Accountant(
            self._head.connect,
            settings.tuning(),
            interval,
            self._scanner.status,
            lambda: leaks_of_sidecars(self._sidecars.findings),
            paces.early_reads,
        )
        gpu_store = GpuReportStore(api, cluster, leads, interval)
        hosts = self._head.hosts
        self.gpus = ClusterGpus(cluster, self._accountant, hosts, self._source, gpu_store, interval)
        self._history = History(ReportStatus())
        self._outages = OutageWarnings()
        self._conditions: list[Condition] = []
        self._last_reset = ""
        self._route: object = None
        self._decision = self._source.decision
        self._policy_events = PolicyEvents(self._source, recorder, None)
        # Why the scanner is not running, before it has started and after it has stopped.
        self._not_scanning: str | None = "Its LeaseReport is being loaded."
        self._loaded = asyncio.Event()
        self._report_changed = asyncio.Event()
        self._writes = SharedRead(self._write)
        name = "/".join(cluster.place)
        self._tasks = [
            tasks.supervise(f"report of {name}", self._keep_report),
            tasks.supervise(f"sidecars of {name}", self._follow_sidecars),
            tasks.supervise(f"manual reaps of {name}", self._count_manual_reaps),
            tasks.supervise(f"GPU account of {name}", self._keep_account),
            tasks.supervise(f"GpuReport of {name}", self.gpus.keep_report),
        ]

    def update(self, cluster: Cluster, pods: Sequence[Pod]) -> None:
        """Update the cluster and its pods from the cache, and rescan if they changed.

        A change in Kubernetes only triggers a scan. The findings always come from Ray itself.
        """
        pods_changed, self.cluster = pods != self._head.pods, cluster
        self._head.update(cluster, pods)
        route, decision = self._head.route, self._source.decision
        if pods_changed or route != self._route:
            self._scanner.prompt(reconnect=route != self._route)
        if route != self._route:
            self._accountant.reconnect()
        if decision != self._decision:
            self._report_changed.set()
        self._route, self._decision = route, decision

    def status(self) -> Status:
        """The scanner's status, with an error if the scanner is not running."""
        status = self._scanner.status()
        if self._not_scanning is None:
            return status
        error = ReadError(Cause.NOT_SCANNED, self._not_scanning)
        return replace(status, dormant=None, has_no_nodes=False, error=error)

    def sidecar_problems(self) -> dict[str, str | None]:
        return self._sidecars.problems(() if self._head.dormant else self._head.pods)

    def stop(self) -> asyncio.Task[None]:
        """Stop scanning, so that no more kills start. The task ends after the last report write."""
        self._not_scanning = "The operator has stopped, or is handing over to another replica."
        for task in self._tasks:
            task.cancel()
        return asyncio.create_task(self._finish(self._scanner.stop()))

    async def _finish(self, scanner_stopped: asyncio.Future[None]) -> None:
        await scanner_stopped
        await asyncio.wait(self._tasks)
        if self._loaded.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._writes.fresh(), _FINAL_WRITE_SECONDS)

    def _names(self) -> ClusterNames:
        name = RayName("RayCluster", self.cluster.name)
        arguments = arguments_for(self.cluster.namespace, name)
        return ClusterNames(self._source.team, arguments, self._history.a_proof_was_wrong)

    def _record(self, event: events.Event) -> None:
        self._history.record(event)
        self._recorder.record(self.cluster, event)
        if isinstance(event, events.FindingCleared) and event.finding.outcome.is_leaking:
            self._expects_manual_reap_until = clock.now() + _MANUAL_RESULT_SECONDS
        self._report_changed.set()

    async def _keep_report(self) -> None:
        """Load the report, then keep it up to date. Also act on the annotations as they change."""
        if not self._loaded.is_set():
            stored = await self._load()
            pods = min(len(self._head.pods), _MOST_PODS_PACED)
            await self._first_scans.wait_and_spend(pods * _FIRST_SCAN_SECONDS_PER_POD)
            self._resume(stored)
        backoff = tasks.Backoff(_MIN_WRITE_GAP_SECONDS, 2 * _REPORT_INTERVAL_SECONDS)
        while True:
            await asyncio.sleep(_MIN_WRITE_GAP_SECONDS)
            self._report_changed.clear()
            if (reset := self._source.annotations.reset_breaker) and reset != self._last_reset:
                self._last_reset = reset
                self._scanner.reset_breaker()
                self._recorder.post(
                    self.cluster,
                    "BreakerReset",
                    "The breaker was reset, so it no longer holds kills.",
                    warning=False,
                )
            self._warn_of_outages()
            await self._source.poll()
            self._policy_events.post_changes(self.cluster)
            if await self._writes.fresh() is None:
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()
                await clock.wait(self._report_changed, _REPORT_INTERVAL_SECONDS)

    def _warn_of_outages(self) -> None:
        head = self._head.hosts.head
        runs = bool(head and not head.terminating)
        if warning := self._outages.due_warning(
            self._scanner.status(), clock.now(), head_runs=runs
        ):
            self._recorder.post(self.cluster, "NotInspected", warning)

    async def _load(self) -> ReportStatus:
        """Read the stored report, retrying until the API server answers."""
        backoff = tasks.Backoff()
        while True:
            try:
                # Read the Namespace before the first scan, since it may set the mode to `off`.
                await self._source.poll()
                return await self._store.load()
            except ApiError as error:
                self._not_scanning = f"Its LeaseReport cannot be loaded. {error}"
                log.warning("%s is not scanned. %s", self.cluster.name, self._not_scanning)
                await asyncio.sleep(backoff.next())

    def _resume(self, stored: ReportStatus) -> None:
        """Restore the stored state, then start the scanner, which must know of an open breaker."""
        self._history = History(stored)
        self._conditions = stored.conditions
        if stored.cluster_uid == self.cluster.uid:
            self._policy_events = PolicyEvents(self._source, self._recorder, stored.mode)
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
        """Record a kill before it is sent, and return whether it was recorded.

        The record is in the report or, without the CRD, in the log. Kills that are requested at the
        same time share one write.
        """
        written = await self._writes.fresh()
        key = kill.finding.node.id, kill.finding.subject
        if written is None or not written.has_pending_kill(key):
            return False
        return bool(self._store.uid) or await self._write_to_the_log(kill)

    async def _write(self) -> ReportStatus | None:
        """Build the report and store it. Return the stored status, or None if the write failed."""
        status, breaker, sidecars = self.status(), self._scanner.breaker, self._sidecars
        decision, problems = self._source.decision, self.sidecar_problems()
        dry_run = self._settings.dry_run
        self._conditions = conditions(status, decision, problems, self._conditions, dry_run=dry_run)
        report = build.current_status(status, sidecars.findings)
        self._history.record_watching(is_inspected=status.inspected)
        self._history.write_to(report, total(status.tally.leaked_seconds))
        report.sidecars = build.sidecar_counts(self._head.pods, problems)
        report.mode_source = self._source.mode_source
        report.annotated_ancestors = self._source.annotated_ancestors
        report.conditions = self._conditions
        report.breaker = StoredBreaker(
            open=breaker.is_open, failures=breaker.failures, last_reset=self._last_reset
        )
        report.state = build.state_of(report)
        report.action_needed = action_needed(report, status.names.arguments)
        return report if await self._store.write(report) else None

    async def _keep_account(self) -> None:
        """Run the accountant, once the mode is known and the first scan has found the leaks."""
        await self._loaded.wait()
        for _ in range(_FIRST_SCAN_SECONDS):
            status = self._scanner.status()
            if status.tally.last_scan or status.error or status.dormant:
                break
            await asyncio.sleep(1)
        await self._accountant.run()

    async def _count_manual_reaps(self) -> None:
        """Add manual reaps to the history.

        Listing Events is expensive for the API server, so it usually happens once per scan.
        """
        await self._loaded.wait()
        while True:
            is_expected = clock.now() < self._expects_manual_reap_until
            max_age = (
                _REPORT_INTERVAL_SECONDS if is_expected else self._settings.sweep_interval_seconds
            )
            posted = await self._manual_reaps.read(self.cluster, max_age)
            for each in self._history.record_manual_reaps(posted):
                manual_reap(self._log_fields, each.result.user, each.message)
                self._report_changed.set()
            await asyncio.sleep(_REPORT_INTERVAL_SECONDS)

    async def _follow_sidecars(self) -> None:
        """Collect the sidecars' findings, and count their reaps."""
        await self._loaded.wait()
        while True:
            pods = () if self._head.dormant else self._head.pods
            if await self._sidecars.poll(pods, self._store.uid):
                self._history.record_sidecars(self._sidecars.findings)
                self._history.record_sidecar_endings(self._sidecars.take_ended())
                for node_id, subject in self._sidecars.taken_over():
                    self._scanner.hand_over(node_id, subject)
                self._report_changed.set()
            await asyncio.sleep(_REPORT_INTERVAL_SECONDS)
