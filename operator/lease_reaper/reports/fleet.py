"""Reads the GpuReports and the GpuUsage records of a fleet, with the reader's own rights."""

from collections.abc import AsyncIterator

from lease_reaper.kube.api import GPU_REPORTS, GPU_USAGES, Api, ApiError, Body, Resource
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.reports.gpu_usage import GpuUsage
from lease_reaper.runtime import clock


async def list_reports(api: Api, namespace: str | None, selector: str = "") -> list[ClusterReport]:
    """The reports of one namespace or, with None, of all. `selector` is a label selector."""
    reports = [GpuReport.read(x) async for x in _list(api, GPU_REPORTS, namespace, selector)]
    now = clock.wall_time()
    return [ClusterReport(each, now) for each in sorted(reports, key=lambda each: each.place)]


async def list_usage(api: Api, namespace: str | None) -> list[GpuUsage]:
    """The usage records of one namespace or, with None, of all."""
    return [GpuUsage.read(each) async for each in _list(api, GPU_USAGES, namespace)]


async def _list(
    api: Api, resource: Resource, namespace: str | None, selector: str = ""
) -> AsyncIterator[Body]:
    """List objects. An ApiError keeps its status, and says what the user can do about it."""
    try:
        async for body in api.list(resource, namespace, selector):
            yield body
    except ApiError as error:
        what, message = resource.plural, str(error)
        if error.status == 404:
            cure = "Install the chart, or apply its CRDs after an upgrade."
            message = f"This Kubernetes cluster has no CRD for {what}. {cure}"
        elif error.status == 403:
            where = f"the namespace {namespace}" if namespace else "all namespaces"
            cure = "Ask for the role view there." if namespace else "Give -n with your namespace."
            message = f"You may not list {what} in {where}. {cure}"
        elif error.status == 400 and selector:
            message = f"-l {selector!r} is not a label selector. {error}"
        raise ApiError(error.status, message) from None
