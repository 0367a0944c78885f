"""Chooses the kinds that a sidecar runs.

A sidecar always runs the kinds that need the node's processes. It runs the operator's kinds only
while the operator cannot inspect its node, so that each leak has one reaper. The scanner leaves
out the kinds that the policy lists as `delegated`.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.ghost_lease import GhostLease
from lease_reaper.kinds.kind import Earlier, Kind, Scope
from lease_reaper.kinds.registry import KINDS
from lease_reaper.kinds.unreachable_actor import UnreachableActor
from lease_reaper.kinds.unresponsive_worker import UnresponsiveWorker
from lease_reaper.kinds.verdicts import Healthy, Verdict
from lease_reaper.model.policy import PolicySource


def sidecar_kinds(source: PolicySource) -> list[Kind]:
    # A sidecar can tell a dead actor from a frozen one, so it has no use for `unreachable-actor`.
    kinds = (x for x in KINDS if x.scope is not Scope.CLUSTER and x is not UnreachableActor)
    return [_GhostsBesideTheOperator(source) if kind is GhostLease else kind() for kind in kinds]


class _GhostsBesideTheOperator(GhostLease):
    """`ghost-lease`, without the ghosts that the operator reports as an `unresponsive-worker`."""

    def __init__(self, source: PolicySource) -> None:
        self._source = source

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        if await self._operator_reports(snapshot, subject):
            return Healthy()
        return await super().judge(snapshot, subject, earlier)

    async def _operator_reports(self, snapshot: NodeSnapshot, subject: str) -> bool:
        """The operator reports a silent worker that is leased for an actor, and has no live one."""
        lease, session = snapshot.leases.get(subject), snapshot.session
        if UnresponsiveWorker.name not in self._source.policy.delegated:
            return False
        if not (lease and lease.class_name and await snapshot.has_a_live_worker(lease)):
            return False
        return subject not in (await session.actors.recent(session.tuning.scan_interval)).bound
