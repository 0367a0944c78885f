"""`forgotten-actor`: a detached actor of a finished job holds accelerators that others wait for.

A detached actor is meant to outlive its job, and another job may be using it. So this is advice,
and never leads to a kill.
"""

from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import known_leases
from lease_reaper.checks.loads import ReadLoads, read_for, shared_loads
from lease_reaper.checks.waiting import waiting_work
from lease_reaper.model.dump import Lease
from lease_reaper.model.facts import Actor
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import accelerators, added, describe, plain
from lease_reaper.model.text import printable
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session

# The worker's id alone is the subject of the checks for leaks.
_SUBJECT = "actor on "
# Ray's own detached actors are named so. One of them supervises each submitted job.
_RAYS_OWN_PREFIX = "_ray_internal_"


class ForgottenActor(Check):
    """It reads nothing while no work waits for an accelerator."""

    kind = Kind.FORGOTTEN_ACTOR

    def __init__(self, loads: ReadLoads) -> None:
        self._loads = loads

    async def subjects(self, look: Look) -> list[str]:
        if self.kind in look.delegated or not accelerators(look.node.resources):
            return []
        if not await look.session.shared(self._is_any_wanted).recent():
            return []
        bound = (await look.session.actors.recent()).bound
        actors = ((key, bound.get(key)) for key in await known_leases(look))
        return [_SUBJECT + key for key, x in actors if _may_be_forgotten(x)]

    async def judge(self, look: Look, subject: str) -> Verdict:
        worker_id = subject.removeprefix(_SUBJECT)
        lease = (await known_leases(look)).get(worker_id)
        actor = (await look.session.actors.recent()).bound.get(worker_id)
        if not (lease and actor):
            return Gone()
        if not accelerators(plain(lease.resources)):
            return Healthy()
        if not (await read_for(look, subject, _read_jobs)).get(actor.job_id):
            return Healthy()
        if not _blocked(look, lease, await waiting_work(look)):
            return Healthy()
        return Leak(_evidence(actor, lease))

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        lease = look.leases.get(evidence.worker_id or "")
        return _blocked(look, lease, waiting) if lease else super().blocks(look, evidence, waiting)

    async def _is_any_wanted(self, session: Session) -> bool:
        return any(
            accelerators(plain(x)) for x in (await shared_loads(session, self._loads)).wanted
        )


def _may_be_forgotten(actor: Actor | None) -> bool:
    if actor is None or not actor.detached:
        return False
    return not (actor.is_serves or actor.name.startswith(_RAYS_OWN_PREFIX))


async def _read_jobs(session: Session) -> dict[str, bool]:
    return await session.ray.finished_jobs()


def _blocked(look: Look, lease: Lease, waiting: WaitingWork) -> tuple[Waiting, ...]:
    """Those that want an accelerator. Two small actors may be in the way of one request."""
    bound = look.session.known_actors.bound
    beside = (x for x in look.dump.leases if x.subject != lease.subject)
    others = [x for x in beside if _may_be_forgotten(bound.get(x.subject))]
    blocked = waiting.blocked_by(
        lease.resources, look.dump.free, added(x.resources for x in others)
    )
    return tuple(each for each in blocked if accelerators(each.resources))


def _evidence(actor: Actor, lease: Lease) -> Evidence:
    return Evidence(
        kind=Kind.FORGOTTEN_ACTOR,
        subject=_SUBJECT + lease.subject,
        reason=f"Detached actor {printable(actor.name or actor.class_name, 60)} ({actor.id}) holds "
        f"{describe(lease.resources)} that other work waits for, and its job {actor.job_id} has "
        "finished. Another job may still call it, so ask its owner. Ending it would lose its state "
        "and any call in progress.",
        grace=0,
        resources=plain(lease.resources),
        details={"actor_id": actor.id, "name": actor.name, "job_id": actor.job_id},
        worker_id=lease.worker_id,
        pid=lease.pid,
        class_name=actor.class_name,
    )
