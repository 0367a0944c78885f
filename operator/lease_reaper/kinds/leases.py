"""Helpers for the kinds that judge leases: which leases to judge, and how to word the evidence."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, LeakKind
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import LiveActors, WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import describe, plain
from lease_reaper.model.text import short
from lease_reaper.remedies.remedy import NoRemedy, Remedy


class ActorLeaseKind(LeakKind):
    """A kind of leak in which a worker is leased for an actor, but no live actor has it."""

    follows_a_failover = True

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return await leases_without_a_known_actor(snapshot)

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        if lease := await snapshot.find_lease(subject):
            return await self.judge_lease(snapshot, lease, earlier)
        return await judge_missing_lease(snapshot, subject, earlier)

    @abstractmethod
    async def judge_lease(
        self, snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None
    ) -> Verdict:
        """Give a verdict on a lease that the node still has."""


async def leases_without_a_known_actor(snapshot: NodeSnapshot) -> list[str]:
    """The subjects of the actors' leases, without those that a live actor is known to have."""
    bound = snapshot.session.known_actors.bound
    leases = (await snapshot.known_leases()).items()
    return [key for key, lease in leases if key not in bound and lease.may_be_for_an_actor]


async def live_actors(snapshot: NodeSnapshot, earlier: Earlier | None) -> LiveActors:
    """From a read that begins after this call, so that an actor which was just placed is in it."""
    actors = snapshot.session.actors
    return await (actors.recent() if earlier and earlier.is_old else actors.fresh())


async def judge_missing_lease(
    snapshot: NodeSnapshot, subject: str, earlier: Earlier | None, *, is_a_task: bool = False
) -> Verdict:
    """The verdict on an open finding whose lease this dump does not list.

    The lease may have been released. But on a large node it may only have been left out.
    """
    assert earlier, "A subject that has no lease is judged only for its open finding."
    evidence = earlier.evidence
    row = await snapshot.find_worker_row(subject) if evidence.worker_id else None
    if row is None or row.dead:
        return Gone(row.reaped_by, has_exited=True) if row else Gone()
    # A dump leaves out workers that wait in `ray.get`, so this one may have become such an actor.
    if not is_a_task and subject in (await live_actors(snapshot, earlier)).bound:
        return Healthy()
    if not snapshot.dump.unlisted_workers:
        return Gone()

    unlisted = await snapshot.unlisted_workers()
    worker = unlisted.workers.get(subject)
    if worker is None and (await snapshot.node_stats()).silent:
        message = f"Its dump leaves out worker {short(subject)}, which does not answer."
        return Unknown(ReadError(Cause.PARTIAL, message))
    is_unchanged = worker and not worker.is_at_work and not has_started_a_task(worker, earlier)
    # Only a task's owner returns an unused lease. An actor's lease is believed to be gone only if
    # the dump has no room for it, and work that comes and goes is no evidence of that.
    unexplained = unlisted.most_unexplained if is_a_task else unlisted.unclaimed
    may_hold_it = unexplained.leases or unexplained.may_include(evidence.resources)
    # A worker whose task has only just ended does not count as quiet yet. The next dump will tell.
    if earlier.is_reported and is_unchanged and (may_hold_it or worker not in unlisted.quiet):
        return Leak(replace(evidence, hold=Hold.UNLISTED, unlisted=True))
    # If resources are still unexplained, `unaccounted-resources` reports them.
    return Gone()


def has_started_a_task(worker: WorkerStats, earlier: Earlier | None) -> bool:
    """Whether the worker has started another task since the earlier check."""
    return earlier is not None and earlier.evidence.tasks_run not in (None, worker.tasks_run)


def lease_of_a_dead_worker(lease: Lease, graces: Graces) -> Leak:
    """A leak that is reported and never killed, because another process may have the worker's port.

    Usually the worker has exited since the dump was written, and the next dump clears the finding.
    """
    but = "the GCS says that the worker is dead" if lease.worker_id else "it has no such worker"
    evidence = lease_evidence(
        lease,
        None,
        but,
        grace=graces.stale_lease,
        remedy=NoRemedy(),
        hold=Hold.DEAD_IN_GCS if lease.worker_id else Hold.NO_GCS_ROW,
        details={"gcs": {"worker_is_alive": False} if lease.worker_id else None},
    )
    return Leak(replace(evidence, tentative=True))


def lease_evidence(
    lease: Lease,
    worker: WorkerStats | None,
    contradiction: str,
    *,
    grace: float,
    remedy: Remedy[Any],
    hold: Hold | None,
    details: Mapping[str, object],
) -> Evidence:
    """The evidence against a lease. A worker that is not Python is never killed, whatever shows."""
    reason = f"The raylet leases {describe(lease.resources)} to pid {lease.pid} "
    reason += f"for {lease.function}; {contradiction}."
    if lease.listing in (Listing.COUNTED, Listing.PRESUMED):
        reason += " The dump leaves the lease out, but counts it, and no idle worker."
    if lease.language != "PYTHON":
        hold = Hold.OTHER_LANGUAGE
    elif lease.listing is Listing.PRESUMED:
        hold = Hold.UNCONFIRMED
    return Evidence(
        reason=reason,
        grace=grace,
        remedy=remedy,
        hold=hold,
        resources=plain(lease.resources),
        worker_id=lease.worker_id,
        pid=lease.pid,
        class_name=lease.class_name,
        details={
            "lease": {"language": lease.language, "function": lease.function},
            "worker": worker.details() if worker else None,
            "job_id": worker.job_id if worker else None,
            **details,
        },
        tentative=lease.listing is Listing.PRESUMED,
        unlisted=lease.listing is not Listing.LISTED,
        tasks_run=worker.tasks_run if worker else None,
    )
