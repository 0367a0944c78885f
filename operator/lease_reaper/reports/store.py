"""Stores LeaseReports in the API server, and clears away those of clusters that are gone."""

import json
import logging
from collections.abc import Callable, Sequence

from lease_reaper.kube.api import CLUSTERS, REPORTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster, Place
from lease_reaper.reporting.documents import moment, timestamp
from lease_reaper.reports.history import History
from lease_reaper.runtime import clock

log = logging.getLogger(__name__)

_HEARTBEAT = 300
KEEP = 30 * 86400


class LeaseReportStore:
    """One cluster's report. It is written only on a change, or at a slow heartbeat."""

    def __init__(self, api: Api, cluster: Cluster, leads: Callable[[], bool]) -> None:
        self._api = api
        self._cluster = cluster
        self._leads = leads
        self._body: Body | None = None
        self._gist: str | None = None
        self._written = 0.0
        self._last_fault: str | None = None

    @property
    def uid(self) -> str | None:
        """None unless the latest read or write found a report. Without the CRD none does."""
        return str(self._body["metadata"]["uid"]) if self._body else None

    async def load(self) -> Body:
        """The stored status, or nothing."""
        self._body = await self._api.get(REPORTS, *self._cluster.place)
        stored = dict((self._body or {}).get("status") or {})
        if stored.get("clusterUID") != self._cluster.uid:
            # The history of an earlier cluster of this name stays. Its present state does not.
            stored.pop("breaker", None)
            stored |= _close_history(stored).fields({})
        return stored

    async def write(self, status: Body) -> bool:
        """Whether it is stored. Also true without the CRD, where there is nothing to store."""
        # These two move all the time, and ride along with other changes.
        quiet = {**status["totals"], "leakedSeconds": None}
        gist = json.dumps({**status, "lastScanTime": "lastScanTime" in status, "totals": quiet})
        if gist == self._gist and clock.now() - self._written < _HEARTBEAT:
            return True
        # Until the reply has come, what is stored may be either.
        self._gist = None
        try:
            if not await self._put(status):
                return False
        except ApiError as error:
            # If a report that existed has been deleted, the next call makes a new one.
            deleted = error.status == 404 and self._body is not None
            no_crd = error.status == 404 and not deleted
            if not deleted and str(error) != self._last_fault:
                hint = " Is the LeaseReport CRD installed?" if no_crd else ""
                log.warning("A LeaseReport was not written. %s%s", error, hint)
            self._last_fault, self._body = str(error), None
            return no_crd
        self._gist, self._written, self._last_fault = gist, clock.now(), None
        return True

    async def _put(self, status: Body) -> bool:
        try:
            return await self._put_once(status)
        except ApiError as error:
            if error.status != 409:
                raise
        # Someone has labelled it, or an earlier write of ours has arrived without its reply.
        self._body = None
        return await self._put_once(status)

    async def _put_once(self, status: Body) -> bool:
        cluster = self._cluster
        self._body = self._body or await self._api.get(REPORTS, *cluster.place)
        # Asked after the read: with a resourceVersion from our own term, we cannot overwrite what
        # the next leader has written, however late the request arrives.
        if not self._leads():
            return False
        # The first release gave it an owner, with which its history was deleted.
        metadata = {**(self._body or {}).get("metadata", {}), "ownerReferences": []}
        metadata |= {"namespace": cluster.namespace, "name": cluster.name}
        status = {**status, "clusterUID": cluster.uid}
        if owner := cluster.owner:
            status["owner"] = {"kind": owner.kind, "name": owner.name}
        body = {"apiVersion": REPORTS.api_version, "kind": "LeaseReport", "metadata": metadata}
        write = self._api.replace if self._body else self._api.create
        self._body = await write(REPORTS, {**body, "status": status})
        return True


async def tidy(api: Api, namespaces: Sequence[str | None], in_use: Callable[[Place], bool]) -> None:
    if not await api.serves(REPORTS):
        return
    for namespace in namespaces:
        for report in [each async for each in api.list(REPORTS, namespace)]:
            place = report["metadata"]["namespace"], report["metadata"]["name"]
            retired = "goneSince" in (report.get("status") or {})
            # The cache may lag, so it takes the API server's word that the cluster is gone.
            if not in_use(place) and (retired or not await api.get(CLUSTERS, *place)):
                try:
                    await _retire(api, report)
                except ApiError as error:
                    # It may have been deleted since it was listed.
                    if error.status != 404:
                        raise


def _close_history(status: Body) -> History:
    """Move the open findings and kills of a cluster that is gone out of its status."""
    history = History(status)
    history.remember(status.pop("findings", ()))
    history.count_unverified(len(status.pop("pendingKills", ())))
    return history


async def _retire(api: Api, report: Body) -> None:
    status = dict(report.get("status") or {})
    if since := status.get("goneSince"):
        if clock.wall_time() - moment(since) > KEEP:
            await api.delete(REPORTS, report)
        elif status.get("state") != "Gone":
            await _store_as_gone(api, report, status)
        return
    history = _close_history(status)
    if history.is_empty:
        await api.delete(REPORTS, report)
        return
    now = timestamp(clock.wall_time())
    gone = {"type": "Inspected", "status": "False", "reason": "ClusterGone"}
    gone |= {"message": "The RayCluster is gone. This is kept 30 days.", "lastTransitionTime": now}
    nothing = {"findings": [], "leakedGPUs": 0, "nodes": 0, "nodesInspected": 0}
    status |= {**history.fields({}), **nothing, "conditions": [gone], "goneSince": now}
    await _store_as_gone(api, report, status)


async def _store_as_gone(api: Api, report: Body, status: Body) -> None:
    metadata = {**report["metadata"], "ownerReferences": []}
    status = {**status, "mode": "gone", "state": "Gone"}
    await api.replace(REPORTS, {**report, "metadata": metadata, "status": status})
