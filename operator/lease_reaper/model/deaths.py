"""Chooses the death notices to publish again, for a raylet that may have missed some.

The GCS tells the raylets of a worker's death once, and each raylet then ends the leases that this
worker owned. A raylet that has not yet subscribed to a new GCS misses the notice, and keeps them.

The times of deaths and failovers come from different machines' clocks. So they only put the deaths
in order, and never rule one out.
"""

from collections.abc import Iterable, Sequence

from lease_reaper.model.facts import WorkerRow

# Each notice goes to every raylet, so their number is limited (safety rule 5).
MOST_NOTICES = 500


def nearest(deaths: Iterable[WorkerRow], failovers: Sequence[float], most: int) -> list[WorkerRow]:
    """The closer to a failover a worker died, the likelier it is that its notice was lost."""
    return sorted(deaths, key=lambda row: distance(row.ended, failovers))[:most]


def distance(ended: float, failovers: Sequence[float]) -> float:
    return min([abs(ended - moment) for moment in failovers])


def missed_deaths(
    deaths: Iterable[WorkerRow], failovers: Sequence[float], job_id: str | None
) -> tuple[str, ...]:
    """The ids of the dead workers that may own a lease of this job, the likeliest first."""
    possible = (row for row in deaths if row.dead and row.may_be_of(job_id))
    return tuple(row.id for row in nearest(possible, failovers, MOST_NOTICES))
