"""Reads and writes LeaseReports in the API server, and cleans up those of deleted clusters."""

import logging
from collections.abc import Callable, Sequence

from lease_reaper.kube.api import CLUSTERS, REPORTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster, Place
from lease_reaper.model.endings import Ending
from lease_reaper.reports.history import History
from lease_reaper.reports.models import ClusterOwner, Condition, LeaseReport, ReportStatus, upgrade
from lease_reaper.runtime import clock
from lease_reaper.views.documents import moment, timestamp

log = logging.getLogger(__name__)

# An unchanged report is written again this often, which shows that the operator is running.
_HEARTBEAT_SECONDS = 300
# How long a report is kept after its cluster was deleted.
_RETENTION_SECONDS = 30 * 86400


class LeaseReportStore:
    """Stores the report of one cluster. It writes only on a change, or at a slow heartbeat."""

    def __init__(self, api: Api, cluster: Cluster, leads: Callable[[], bool]) -> None:
        self._api = api
        self._cluster = cluster
        self._leads = leads
        # The metadata of the stored report, with the resourceVersion that the next write needs.
        self._metadata: Body | None = None
        self._written_content: Body | None = None
        self._written_at = 0.0
        self._last_error: str | None = None

    @property
    def uid(self) -> str | None:
        """The report's uid, if the latest read or write found a report. Without the CRD, None."""
        return str(self._metadata["uid"]) if self._metadata else None

    async def load(self) -> ReportStatus:
        """Read the stored status, which is empty if there is no report yet."""
        stored = await self._read()
        # A report with no uid may be this cluster's, so its breaker has to be kept.
        if stored.cluster_uid and stored.cluster_uid != self._cluster.uid:
            # An earlier cluster had the same name. Keep its history, but not its current state.
            stored.breaker = None
            _close_history(stored)
        return stored

    async def write(self, status: ReportStatus) -> bool:
        """Store a status, and return whether that succeeded.

        Also returns True if the CRD is not installed, because there is then nothing to store.
        """
        content = _without_running_values(status)
        is_recent = clock.now() - self._written_at < _HEARTBEAT_SECONDS
        if content == self._written_content and is_recent:
            return True
        # Until the reply arrives, the API server may hold either the old or the new content.
        self._written_content = None
        try:
            if not await self._put(status):
                return False
        except ApiError as error:
            # If the report existed and has been deleted, the next call creates a new one.
            deleted = error.status == 404 and self._metadata is not None
            no_crd = error.status == 404 and not deleted
            if not deleted and str(error) != self._last_error:
                hint = " Is the LeaseReport CRD installed?" if no_crd else ""
                log.warning("A LeaseReport was not written. %s%s", error, hint)
            self._last_error, self._metadata = str(error), None
            return no_crd
        self._written_content, self._written_at, self._last_error = content, clock.now(), None
        return True

    async def _read(self) -> ReportStatus:
        report = upgrade(await self._api.get(REPORTS, *self._cluster.place) or {})
        self._metadata = report.metadata or None
        return report.status

    async def _put(self, status: ReportStatus) -> bool:
        try:
            return await self._put_once(status)
        except ApiError as error:
            if error.status != 409:
                raise
        # The report has changed: someone labelled it, or a write of ours lost its reply.
        self._metadata = None
        return await self._put_once(status)

    async def _put_once(self, status: ReportStatus) -> bool:
        cluster = self._cluster
        if not self._metadata:
            await self._read()
        # Check the leadership after the read. The resourceVersion is then from our own term, so
        # the request cannot overwrite the next leader's report, however late it arrives.
        if not self._leads():
            return False
        owner = cluster.owner and ClusterOwner(kind=cluster.owner.kind, name=cluster.owner.name)
        report = LeaseReport(
            api_version=REPORTS.api_version,
            kind="LeaseReport",
            metadata=self._metadata or {"namespace": cluster.namespace, "name": cluster.name},
            status=status.model_copy(update={"cluster_uid": cluster.uid, "owner": owner}),
        )
        write = self._api.replace if self._metadata else self._api.create
        self._metadata = (await write(REPORTS, report.to_json()))["metadata"]
        return True


def _without_running_values(status: ReportStatus) -> Body:
    """The status without the values that change with every scan, and so cause no write."""
    content = status.to_json()
    content["lastScanTime"] = "lastScanTime" in content
    for name in ("leakedSeconds", "watchedSeconds"):
        content.get("totals", {}).pop(name, None)
    return content


async def tidy(api: Api, namespaces: Sequence[str | None], in_use: Callable[[Place], bool]) -> None:
    """Retire the report of each RayCluster that no longer exists."""
    if not await api.serves(REPORTS):
        return
    for namespace in namespaces:
        for body in [each async for each in api.list(REPORTS, namespace)]:
            if not in_use((body["metadata"]["namespace"], body["metadata"]["name"])):
                try:
                    await _retire(api, body)
                except ApiError as error:
                    # The report may have been deleted since it was listed.
                    if error.status != 404:
                        raise


async def _retire(api: Api, stored: Body) -> None:
    """Mark a deleted cluster's report as gone. Delete it if it has no history, or has expired."""
    report = upgrade(stored)
    status = report.status
    if status.gone_since:
        if clock.wall_time() - moment(status.gone_since) > _RETENTION_SECONDS:
            await api.delete(REPORTS, stored)
        elif status.to_json() != stored["status"]:
            # Store the upgraded form, which is what `kubectl get` should show.
            await api.replace(REPORTS, report.to_json())
        return
    # The operator's cache may lag, so only the API server can confirm that the cluster is gone.
    if await api.get(CLUSTERS, *report.place):
        return
    if _close_history(status).is_empty:
        await api.delete(REPORTS, stored)
        return
    status.gone_since = timestamp(clock.wall_time())
    status.mark_as_gone()
    status.leaked_gpus = status.blocked_requests = status.nodes = status.nodes_inspected = 0
    status.action_needed = None
    status.conditions = [
        Condition(
            type="Inspected",
            status="False",
            reason="ClusterGone",
            message="The RayCluster is gone. Its report is kept for 30 days.",
            last_transition_time=status.gone_since,
        )
    ]
    await api.replace(REPORTS, report.to_json())


def _close_history(status: ReportStatus) -> History:
    """Move the open findings and pending kills of a deleted cluster into its history."""
    history = History(status)
    history.remember(status.findings, Ending.CLUSTER_GONE)
    history.count_unverified(len(status.pending_kills or ()))
    status.findings, status.pending_kills = [], None
    history.write_to(status, {})
    return history
