"""`zombie-actor`: a worker still runs an actor that the GCS has ended, or has moved elsewhere.

After a failover the new GCS can fail to deliver `ray.kill`. An actor that is merely running its
`__ray_shutdown__` looks the same, so the grace outlasts the time that the cluster allows for that.
"""

from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import (
    find_lease,
    is_callable,
    judge_unlisted,
    lease_evidence,
    unexplained_leases,
)
from lease_reaper.model.dump import Lease
from lease_reaper.model.facts import Actor, ActorState, WorkerStats
from lease_reaper.model.findings import Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.remedies import KillWorker
from lease_reaper.model.text import short
from lease_reaper.model.verdicts import Healthy, Leak, Verdict
from lease_reaper.reads.look import Look


class ZombieActor(Check):
    """It asks the worker which actor it is, and then the GCS about that one actor."""

    kind = Kind.ZOMBIE_ACTOR

    async def subjects(self, look: Look) -> list[str]:
        return await unexplained_leases(look)

    async def judge(self, look: Look, subject: str) -> Verdict:
        lease = await find_lease(look, subject)
        if lease is None:
            return await judge_unlisted(look, subject)
        worker = await look.worker_stats(subject) if await is_callable(look, lease) else None
        if worker is None or not worker.actor_id or not worker.runs_tasks:
            return Healthy()
        actor = await look.ray.actor(worker.actor_id)
        if actor and actor.worker_id == worker.id:
            look.session.known_actors.add(actor)
        return prove(lease, worker, actor, look.graces, look.ray.gcs.graceful_shutdown)


def prove(
    lease: Lease, worker: WorkerStats, actor: Actor | None, graces: Graces, cluster_shutdown: float
) -> Verdict:
    """For a worker that says that it is an actor. `actor` is the GCS's row for that id."""
    assert worker.actor_id
    if actor is None:
        says = "has no row for that actor"
    elif actor.state is ActorState.DEAD:
        says = "says that it is DEAD"
    elif actor.worker_id not in (None, worker.id):
        says = f"has bound it to worker {short(actor.worker_id or '')}"
    elif actor.worker_id is None and actor.state is ActorState.RESTARTING:
        says = "is restarting it without this worker"
    else:
        return Healthy()

    grace, hold = graces.past_shutdown(graces.zombie_actor, cluster_shutdown)
    evidence = lease_evidence(
        Kind.ZOMBIE_ACTOR,
        lease,
        f"the worker says that it is actor {short(worker.actor_id)}, but the GCS {says}",
        grace=grace,
        remedy=KillWorker(worker.id, worker.actor_id),
        hold=Hold.NO_GCS_ROW if actor is None else hold,
        details={
            "worker": worker.details(),
            "gcs": {"state": actor.state.value, "worker_id": actor.worker_id} if actor else None,
        },
    )
    return Leak(evidence)
