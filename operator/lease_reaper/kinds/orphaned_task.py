"""`orphaned-task`: a task's lease has outlived its owner, the worker or driver that asked for it.

During a failover, a raylet can miss the notice of a worker's death. It then keeps the dead owner's
leases, and grants its queued requests. The leased worker runs nothing and never will, or runs a
task whose result nobody waits for.

A lease whose owner is only stopped looks the same, and Ray has no compare-and-kill for a task's
worker. So this kind never kills a worker. Its remedy publishes the recorded deaths again, and the
raylet, which knows each lease's owner, decides which leases end.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lease_reaper.account import owners
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unexplained import UNLISTED_TASKS, unlisted_task_grants
from lease_reaper.kinds import detached_actors
from lease_reaper.kinds.kind import Earlier, LeakKind
from lease_reaper.kinds.leases import (
    has_started_a_task,
    judge_missing_lease,
    lease_evidence,
    lease_of_a_dead_worker,
)
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.dump import Grant, Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import added, describe
from lease_reaper.model.text import counted, printable, short
from lease_reaper.remedies.publish_deaths import PUBLISH_CALLS, PublishDeaths

_SECONDS_TO_RECORD_A_DEATH = 1


@dataclass(frozen=True, kw_only=True)
class TaskEvidence(Evidence):
    """Evidence against a task's lease, with what this kind needs to remember for its next check."""

    # The running task that no worker was found to own.
    task_id: str | None = None
    # Whether the GCS's table of dead workers has been read since the lease was first seen.
    has_read_deaths: bool = False


class OrphanedTask(LeakKind):
    """Finds the leases of tasks whose owners have died.

    The first check of a lease is cheap, and most leases are gone or in use again by the second.
    The expensive reads, of the dead workers and of what the live ones own, come only after that.
    """

    name = "orphaned-task"
    follows_a_failover = True
    leaks_a_tasks_lease = True

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        subjects = [UNLISTED_TASKS] if snapshot.dump.unlisted_workers else []
        if snapshot.is_full:
            actors, leases = snapshot.session.known_actors.bound, await snapshot.known_leases()
            subjects += [k for k, x in leases.items() if k not in actors and x.may_be_for_a_task]
        return subjects

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        if subject == UNLISTED_TASKS:
            return await _judge_unlisted_tasks(snapshot, earlier)
        lease = await snapshot.find_lease(subject)
        if lease is None:
            verdict = await judge_missing_lease(snapshot, subject, earlier, is_a_task=True)
            if earlier and isinstance(verdict, Leak):
                # The remedy needs no line in the dump, so an unlisted lease is not held.
                return await _with_deaths(snapshot, replace(verdict.evidence, hold=None), earlier)
            return verdict

        worker = await snapshot.ask_worker_of(lease)
        if worker is None:
            return await _judge_silent_worker(snapshot, lease)
        if worker.actor_id or not worker.runs_tasks or has_started_a_task(worker, earlier):
            return Healthy()
        if earlier is None:
            if worker.tasks_running and not await _owner_may_have_died(snapshot, worker):
                return Healthy()
            return Leak(_evidence(snapshot, lease, worker))
        if worker.tasks_running:
            return await _judge_running_task(snapshot, lease, worker, earlier)
        evidence = _evidence(snapshot, lease, worker)
        return await _with_deaths(snapshot, evidence, earlier, worker.job_id)


async def _owner_may_have_died(snapshot: NodeSnapshot, worker: WorkerStats) -> bool:
    """A running task can only have lost its owner unnoticed if the raylet missed some death."""
    # A raylet that has not subscribed to the new GCS goes on missing deaths.
    if snapshot.may_have_missed_deaths or await owners.is_unsubscribed(snapshot):
        return bool(await owners.missed_deaths(snapshot, worker.job_id, at_first=True))
    return False


async def _judge_silent_worker(snapshot: NodeSnapshot, lease: Lease) -> Verdict:
    if await snapshot.has_a_live_worker(lease) and await _stays_alive(snapshot, lease):
        return Unknown(_no_answer_from(lease))
    return lease_of_a_dead_worker(lease, snapshot.graces)


async def _stays_alive(snapshot: NodeSnapshot, lease: Lease) -> bool:
    """A silent worker may be exiting, as it does after each GPU task. The GCS soon records that."""
    await asyncio.sleep(_SECONDS_TO_RECORD_A_DEATH)
    row = await snapshot.ray.worker_row(lease.subject)
    return not (row and row.dead)


def _no_answer_from(lease: Lease) -> ReadError:
    message = f"Its worker for {lease.function}, pid {lease.pid}, does not answer."
    return ReadError(Cause.UNREACHABLE, f"{message} Check that process.")


async def _judge_running_task(
    snapshot: NodeSnapshot, lease: Lease, worker: WorkerStats, earlier: Earlier
) -> Verdict:
    """Look for the task's owner. The task must run before and after, or it has just ended."""
    before = earlier.evidence
    may_have_ended = Leak(replace(before, hold=Hold.UNCONFIRMED))
    task_id = await _running_task(snapshot, lease)
    if task_id is None:
        return may_have_ended
    is_known = isinstance(before, TaskEvidence) and before.task_id == task_id
    answers = await owners.ask_for_owner(snapshot, worker.job_id, task_id, fresh=not is_known)
    if task_id in answers.owned:
        return Healthy()
    if await _running_task(snapshot, lease) != task_id:
        return may_have_ended
    evidence = _evidence(snapshot, lease, worker, task_id)
    return await _with_deaths(snapshot, evidence, earlier, worker.job_id, answers.silent)


async def _running_task(snapshot: NodeSnapshot, lease: Lease) -> str | None:
    row = await snapshot.worker_row(lease.subject)
    answer = await snapshot.ray.worker_tasks(snapshot.node, row, 0)
    if answer is None and await _stays_alive(snapshot, lease):
        raise _no_answer_from(lease)
    return min(answer.running, default=None) if answer else None


async def _judge_unlisted_tasks(snapshot: NodeSnapshot, earlier: Earlier | None) -> Verdict:
    """The unused task leases that the dump leaves out are one subject: the remedy needs no id."""
    grants = await unlisted_task_grants(snapshot)
    if not grants:
        return Gone()
    evidence = _unlisted_evidence(grants, snapshot.graces.orphaned_task)
    return await _with_deaths(snapshot, evidence, earlier) if earlier else Leak(evidence)


async def _with_deaths(
    snapshot: NodeSnapshot,
    evidence: Evidence,
    earlier: Earlier,
    job_id: str | None = None,
    silent: Sequence[str] | None = None,
) -> Verdict:
    """Add the deaths to publish, or the reason not to publish them.

    `job_id` is None for a worker that has run nothing. `silent` lists the possible owners that do
    not answer, if they have been asked already.
    """
    before = earlier.evidence
    has_read_deaths = isinstance(before, TaskEvidence) and before.has_read_deaths
    deaths = await owners.missed_deaths(snapshot, job_id, at_first=not has_read_deaths)
    if silent is None:
        silent = await owners.who_is_silent(snapshot, job_id) if deaths else ()
    is_supported = await snapshot.ray.gcs_rpc.first_offered(*PUBLISH_CALLS) is not None
    resubscribe = snapshot.node.id if owners.may_be_unsubscribed(snapshot) else None
    at_risk = await detached_actors.at_risk(snapshot, deaths, resubscribe) if deaths else ()

    hold: Hold | None = evidence.hold if evidence.hold is Hold.OTHER_LANGUAGE else None
    if not deaths:
        hold = Hold.NO_RECORDED_DEATH
    elif not is_supported:
        hold = Hold.UNSUPPORTED_CALL
    elif at_risk:
        hold = Hold.DETACHED_ACTOR_STARTING
    # `owner-silent` is reported in place of another hold, but it times out and the others do not.
    # So a finding that has both gets no notices to send.
    to_publish = () if silent and hold else deaths
    changes: dict[str, Any] = {
        "remedy": PublishDeaths(to_publish, resubscribe, evidence.worker_id, evidence.tasks_run),
        "hold": Hold.OWNER_SILENT if silent else hold,
        "has_read_deaths": True,
        "details": {
            **evidence.details,
            "dead_workers": len(deaths),
            "silent_workers": list(silent[:3]),
            "starting_actors": list(at_risk[:3]),
        },
    }
    return Leak(TaskEvidence(**vars(evidence) | changes))


def _evidence(
    snapshot: NodeSnapshot, lease: Lease, worker: WorkerStats, task_id: str | None = None
) -> TaskEvidence:
    """The evidence before `_with_deaths`. Its remedy has no deaths to publish yet."""
    if task_id:
        but = f"it runs task {short(task_id)}, which no worker or driver that answers owns"
    elif worker.tasks_running:
        but = "the task's owner may have died in a failover"
    else:
        but = "the worker runs nothing, and its count of tasks stands still"
    evidence = lease_evidence(
        lease,
        worker,
        but,
        grace=snapshot.graces.orphaned_task,
        remedy=PublishDeaths(),
        hold=None,
        details={"task_id": task_id},
    )
    # Tentative, because the worker may have returned its lease since the dump, and be idle now.
    return TaskEvidence(**vars(replace(evidence, tentative=True)), task_id=task_id)


def _unlisted_evidence(grants: Sequence[Grant], grace: float) -> Evidence:
    resources = added(grant.resources for grant in grants)
    functions = sorted({printable(grant.function, 60) for grant in grants})[:5]
    return Evidence(
        reason=f"The raylet has granted {describe(resources)} in {counted(len(grants), 'lease')} "
        f"for {', '.join(functions)}. Its dump leaves them out, and no worker is using them.",
        grace=grace,
        remedy=PublishDeaths(),
        resources=resources,
        details={"leases": len(grants), "functions": functions},
        tentative=True,
        unlisted=True,
    )
