"""Shows a summary of usage, for `lease-reaper usage`: as a table, as JSON or as CSV."""

from collections.abc import Iterator

from lease_reaper.account.states import GpuState
from lease_reaper.model.resources import number
from lease_reaper.model.text import duration, printable
from lease_reaper.reports.usage_sums import Hours, UsageSummary
from lease_reaper.views.columns import columns, csv_text
from lease_reaper.views.documents import SCHEMA, Document, timestamp

_MOST_DAYS_NAMED = 5


def usage_document(summary: UsageSummary) -> Document:
    """Programs read this JSON, so fields may be added, but never changed."""

    def figures(hours: Hours) -> Document:
        gpu_hours = {state.value: number(amount) for state, amount in hours.by_state.items()}
        return {"gpu_hours": {"total": number(hours.total), **gpu_hours}, **_costs(summary, hours)}

    first, last = summary.counted_from, summary.counted_through
    return {
        "schema": SCHEMA,
        "by": summary.by,
        "counted_from": None if first is None else timestamp(first),
        "counted_through": None if last is None else timestamp(last),
        "missing_seconds": round(summary.missing_seconds),
        "damaged_records": list(summary.damaged),
        "made_up": summary.made_up,
        "prices": dict(summary.prices),
        "unpriced_models": list(summary.unpriced_models),
        "total": None if first is None else figures(summary.total),
        "groups": [{"name": name, **figures(hours)} for name, hours in summary.groups.items()],
        "days": [
            {
                "day": each.day.isoformat(),
                "missing_seconds": round(each.missing_seconds),
                "made_up": each.made_up,
                **(figures(each.hours) if each.is_counted else {"gpu_hours": None}),
            }
            for each in summary.days
        ],
    }


def _costs(summary: UsageSummary, hours: Hours) -> Document:
    """Nothing without prices. A cost is None, and not zero, if none of its hours has a price."""
    if not summary.prices:
        return {}
    is_known = not hours.unpriced or number(hours.total - hours.unpriced) > 0
    return {
        "cost": round(hours.cost, 2) if is_known else None,
        "idle_cost": round(hours.idle_cost, 2) if is_known else None,
        "unpriced_gpu_hours": number(hours.unpriced),
    }


def as_csv(summary: UsageSummary) -> str:
    """One row for each group. Each row repeats the period, so that it can be used by itself."""
    headings = [summary.by, "gpu_hours", *(f"{state}_gpu_hours" for state in GpuState)]
    headings += [*_costs(summary, summary.total), "first_day", "last_day"]
    headings += ["missing_seconds", "made_up"]
    period = summary.days[0].day, summary.days[-1].day, round(summary.missing_seconds)
    rows = (
        [
            name,
            *map(number, (hours.total, *hours.by_state.values())),
            *_costs(summary, hours).values(),
            *period,
            str(summary.made_up).lower(),
        ]
        for name, hours in summary.groups.items()
    )
    return csv_text(headings, rows)


def usage_lines(summary: UsageSummary) -> Iterator[str]:
    def row(name: str, hours: Hours) -> list[object]:
        costs = [x for key, x in _costs(summary, hours).items() if key.endswith("cost")]
        money = (None if each is None else f"{each:,.2f}" for each in costs)
        return [name, *map(_hours, (hours.total, *hours.by_state.values())), *money]

    through = timestamp(summary.counted_through or 0).replace("T", " ")[:16]
    yield f"GPU-hours from {summary.days[0].day} 00:00 to {through} UTC."
    yield ""
    headings = [summary.by.upper(), "TOTAL", *(state.upper() for state in GpuState)]
    rows = [row(name, hours) for name, hours in summary.groups.items()]
    rows += [row("(all)", summary.total)] if len(rows) != 1 else []
    yield from columns(headings + ["COST", "IDLE COST"] * bool(summary.prices), rows)


def _hours(hours: float) -> str:
    if not hours:
        return "0"
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.2f}" if hours >= 0.005 else "<0.01"


def caveats(summary: UsageSummary) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if made_up := [each.day for each in summary.days if each.made_up]:
        period = " to ".join(map(str, dict.fromkeys([made_up[0], made_up[-1]])))
        yield f"The hours of {period} are made up. Nobody measured them."
    if lacking := [each for each in summary.days if each.missing_seconds >= 1]:
        days = [f"{x.day} ({duration(x.missing_seconds)})" for x in lacking[-_MOST_DAYS_NAMED:]]
        earlier = len(lacking) - len(days)
        listed = ", ".join(days) + f", and {earlier} earlier" * bool(earlier)
        missing = duration(summary.missing_seconds)
        yield f"Missing: {missing} in which no operator counted, so the true hours may be higher."
        yield f"The days with missing time: {listed}."
    if summary.damaged:
        records = printable(", ".join(summary.damaged), 300)
        yield f"These GpuUsage records are damaged, so their days count as missing: {records}."
    if summary.unpriced_models:
        models = printable(", ".join(summary.unpriced_models), 300)
        yield f"The costs leave out the models with no price: {models}."
