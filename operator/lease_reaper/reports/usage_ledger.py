"""Adds counted time to a day's GpuUsage, so that no second is ever added twice.

The record lists the periods that it already holds, and only time outside them is added. So a write
whose reply was lost can be repeated, and two operators that both counted a minute add it once.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from typing import NamedTuple

from lease_reaper.model.resources import number
from lease_reaper.reports.gpu_usage import (
    DAY_SECONDS,
    OTHER,
    CountedPeriod,
    GpuUsageStatus,
    UsageRow,
    merged,
    outside,
    start_of,
)
from lease_reaper.views.documents import timestamp

MOST_ROWS = 200
# So many of those rows are kept for work that still runs. Otherwise a large job that starts late in
# the day would be moved to `other` five minutes at a time, and never get a row.
_ROWS_FOR_RUNNING_WORK = 50
_MOST_OTHER_ROWS = 100


class RowKey(NamedTuple):
    """What a row of a GpuUsage counts."""

    cluster: str
    owner: str | None
    team: str
    user: str | None
    model: str | None
    state: str


# The number of GPUs that each row stands for at one moment.
Rates = Mapping[RowKey, float]


class Stretch(NamedTuple):
    """A period, in whole seconds of Unix time, in which one namespace's GPUs did not change."""

    start: float
    end: float
    # One entry for each cluster.
    rates: tuple[Rates, ...]


def add_to_day(status: GpuUsageStatus, day: date, stretches: Iterable[Stretch]) -> bool:
    """Add the time that lies on this day and is not counted yet. Returns whether there was any."""
    midnight, counted = start_of(day), status.spans
    added: dict[RowKey, float] = defaultdict(float)
    new = []
    for stretch in stretches:
        on_this_day = max(stretch.start, midnight), min(stretch.end, midnight + DAY_SECONDS)
        for start, end in outside(on_this_day, counted):
            new.append((start, end))
            counted = merged([*counted, (start, end)])
            for rates in stretch.rates:
                for key, gpus in rates.items():
                    added[key] += gpus * (end - start)
    if not new:
        return False
    seconds = defaultdict(float, added)
    for row in status.rows:
        key = RowKey(row.cluster, row.owner, row.team, row.user, row.model, row.state)
        seconds[key] += row.gpu_seconds
    kept = _cut(seconds, added)
    status.rows = [UsageRow(**key._asdict(), gpu_seconds=number(x)) for key, x in kept.items()]
    status.gpu_hours = number(round(sum(kept.values()) / 3600, 1))
    status.counted = [CountedPeriod(start=timestamp(a), end=timestamp(b)) for a, b in counted]
    status.counted_through = timestamp(counted[-1][1])
    return True


def _cut(seconds: Rates, running: Rates) -> dict[RowKey, float]:
    """Keep the largest rows. The rest lose their cluster's name, and more only if they must."""
    named = sorted((x for x in seconds if not _is_other(x)), key=lambda key: -seconds[key])
    favoured = [key for key in named if key in running][:_ROWS_FOR_RUNNING_WORK]
    chosen = set(list(dict.fromkeys([*favoured, *named]))[:MOST_ROWS])
    rest = {key: x for key, x in seconds.items() if key not in chosen}
    for forgotten in ({}, {"user": OTHER}, {"team": OTHER}, {"model": OTHER}):
        others: dict[RowKey, float] = defaultdict(float)
        for key, amount in rest.items():
            others[key._replace(cluster=OTHER, owner=None, **forgotten)] += amount
        rest = others
        if len(rest) <= _MOST_OTHER_ROWS:
            break
    return {key: seconds[key] for key in named if key in chosen} | rest


def _is_other(key: RowKey) -> bool:
    return key.cluster == OTHER and not key.owner
