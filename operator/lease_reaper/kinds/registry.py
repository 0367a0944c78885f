"""Lists every kind of finding."""

from lease_reaper.kinds.forgotten_actor import ForgottenActor
from lease_reaper.kinds.ghost_lease import GhostLease
from lease_reaper.kinds.idle_device_holder import IdleDeviceHolder
from lease_reaper.kinds.idle_gpu import IdleGpu
from lease_reaper.kinds.idle_placement_group import IdlePlacementGroup
from lease_reaper.kinds.kind import Kind, Scope
from lease_reaper.kinds.leaked_bundle import LeakedBundle
from lease_reaper.kinds.lingering_worker import LingeringWorker
from lease_reaper.kinds.orphan_child import OrphanChild
from lease_reaper.kinds.orphaned_task import OrphanedTask
from lease_reaper.kinds.pinned_arguments import PinnedArguments
from lease_reaper.kinds.stale_lease import StaleLease
from lease_reaper.kinds.stale_request import StaleRequest
from lease_reaper.kinds.starved_gpu import StarvedGpu
from lease_reaper.kinds.unaccounted_resources import UnaccountedResources
from lease_reaper.kinds.unreachable_actor import UnreachableActor
from lease_reaper.kinds.unresponsive_worker import UnresponsiveWorker
from lease_reaper.kinds.unschedulable_request import UnschedulableRequest
from lease_reaper.kinds.zombie_actor import ZombieActor

# If two kinds find a leak in the same subject, the one that is listed first counts.
KINDS: tuple[type[Kind], ...] = (
    # A silent worker whose process is gone is a ghost, so this comes before `UnresponsiveWorker`.
    GhostLease,
    LingeringWorker,
    OrphanChild,
    StaleLease,
    ZombieActor,
    UnresponsiveWorker,
    UnreachableActor,
    OrphanedTask,
    LeakedBundle,
    UnaccountedResources,
    # Advice
    IdleDeviceHolder,
    StarvedGpu,
    IdlePlacementGroup,
    IdleGpu,
    StaleRequest,
    ForgottenActor,
    PinnedArguments,
    UnschedulableRequest,
)


def remote_kinds() -> list[Kind]:
    """The kinds that can be seen from outside a node: those of the operator, `scan` and `watch`."""
    return [kind() for kind in KINDS if kind.scope is not Scope.PROCESSES]


def kind_named(name: str) -> Kind:
    """Raises ValueError for a name that this version does not know."""
    for kind in KINDS:
        if kind.name == name:
            return kind()
    raise ValueError(f"{name!r} is not a kind of finding")


REMOTE_KINDS = frozenset(kind.name for kind in remote_kinds())
