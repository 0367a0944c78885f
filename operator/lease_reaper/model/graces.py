"""The grace periods: how long a leak must be seen before it is believed.

Ray's normal operations pass through states that look like leaks. Each grace period is longer than
one of those states.
"""

import math
from dataclasses import dataclass

from lease_reaper.model.outcomes import Hold

# After the graceful-shutdown timeout, Ray waits 5 s more before its own SIGKILL. The rest is slack.
_SECONDS_AFTER_SHUTDOWN = 15


@dataclass(frozen=True)
class Graces:
    """In seconds. All but `raylet_confirms` and `undelivered_reply` are settings."""

    # A stale lease on an exposed node, once a live grant is ruled out: one dump to the next.
    exposed: float = 10
    # The same, if the raylet's live figures confirm the lease without that next dump.
    raylet_confirms: float = 0.5
    # A stale lease that no failover explains, or one that may be a live grant.
    stale_lease: float = 120
    # Where the GCS's counters cannot rule out a live grant, Ray has dropped its reply by then.
    undelivered_reply: float = 60
    zombie_actor: float = 60
    unresponsive_worker: float = 120
    # An owner gives an unused lease back within a second.
    orphaned_task: float = 60
    # The GCS tries for some seconds to have a removed group's bundles released.
    leaked_bundle: float = 60
    # As long as the longest of the kinds that could explain the lost resources.
    unaccounted: float = 120
    # How long an actor may take to shut down, by Ray's default. A cluster's larger value counts.
    graceful_shutdown: float = 30
    ghost_lease: float = 30
    # A slow exit, a flush to storage or a child's clean-up is over by then.
    process: float = 120
    # How long a placement group must have had no work, and a detached actor no call, for advice.
    idle_placement_group: float = 600
    forgotten_actor: float = 600

    @property
    def longest_for_a_lease(self) -> float:
        return max(self.stale_lease, self.unresponsive_worker)

    def past_shutdown(self, grace: float, cluster_shutdown: float) -> tuple[float, Hold | None]:
        """The grace, made longer than `__ray_shutdown__` can take. If that has no limit, a hold."""
        unbounded = math.isinf(cluster_shutdown)
        shutdown = max(self.graceful_shutdown, 0 if unbounded else cluster_shutdown)
        allowance = shutdown + min(shutdown, _SECONDS_AFTER_SHUTDOWN)
        return max(grace, allowance), Hold.UNBOUNDED_SHUTDOWN if unbounded else None
