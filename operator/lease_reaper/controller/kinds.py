"""Chooses the kinds that the operator runs."""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.kinds.unreachable_actor import UnreachableActor


def operator_kinds() -> list[Kind]:
    kinds = remote_kinds()
    return [_WhereNoSidecarRuns() if isinstance(x, UnreachableActor) else x for x in kinds]


class _WhereNoSidecarRuns(UnreachableActor):
    """`unreachable-actor`, except on nodes whose sidecar reports a dead one as a `ghost-lease`."""

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [] if snapshot.node.has_sidecar else await super().subjects(snapshot)
