"""Stores LeaseReports, and clears away those of clusters that are gone."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from datetime import datetime

from lease_reaper.engine import clock
from lease_reaper.kube.api import CLUSTERS, REPORTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster
from lease_reaper.kube.report import History
from lease_reaper.reporting.documents import timestamp

log = logging.getLogger(__name__)

_HEARTBEAT = 300
KEEP = 30 * 86400


class ReportFile:
    """One cluster's report. It is written only on a change, or at a slow heartbeat."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api = api
        self._cluster = cluster
        self._body: Body | None = None
        self._gist: str | None = None
        self._written = 0.0
        self._last_fault: str | None = None

    async def load(self) -> Body:
        """The stored status, or nothing."""
        self._body = await self._api.get(REPORTS, self._cluster.namespace, self._cluster.name)
        stored = dict((self._body or {}).get("status") or {})
        if stored.get("clusterUID") != self._cluster.uid:
            # The history of an earlier cluster of this name stays. Its breaker does not.
            stored.pop("breaker", None)
        return stored

    async def store(self, status: Body) -> None:
        # These two move all the time, and ride along with other changes.
        quiet = {**status["totals"], "leakedSeconds": None}
        gist = json.dumps({**status, "lastScanTime": "lastScanTime" in status, "totals": quiet})
        if gist == self._gist and clock.now() - self._written < _HEARTBEAT:
            return
        try:
            await self._write(status)
        except ApiError as error:
            # A report that existed has been deleted, as it is with its RayJob or RayService.
            # If the cluster lives on, the next call makes a new one.
            deleted = error.status == 404 and self._body is not None
            if not deleted and str(error) != self._last_fault:
                hint = " Is the LeaseReport CRD installed?" if error.status == 404 else ""
                log.warning("A LeaseReport was not written. %s%s", error, hint)
            self._last_fault, self._body = str(error), None
        else:
            self._gist, self._written, self._last_fault = gist, clock.now(), None

    async def _write(self, status: Body) -> None:
        cluster = self._cluster
        self._body = self._body or await self._api.get(REPORTS, cluster.namespace, cluster.name)
        metadata = {**(self._body or {}).get("metadata", {}), "ownerReferences": []}
        metadata |= {"namespace": cluster.namespace, "name": cluster.name}
        status = {**status, "clusterUID": cluster.uid}
        if owner := cluster.owner:
            # Not the cluster's own, or the history would go with it at every RayService upgrade.
            reference = {"kind": owner.kind, "name": owner.name}
            metadata["ownerReferences"] = [
                {"apiVersion": "ray.io/v1", "uid": owner.uid, **reference}
            ]
            status["owner"] = reference
        body = {"apiVersion": REPORTS.api_version, "kind": "LeaseReport", "metadata": metadata}
        write = self._api.replace if self._body else self._api.create
        self._body = await write(REPORTS, {**body, "status": status})


async def tidy(
    api: Api, namespaces: Sequence[str | None], in_use: Callable[[str, str], bool]
) -> None:
    if not await api.serves(REPORTS):
        return
    for namespace in namespaces:
        for report in [each async for each in api.list(REPORTS, namespace)]:
            place = report["metadata"]["namespace"], report["metadata"]["name"]
            retired = "goneSince" in (report.get("status") or {})
            # The inventory may lag, so it takes the API server's word that the cluster is gone.
            if not in_use(*place) and (retired or not await api.get(CLUSTERS, *place)):
                try:
                    await _retire(api, report)
                except ApiError as error:
                    # It may have gone with its owner since it was listed.
                    if error.status != 404:
                        raise


async def _retire(api: Api, report: Body) -> None:
    status = report.get("status") or {}
    if since := status.get("goneSince"):
        if time.time() - datetime.fromisoformat(since).timestamp() > KEEP:
            await api.delete(REPORTS, report)
        return
    history = History(status)
    history.remember(status.get("findings", []))
    past = history.fields({})
    if not (past["recentReaps"] or past["pastFindings"] or past["totals"]["failedReaps"]):
        await api.delete(REPORTS, report)
        return
    now = timestamp(time.time())
    gone = {"type": "Inspected", "status": "False", "reason": "ClusterGone"}
    gone |= {"message": "The RayCluster is gone. This is kept 30 days.", "lastTransitionTime": now}
    nothing = {"findings": [], "leakedGPUs": 0, "nodes": 0, "nodesInspected": 0}
    status = {**status, **past, **nothing, "conditions": [gone], "goneSince": now}
    await api.replace(REPORTS, {**report, "status": status})
