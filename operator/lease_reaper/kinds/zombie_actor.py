"""`zombie-actor`: a worker still runs an actor that the GCS has ended, or has moved elsewhere.

After a failover, the new GCS can fail to deliver `ray.kill`. An actor that is only running its
`__ray_shutdown__` looks the same, so the grace period is longer than the cluster allows for that.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier
from lease_reaper.kinds.leases import ActorLeaseKind, lease_evidence
from lease_reaper.kinds.verdicts import Healthy, Leak, Verdict
from lease_reaper.model.dump import Lease
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.text import short
from lease_reaper.remedies.kill_worker import KillWorker


class ZombieActor(ActorLeaseKind):
    """Finds zombie actors: it asks a worker which actor it is, and then asks the GCS about that."""

    name = "zombie-actor"

    async def judge_lease(
        self, snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None
    ) -> Verdict:
        if not await snapshot.has_a_live_worker(lease):
            return Healthy()
        worker = await snapshot.worker_stats(lease.subject)
        if worker is None or not worker.actor_id or not worker.runs_tasks:
            return Healthy()

        actor = await snapshot.ray.actor(worker.actor_id)
        if actor and actor.worker_id == worker.id:
            # Remember the actor, so that its worker is not called again in this scan.
            snapshot.session.known_actors.add(actor)
        gcs_says = _contradiction(actor, worker.id)
        if gcs_says is None:
            return Healthy()

        graces, shutdown = snapshot.graces, snapshot.ray.gcs.graceful_shutdown
        grace, hold = graces.past_shutdown(graces.zombie_actor, shutdown)
        row = {"state": actor.state.value, "worker_id": actor.worker_id} if actor else None
        evidence = lease_evidence(
            lease,
            worker,
            f"the worker says that it is actor {short(worker.actor_id)}, but the GCS {gcs_says}",
            grace=grace,
            remedy=KillWorker(worker.id, worker.actor_id),
            hold=Hold.NO_GCS_ROW if actor is None else hold,
            details={"gcs": row},
        )
        return Leak(evidence)


def _contradiction(actor: Actor | None, worker_id: str) -> str | None:
    """How the GCS's row for an actor contradicts the worker that says it is that actor."""
    if actor is None:
        return "has no row for that actor"
    if actor.state is ActorState.DEAD:
        return "says that it is DEAD"
    if actor.worker_id and actor.worker_id != worker_id:
        return f"has bound it to worker {short(actor.worker_id)}"
    if actor.worker_id is None and actor.state is ActorState.RESTARTING:
        return "is restarting it without this worker"
    return None
