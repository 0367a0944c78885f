"""Prepares the view Fleet: the totals, what needs attention, and one row for each cluster."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lease_reaper.account.states import GpuState
from lease_reaper.page.attention import Group, attention
from lease_reaper.page.holdings import Holding
from lease_reaper.page.paging import Page, Pager
from lease_reaper.page.snapshot import Cluster
from lease_reaper.page.totals import Totals
from lease_reaper.page.view import View
from lease_reaper.reports.cluster_report import fleet_totals

_CLUSTERS_A_PAGE = 25
_HOLDERS_A_PAGE = 25


@dataclass(frozen=True)
class Row:
    """A cluster, with its GPUs of the chosen model."""

    cluster: Cluster
    totals: Totals

    @property
    def waiting(self) -> int | None:
        """How many requests wait. None if that is unknown."""
        count = self.cluster.report.status.waiting_count
        return (
            None if self.cluster.report.is_stale or not (count or self.cluster.is_listed) else count
        )


@dataclass(frozen=True)
class FleetView:
    """Everything that the template of the fleet shows."""

    # The values that each filter can take.
    choices: Mapping[str, Sequence[str]]
    totals: Totals
    # The number of clusters in the totals.
    counted: int
    # False if some cluster may have GPUs that are in no total.
    is_listed: bool
    waiting: int
    oldest_report_seconds: float | None
    attention: Sequence[Group]
    clusters: Page[Row]
    # The holders that match the search or the state. None if neither is given.
    holders: Page[tuple[Cluster, Holding]] | None


def _most(state: GpuState) -> Callable[[Row], object]:
    return lambda row: (-row.totals.by_state[state], not row.cluster.problem)


_ORDERS: dict[str, Callable[[Row], object]] = {
    "name": lambda row: (row.cluster.report.name, row.cluster.key),
    "gpus": lambda row: -row.totals.total,
    "waiting": lambda row: -(row.waiting or 0),
    "findings": lambda row: -len(row.cluster.findings),
    **{state.value: _most(state) for state in GpuState},
}


def fleet_view(everything: Sequence[Cluster], view: View, pager: Pager) -> FleetView:
    """The state filter narrows the lists but not the totals, whose tiles set that filter."""
    holdings = {x.key: _matching(x, view) for x in everything if _passes_filters(x, view)}
    clusters = [
        each
        for each in sorted(everything, key=lambda each: each.urgency)
        if each.key in holdings and (holdings[each.key] or _is_found(each, view))
    ]
    reports = [each.with_only(view.model) for each in clusters]
    rows = [
        Row(cluster, Totals(report.gpus, cluster.is_complete))
        for cluster, report in zip(clusters, reports, strict=True)
    ]
    waiting = sum(row.waiting or 0 for row in rows)
    if state := next((each for each in GpuState if each == view.state), None):
        rows = [x for x in rows if x.totals.by_state[state] or _is_unread(x, state)]
    if order := _ORDERS.get(view.sort or view.state):
        rows.sort(key=order)  # type: ignore[arg-type]

    holders = None
    if view.q or (state and state is not GpuState.FREE):
        found = [(x, y) for x in clusters for y in holdings[x.key] if state in (None, y.state)]
        found.sort(key=lambda pair: pair[1].urgency)
        holders = pager.page("holders", found, _HOLDERS_A_PAGE)
    return FleetView(
        choices={
            "namespace": sorted({each.report.namespace for each in everything}),
            "team": sorted({each.team for each in everything}),
            "model": sorted({model for each in everything for model in each.models}),
        },
        totals=Totals(fleet_totals(reports), all(each.is_complete for each in clusters)),
        counted=len(clusters),
        is_listed=all(each.is_listed for each in clusters),
        waiting=waiting,
        oldest_report_seconds=max((x.age for x in reports if x.age is not None), default=None),
        attention=attention(clusters, view.model),
        clusters=pager.page("clusters", rows, _CLUSTERS_A_PAGE),
        holders=holders,
    )


def _passes_filters(cluster: Cluster, view: View) -> bool:
    # A cluster that could not be read may have any model.
    may_have_model = view.model in ("", *cluster.models) or (cluster.problem and not cluster.models)
    is_chosen = view.namespace in ("", cluster.report.namespace) and view.team in ("", cluster.team)
    return is_chosen and bool(may_have_model)


def _is_unread(row: Row, state: GpuState) -> bool:
    return state is GpuState.UNINSPECTED and bool(row.cluster.problem)


def _names(cluster: Cluster) -> tuple[str | None, ...]:
    return cluster.key, cluster.team, cluster.report.status.owner


def _is_found(cluster: Cluster, view: View) -> bool:
    """Whether the search matches the cluster itself, or work that waits in it."""
    names = _names(cluster)
    return view.matches(*names) or any(view.matches(*names, *x.texts) for x in cluster.queues)


def _matching(cluster: Cluster, view: View) -> list[Holding]:
    if not (view.q or view.state):
        return []
    names = _names(cluster)
    return [
        each
        for each in cluster.holdings
        if each.has_model(view.model) and (not view.q or view.matches(*names, *each.texts))
    ]
