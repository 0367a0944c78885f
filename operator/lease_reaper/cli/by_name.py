"""Connects to a RayCluster by its name or its owner's, for `scan`, `watch` and `gpus`.

It finds the head pod, the token and the TLS files in the same way as the operator, but with the
user's own Kubernetes permissions. Each new connection looks up the head pod again.

With --enforce, it obeys everything that would stop the operator's kills, except the mode `audit`,
and records each kill in Events. Without --enforce, it only reads from Kubernetes.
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
from lease_reaper.kube.team import team_of
from lease_reaper.kube.view import view_of
from lease_reaper.model.errors import Cause, GcsError, ReadError, UsageError
from lease_reaper.model.facts import Node
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.model.names import RayName
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.reads.ports import RayControl
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reports.conditions import MANUAL_HOLDS, MANUAL_REAPS_HELD, stop_in
from lease_reaper.reports.models import ReportStatus, upgrade
from lease_reaper.runtime import tasks
from lease_reaper.scanner.events import Event
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.settings import Settings

_CREDENTIAL_VARIABLES = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_USE_TLS")
# How often a hold is read again, to see whether it has been lifted.
_HOLD_POLL_SECONDS = 10


class _ListedHosts(PodHosts):
    """The cluster's pods, listed whenever the Ray nodes are read, and so before each kill."""

    def __init__(self, api: Api) -> None:
        super().__init__(self._view)
        self.cluster: Cluster | None = None
        self.owner: Owner | None = None
        self._api = api

    async def refresh(self, nodes: Sequence[Node]) -> None:
        try:
            await self.list()
        except ApiError as error:
            raise GcsError(Cause.UNREACHABLE, str(error)) from None
        await super().refresh(nodes)

    async def look_up(self, name: str) -> Sequence[str]:
        """Resolve a pod's DNS name without cluster DNS, which a user's machine cannot reach.

        The first label of the name is the pod's own name, or its IP address with dashes.
        """
        first = name.partition(".")[0]
        ips = ((pod, ip) for pod in self.pods for ip in pod.ips)
        return [ip for pod, ip in ips if first in (pod.name, re.sub("[.:]", "-", ip))]

    async def list(self) -> None:
        assert self.cluster
        self.update(await self._pods_of(self.cluster))

    async def _pods_of(self, cluster: Cluster) -> Sequence[Pod]:
        selector = f"{RAY_PODS},ray.io/cluster={cluster.name}"
        pods = [Pod.read(x) async for x in self._api.list(PODS, cluster.namespace, selector)]
        return [pod for pod in pods if pod.cluster_uid == cluster.uid]

    async def _view(self) -> KubernetesView:
        cluster = self.cluster
        assert cluster

        async def pods_of(name: str) -> Sequence[Pod]:
            try:
                body = await self._api.get(CLUSTERS, cluster.namespace, name)
                return await self._pods_of(Cluster.read(body)) if body else ()
            except ApiError as error:
                fault = (
                    f"The pods of raycluster/{name}, which is part of an upgrade, were not read."
                )
                raise ReadError(Cause.PARTIAL, f"{fault} {error}") from None

        return await view_of(cluster, self.pods, self.owner, pods_of)


class NamedCluster:
    """A RayCluster that a user has named. It gives a scanner its connections and its policy."""

    def __init__(self, api: Api, name: RayName, namespace: str, settings: Settings) -> None:
        self.namespace = namespace
        self._api = api
        self._name = name
        self._settings = settings
        self._hosts = _ListedHosts(api)
        self._ancestors = Ancestors()
        self._annotations = Annotations()
        self._reads_every_annotation = False
        # The hold in the LeaseReport, or POLICY_UNKNOWN if it or the annotations are unreadable.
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
        """Find the cluster, and start port forwarding.

        A wrong name or a missing permission ends the command here, instead of being retried.
        """
        async with Api(login) as api, contextlib.AsyncExitStack() as stack:
            named = cls(api, name, settings.namespace or login.namespace(), settings)
            await named._find()
            if settings.policy().mode is Mode.ENFORCE:
                await named._read_report()
                named._recorder = await stack.enter_async_context(ManualReapRecorder.open(api))
                stack.push_async_callback(tasks.cancel, asyncio.create_task(named._poll_holds()))
            await named._check_access()
            async with Tunnel(api, named._hosts).serve() as named._proxy:
                yield named

    @property
    def cluster(self) -> Cluster:
        assert self._hosts.cluster
        return self._hosts.cluster

    @property
    def team(self) -> str:
        labels = self._ancestors.labels_of_namespace(self.namespace)
        return team_of(self.cluster, self._hosts.owner, labels, self._settings.team_label)

    @property
    def policy(self) -> Policy:
        """The flags set the mode, but the annotations and the operator can hold every kill."""
        return replace(self._settings.policy(), hold=stop_in(self._annotations) or self._hold)

    async def refresh(self) -> None:
        await self._refreshes.fresh()

    async def announce(self, kill: PendingKill) -> bool:
        """Post an Event before a kill, and return whether the kill may go ahead.

        If the cluster has a report, the Event is required, because the operator counts manual reaps
        from Events.
        """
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
        """Read the operator's holds. With no CRD or no report, no operator watches this cluster."""
        report = None
        try:
            if await self._api.serves(REPORTS):
                report = await self._api.get(REPORTS, *self.cluster.place)
        except ApiError as error:
            why = "A kill needs the cluster's LeaseReport, to see if the operator forbids it."
            raise UsageError(f"{why} {error}") from None
        status = upgrade(report or {}).status
        self._has_report = report is not None and not status.gone_since
        self._hold = self._hold_in(status) if self._has_report else None

    def _hold_in(self, status: ReportStatus) -> Hold | None:
        """The hold that a report puts on manual reaps, if any.

        The report's age does not matter, because a hold does not end when the operator is down.
        """
        if not (held := status.condition(MANUAL_REAPS_HELD)):
            raise UsageError(
                f"The LeaseReport {self.cluster.name} does not say whether a person may reap. "
                "Upgrade the operator. If it has been uninstalled, remove its reports."
            )
        if held.status == "False":
            return None
        hold = MANUAL_HOLDS.get(held.reason, Hold.POLICY_UNKNOWN)
        # If this user can read all the annotations, they are more recent than the report.
        is_from_annotations = held.reason in ("Paused", "InvalidAnnotation", "Off")
        return None if is_from_annotations and self._reads_every_annotation else hold

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[RayControl]:
        try:
            await self._find()
            target = await self._target()
        except (ApiError, UsageError) as error:
            raise ReadError(Cause.UNREACHABLE, str(error)) from None
        async with RayClient(replace(target, proxy=self._proxy)) as ray:
            yield ray

    async def _check_access(self) -> None:
        """Fail now if permissions or credentials are missing.

        A head pod that is down is not an error here. The command waits for it, or reports it.
        """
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
        # Try port forwarding once here. In the tunnel, a refusal would seem to come from Ray.
        async with self._api.forward(self.namespace, head.pod.name, target.gcs.port):
            return target

    async def _credentials(self, head: HeadPod) -> Credentials:
        """Take the credentials from the cluster's Secrets, or else from the user's variables."""
        try:
            return await head.credentials(self._annotations)
        except ReadError as error:
            if error.cause is Cause.UNREACHABLE or not any(
                map(os.environ.get, _CREDENTIAL_VARIABLES)
            ):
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
        self._hosts.owner = owner
        for ancestor in ancestors_of(cluster, owner):
            await self._ancestors.read(self._api, ancestor)
        unread = map(self._ancestors.is_forbidden, ancestors_of(cluster, owner))
        self._reads_every_annotation = not any(unread)
        self._annotations = decision_for(cluster, owner, self._ancestors, Mode.AUDIT).annotations
        return cluster

    async def _cluster_of(self, owner: Body) -> str:
        """The name of a RayService's or RayJob's cluster. During an upgrade, the active one."""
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
