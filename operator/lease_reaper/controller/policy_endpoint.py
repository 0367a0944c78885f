"""Serves `/policy`, where a sidecar asks what it may do and whether the operator inspects its node.

Any replica can answer, since all the information is in the API server. Sidecars of an earlier
release refuse a value that they do not know. So fields may be added to the answer, but an existing
field must never get a new value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.kube.api import REPORTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.outcomes import Hold
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reports.build import NODE_ID_DIGITS
from lease_reaper.reports.conditions import BETWEEN_SCANS
from lease_reaper.reports.models import LeaseReport, ReportStatus, upgrade
from lease_reaper.settings import Settings
from lease_reaper.sidecar_contract import key_digest

# How long a read is reused for a sidecar's routine requests. The request before a kill has the
# parameter `fresh`, and always causes a new read.
_REUSE_READ_SECONDS = 5


@dataclass(frozen=True)
class _Reads:
    source: AnnotationPolicy
    # One read serves all the sidecars of a cluster that ask at the same time.
    report: SharedRead[LeaseReport | None]


class PolicyEndpoint:
    """The route's handler. If the API server cannot be read it fails, and the sidecar audits."""

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api = api
        self._cache = cache
        self._settings = settings
        self._reads: dict[str, _Reads] = {}

    async def handle(self, request: web.Request) -> web.Response:
        return web.json_response(await self.answer(request.query))

    async def answer(self, query: Mapping[str, str]) -> Body:
        place = query.get("namespace", ""), query.get("cluster", "")
        cluster = self._cache.clusters_by_name().get(place)
        if cluster is None:
            raise web.HTTPNotFound(text="The operator watches no such RayCluster.\n")
        reads = self._reads_of(cluster)
        report = await (
            reads.report.fresh() if "fresh" in query else reads.report.recent(_REUSE_READ_SECONDS)
        )
        policy = reads.source.policy
        if report is None or policy.hold is Hold.POLICY_UNKNOWN:
            raise web.HTTPServiceUnavailable(text="The API server cannot be read.\n")
        heads = (pod for pod in self._cache.pods.items.values() if pod.is_head)
        allowed = [pod.graceful_shutdown for pod in heads if pod.cluster_uid == cluster.uid]
        shutdown = max([self._settings.graceful_shutdown_seconds, *allowed])
        key = report.metadata.get("uid")
        return {
            "mode": policy.mode,
            "hold": policy.hold,
            "reap_unresponsive_workers": policy.reap_unresponsive_workers,
            "reap_orphan_children": policy.reap_orphan_children,
            "graceful_shutdown_seconds": None if math.isinf(shutdown) else shutdown,
            "kinds": sorted(REMOTE_KINDS),
            "operator_inspects_node": _inspects(report.status, query.get("node", "")),
            "findings_key_digest": key_digest(key) if key else None,
        }

    def _reads_of(self, cluster: Cluster) -> _Reads:
        for gone in self._reads.keys() - self._cache.clusters.items.keys():
            del self._reads[gone]
        if cluster.uid not in self._reads:
            source = AnnotationPolicy(cluster, self._api, self._cache, self._settings, lambda: True)

            async def read() -> LeaseReport | None:
                await source.refresh()
                try:
                    report = upgrade(await self._api.get(REPORTS, *cluster.place) or {})
                except ApiError:
                    return None
                source.remembered = report.status.annotated_ancestors
                return report

            self._reads[cluster.uid] = _Reads(source, SharedRead(read))
        return self._reads[cluster.uid]


def _inspects(report: ReportStatus, node_id: str) -> bool:
    """Whether the operator inspects a node, according to the leader's report.

    In doubt the answer is yes. The sidecar then leaves the node's leases to the operator, so that
    the two never act on the same leak.
    """
    inspected = report.condition("Inspected")
    if inspected is None or inspected.reason in BETWEEN_SCANS:
        return True
    unread = node_id[:NODE_ID_DIGITS] in report.uninspected_nodes
    return report.nodes_inspected > 0 and not unread
