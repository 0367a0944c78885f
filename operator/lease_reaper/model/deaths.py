"""Works out which deaths a raylet may have missed.

The GCS tells the raylets of a worker's death once, and each then ends the leases that this worker
owned. A raylet that has not yet subscribed to a new GCS never hears, and keeps them.
"""

from collections.abc import Iterable, Sequence

from lease_reaper.model.facts import Node, WorkerRow

# Each notice goes to every raylet (safety rule 5).
MOST_NOTICES = 500
# A raylet subscribes again within seconds, unless it is frozen or cut off.
_AFTER_A_FAILOVER = 300
# The times come from different machines.
_CLOCK_SKEW = 60


def nearest(deaths: Iterable[WorkerRow], failovers: Sequence[float], most: int) -> list[WorkerRow]:
    """The closer to a failover a worker died, the likelier it is that the notice was lost."""
    return sorted(deaths, key=lambda row: distance(row.ended, failovers))[:most]


def distance(ended: float, failovers: Sequence[float]) -> float:
    return min([abs(ended - moment) for moment in failovers])


def missed_deaths(
    deaths: Iterable[WorkerRow], failovers: Iterable[float], node: Node, job_id: str | None
) -> tuple[str, ...]:
    """The ids of the dead workers that may own a lease of that job on that node."""
    outlived = [moment for moment in failovers if moment > node.started]
    if not outlived:
        return ()
    first, last = node.started - _CLOCK_SKEW, max(outlived) + _AFTER_A_FAILOVER
    possible = (x for x in deaths if x.dead and first <= x.ended <= last and x.may_be_of(job_id))
    return tuple(row.id for row in nearest(possible, outlived, MOST_NOTICES))
