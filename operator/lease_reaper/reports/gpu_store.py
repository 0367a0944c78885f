"""Writes one cluster's GpuReport to the API server, and deletes those of deleted clusters."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from lease_reaper.kube.api import CLUSTERS, GPU_REPORTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster, Place
from lease_reaper.reports.gpu_report import GpuReport, GpuReportStatus
from lease_reaper.runtime import clock
from lease_reaper.views.documents import timestamp

log = logging.getLogger(__name__)

# An unchanged report is written again after this many intervals, to show that the operator runs.
_HEARTBEAT_INTERVALS = 3
# A report is stale this many intervals after its cluster was read, plus time for a new leader.
_STALE_INTERVALS, _HANDOVER_SECONDS = 5, 60
# Writes that hang must leave connections for the Lease, and for the record that a kill waits for.
# The client has 100, and the reports of all clusters fall due together after a change of leader.
_WRITES_AT_ONCE = 16
_TURNS: WeakKeyDictionary[Api, asyncio.Semaphore] = WeakKeyDictionary()
# These figures differ in every read, so they alone cause no write.
_FIGURES = {"use": {"utilization", "memory_mib", "idle_seconds"}}
_RUNNING_VALUES: Any = {
    "nodes": {"__all__": {"holders": {"__all__": {**_FIGURES, "inside": {"__all__": _FIGURES}}}}}
}


class GpuReportStore:
    """Stores one cluster's report: on a change, at most once in `interval`, and at a heartbeat."""

    def __init__(
        self, api: Api, cluster: Cluster, leads: Callable[[], bool], interval: float
    ) -> None:
        self._api = api
        self._turn = _TURNS.setdefault(api, asyncio.Semaphore(_WRITES_AT_ONCE))
        self._cluster = cluster
        self._leads = leads
        self._interval = interval
        # The metadata of the stored report, with the resourceVersion that the next write needs.
        self._metadata: Body | None = None
        self._written: object = None
        self._tried_at = -math.inf
        self._last_error: str | None = None

    @property
    def may_write(self) -> bool:
        return clock.now() - self._tried_at >= self._interval

    @property
    def needs_a_write(self) -> bool:
        """Whether a write is due even if nothing has changed."""
        is_old = clock.now() - self._tried_at >= _HEARTBEAT_INTERVALS * self._interval
        return is_old or self._written is None

    async def write(
        self, status: GpuReportStatus, labels: Mapping[str, str], read_at: float
    ) -> None:
        """Store a status if it is new or a write is due. A failure is logged, and not raised."""
        content = hash(status.model_dump_json(exclude=_RUNNING_VALUES)), labels
        if content == self._written and not self.needs_a_write:
            return
        self._tried_at, self._written = clock.now(), None
        status.cluster_uid, status.observed_at = self._cluster.uid, timestamp(read_at)
        lifetime = _STALE_INTERVALS * self._interval + _HANDOVER_SECONDS
        status.stale_after = timestamp(read_at + lifetime)
        try:
            async with self._turn:
                try:
                    await self._put(status, labels)
                except ApiError as error:
                    # Someone has changed or deleted the report since our last write.
                    if not (self._metadata and error.status in (404, 409)):
                        raise
                    self._metadata = None
                    await self._put(status, labels)
        except ApiError as error:
            if str(error) != self._last_error:
                hint = " Apply the chart's CRDs." if error.status == 404 else ""
                name = "/".join(self._cluster.place)
                log.warning("The GpuReport of %s was not written. %s%s", name, error, hint)
            self._metadata, self._last_error = None, str(error)
        else:
            self._written, self._last_error = content, None

    async def _put(self, status: GpuReportStatus, labels: Mapping[str, str]) -> None:
        cluster = self._cluster
        if not self._metadata:
            stored = await self._api.get(GPU_REPORTS, *cluster.place)
            self._metadata = stored["metadata"] if stored else None
        # As for a LeaseReport, a resourceVersion from our own term makes a late write harmless.
        if not self._leads():
            return
        owner = {"apiVersion": CLUSTERS.api_version, "kind": "RayCluster"}
        owner |= {"name": cluster.name, "uid": cluster.uid}
        metadata = self._metadata or {"namespace": cluster.namespace, "name": cluster.name}
        report = GpuReport(
            api_version=GPU_REPORTS.api_version,
            kind="GpuReport",
            metadata=metadata | {"labels": dict(labels), "ownerReferences": [owner]},
            status=status,
        )
        write = self._api.replace if self._metadata else self._api.create
        self._metadata = (await write(GPU_REPORTS, report.to_json()))["metadata"]


async def delete_if_gone(api: Api, place: Place) -> None:
    """Delete a report whose RayCluster no longer exists.

    Kubernetes' garbage collector does the same, for a cluster that goes while no operator runs.
    """
    try:
        if not await api.get(CLUSTERS, *place) and (report := await api.get(GPU_REPORTS, *place)):
            await api.delete(GPU_REPORTS, report)
    except ApiError as error:
        if error.status not in (404, 409):
            log.warning("The GpuReport of %s/%s was not deleted. %s", *place, error)
