"""`forgotten-actor`: a detached actor of a finished job holds accelerators that other work wants.

A detached actor is meant to outlive its job, and another job may be using it. So this is advice.
"""

from collections.abc import Mapping

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import waiting_work
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import read_for_advice, shared_loads
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Lease
from lease_reaper.model.facts import Actor
from lease_reaper.model.jobs import Job
from lease_reaper.model.resources import accelerators, added, describe, plain
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.session import Session

# The names of Ray's own detached actors start with this. One of them supervises each submitted job.
_RAYS_OWN_PREFIX = "_ray_internal_"


class ForgottenActor(AdviceKind):
    """Finds detached actors that are in the way. It is idle while no accelerator is wanted."""

    name = "forgotten-actor"
    event_reason = "WorkBlocked"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not accelerators(snapshot.node.resources):
            return []
        if not await snapshot.session.shared(_is_an_accelerator_wanted).recent():
            return []
        bound = (await snapshot.session.actors.recent()).bound
        return [key for key in await snapshot.known_leases() if _may_be_forgotten(bound.get(key))]

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        lease = (await snapshot.known_leases()).get(subject)
        actor = (await snapshot.session.actors.recent()).bound.get(subject)
        if not (lease and actor and accelerators(plain(lease.resources))):
            return None
        job = (await read_for_advice(snapshot, earlier, _read_jobs)).get(actor.job_id)
        if not (job and job.finished):
            return None
        if not _blocked_by(lease, snapshot, await waiting_work(snapshot)):
            return None
        return Advice(
            reason=f"Detached actor {printable(actor.name or actor.class_name, 60)} ({actor.id}) "
            f"holds {describe(lease.resources)} that other work waits for, and its job "
            f"{actor.job_id} has finished. Another job may still call it, so ask its owner. "
            "Ending it would lose its state and any call in progress.",
            resources=plain(lease.resources),
            worker_id=lease.worker_id,
            pid=lease.pid,
            class_name=actor.class_name,
            details={"actor_id": actor.id, "name": actor.name, "job_id": actor.job_id},
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        if lease := snapshot.leases.get(subject):
            return _blocked_by(lease, snapshot, waiting)
        return super().blocks(snapshot, subject, evidence, waiting)


def _may_be_forgotten(actor: Actor | None) -> bool:
    if actor is None or not actor.detached:
        return False
    return not (actor.belongs_to_serve or actor.name.startswith(_RAYS_OWN_PREFIX))


async def _is_an_accelerator_wanted(session: Session) -> bool:
    return any(accelerators(plain(want)) for want in (await shared_loads(session)).wanted)


async def _read_jobs(session: Session) -> Mapping[str, Job]:
    return await session.jobs.fresh()


def _blocked_by(lease: Lease, snapshot: NodeSnapshot, waiting: WaitingWork) -> tuple[Waiting, ...]:
    """The work that wants the lease's accelerators. Several actors can block one request."""
    bound = snapshot.session.known_actors.bound
    others = (x for x in snapshot.dump.leases if x.subject != lease.subject)
    also_forgotten = added(x.resources for x in others if _may_be_forgotten(bound.get(x.subject)))
    blocked = waiting.blocked_by(lease.resources, snapshot.room, also_forgotten)
    return tuple(each for each in blocked if accelerators(each.resources))
