"""The contradictions between ledgers that make a lease a leak. Idleness is never one of them."""

import math
from dataclasses import replace

from lease_reaper.core.facts import Actor, ActorState, Lease, LiveActors, Worker
from lease_reaper.core.findings import Claim, Hold, Kind
from lease_reaper.core.grace import Graces
from lease_reaper.core.resources import describe, plain
from lease_reaper.core.text import short


def may_be_for_an_actor(lease: Lease) -> bool:
    """A dump does not tell a Java or C++ constructor from a task, so those are all looked at."""
    return lease.language != "PYTHON" or lease.class_name is not None


def is_above_suspicion(worker: Worker) -> bool:
    """A driver, an I/O worker, or one at work: a constructor that is unpickling, for instance."""
    return not worker.runs_tasks or (not worker.actor_id and worker.tasks_running > 0)


def judge_actor(
    lease: Lease, worker: Worker, actor: Actor | None, graces: Graces, cluster_shutdown: float
) -> Claim | None:
    """A lease whose worker says that it is an actor. `actor` is the GCS's row for that id."""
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
        return None

    shutdown, hold = shutdown_allowance(graces, cluster_shutdown)
    claim = lease_claim(
        Kind.ZOMBIE_ACTOR,
        lease,
        f"the worker says that it is actor {short(worker.actor_id)}, but the GCS {says}",
        max(graces.zombie_actor, shutdown),
        hold=Hold.NO_GCS_ROW if actor is None else hold,
        worker=testimony(worker),
        gcs={"state": actor.state.value, "worker_id": actor.worker_id} if actor else None,
    )
    return replace(claim, actor_id=worker.actor_id)


def judge_non_actor(
    lease: Lease, worker: Worker, actors: LiveActors, graces: Graces, *, no_grant_in_flight: bool
) -> Claim | None:
    """A lease whose worker says that it is no actor."""
    if worker.id in actors.bound:
        return None
    if not worker.pristine and lease.class_name is None:
        return None
    says = "has run nothing and owns nothing" if worker.pristine else "is no actor"
    return lease_claim(
        Kind.STALE_LEASE,
        lease,
        f"the GCS has no live actor on that worker, and the worker says that it {says}",
        graces.exposed if no_grant_in_flight else graces.stale_lease,
        hold=None if worker.pristine else Hold.WORKER_IN_USE,
        worker=testimony(worker),
        gcs={"bound_actor": None},
        no_grant_in_flight=no_grant_in_flight,
    )


def judge_silence(
    lease: Lease, actors: LiveActors, graces: Graces, cluster_shutdown: float, *, raylet_kills: bool
) -> Claim | None:
    """A lease whose worker does not answer."""
    if lease.worker_id in actors.bound or lease.class_name is None:
        return None
    # It may be a dead actor that is too busy shutting down to answer.
    shutdown, hold = shutdown_allowance(graces, cluster_shutdown)
    return lease_claim(
        Kind.UNRESPONSIVE_WORKER,
        lease,
        "the GCS has no live actor on that worker, and the worker does not answer",
        max(graces.unresponsive_worker, shutdown),
        hold=hold if raylet_kills else Hold.NO_RAYLET_KILL,
        worker=None,
        gcs={"bound_actor": None},
    )


def shutdown_allowance(graces: Graces, cluster_shutdown: float) -> tuple[float, Hold | None]:
    """A grace that outlasts `__ray_shutdown__` or, where nothing can, a hold."""
    if math.isinf(cluster_shutdown):
        return graces.past_shutdown(0), Hold.UNBOUNDED_SHUTDOWN
    return graces.past_shutdown(cluster_shutdown), None


def lease_claim(
    kind: Kind, lease: Lease, but: str, grace: float, hold: Hold | None, **evidence: object
) -> Claim:
    assert lease.worker_id
    return Claim(
        kind=kind,
        subject=lease.worker_id,
        reason=f"The raylet leases {describe(lease.resources)} to pid {lease.pid} "
        f"for {lease.function}; {but}.",
        grace=grace,
        evidence={"lease": {"language": lease.language, "function": lease.function}, **evidence},
        resources=plain(lease.resources),
        worker_id=lease.worker_id,
        pid=lease.pid,
        class_name=lease.class_name,
        hold=hold if lease.language == "PYTHON" else Hold.OTHER_LANGUAGE,
    )


def testimony(worker: Worker) -> dict[str, object]:
    return {
        "actor_id": worker.actor_id,
        "tasks_run": worker.tasks_run,
        "tasks_running": worker.tasks_running,
        "owned": worker.owned,
    }
