"""Connects to a RayCluster's GCS, using the address, port and credentials of its head pod."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kube.annotations import PREFIX
from lease_reaper.kube.api import PODS, Api, ApiError, Body
from lease_reaper.kube.credentials import OPERATOR, HeadPod
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.kube.objects import Cluster, Pod
from lease_reaper.kube.view import view_of
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.model.policy import Mode
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.client import Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.reads.ports import Dormant, RayControl
from lease_reaper.settings import Settings

OpenRay = Callable[[Target], AbstractAsyncContextManager[RayControl]]


class HeadConnector:
    """Opens a connection to one cluster's GCS whenever the scanner calls `connect`."""

    def __init__(
        self,
        cluster: Cluster,
        api: Api,
        open_ray: OpenRay,
        source: AnnotationPolicy,
        settings: Settings,
        cache: Cache,
    ) -> None:
        self._cluster = cluster
        self._api = api
        self._open_ray = open_ray
        self._source = source
        self._settings = settings
        self._cache = cache
        self.hosts = PodHosts(self._view)

    def update(self, cluster: Cluster, pods: Sequence[Pod]) -> None:
        self._cluster = cluster
        self.hosts.update(pods)

    @property
    def pods(self) -> Sequence[Pod]:
        return self.hosts.pods

    @property
    def route(self) -> object:
        """The values that a connection depends on. When they change, the scanner must reconnect."""
        head, annotations = self.hosts.head, self._source.annotations
        place = head and (head.uid, head.container_id, head.ips)
        return place, str(self.dormant), annotations.token_secret, annotations.tls_secret

    @property
    def dormant(self) -> Dormant | None:
        """The reason why there is nothing to scan at the moment, if there is one."""
        if self._source.policy.mode is Mode.OFF:
            decision = self._source.decision
            where = decision.mode_source if decision.is_stopped else decision.main
            why = f"The mode is off. To inspect the cluster, set {PREFIX}mode of {where} to audit."
            return Dormant(why, nodes_remain=True)
        if self._cluster.suspended:
            return Dormant("The cluster is suspended.", nodes_remain=False)
        if not self.pods:
            return Dormant("The cluster has no pods.", nodes_remain=False)
        if all(pod.is_pending for pod in self.pods):
            # For example, the pods are in the queue of a scheduler like Volcano, YuniKorn or KAI.
            return Dormant("None of the cluster's pods has started yet.", nodes_remain=False)
        return None

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[RayControl]:
        if dormant := self.dormant:
            raise dormant
        reader = replace(OPERATOR, reads_secrets=self._settings.read_secrets)
        head = HeadPod(self._api, await read_head(self._api, self._cluster, self.hosts), reader)
        credentials = await head.credentials(self._source.annotations)
        target = target_of(head, self._cluster, self.hosts, credentials, self._settings)
        async with self._open_ray(target) as ray:
            yield ray

    async def _view(self) -> KubernetesView:
        """Build the view from the cache, with no request to the API server."""
        cluster, cache = self._cluster, self._cache

        async def pods_of(name: str) -> Sequence[Pod]:
            other = cache.clusters_by_name().get((cluster.namespace, name))
            return cache.pods_by_cluster().get(other.uid, ()) if other else ()

        maker = cluster.owner
        owner = cache.owners[maker.kind].items.get(maker.uid) if maker else None
        return await view_of(cluster, self.pods, owner, pods_of)


async def read_head(api: Api, cluster: Cluster, hosts: PodHosts) -> Body:
    """Read the head pod from the API server.

    The cache is not enough. Its address may now belong to another pod, which must not be sent the
    cluster's token.
    """
    head = hosts.head
    try:
        body = head and await api.get(PODS, head.namespace, head.name)
    except ApiError as error:
        cause = Cause.NO_CREDENTIALS if error.status == 403 else Cause.UNREACHABLE
        raise ReadError(cause, str(error)) from None
    if not body or (pod := Pod.read(body)).cluster_uid != cluster.uid or not pod.ips:
        why = _why_no_head(cluster, hosts.pods)
        raise ReadError(Cause.UNREACHABLE, f"The cluster has no running head pod.{why}")
    return body


def _why_no_head(cluster: Cluster, pods: Sequence[Pod]) -> str:
    """Kubernetes' reason for a head that is not running, as a sentence that can be appended."""
    for pod in pods:
        if pod.is_head and pod.state and pod.state.problem:
            return f" Pod {pod.name} cannot start: {pod.state.problem}."
    return f" KubeRay cannot create a pod: {cluster.pod_failure}." if cluster.pod_failure else ""


def target_of(
    head: HeadPod, cluster: Cluster, hosts: PodHosts, credentials: Credentials, settings: Settings
) -> Target:
    """Collect what a Ray client needs in order to connect to the GCS in a head pod."""
    port, shutdown = head.setting("RAY_PORT") or cluster.gcs_port, head.pod.graceful_shutdown
    gcs = Address.parse(f"[{head.pod.ips[0]}]:{port}")
    if gcs is None:
        raise ReadError(Cause.NOT_RAY, f"The GCS port {port!r} in rayStartParams is not valid.")
    timeout = settings.call_timeout_seconds
    return Target(gcs, credentials, timeout, hosts=hosts, graceful_shutdown=lambda: shutdown)
