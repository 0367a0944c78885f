"""Chooses the kinds that the operator runs."""

from lease_reaper.account.holders import Allocation
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kinds.forgotten_actor import ForgottenActor
from lease_reaper.kinds.idle_gpu import IdleGpu, LatestAccount
from lease_reaper.kinds.idle_placement_group import IdlePlacementGroup
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.kinds.unreachable_actor import UnreachableActor
from lease_reaper.runtime import clock


def operator_kinds(latest_account: LatestAccount, policy: AnnotationPolicy) -> list[Kind]:
    """The remote kinds. Those that need to know whether a GPU works get the cluster's account."""

    def unless_exempt() -> Allocation | None:
        is_exempt = clock.wall_time() < policy.annotations.idle_exempt_until
        return None if is_exempt else latest_account()

    replaced = (
        _WhereNoSidecarRuns(),
        IdleGpu(unless_exempt),
        # These two use the account only to withhold their advice, so an exemption must not hide it.
        ForgottenActor(latest_account),
        IdlePlacementGroup(latest_account),
    )
    own = {each.name: each for each in replaced}
    return [own.get(each.name, each) for each in remote_kinds()]


class _WhereNoSidecarRuns(UnreachableActor):
    """`unreachable-actor`, except on nodes whose sidecar reports a dead one as a `ghost-lease`."""

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [] if snapshot.node.has_sidecar else await super().subjects(snapshot)
