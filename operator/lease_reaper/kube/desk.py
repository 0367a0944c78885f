"""Tells a sidecar what it may do. Any replica can answer, since it reads only the API server."""

import math
from dataclasses import dataclass

from aiohttp import web

from lease_reaper.core.findings import Hold
from lease_reaper.engine.session import SharedRead
from lease_reaper.kube.api import REPORTS, Api, ApiError, Body
from lease_reaper.kube.inventory import Inventory
from lease_reaper.kube.objects import Cluster
from lease_reaper.kube.report import NODE_DIGITS
from lease_reaper.kube.warden import ClusterWarden
from lease_reaper.settings import Settings

# For the routine question. The one before a kill is answered from reads of its own.
_GOOD_FOR = 5


@dataclass(frozen=True)
class _File:
    warden: ClusterWarden
    # One read serves all the sidecars of a cluster that ask at the same time.
    report: SharedRead[Body | None]


class Desk:
    def __init__(self, api: Api, inventory: Inventory, settings: Settings) -> None:
        self._api = api
        self._inventory = inventory
        self._settings = settings
        self._files: dict[str, _File] = {}

    async def answer(self, request: web.Request) -> web.Response:
        query = request.query
        cluster = self._inventory.named(query.get("namespace", ""), query.get("cluster", ""))
        if cluster is None:
            raise web.HTTPNotFound(text="The operator watches no such RayCluster.\n")
        file = self._file(cluster)
        report = await (file.report.fresh() if "fresh" in query else file.report.recent(_GOOD_FOR))
        policy = file.warden.policy
        if report is None or policy.hold is Hold.POLICY_UNKNOWN:
            raise web.HTTPServiceUnavailable(text="The API server cannot be read.\n")
        heads = (pod for pod in self._inventory.pods.items.values() if pod.is_head)
        allowed = [pod.graceful_shutdown for pod in heads if pod.cluster_uid == cluster.uid]
        shutdown = max([self._settings.graceful_shutdown_seconds, *allowed])
        return web.json_response(
            {
                "mode": policy.mode,
                "hold": policy.hold,
                "reap_unresponsive_workers": policy.reap_unresponsive_workers,
                "reap_orphan_children": policy.reap_orphan_children,
                "graceful_shutdown_seconds": None if math.isinf(shutdown) else shutdown,
                "operator_inspects_node": _inspects(report, query.get("node", "")),
            }
        )

    def _file(self, cluster: Cluster) -> _File:
        for gone in self._files.keys() - self._inventory.clusters.items.keys():
            del self._files[gone]
        if cluster.uid not in self._files:
            warden = ClusterWarden(
                cluster, self._api, self._inventory, self._settings, lambda: True
            )

            async def read() -> Body | None:
                await warden.refresh()
                try:
                    report = await self._api.get(REPORTS, cluster.namespace, cluster.name)
                except ApiError:
                    return None
                return (report or {}).get("status") or {}

            self._files[cluster.uid] = _File(warden, SharedRead(read))
        return self._files[cluster.uid]


def _inspects(report: Body, node_id: str) -> bool:
    """True unless the leader has said otherwise, so that in doubt only one of the two acts."""
    inspected = next((x for x in report.get("conditions", ()) if x["type"] == "Inspected"), None)
    if inspected is None or inspected["reason"] == "Starting":
        return True
    unread = node_id[:NODE_DIGITS] in report.get("uninspectedNodes", ())
    return report.get("nodesInspected", 0) > 0 and not unread
