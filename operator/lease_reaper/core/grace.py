"""How long a contradiction must last before it is believed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lease_reaper.core.facts import Actor, Load
from lease_reaper.core.resources import shape

# After the graceful-shutdown timeout, Ray waits 5 s more before its own SIGKILL. The rest is slack.
_AFTER_SHUTDOWN = 15


@dataclass(frozen=True)
class Graces:
    # A stale lease where no live grant can be on its way to the GCS: one dump to the next.
    exposed: float = 10
    # Otherwise long enough for a cut link to heal, or for the GCS to declare the node dead.
    stale_lease: float = 120
    zombie_actor: float = 60
    unresponsive_worker: float = 120
    # Ray's default. A cluster that is seen to allow more gets more.
    graceful_shutdown: float = 30
    ghost_lease: float = 30
    # A slow exit, a flush to storage or a child's clean-up is over by then.
    process: float = 120
    # A group may be made well before its job is ready to use it.
    idle_placement_group: float = 600

    def past_shutdown(self, cluster_shutdown: float) -> float:
        shutdown = max(self.graceful_shutdown, cluster_shutdown)
        return shutdown + min(shutdown, _AFTER_SHUTDOWN)


def queue_accounts_for(waiting: Sequence[Actor], raylet: Load, seen_by_gcs: Load | None) -> bool:
    """Whether every actor that the GCS waits to place on a node is still in that node's queue.

    If one is not, its grant may be on its way to the GCS, and that looks just like a stale lease.
    A stale request of the same shape could stand in for it in the queue, so the GCS must also see
    the queue as the raylet does. Behind a cut link it still sees the queue from before the grant.
    """
    wanted = Counter(shape(actor.resources) for actor in waiting)
    return all(
        seen_by_gcs is not None
        and count <= raylet.queued.get(key, 0) == seen_by_gcs.queued.get(key)
        for key, count in wanted.items()
    )
