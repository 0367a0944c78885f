"""What the page has read: the clusters' reports, the usage records, and what could not be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

from lease_reaper.account.holders import Allocation
from lease_reaper.account.states import GpuState
from lease_reaper.model.names import RayName
from lease_reaper.page.holdings import URGENCY, Holding, holdings_of, model_name
from lease_reaper.page.queues import Queue, queues_of
from lease_reaper.page.view import anchor
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.display import Report
from lease_reaper.reports.gpu_report import GpuCounts
from lease_reaper.reports.gpu_usage import GpuUsage
from lease_reaper.reports.models import StoredFinding

_NO_GPU_REPORT = (
    "It has no GpuReport. Check that the operator runs, is up to date, and watches this namespace."
)
_NO_FINDINGS = "No report of its leaks could be read."


@dataclass(frozen=True)
class Scope:
    """The clusters that the command line has chosen, and how it reaches them."""

    # None means every namespace.
    namespace: str | None = None
    name: RayName | None = None
    selector: str = ""
    # The GCS of a cluster that is read with no Kubernetes.
    address: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def __str__(self) -> str:
        if self.address:
            return f"the Ray cluster at {self.address}"
        where = f"the namespace {self.namespace}" if self.namespace else "all namespaces"
        return f"{self.name} in {where}" if self.name else where


@dataclass(frozen=True)
class Step:
    """Something that the reader can do next."""

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Problem:
    """Why something cannot be shown, and what to do about it."""

    title: str
    detail: str
    steps: Sequence[Step] = ()
    # The API server is away or overloaded, so its last answer is still shown.
    is_passing: bool = False


@dataclass(frozen=True)
class Cluster:
    """One cluster's account and findings."""

    report: ClusterReport
    # None if the cluster has no LeaseReport, or if that could not be read.
    leases: Report | None
    # These three are worked out from the report once, since a large cluster takes a while.
    allocation: Allocation
    all_holdings: Sequence[Holding]
    queues: Sequence[Queue]
    # A cluster that is read directly may be known only by the name of its RayService or RayJob.
    kind: str = "RayCluster"

    @classmethod
    def of(cls, report: ClusterReport, leases: Report | None = None) -> Self:
        key, account = f"{report.namespace}/{report.name}", report.allocation
        return cls(report, leases, account, holdings_of(account, key), queues_of(account, key))

    @property
    def key(self) -> str:
        return f"{self.report.namespace}/{self.report.name}"

    @property
    def team(self) -> str:
        return self.report.status.team or self.report.namespace

    @property
    def problem(self) -> str | None:
        """Why its GPUs may not be as they are shown."""
        return self.report.problem if self.report.report.status.model_fields_set else _NO_GPU_REPORT

    @property
    def is_complete(self) -> bool:
        """Whether a state with no GPUs truly has none. The findings can be ahead of the account."""
        has_a_leak = any(each.is_leak and each.gpus for each in self.findings.values())
        return not (self.problem or (has_a_leak and not self.report.gpus[GpuState.LEAKED]))

    @property
    def is_listed(self) -> bool:
        """Whether its nodes and its waiting work are known. A node may still be unread."""
        return not (self.report.is_stale or self.report.status.errors)

    @property
    def blind_spot(self) -> str | None:
        """Why it may have findings that are not shown."""
        if self.report.status.dormant and not self.problem:
            return None
        return (self.leases.blind_spot if self.leases else _NO_FINDINGS) or self.problem

    @cached_property
    def holdings(self) -> Sequence[Holding]:
        """A stale report's holders may have changed in any way, like its totals."""
        if not self.report.is_stale:
            return self.all_holdings
        return [
            Holding(x.anchor, GpuState.UNINSPECTED, x.amount, x.parts) for x in self.all_holdings
        ]

    @cached_property
    def findings(self) -> Mapping[str, StoredFinding]:
        """The current findings by their anchors, with the leaks first."""
        findings = self.leases.status.findings if self.leases else ()
        ordered = sorted(map(_unless_healthy, findings), key=lambda each: not each.is_leak)
        return {anchor("finding", self.key, each.kind, each.key): each for each in ordered}

    @property
    def models(self) -> list[str]:
        return sorted(model_name(each.model) for each in self.report.status.models)

    def with_only(self, model: str) -> ClusterReport:
        """The report with the totals of one model, or of all if `model` is empty."""
        if not model:
            return self.report
        stored = self.report.report
        wanted = (each for each in stored.status.models if model_name(each.model) == model)
        status = stored.status.model_copy(update={"gpus": next(wanted, GpuCounts())})
        return replace(self.report, report=stored.model_copy(update={"status": status}))

    @property
    def urgency(self) -> tuple[float, ...]:
        """Sorts the clusters that need attention first."""
        gpus, is_stale = self.report.gpus, self.report.is_stale
        waiting = 0 if is_stale else self.report.status.waiting_count
        first, *others = (-gpus[state] for state in URGENCY)
        return first, -bool(waiting), others[0], -bool(self.problem), *others


def _unless_healthy(finding: StoredFinding) -> StoredFinding:
    """Keep a finding that has turned out to be wrong from being shown as a leak to reap."""
    if not finding.was_wrongly_proven:
        return finding
    reason = "This is no leak: real work has started on the worker. Do not end it."
    return finding.model_copy(update={"outcome": "healthy", "reason": reason, "blocks": None})


@dataclass(frozen=True)
class Snapshot:
    """The clusters of a scope, as of the last read that succeeded."""

    scope: Scope
    # None if no read has succeeded.
    read_at: float | None = None
    clusters: Sequence[Cluster] = ()
    # Every LeaseReport, including those of deleted clusters, for their reclaimed GPUs.
    lease_reports: Sequence[Report] | None = None
    problem: Problem | None = None

    def at(self, now: float) -> Self:
        """The same reports at a later time, by which some may have become stale."""
        clusters = [replace(x, report=replace(x.report, now=now)) for x in self.clusters]
        return replace(self, clusters=clusters)


@dataclass(frozen=True)
class History:
    """The usage records of a scope, as of the last read that succeeded."""

    read_at: float | None = None
    records: Sequence[GpuUsage] = ()
    problem: Problem | None = None
    # The values that each filter can take.
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, records: Sequence[GpuUsage], now: float) -> Self:
        rows = {(x.place[0], row.team, row.model) for x in records for row in x.status.rows}
        choices = {
            "namespace": sorted({namespace for namespace, _, _ in rows}),
            "team": sorted({team or namespace for namespace, team, _ in rows}),
            "model": sorted({model_name(model) for _, _, model in rows}),
        }
        return cls(now, records, choices=choices)


class Source(Protocol):
    """Keeps reading in the background, and gives the page the latest that it has."""

    async def run(self) -> None:
        """Read until cancelled."""

    async def snapshot(self) -> Snapshot: ...

    async def history(self) -> History: ...
