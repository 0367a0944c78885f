"""One cluster's GpuReport as people see it: with its age, and with what is wrong with it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from lease_reaper.account.holders import Allocation, Holder
from lease_reaper.account.states import GpuState
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.names import RayName
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration
from lease_reaper.model.use import Use
from lease_reaper.reports.gpu_convert import allocation_of, status_of
from lease_reaper.reports.gpu_report import GpuReport, GpuReportStatus
from lease_reaper.views.documents import moment, timestamp


@dataclass(frozen=True)
class ClusterReport:
    """One cluster's GpuReport, as it was at the time `now`."""

    report: GpuReport
    now: float

    @classmethod
    def of_live(cls, allocation: Allocation, namespace: str, name: str, now: float) -> Self:
        """The report of an account that has just been read from Ray, with no operator."""
        status = status_of(allocation)
        status.observed_at, status.stale_after = timestamp(now), timestamp(now + 1)
        return cls(GpuReport(metadata={"namespace": namespace, "name": name}, status=status), now)

    @property
    def namespace(self) -> str:
        return self.report.place[0]

    @property
    def name(self) -> str:
        return self.report.place[1]

    @property
    def status(self) -> GpuReportStatus:
        return self.report.status

    @cached_property
    def allocation(self) -> Allocation:
        return allocation_of(self.status)

    @property
    def present_allocation(self) -> Allocation:
        """The account, as far as it still holds. A GPU that was idle long ago may work by now."""
        if not self.is_stale:
            return self.allocation
        allocation = with_each_use(self.allocation, lambda *_: Use(reason="the report is stale"))
        stale = ReadError(Cause.OUTDATED, self.problem or "")
        return replace(allocation, errors=[stale, *allocation.errors])

    @property
    def is_missing(self) -> bool:
        """Whether this only stands for a cluster that has no report."""
        return not self.status.model_fields_set

    @property
    def age(self) -> float | None:
        """The seconds since the cluster was read. None if the report does not say."""
        observed = self.status.observed_at
        return max(0, self.now - moment(observed)) if observed else None

    @property
    def is_stale(self) -> bool:
        """Whether a running operator would have written the report again by now."""
        return not self.status.stale_after or self.now > moment(self.status.stale_after)

    @property
    def gpus(self) -> dict[GpuState, float]:
        """The GPUs by state. Those of a stale report are all uninspected."""
        counts = self.status.gpus
        gpus = {state: 0 if self.is_stale else counts.of(state) for state in GpuState}
        # So are those in a state of a later release, and those whose count is damaged.
        gpus[GpuState.UNINSPECTED] += max(0, number(counts.total - sum(gpus.values())))
        return gpus

    @property
    def problem(self) -> str | None:
        """Why the report cannot be taken as the whole truth, if it cannot."""
        status = self.status
        if self.is_missing:
            cure = "Check that the operator watches its namespace, and read the operator's log."
            return f"The cluster has no GpuReport, so its GPUs are in no total. {cure}"
        if self.is_stale:
            age = "of unknown age" if self.age is None else f"{duration(self.age)} old"
            return f"The report is stale: it is {age}. Check that the operator is running."
        if status.complete:
            return None
        if status.errors:
            return status.errors[0].message
        if unread := [each.error for each in status.nodes if each.error]:
            return f"{counted(len(unread), 'node')} could not be read in full. {unread[0].message}"
        return "The report is incomplete."

    def is_of(self, name: RayName) -> bool:
        is_cluster = name.kind == "RayCluster"
        return self.name == name.name if is_cluster else self.status.owner == str(name)


def fleet_totals(reports: Iterable[ClusterReport]) -> dict[GpuState, float]:
    counts = [each.gpus for each in reports]
    return {state: number(sum(each[state] for each in counts)) for state in GpuState}


def with_each_use(allocation: Allocation, use_of: Callable[[str, Holder], Use]) -> Allocation:
    """Replace the use of each holder with `use_of(its node's id, the holder)`."""

    def changed(node_id: str, holder: Holder) -> Holder:
        inside = [changed(node_id, each) for each in holder.inside]
        return replace(holder, use=use_of(node_id, holder), inside=inside)

    nodes = [
        replace(each, holders=[changed(each.node.id, holder) for holder in each.holders])
        for each in allocation.nodes
    ]
    return replace(allocation, nodes=nodes)
