"""`forgotten-actor`: an unused detached actor of a finished job holds accelerators that are wanted.

A detached actor is meant to outlive its job, and another job may mean to use it. So this is advice.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lease_reaper.account.last_use import seconds_without_a_call, unfinished_tasks
from lease_reaper.account.rays_own import read_rays_own, read_whole_actors
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import waiting_work
from lease_reaper.kinds import losses
from lease_reaper.kinds.idle_gpu import LatestAccount
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import shared_loads
from lease_reaper.kinds.measured_use import MeasuredUse
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Lease
from lease_reaper.model.facts import Actor
from lease_reaper.model.jobs import whose
from lease_reaper.model.rays_own import manager_by_class
from lease_reaper.model.resources import Resources, accelerators, added, describe, plain
from lease_reaper.model.text import duration, printable
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.session import Session


class _Unused(NamedTuple):
    actor: Actor
    lease: Lease
    seconds: float


class ForgottenActor(AdviceKind):
    """Finds detached actors that are in the way. It is idle while no accelerator is wanted."""

    name = "forgotten-actor"
    event_reason = "WorkBlocked"

    def __init__(self, latest_account: LatestAccount | None = None) -> None:
        self._use = MeasuredUse(latest_account)

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return list(await self._unused_actors(snapshot))

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        unused = await self._unused_actors(snapshot)
        if subject not in unused:
            return None
        actor, lease, seconds = unused[subject]
        # Several unused actors can block one request together.
        others = added(each.lease.resources for key, each in unused.items() if key != subject)
        if not _blocked_by(lease.resources, others, snapshot, await waiting_work(snapshot)):
            return None
        jobs = await losses.read_jobs(snapshot)
        return Advice(
            reason=f"Detached actor {printable(actor.name or actor.class_name, 60)} holds "
            f"{describe(lease.resources)} that other work waits for. It has had no call for at "
            f"least {duration(seconds)}, and its {whose(actor.job_id, jobs)} has finished. It may "
            "work in a thread of its own, or be called later, so ask its owner. Ending it would "
            f"lose its state. {losses.how_to_release('--actor', actor.id)}",
            resources=plain(lease.resources),
            worker_id=lease.worker_id,
            pid=lease.pid,
            class_name=actor.class_name,
            details={
                "actor_id": actor.id,
                "name": actor.name,
                **losses.owner_details(actor.job_id, jobs),
                "held_by_other_unused_actors": others,
            },
            grace=self._use.seconds_to_wait(snapshot, actor.id, snapshot.graces.forgotten_actor),
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        # Only the lease itself says whether its resources are inside a bundle.
        held = snapshot.leases.get(subject, evidence).resources
        others = evidence.details.get("held_by_other_unused_actors")
        return _blocked_by(held, others if isinstance(others, dict) else {}, snapshot, waiting)

    async def _unused_actors(self, snapshot: NodeSnapshot) -> Mapping[str, _Unused]:
        uncalled = (await _uncalled_actors(snapshot)).items()
        return {key: x for key, x in uncalled if not self._use.is_busy(snapshot, x.actor.id)}


async def _uncalled_actors(snapshot: NodeSnapshot) -> Mapping[str, _Unused]:
    """The node's detached actors that hold accelerators and have had no call, by their leases."""

    async def find() -> dict[str, _Unused]:
        session = snapshot.session
        if not accelerators(snapshot.node.resources):
            return {}
        if not await session.shared(_is_an_accelerator_wanted).recent():
            return {}
        bound, unused = (await session.actors.recent()).bound, {}
        for subject, lease in (await snapshot.known_leases()).items():
            actor = bound.get(subject)
            if actor and actor.detached and accelerators(plain(lease.resources)):
                seconds = await _seconds_forgotten(snapshot, actor, lease)
                is_uncalled = seconds >= snapshot.graces.forgotten_actor
                if is_uncalled and not await _may_own_other_work(snapshot, lease):
                    unused[subject] = _Unused(actor, lease, seconds)
        return unused

    return await snapshot.once(find)


async def _seconds_forgotten(snapshot: NodeSnapshot, actor: Actor, lease: Lease) -> float:
    """For how long a user's actor of a finished job has had no call. 0 for any other actor."""
    session = snapshot.session
    if manager_by_class(actor):
        # The full test below says the same, but has to read the whole actor table.
        return 0
    job = (await losses.read_jobs(snapshot)).get(actor.job_id)
    if not (job and job.finished):
        return 0
    if (await session.shared(read_rays_own).recent()).manager_of_actor(actor):
        return 0
    # The worker is asked, and not its raylet. Asking a raylet makes it give up on a frozen worker,
    # which an old Ray can then never end.
    is_alive = await snapshot.has_a_live_worker(lease)
    worker = await snapshot.worker_stats(lease.subject) if is_alive else None
    return await seconds_without_a_call(session, actor, worker) if worker else 0


async def _may_own_other_work(snapshot: NodeSnapshot, lease: Lease) -> bool:
    """Ray ends an actor's unfinished tasks with it, and the actors that it made and did not detach.

    An actor that only coordinates such work needs no calls.
    """
    actors = await snapshot.session.shared(read_whole_actors).recent()
    if any(each.creator == lease.worker_id and not each.detached for each in actors):
        return True
    row = await snapshot.worker_row(lease.subject)
    return await unfinished_tasks(snapshot.ray, snapshot.node, row) != 0


async def _is_an_accelerator_wanted(session: Session) -> bool:
    # The raylets' loads leave out an actor that has a node affinity.
    by_actors = [x.resources for actors in session.known_actors.waiting.values() for x in actors]
    wanted = (*by_actors, *(await shared_loads(session)).wanted)
    return any(accelerators(plain(want)) for want in wanted)


def _blocked_by(
    held: Resources, others: Resources, snapshot: NodeSnapshot, waiting: WaitingWork
) -> tuple[Waiting, ...]:
    blocked = waiting.blocked_by(held, snapshot.room, others)
    return tuple(each for each in blocked if accelerators(each.resources))
