"""Sums GpuUsage records by a key and by day, and works out which time is missing from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from lease_reaper.account.states import GpuState
from lease_reaper.reports.gpu_usage import (
    DAY_SECONDS,
    GpuUsage,
    Span,
    UsageRow,
    day_of,
    merged,
    outside,
    start_of,
)

KEYS = ("team", "user", "namespace", "cluster", "model")
# The name for a user or a model that is not known.
UNKNOWN = "unknown"
# The user of the GPUs that nobody held.
NOBODY = "nobody"
# The operator writes every 5 minutes. Time that is newer than this is late, and not yet missing.
_WRITE_DELAY_SECONDS = 660
# The sums go back no further than this, however long ago they are asked to start.
_MOST_DAYS = 3660


@dataclass
class Hours:
    """GPU-hours by state, and their cost where a price was given."""

    by_state: dict[GpuState, float] = field(default_factory=lambda: dict.fromkeys(GpuState, 0.0))
    # The cost of the hours in every state, and of the idle ones alone.
    cost: float = 0
    idle_cost: float = 0
    # The hours of models with no price. They are not in the costs.
    unpriced: float = 0

    @property
    def total(self) -> float:
        return sum(self.by_state.values())

    def add(self, state: GpuState, hours: float, price: float | None) -> None:
        self.by_state[state] += hours
        if price is None:
            self.unpriced += hours
        else:
            self.cost += hours * price
            self.idle_cost += hours * price * (state is GpuState.IDLE)


@dataclass(frozen=True)
class Day:
    """One UTC day of a summary."""

    day: date
    hours: Hours
    # The time in which no operator counted, for one or more of the namespaces.
    missing_seconds: float
    # False if nothing at all was counted on this day. Its hours are then unknown, and not zero.
    is_counted: bool
    made_up: bool


@dataclass(frozen=True)
class UsageSummary:
    """The usage of some namespaces, over whole UTC days up to today."""

    by: str
    # The largest first.
    groups: Mapping[str, Hours]
    # The oldest first, including days with no record.
    days: Sequence[Day]
    total: Hours
    # The first and the last moment that was counted. None if there is no record.
    counted_from: float | None
    counted_through: float | None
    # The price of a GPU-hour by model. With none, show hours only.
    prices: Mapping[str, float]
    unpriced_models: Sequence[str]
    # The records with values that could not be read, as NAMESPACE/DAY. Their days count as missing.
    damaged: Sequence[str] = ()

    @property
    def missing_seconds(self) -> float:
        return sum(each.missing_seconds for each in self.days)

    @property
    def made_up(self) -> bool:
        return any(each.made_up for each in self.days)


def sum_usage(
    records: Iterable[GpuUsage],
    by: str,
    since: float,
    now: float,
    prices: Mapping[str, float] | None = None,
    only: Mapping[str, str] | None = None,
) -> UsageSummary:
    """Sum the days from the one that contains `since` up to today.

    `by` is one of `KEYS`. `only` keeps the rows with these values, such as {"team": "search"}.
    """
    today = day_of(now)
    first = day_of(min(now, max(since, now - _MOST_DAYS * DAY_SECONDS)))
    price_of = {model.lower(): price for model, price in (prices or {}).items()}
    groups: dict[str, Hours] = defaultdict(Hours)
    daily: dict[date, Hours] = defaultdict(Hours)
    counted: dict[str, list[Span]] = defaultdict(list)
    total, made_up, unpriced, with_gpus = Hours(), set(), set(), set()
    damaged: dict[str, Span] = {}
    for record in records:
        namespace, day = record.place[0], record.day
        if day is None or not first <= day <= today:
            continue
        start, end = start_of(day), start_of(day) + DAY_SECONDS
        counted[namespace] += merged([(max(a, start), min(b, end)) for a, b in record.status.spans])
        if record.is_damaged or (record.status.rows and not record.status.spans):
            damaged[f"{namespace}/{day}"] = start, min(end, now)
        if record.status.rows:
            with_gpus.add(namespace)
        if record.status.made_up:
            made_up.add(day)
        for row in record.status.rows:
            if only and any(_key(key, namespace, row) != value for key, value in only.items()):
                continue
            state, model = _STATES.get(row.state, GpuState.UNMEASURED), row.model or UNKNOWN
            if (price := price_of.get(model.lower())) is None:
                unpriced.add(model)
            for hours in (groups[_key(by, namespace, row)], daily[day], total):
                hours.add(state, row.gpu_seconds / 3600, price)

    anywhere = merged([span for spans in counted.values() for span in spans])
    missing = _missing([counted[x] for x in with_gpus], anywhere, (start_of(first), now))
    missing = merged([*missing, *damaged.values()])
    days = [first + timedelta(days=n) for n in range((today - first).days + 1)]
    return UsageSummary(
        by,
        groups=dict(sorted(groups.items(), key=lambda item: (-item[1].total, item[0]))),
        days=[
            Day(x, daily[x], _seconds_on(x, missing), bool(_seconds_on(x, anywhere)), x in made_up)
            for x in days
        ],
        total=total,
        counted_from=anywhere[0][0] if anywhere else None,
        counted_through=anywhere[-1][1] if anywhere else None,
        prices=prices or {},
        unpriced_models=sorted(unpriced) if prices else [],
        damaged=sorted(damaged),
    )


# A state of a later release counts as unmeasured, so that the total stays right.
_STATES = {state.value: state for state in GpuState}


def _key(by: str, namespace: str, row: UsageRow) -> str:
    match by:
        case "team":
            return row.team or namespace
        case "user":
            return row.user or (NOBODY if row.state == GpuState.FREE else UNKNOWN)
        case "cluster":
            # KubeRay gives the clusters of a RayJob or RayService random names.
            return f"{namespace}/{row.owner or row.cluster}"
        case "model":
            return row.model or UNKNOWN
    return namespace


def _missing(by_namespace: Iterable[list[Span]], anywhere: list[Span], period: Span) -> list[Span]:
    """The time that no namespace has counted, or that one with GPUs has skipped."""
    start, now = period

    def gaps(spans: list[Span], since: float) -> list[Span]:
        last = max(end for _, end in spans)
        until = min(last, now) if now - last < _WRITE_DELAY_SECONDS else now
        return outside((max(start, since), until), spans)

    if not anywhere:
        return [period]
    skipped = (gap for spans in by_namespace if spans for gap in gaps(spans, min(spans)[0]))
    return merged([*gaps(anywhere, start), *skipped])


def _seconds_on(day: date, spans: list[Span]) -> float:
    start = start_of(day)
    return sum(max(0, min(b, start + DAY_SECONDS) - max(a, start)) for a, b in spans)
