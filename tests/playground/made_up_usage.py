"""A week of GPU usage that nobody measured. Every record says so, in `status.madeUp`."""

import random
from datetime import timedelta

from lease_reaper.kube.api import GPU_USAGES
from lease_reaper.reports.gpu_usage import (
    DAY_SECONDS,
    CountedPeriod,
    GpuUsageStatus,
    UsageRow,
    start_of,
)
from lease_reaper.views.documents import timestamp

DAYS = 7
# A user, a state, and its usual share of a team's GPU time. What is left over is free.
_SHARES = {
    "research": [
        *(("alice", "busy", 0.45), ("alice", "idle", 0.03), ("alice", "unmeasured", 0.02)),
        *(("bob", "busy", 0.06), ("bob", "idle", 0.19)),
    ],
    "search": [
        *(("carol", "busy", 0.5), ("carol", "idle", 0.08), ("carol", "unmeasured", 0.05)),
        (None, "leaked", 0.07),
    ],
}


def week_before(today, team):
    """One GpuUsage for each of the seven days before today, which the operator counts itself."""
    dice = random.Random(team.name)
    return [_record(today - timedelta(days=ago), team, dice) for ago in range(DAYS, 0, -1)]


def _record(day, team, dice):
    total = team.gpus * DAY_SECONDS
    seconds = {
        (user, state): round(total * share * dice.uniform(0.6, 1.3))
        for user, state, share in _SHARES[team.name]
    }
    seconds[None, "free"] = total - sum(seconds.values())
    common = {"cluster": team.cluster, "team": team.name, "model": team.model}
    start, end = timestamp(start_of(day)), timestamp(start_of(day) + DAY_SECONDS)
    status = GpuUsageStatus(
        counted_through=end,
        counted=[CountedPeriod(start=start, end=end)],
        gpu_hours=total // 3600,
        rows=[
            UsageRow(**common, user=user, state=state, gpu_seconds=amount)
            for (user, state), amount in seconds.items()
        ],
        made_up=True,
    )
    return {
        "apiVersion": GPU_USAGES.api_version,
        "kind": "GpuUsage",
        "metadata": {"namespace": team.name, "name": day.isoformat()},
        "status": status.to_json(),
    }
