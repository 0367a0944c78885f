"""Defines the GpuUsage: the GPU-seconds of one namespace on one UTC day.

This is a stored format, so fields may be added but never renamed, retyped or removed.
`scripts/generate` writes the CRD from these models, with the comments as its descriptions.
"""

from datetime import UTC, date, datetime
from typing import Self

from pydantic import Field, ValidationError

from lease_reaper.reports.stored import (
    Amount,
    Stored,
    StoredResource,
    Time,
    read_without_damaged_values,
)
from lease_reaper.views.documents import Document, moment

DAY_SECONDS = 86400
# Stands for the names of the rows that were too small to be kept apart.
OTHER = "other"

# A start and an end, in Unix time.
Span = tuple[float, float]


class UsageRow(Stored):
    """The GPU-seconds of one cluster, team, user, model and state."""

    # The RayCluster's name, or "other" for the sum of the rows that are not among the largest.
    cluster: str = ""
    # The RayService or RayJob that owned the cluster, such as rayjob/train.
    owner: str | None = None
    # If the rows of "other" are too many, their user, then team, then model become "other" too.
    team: str = ""
    # Absent for GPUs that nobody held, and if the job named no user.
    user: str | None = None
    # Ray's name for the GPU's model, such as H100. Absent if Ray does not know it.
    model: str | None = None
    # busy, idle, unmeasured, leaked, free or uninspected.
    state: str = ""
    gpu_seconds: Amount = 0


class CountedPeriod(Stored):
    """A period in which an operator was counting."""

    start: Time | None = None
    end: Time | None = None


class GpuUsageStatus(Stored):
    """The GPU-seconds that were counted, and when an operator was counting."""

    # The end of the last counted period.
    counted_through: Time | None = None
    # No second in these periods is counted again. The rest of the day is missing, and not zero.
    counted: list[CountedPeriod] = Field(default_factory=list)
    # The sum of all rows, in hours and rounded, for kubectl get.
    gpu_hours: Amount = 0
    rows: list[UsageRow] = Field(default_factory=list)
    # True for sample data that nobody measured, such as the playground's.
    made_up: bool = False

    @property
    def spans(self) -> list[Span]:
        return [(moment(x.start), moment(x.end)) for x in self.counted if x.start and x.end]


class GpuUsage(StoredResource):
    """The GPU-seconds of one namespace on one UTC day. Its name is the day, such as 2027-01-31."""

    status: GpuUsageStatus = Field(default_factory=GpuUsageStatus)
    _is_damaged: bool = False

    @classmethod
    def read(cls, stored: Document) -> Self:
        """Read a stored record of any release. A damaged value is left out."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            record = read_without_damaged_values(cls, stored)
        record._is_damaged = True
        return record

    @property
    def is_damaged(self) -> bool:
        return self._is_damaged

    @property
    def day(self) -> date | None:
        """None for an object whose name is no day, which the operator has not written."""
        try:
            day = date.fromisoformat(self.metadata["name"])
        except ValueError:
            return None
        return day if day.isoformat() == self.metadata["name"] else None


def day_of(seconds: float) -> date:
    return datetime.fromtimestamp(seconds, UTC).date()


def start_of(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def merged(spans: list[Span]) -> list[Span]:
    """The same time, as the fewest spans, in order."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start < end:
            result.append((start, end))
    return result


def outside(span: Span, others: list[Span]) -> list[Span]:
    """The parts of a span that none of the others covers."""
    (start, end), parts = span, []
    for other_start, other_end in merged(others):
        parts.append((start, min(end, other_start)))
        start = max(start, other_end)
    return [(a, b) for a, b in (*parts, (start, end)) if a < b]
