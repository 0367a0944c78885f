"""`unresponsive-worker`: like `stale-lease`, but the worker does not answer.

Only the raylet and the GCS can be asked, and a firewall could cause the silence. So this kind is
reaped only for users who opt in, and only through the raylet, which can end a frozen worker.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds import live_grant
from lease_reaper.kinds.kind import Earlier
from lease_reaper.kinds.leases import ActorLeaseKind, lease_evidence
from lease_reaper.kinds.verdicts import Healthy, Leak, Unknown, Verdict
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Policy
from lease_reaper.remedies.drop_worker import DROP_WORKER_CALL, DropWorker
from lease_reaper.remedies.kill_worker import KillWorker


class UnresponsiveWorker(ActorLeaseKind):
    """Finds silent workers with a lease and no live actor, so silence never passes as health."""

    name = "unresponsive-worker"

    def is_enabled(self, policy: Policy) -> bool:
        return policy.reap_unresponsive_workers

    async def judge_lease(
        self, snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None
    ) -> Verdict:
        is_alive = await snapshot.has_a_live_worker(lease)
        if not is_alive or await snapshot.worker_stats(lease.subject):
            return Healthy()
        can_kill = await snapshot.ray.supports_kill_local_actor(snapshot.node)
        # The compare-and-kill ends a silent worker only while the raylet's own call to it hangs.
        is_cut_off = can_kill and await _raylet_cannot_connect(snapshot, lease.subject, earlier)
        grant = await live_grant.examine(snapshot, lease, earlier)
        if lease.subject in grant.actors.bound:
            return Healthy()
        if lease.class_name is None:
            message = f"Its {lease.language} worker, pid {lease.pid}, does not say what it runs."
            return Unknown(ReadError(Cause.UNREACHABLE, f"{message} Check that process."))

        # The worker may be a dead actor that is too busy shutting down to answer.
        graces, shutdown = snapshot.graces, snapshot.ray.gcs.graceful_shutdown
        grace, hold = graces.past_shutdown(graces.unresponsive_worker, shutdown)
        evidence = lease_evidence(
            lease,
            None,
            "the GCS has no live actor on that worker, and the worker does not answer",
            grace=grace,
            remedy=DropWorker(lease.subject) if is_cut_off else KillWorker(lease.subject),
            hold=(hold or grant.hold) if can_kill else Hold.NO_RAYLET_KILL,
            details={"gcs": {"bound_actor": None}},
        )
        return Leak(grant.added_to(evidence))


async def _raylet_cannot_connect(
    snapshot: NodeSnapshot, worker_id: str, earlier: Earlier | None
) -> bool:
    """If a worker froze before its raylet had connected, the raylet's calls fail after 20 s."""
    if not await snapshot.ray.raylet(snapshot.node).first_offered(DROP_WORKER_CALL):
        # Asking could make the raylet's connection fail, and this Ray has no other way to kill.
        return False
    was_cut_off = earlier is not None and isinstance(earlier.evidence.remedy, DropWorker)
    if snapshot.is_last_check and not was_cut_off:
        # The call would hang, and the compare-and-kill does not depend on its answer.
        return False
    try:
        stats = await snapshot.node_stats()
    except ReadError:
        if was_cut_off:
            raise
        return False
    return bool(stats.silent) and worker_id not in stats.workers
