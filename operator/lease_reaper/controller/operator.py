"""Keeps one controller running for each RayCluster, for as long as this replica is the leader.

`reconcile` is level-triggered: it acts on the current state, and never on individual events. It
runs whenever the cache or the leadership changes, and also every few seconds. So a missed signal
only causes a delay of those seconds.
"""

import asyncio
import logging
from functools import partial

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.cluster import Connections, Paces, RayClusterController
from lease_reaper.controller.election import Election, SoleReplica
from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.informer import Informer
from lease_reaper.controller.manual_reaps import ManualReapReader
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.controller.policy_endpoint import PolicyEndpoint
from lease_reaper.controller.usage import RatesByNamespace, UsageCounter
from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.kube.api import ApiError, Login
from lease_reaper.kube.objects import Cluster, Place
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.reports import store
from lease_reaper.reports.gpu_store import delete_if_gone
from lease_reaper.reports.usage_ledger import Rates
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.status import Status, Tally
from lease_reaper.settings import Settings
from lease_reaper.views.documents import Statuses

log = logging.getLogger(__name__)

# Pods change in bursts, so wait this long for more changes before reconciling.
_DEBOUNCE_SECONDS = 0.2
# The longest time between two reconciles.
RESYNC_SECONDS = 5
# With no reconcile for this long, the liveness probe fails.
_STUCK_SECONDS = 120
# The time allowed at shutdown for posting the queued Events.
_FLUSH_EVENTS_SECONDS = 2
# The time allowed at shutdown for storing the GPU-seconds that have been counted.
_FLUSH_USAGE_SECONDS = 5


class Operator:
    """One replica of the operator.

    A standby fills its cache and answers the sidecars, but runs no controllers.
    """

    def __init__(self, connections: Connections, settings: Settings) -> None:
        api, watched = connections.api, settings.watch_namespaces
        self._connections = connections
        self._settings = settings
        self.cache = Cache()
        # Lists are only a backup for the watches, and cost more than they do in a large cluster.
        self._list_interval = 2 * settings.sweep_interval_seconds
        self._informer = Informer(api, connections.watch, self.cache, watched, self._list_interval)
        self._recorder = EventRecorder(api)
        self._manual_reaps = ManualReapReader(api)
        self.policy_endpoint = PolicyEndpoint(api, self.cache, settings)
        self.election: Election | SoleReplica = SoleReplica()
        if settings.leader_election:
            self.election = Election(
                api,
                settings.leader_election_namespace or Login().namespace(),
                settings.leader_election_name,
                settings.leader_election_lease_seconds,
                self.cache.changed.set,
            )
        self._controllers: dict[Place, RayClusterController] = {}
        self._stopping: dict[Place, asyncio.Task[None]] = {}
        self._paces = Paces()
        self.usage = UsageCounter(api, settings, self._gpu_rates)
        # The clusters whose controllers have stopped since the last tidying.
        self._stopped: set[Place] = set()
        self._needs_tidying = asyncio.Event()
        self._reconciled = clock.now()
        self._shutting_down = False

    async def run(self, stopped: asyncio.Event) -> None:
        """Run until `stopped` is set, then shut down once the kills in progress are recorded."""
        managing = [
            tasks.supervise("reconcile", self._keep_reconciling),
            tasks.supervise("tidy", self._keep_tidying),
            tasks.supervise("count usage", self.usage.keep_counting),
            tasks.supervise("store usage", self.usage.keep_storing),
            tasks.supervise("expire usage", self.usage.keep_expiring),
        ]
        serving = [
            tasks.supervise("informer", self._informer.run),
            tasks.supervise("events", self._recorder.run),
            tasks.supervise("election", self.election.run),
        ]
        await stopped.wait()
        log.info("Stopping.")
        self.usage.tick()
        self._shutting_down = True
        self.reconcile()
        await tasks.cancel(*managing)
        storing_usage = self.usage.flush(_FLUSH_USAGE_SECONDS)
        # The Lease is still being renewed, so no other replica can repeat the kills in progress.
        await asyncio.gather(*self._stopping.values(), storing_usage, return_exceptions=True)
        await self._recorder.flush(_FLUSH_EVENTS_SECONDS)
        await tasks.cancel(*serving)
        await self.election.resign()

    def reconcile(self) -> None:
        """Make the running controllers match the RayClusters that this replica should scan."""
        wanted = self._clusters_to_scan()
        for place, controller in list(self._controllers.items()):
            cluster = wanted.get(place)
            if not (cluster and cluster.uid == controller.cluster.uid and controller.leads()):
                self._stop(place)
        pods = self.cache.pods_by_cluster()
        for place, cluster in wanted.items():
            # Wait for the old controller to stop, since two must never share a report.
            if place not in self._stopping:
                try:
                    self._controller_of(cluster).update(cluster, pods.get(cluster.uid, []))
                except Exception:
                    log.exception("Could not reconcile %s/%s. It will be tried again.", *place)
        self._reconciled = clock.now()

    def _clusters_to_scan(self) -> dict[Place, Cluster]:
        """The clusters to scan. A standby has none, so two replicas never count the same leak."""
        return {} if self.why_not_scanning() else self.cache.clusters_by_name()

    async def _keep_reconciling(self) -> None:
        while True:
            self.cache.changed.clear()
            self.reconcile()
            await clock.wait(self.cache.changed, RESYNC_SECONDS)
            await asyncio.sleep(_DEBOUNCE_SECONDS)

    def _controller_of(self, cluster: Cluster) -> RayClusterController:
        if cluster.place not in self._controllers:
            # Tie the controller to this term. Once another replica has led, its state is stale.
            leads = partial(self.election.leads, self.election.term)
            self._controllers[cluster.place] = RayClusterController(
                cluster,
                self._connections,
                self.cache,
                self._recorder,
                self._manual_reaps,
                self._settings,
                leads,
                self._paces,
            )
        return self._controllers[cluster.place]

    def _stop(self, place: Place) -> None:
        def stopped(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("The controller of %s/%s did not stop cleanly.", *place, exc_info=error)
            del self._stopping[place]
            self.cache.changed.set()
            self._stopped.add(place)
            self._needs_tidying.set()

        self._stopping[place] = self._controllers.pop(place).stop()
        self._stopping[place].add_done_callback(stopped)

    async def _keep_tidying(self) -> None:
        """Retire the reports of deleted clusters, periodically and whenever a controller stops."""

        def in_use(place: Place) -> bool:
            return place in self._stopping or place in self.cache.clusters_by_name()

        while True:
            await clock.wait(self._needs_tidying, self._list_interval)
            self._needs_tidying.clear()
            if not self.why_not_scanning():
                namespaces = self._settings.watch_namespaces or [None]
                try:
                    await store.tidy(self._connections.api, namespaces, in_use)
                except ApiError as error:
                    log.warning("The reports of deleted clusters were not cleaned up. %s", error)
                stopped, self._stopped = self._stopped, set()
                for place in sorted(each for each in stopped if not in_use(each)):
                    await delete_if_gone(self._connections.api, place)

    def _gpu_rates(self) -> RatesByNamespace | None:
        if self.why_not_scanning():
            return None
        rates: dict[str, list[Rates | None]] = {}
        pods = None
        for place, cluster in self._clusters_to_scan().items():
            of_namespace = rates.setdefault(cluster.namespace, [])
            if controller := self._controllers.get(place):
                of_namespace.append(controller.gpus.rates)
            elif (pods := pods or self.cache.pods_by_cluster()).get(cluster.uid):
                of_namespace.append(None)
        return rates

    # The replica's state, for the probes, the metrics and /findings. Each `why_not` method returns
    # None if all is well.

    def why_not_scanning(self) -> str | None:
        if self._shutting_down:
            return "This replica is stopping."
        if not self.election.leads():
            return "This replica is not the leader. Ask the one that is."
        return self._informer.unsynced

    def why_not_scanning_all(self) -> str | None:
        """Also reports an outdated cache, with which a new cluster may go unscanned."""
        return self.why_not_scanning() or self._informer.outdated()

    def why_not_ready(self) -> str | None:
        return self._informer.unsynced

    def why_not_live(self) -> str | None:
        if clock.now() - self._reconciled > _STUCK_SECONDS:
            return "The operator has stopped reconciling."
        return self._informer.stalled()

    def statuses(self) -> Statuses:
        """The status of every RayCluster that this replica should scan, even if it does not yet."""
        return {place: self._status_of(each) for place, each in self._clusters_to_scan().items()}

    def sidecar_problems(self, place: Place) -> dict[str, str | None]:
        return self._controllers[place].sidecar_problems() if place in self._controllers else {}

    def _status_of(self, cluster: Cluster) -> Status:
        controller = self._controllers.get(cluster.place)
        if controller and controller.cluster.uid == cluster.uid:
            return controller.status()
        api, leads = self._connections.api, self.election.leads
        policy = AnnotationPolicy(cluster, api, self.cache, self._settings, leads).policy
        error = ReadError(Cause.NOT_SCANNED, "No scanner is running for it.")
        return Status(policy, Tally(remote_kinds()), error)
