"""Runs the engine for one RayCluster, and keeps its report."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.policy import Mode
from lease_reaper.engine import clock, events
from lease_reaper.engine.cluster import ClusterWatch
from lease_reaper.engine.ports import Dormant, Ray
from lease_reaper.kube import report
from lease_reaper.kube.access import HeadPod
from lease_reaper.kube.annotations import PREFIX
from lease_reaper.kube.api import PODS, Api, ApiError, Body
from lease_reaper.kube.archive import ReportFile
from lease_reaper.kube.events import Herald
from lease_reaper.kube.inventory import Inventory
from lease_reaper.kube.objects import Cluster, Pod
from lease_reaper.kube.sidecars import sidecar_findings
from lease_reaper.kube.warden import ClusterWarden
from lease_reaper.raycluster.address import Address, ip_of
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.reporting.documents import Document, total
from lease_reaper.reporting.log import audit_trail
from lease_reaper.settings import Settings

log = logging.getLogger(__name__)

# How often the status is compared with the report, and the least time between two writes.
_REPORT_INTERVAL = 5
_REPORT_PAUSE = 1


class Steward:
    def __init__(
        self,
        cluster: Cluster,
        api: Api,
        inventory: Inventory,
        herald: Herald,
        settings: Settings,
        leads: Callable[[], bool],
    ) -> None:
        self.cluster = cluster
        self._api = api
        self._herald = herald
        self._settings = settings
        self._leads = leads
        self._warden = ClusterWarden(cluster, api, inventory, settings, leads)
        owner = cluster.owner and {"kind": cluster.owner.kind, "name": cluster.owner.name}
        trail = audit_trail(
            {"namespace": cluster.namespace, "cluster": cluster.name, "owner": owner}
        )
        listeners = [trail, self._hear]
        self.engine = ClusterWatch(self._connect, self._warden, settings.tuning(), listeners)
        self._file = ReportFile(api, cluster)
        self._history: report.History | None = None
        self._conditions: list[Body] = []
        self._last_reset = ""
        self._pods: Sequence[Pod] = ()
        self._hosts: dict[str, bool] = {}
        self._route: object = None
        self._faults: tuple[str, ...] = ()
        self._from_sidecars: list[Document] = []
        self._news = asyncio.Event()
        self._tasks = [asyncio.create_task(self._keep_report())]

    def update(self, cluster: Cluster, pods: Sequence[Pod]) -> None:
        """Take in the latest of the inventory. A change is only a prompt: Ray confirms it."""
        before, self.cluster, self._pods = self._pods, cluster, pods
        self._hosts = {}
        for pod in pods:
            for ip in pod.ips:
                self._hosts[ip] = self._hosts.get(ip, False) or pod.terminating
        wishes, head = self._warden.wishes, self._head
        place = head and (head.uid, head.container_id, head.ips)
        route = place, self._dormant, wishes.token_secret, wishes.tls_secret
        if route != self._route or pods != before:
            self.engine.prompt(reconnect=route != self._route)
        self._route = route
        if wishes.faults and wishes.faults != self._faults:
            message = f"{'; '.join(wishes.faults)}. Nothing is killed until that is mended."
            log.warning("%s/%s: %s", cluster.namespace, cluster.name, message)
            self._herald.post(cluster, "InvalidAnnotation", message)
        self._faults = wishes.faults
        self._news.set()

    def stop(self) -> asyncio.Task[None]:
        """No kill starts after this call. The task ends once the last report is written."""
        for task in self._tasks:
            task.cancel()
        return asyncio.create_task(self._finish(self.engine.stop()))

    async def _finish(self, engine_stopped: asyncio.Future[None]) -> None:
        await engine_stopped
        await asyncio.wait(self._tasks)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._write_report(), 3)

    @property
    def _head(self) -> Pod | None:
        heads = [pod for pod in self._pods if pod.is_head and pod.ips]
        return min(heads, key=lambda pod: pod.terminating, default=None)

    @property
    def _dormant(self) -> str | None:
        if self._warden.policy.mode is Mode.OFF:
            return f"The mode is off. To inspect the cluster, set {PREFIX}mode to audit."
        if self.cluster.suspended:
            return "The cluster is suspended."
        return None if self._pods else "The cluster has no pods."

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Ray]:
        if self._dormant:
            raise Dormant(self._dormant)
        body = await self._read_head()
        head = HeadPod(self._api, body, read_secrets=self._settings.read_secrets)
        pod = Pod.read(body)
        port = head.setting("RAY_PORT") or self.cluster.gcs_port
        gcs = Address.parse(f"[{pod.ips[0]}]:{port}")
        if gcs is None:
            raise ReadError(Cause.NOT_RAY, f"The GCS port {port!r} of rayStartParams is no port.")
        target = Target(
            gcs,
            await head.credentials(self._warden.wishes),
            self._settings.call_timeout_seconds,
            owns=lambda host: str(ip_of(host)) in self._hosts,
            leaving=lambda host: self._hosts.get(str(ip_of(host)), False),
            graceful_shutdown=lambda: pod.graceful_shutdown,
        )
        async with RayClient(target) as ray:
            yield ray

    async def _read_head(self) -> Body:
        """From the API server itself: a token must not follow an address that has moved on."""
        head = self._head
        try:
            body = head and await self._api.get(PODS, head.namespace, head.name)
        except ApiError as error:
            raise ReadError(Cause.UNREACHABLE, str(error)) from None
        if not body or (pod := Pod.read(body)).cluster_uid != self.cluster.uid or not pod.ips:
            raise ReadError(Cause.UNREACHABLE, "The cluster has no running head pod.")
        return body

    def _hear(self, event: events.Event) -> None:
        assert self._history
        self._history.record(event)
        self._herald.tell(self.cluster, event)
        self._news.set()

    async def _keep_report(self) -> None:
        # The engine waits for this, since an open breaker must be known before any kill.
        stored = await self._load_report()
        self._history = report.History(stored)
        self._conditions = stored.get("conditions", [])
        breaker = stored.get("breaker", {})
        self.engine.breaker.is_open = breaker.get("open", False)
        self.engine.breaker.failures = breaker.get("failures", 0)
        self._last_reset = breaker.get("lastReset", self._warden.wishes.reset_breaker)
        self.engine.start()
        self._tasks.append(asyncio.create_task(self._follow_sidecars(self._history)))
        while True:
            await asyncio.sleep(_REPORT_PAUSE)
            self._news.clear()
            if (reset := self._warden.wishes.reset_breaker) and reset != self._last_reset:
                self._last_reset = reset
                self.engine.reset_breaker()
                self._herald.post(self.cluster, "BreakerReset", "Kills may go on.", warning=False)
            await self._warden.recover()
            await self._write_report()
            await clock.wait(self._news, _REPORT_INTERVAL)

    async def _load_report(self) -> Body:
        while True:
            try:
                return await self._file.load()
            except ApiError as error:
                log.warning("%s waits for its LeaseReport. %s", self.cluster.name, error)
                await asyncio.sleep(_REPORT_INTERVAL)

    async def _write_report(self) -> None:
        if self._history is None or not self._leads():
            return
        status, breaker = self.engine.status(), self.engine.breaker
        wishes = self._warden.wishes
        self._conditions = report.conditions(status, wishes, self._conditions, time.time())
        await self._file.store(
            {
                **report.present_fields(status, self._from_sidecars),
                **self._history.fields(total(status.tally.leaked_seconds)),
                "conditions": self._conditions,
                "breaker": {
                    "open": breaker.is_open,
                    "failures": breaker.failures,
                    "lastReset": self._last_reset,
                },
            }
        )

    async def _follow_sidecars(self, history: report.History) -> None:
        while True:
            self._from_sidecars = await sidecar_findings(() if self._dormant else self._pods)
            for finding in self._from_sidecars:
                history.record_sidecar(finding)
            await asyncio.sleep(self._settings.sweep_interval_seconds)
