"""Answers for a named cluster from its GpuReport, which needs only the role `view`."""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.account.holders import Allocation, Holder
from lease_reaper.cli.wiring import Where
from lease_reaper.kube.api import GPU_REPORTS, Api, Login
from lease_reaper.model.errors import ReaperError
from lease_reaper.model.text import duration
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type
from lease_reaper.reports.cluster_report import ClusterReport, with_each_use
from lease_reaper.reports.fleet import list_reports
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings


async def find_reports(settings: Settings, where: Where) -> list[ClusterReport]:
    """The named cluster's report. A RayService has two during an upgrade, and the older is first.

    The list is empty if there is no report, or if it cannot be read.
    """
    assert where.name
    login = Login(where.context, where.kubeconfig)
    try:
        async with Api(login) as api:
            namespace = settings.namespace or login.namespace()
            if where.name.kind == "RayCluster":
                body = await api.get(GPU_REPORTS, namespace, where.name.name)
                return [ClusterReport(GpuReport.read(body), clock.wall_time())] if body else []
            owned = (x for x in await list_reports(api, namespace) if x.is_of(where.name))
            return sorted(owned, key=lambda x: x.report.metadata.get("creationTimestamp", ""))
    except ReaperError:
        return []


def instead_of_a_live_read(reports: Sequence[ClusterReport]) -> Allocation:
    """The account in a report, with a notice of where it comes from."""
    report, allocation = reports[0], reports[0].present_allocation
    age = "of unknown age" if report.age is None else f"{duration(report.age)} old"
    source = f"This is from the operator's GpuReport, which is {age}."
    notices = [f"{source} You lack the rights or the credentials to read Ray itself."]
    notices += [f"The same owner has another cluster: raycluster/{x.name}." for x in reports[1:]]
    if report.status.dormant and report.status.complete:
        notices.append(report.status.dormant)
    reported_at = None if report.age is None else report.now - report.age
    return replace(allocation, notices=[*notices, *allocation.notices], reported_at=reported_at)


def with_reported_use(allocation: Allocation, reports: Sequence[ClusterReport]) -> Allocation:
    """Give each holder of a live account the use that a fresh report has for the same holder."""
    fresh = [each for each in reports if not each.is_stale]
    measured = {
        _identity(each.node.id, holder): holder.use
        for report in fresh
        for each in report.allocation.nodes
        for outer in each.holders
        for holder in (outer, *outer.inside)
        # Without its start, a task cannot be told from the next one that its worker runs.
        if holder.id and (holder.since or holder.type is not Type.TASK)
    }
    ages = []

    def use_of(node_id: str, holder: Holder) -> Use:
        use = measured.get(_identity(node_id, holder), holder.use)
        if holder.use.state is not UseState.UNKNOWN:
            return holder.use
        if use.state is not UseState.UNKNOWN:
            ages.append(max(each.age or 0 for each in fresh))
        return use

    allocation = with_each_use(allocation, use_of)
    if not ages:
        return allocation
    notice = f"Use is from the operator's GpuReport, which is {duration(ages[0])} old."
    return replace(allocation, notices=[*allocation.notices, notice])


def _identity(node_id: str, holder: Holder) -> object:
    """A task has its worker's id, and the worker's next task is another holder.

    So is a placement group in which other work has started since.
    """
    inside = frozenset(each.id for each in holder.inside)
    return node_id, holder.id, holder.type, tuple(holder.devices), int(holder.since or 0), inside
