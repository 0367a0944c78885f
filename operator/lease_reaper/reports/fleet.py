"""Reads the GpuReports and the GpuUsage records of a fleet, with the reader's own rights."""

from collections.abc import AsyncIterator, Sequence
from datetime import timedelta

from lease_reaper.kube.api import (
    CLUSTERS,
    GPU_REPORTS,
    GPU_USAGES,
    REPORTS,
    Api,
    ApiError,
    Body,
    Resource,
)
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.reports.gpu_usage import GpuUsage, day_of
from lease_reaper.runtime import clock

# A little more than the days that records are kept by default.
_DAYS_TO_LEAVE_OUT = 100


async def list_reports(api: Api, namespace: str | None, selector: str = "") -> list[ClusterReport]:
    """The reports of one namespace or, with None, of all. `selector` is a label selector."""
    reports = [GpuReport.read(x) async for x in _list(api, GPU_REPORTS, namespace, selector)]
    now = clock.wall_time()
    return [ClusterReport(each, now) for each in sorted(reports, key=lambda each: each.place)]


async def with_unreported(
    api: Api, reports: Sequence[ClusterReport], namespace: str | None, selector: str = ""
) -> list[ClusterReport]:
    """Add an empty report for each cluster that has none, so that the totals do not look whole.

    A user who may not list RayClusters learns of the clusters from their LeaseReports.
    """
    known = await list_if_possible(api, CLUSTERS, namespace, selector)
    if known is None and not selector:
        known = await list_if_possible(api, REPORTS, namespace)
    existing = (x["metadata"] for x in known or () if not (x.get("status") or {}).get("goneSince"))
    places = {(each["namespace"], each["name"]) for each in existing}
    unreported = places - {each.report.place for each in reports}
    empty = (GpuReport(metadata={"namespace": x, "name": name}) for x, name in unreported)
    added = (ClusterReport(each, clock.wall_time()) for each in empty)
    return sorted([*reports, *added], key=lambda each: each.report.place)


async def list_if_possible(
    api: Api, resource: Resource, namespace: str | None, selector: str = ""
) -> list[Body] | None:
    """List a resource that is not essential. None if the user may not list it, or it has no CRD."""
    try:
        return [each async for each in api.list(resource, namespace, selector)]
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return None


async def list_usage(api: Api, namespace: str | None, since: float = 0) -> list[GpuUsage]:
    """The records of one namespace or, with None, of all. Some may be from before `since`."""
    # A field selector cannot compare, so it names each unwanted day.
    earlier = (day_of(since) - timedelta(days=n + 1) for n in range(_DAYS_TO_LEAVE_OUT))
    fields = ",".join(f"metadata.name!={day}" for day in earlier) if since > 0 else ""
    return [GpuUsage.read(x) async for x in _list(api, GPU_USAGES, namespace, fields=fields)]


async def _list(
    api: Api, resource: Resource, namespace: str | None, selector: str = "", fields: str = ""
) -> AsyncIterator[Body]:
    """List objects. An ApiError keeps its status, and says what the user can do about it."""
    try:
        async for body in api.list(resource, namespace, selector, fields):
            yield body
    except ApiError as error:
        what, message = resource.plural, str(error)
        if error.status == 404:
            cure = "Install the chart, or apply its CRDs after an upgrade."
            message = f"This Kubernetes cluster has no CRD for {what}. {cure}"
        elif error.status == 403:
            where = f"the namespace {namespace}" if namespace else "all namespaces"
            cure = "Give -n with your namespace."
            if namespace:
                cure = "Ask for the role view there, or for these rights: see docs/access.md."
            message = f"You may not list {what} in {where}. {cure}"
        elif error.status == 400 and selector:
            message = f"-l {selector!r} is not a label selector. {error}"
        raise ApiError(error.status, message) from None
