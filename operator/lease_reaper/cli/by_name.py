"""Reaches a RayCluster by its name or its owner's, for `scan`, `watch` and `gpus` on a laptop.

It finds the head, the token and the TLS files as the operator does, with the user's own rights.
Each new connection looks the head up anew. With --enforce it also obeys the stops that the operator
obeys, and records each kill in Events. Otherwise it only reads from Kubernetes.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from lease_reaper.controller.cache import RAY_PODS
from lease_reaper.controller.head import read_head, target_of
from lease_reaper.controller.manual_reaps import ManualReapRecorder
from lease_reaper.controller.policy import ancestors_of, decision_for
from lease_reaper.kube.ancestors import Ancestors
from lease_reaper.kube.annotations import Annotations
from lease_reaper.kube.api import CLUSTERS, OWNERS, PODS, REPORTS, Api, ApiError, Body, Login
from lease_reaper.kube.credentials import LAPTOP, HeadPod
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.kube.objects import Cluster, Owner, Pod
from lease_reaper.kube.port_forward import Tunnel
from lease_reaper.model.errors import Cause, GcsError, ReadError, UsageError
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Hold, PendingKill
from lease_reaper.model.names import RayName
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reports.conditions import MANUAL_HOLDS, MANUAL_REAPS_HELD, stop_in
from lease_reaper.reports.models import ReportStatus, upgrade
from lease_reaper.runtime import tasks
from lease_reaper.scanner.events import Event
from lease_reaper.settings import Settings

_OWN_CREDENTIALS = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_USE_TLS")
# How often a hold is read again, to see whether it has been lifted.
_HOLD_POLL_SECONDS = 10


class _ListedHosts(PodHosts):
    """With no watch, the pods are listed whenever the nodes are, and so before each kill."""

    def __init__(self, api: Api) -> None:
        super().__init__()
        self.cluster: Cluster | None = None
        self._api = api

    async def refresh(self, nodes: Sequence[Node]) -> None:
        try:
            await self.list()
        except ApiError as error:
            raise GcsError(Cause.UNREACHABLE, str(error)) from None
        await super().refresh(nodes)

    async def look_up(self, name: str) -> Sequence[str]:
        """A laptop has no cluster DNS. There, a pod's name begins with its own or its dashed IP."""
        first = name.partition(".")[0]
        ips = ((pod, ip) for pod in self.pods for ip in pod.ips)
        return [ip for pod, ip in ips if first in (pod.name, re.sub("[.:]", "-", ip))]

    async def list(self) -> None:
        cluster = self.cluster
        assert cluster
        selector = f"{RAY_PODS},ray.io/cluster={cluster.name}"
        pods = [Pod.read(x) async for x in self._api.list(PODS, cluster.namespace, selector)]
        self.update([pod for pod in pods if pod.cluster_uid == cluster.uid])


class NamedCluster:
    """It is a scanner's way to connect, and its source of policy."""

    def __init__(self, api: Api, name: RayName, namespace: str, settings: Settings) -> None:
        self.namespace = namespace
        self._api = api
        self._name = name
        self._settings = settings
        self._hosts = _ListedHosts(api)
        self._ancestors = Ancestors()
        self._annotations = Annotations()
        self._reads_every_annotation = False
        # What the LeaseReport says, or else that it or the annotations could not be read.
        self._hold: Hold | None = None
        self._has_report = False
        self._refreshes = SharedRead(self._refresh)
        self._recorder: ManualReapRecorder | None = None
        self._proxy: str | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, name: RayName, login: Login, settings: Settings
    ) -> AsyncIterator["NamedCluster"]:
        """A wrong name or a missing permission ends the command here, and is not retried."""
        async with Api(login) as api, contextlib.AsyncExitStack() as stack:
            named = cls(api, name, settings.namespace or login.namespace(), settings)
            await named._find()
            if settings.policy().mode is Mode.ENFORCE:
                await named._read_report()
                named._recorder = await stack.enter_async_context(ManualReapRecorder.open(api))
                stack.push_async_callback(tasks.cancel, asyncio.create_task(named._poll_holds()))
            await named._try_the_head()
            async with Tunnel(api, named._hosts).serve() as named._proxy:
                yield named

    @property
    def cluster(self) -> Cluster:
        assert self._hosts.cluster
        return self._hosts.cluster

    @property
    def policy(self) -> Policy:
        """The flags set the mode. The annotations and the operator can still hold every kill."""
        return replace(self._settings.policy(), hold=stop_in(self._annotations) or self._hold)

    async def refresh(self) -> None:
        await self._refreshes.fresh()

    async def announce(self, kill: PendingKill) -> bool:
        """Whether the kill may go ahead. Where there is a report, it must be able to reach that."""
        if self._recorder and await self._recorder.announce(self.cluster, kill):
            return True
        # An operator may have been installed since the last read.
        await self.refresh()
        return not self._has_report

    def record(self, event: Event) -> None:
        if self._recorder:
            self._recorder.record(self.cluster, event)

    async def _refresh(self) -> None:
        try:
            await self._read_annotations(self.cluster.name)
            if self._recorder:
                await self._read_report()
        except (ApiError, UsageError):
            self._hold = Hold.POLICY_UNKNOWN

    async def _poll_holds(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_POLL_SECONDS)
            if self.policy.hold:
                await self.refresh()

    async def _read_report(self) -> None:
        """With no CRD or no report, no operator watches this cluster, and none can object."""
        report = None
        try:
            if await self._api.serves(REPORTS):
                report = await self._api.get(REPORTS, *self.cluster.place)
        except ApiError as error:
            why = "--enforce reads the cluster's LeaseReport, to see if the operator forbids kills."
            raise UsageError(f"{why} {error}") from None
        status = upgrade(report or {}).status
        self._has_report = report is not None and not status.gone_since
        self._hold = self._hold_in(status) if self._has_report else None

    def _hold_in(self, status: ReportStatus) -> Hold | None:
        """It counts however old the report is: an operator that is down has lifted no stop."""
        if not (held := status.condition(MANUAL_REAPS_HELD)):
            raise UsageError(
                f"The LeaseReport {self.cluster.name} does not say whether a person may reap. "
                "Upgrade the operator. If it has been uninstalled, remove its reports."
            )
        if held.status == "False":
            return None
        hold = MANUAL_HOLDS.get(held.reason, Hold.POLICY_UNKNOWN)
        # The annotations themselves are newer than the report's word on them.
        is_from_annotations = held.reason in ("Paused", "InvalidAnnotation", "Off")
        return None if is_from_annotations and self._reads_every_annotation else hold

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ray]:
        try:
            await self._find()
            target = await self._target()
        except (ApiError, UsageError) as error:
            raise ReadError(Cause.UNREACHABLE, str(error)) from None
        async with RayClient(replace(target, proxy=self._proxy)) as ray:
            yield ray

    async def _try_the_head(self) -> None:
        """A head that is down is for the command itself to wait for, or to report."""
        try:
            await self._target()
        except ApiError as error:
            if error.status in (401, 403):
                raise
        except ReadError as error:
            if error.cause is not Cause.UNREACHABLE:
                raise

    async def _target(self) -> Target:
        head = HeadPod(self._api, await read_head(self._api, self.cluster, self._hosts), LAPTOP)
        credentials = await self._credentials(head)
        target = target_of(head, self.cluster, self._hosts, credentials, self._settings)
        # Inside the tunnel, a refusal by the API server would look like one by Ray.
        async with self._api.forward(self.namespace, head.pod.name, target.gcs.port):
            return target

    async def _credentials(self, head: HeadPod) -> Credentials:
        try:
            return await head.credentials(self._annotations)
        except ReadError as error:
            if error.cause is Cause.UNREACHABLE or not any(map(os.environ.get, _OWN_CREDENTIALS)):
                raise
        return Credentials.from_environment(os.environ)

    async def _find(self) -> None:
        name = self._name.name
        if self._name.kind != "RayCluster":
            name = await self._cluster_of(await self._get(self._name))
        cluster = await self._read_annotations(name)
        if cluster.suspended:
            raise UsageError(f"raycluster/{name} is suspended, so it has no nodes.")
        self._hosts.cluster = cluster
        await self._hosts.list()

    async def _read_annotations(self, name: str) -> Cluster:
        cluster = Cluster.read(await self._get(RayName("RayCluster", name)))
        owner = None
        if cluster.owner:
            owner = Owner.read(await self._get(RayName(cluster.owner.kind, cluster.owner.name)))
        for ancestor in ancestors_of(cluster, owner):
            await self._ancestors.read(self._api, ancestor)
        unread = map(self._ancestors.is_forbidden, ancestors_of(cluster, owner))
        self._reads_every_annotation = not any(unread)
        self._annotations = decision_for(cluster, owner, self._ancestors, Mode.AUDIT).annotations
        return cluster

    async def _cluster_of(self, owner: Body) -> str:
        """During an upgrade, the one that serves."""
        spec, status = owner.get("spec") or {}, owner.get("status") or {}
        if spec.get("suspend"):
            raise UsageError(f"{self._name} is suspended, so it has no nodes.")
        places = (status.get("activeServiceStatus"), status.get("pendingServiceStatus"), status)
        named = (each.get("rayClusterName") for each in places if each)
        chosen = (spec.get("clusterSelector") or {}).get("ray.io/cluster")
        if name := next(filter(None, named), chosen):
            return str(name)
        async for body in self._api.list(CLUSTERS, self.namespace):
            cluster = Cluster.read(body)
            if cluster.owner and cluster.owner.uid == owner["metadata"]["uid"]:
                return cluster.name
        raise UsageError(f"{self._name} has no RayCluster just now.")

    async def _get(self, name: RayName) -> Body:
        resource = OWNERS.get(name.kind, CLUSTERS)
        if body := await self._api.get(resource, self.namespace, name.name):
            return body
        look = f"kubectl get {resource.plural} -A"
        raise UsageError(f"There is no {name} in the namespace {self.namespace}. Try: {look}")
