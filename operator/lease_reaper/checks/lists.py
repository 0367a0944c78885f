"""Lists which checks run where. If two find a leak in one subject, the earlier one counts."""

from collections.abc import Sequence

from lease_reaper.checks.check import Check
from lease_reaper.checks.forgotten_actor import ForgottenActor
from lease_reaper.checks.ghost_lease import GhostLease
from lease_reaper.checks.idle_device_holder import IdleDeviceHolder
from lease_reaper.checks.idle_placement_group import IdlePlacementGroup
from lease_reaper.checks.leaked_bundle import LeakedBundle
from lease_reaper.checks.lingering_worker import LingeringWorker
from lease_reaper.checks.loads import ReadLoads, loads_from_gcs, loads_from_raylets
from lease_reaper.checks.orphan_child import OrphanChild
from lease_reaper.checks.orphaned_task import OrphanedTask
from lease_reaper.checks.pinned_arguments import PinnedArguments
from lease_reaper.checks.processes import NodeProcesses
from lease_reaper.checks.stale_lease import StaleLease
from lease_reaper.checks.stale_request import StaleRequest
from lease_reaper.checks.starved_gpu import StarvedGpu
from lease_reaper.checks.unaccounted_resources import UnaccountedResources
from lease_reaper.checks.unresponsive_worker import UnresponsiveWorker
from lease_reaper.checks.unschedulable_request import UnschedulableRequest
from lease_reaper.checks.zombie_actor import ZombieActor


def remote_checks() -> Sequence[Check]:
    """What can be seen from outside a node: the checks of the operator, `scan` and `watch`."""
    return [*checks_of_one_node(loads_from_gcs), UnschedulableRequest()]


def checks_of_one_node(loads: ReadLoads) -> Sequence[Check]:
    """Those that a sidecar can run as well."""
    return [
        StaleLease(),
        ZombieActor(),
        UnresponsiveWorker(),
        OrphanedTask(),
        LeakedBundle(),
        UnaccountedResources(),
        StarvedGpu(loads),
        IdlePlacementGroup(loads),
        StaleRequest(),
        ForgottenActor(loads),
        PinnedArguments(),
    ]


def sidecar_checks(processes: NodeProcesses) -> Sequence[Check]:
    """What only the node can see, and the remote checks for when the operator cannot."""
    return [
        # A silent worker whose process is gone is a ghost, and not merely unresponsive.
        GhostLease(processes.exists),
        LingeringWorker(processes),
        OrphanChild(processes),
        IdleDeviceHolder(processes),
        *checks_of_one_node(loads_from_raylets),
    ]


REMOTE_KINDS = frozenset(check.kind for check in remote_checks())
