"""Prepares the view Usage: GPU-hours by day and by group, their cost, and the reclaimed GPUs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lease_reaper.account.states import GpuState
from lease_reaper.page.paging import Page, Pager
from lease_reaper.page.snapshot import History, Snapshot
from lease_reaper.page.totals import Totals
from lease_reaper.page.view import View
from lease_reaper.reports.display import Report
from lease_reaper.reports.usage_query import parse_key, parse_prices, parse_since
from lease_reaper.reports.usage_sums import Day, Hours, UsageSummary, sum_usage

DEFAULT_PERIOD = "7d"
PERIODS = ("1d", "7d", "14d", "30d", "90d")
_GROUPS_A_PAGE = 20
# The chart shows the latest days of a longer period.
_MOST_DAYS = 190
_MOST_DAY_LABELS = 8
_CLUSTERS_A_PAGE = 10

Group = tuple[str, Hours]


@dataclass(frozen=True)
class Chart:
    """Stacked columns, one for each day."""

    days: Sequence[Day]
    # The hours at the grid lines, from 0 up to the top of the chart.
    ticks: Sequence[float]
    # One day in this many has a label.
    label_every: int


@dataclass(frozen=True)
class UsageView:
    """Everything that the template of the usage shows."""

    summary: UsageSummary
    totals: Totals
    chart: Chart
    groups: Page[Group]
    # The hours of the largest group, whose bar has the full length.
    largest: float
    # None if the LeaseReports could not be read.
    reclaimed_gpus: float | None
    # The reports with the most reclaimed GPUs.
    reclaiming: Page[Report]


def _most(state: GpuState) -> Callable[[Group], float]:
    return lambda group: -group[1].by_state[state]


_ORDERS: dict[str, Callable[[Group], float | str]] = {
    "name": lambda group: group[0].casefold(),
    "cost": lambda group: -group[1].cost,
    "idle-cost": lambda group: -group[1].idle_cost,
    **{state.value: _most(state) for state in GpuState},
}


def summary_of(history: History, view: View, now: float) -> UsageSummary:
    """Sum the records as `usage` does. A wrong period or price raises UsageError."""
    only = {key: value for key in ("namespace", "team", "model") if (value := getattr(view, key))}
    prices = parse_prices(f"{model}={price}" for model, price in view.price.items())
    since, by = parse_since(view.since or DEFAULT_PERIOD), parse_key(view.by or "team")
    return sum_usage(history.records, by, since, now, prices, only)


def usage_view(
    snapshot: Snapshot, history: History, view: View, now: float, pager: Pager
) -> UsageView:
    summary = summary_of(history, view, now)
    groups = [group for group in summary.groups.items() if view.matches(group[0])]
    if order := _ORDERS.get(view.sort):
        groups.sort(key=order)
    reports = [
        each
        for each in snapshot.lease_reports or ()
        if each.status.reclaimed_gpus and view.namespace in ("", each.namespace)
        if view.team in ("", each.status.team or each.namespace)
    ]
    reports.sort(key=lambda each: -each.status.reclaimed_gpus)
    reclaimed = sum(each.status.reclaimed_gpus for each in reports)
    return UsageView(
        summary,
        Totals.of_hours(summary.total, any(day.is_counted for day in summary.days)),
        _chart(summary.days[-_MOST_DAYS:]),
        pager.page("rows", groups, _GROUPS_A_PAGE),
        max((hours.total for _, hours in groups), default=0),
        None if snapshot.lease_reports is None else reclaimed,
        pager.page("clusters", reports, _CLUSTERS_A_PAGE),
    )


def _chart(days: Sequence[Day]) -> Chart:
    """Choose a round step that gives five grid lines at most."""
    highest = max(day.hours.total for day in days) or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * each for each in (1, 2, 2.5, 5, 10, 20) if 5 * power * each >= highest)
    ticks = [step * n for n in range(math.ceil(highest / step) + 1)]
    return Chart(days, ticks, math.ceil(len(days) / _MOST_DAY_LABELS))
