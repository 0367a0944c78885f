"""`orphaned-task`: a task's lease has outlived its owner, the worker or driver that asked for it.

A raylet that misses the notice of a death, as it can during a failover, keeps the dead owner's
leases and grants its queued requests. The worker then runs nothing and never will, or runs a task
whose result nobody waits for.

A lease whose owner is only stopped looks the same, and Ray has no compare-and-kill for a task's
worker. So no worker is ever killed from here. The remedy is to publish the recorded deaths again,
and the raylet, which knows each lease's owner, decides what ends.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.checks import detached_actors, owners
from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import (
    find_lease,
    has_moved_on,
    is_callable,
    judge_unlisted,
    known_leases,
    lease_evidence,
    lease_without_a_worker,
)
from lease_reaper.checks.remainder import UNLISTED_TASKS, unlisted_tasks
from lease_reaper.model.dump import Grant, Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Evidence, Hold, Kind
from lease_reaper.model.remedies import PublishDeaths
from lease_reaper.model.resources import added, describe
from lease_reaper.model.text import counted, printable, short
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.reads.look import Look
from lease_reaper.reads.ports import PUBLISH_CALLS

_TO_RECORD_A_DEATH = 1


class OrphanedTask(Check):
    """At first sight a lease costs only its share of one call. Most have moved on by the next."""

    kind = Kind.ORPHANED_TASK

    async def subjects(self, look: Look) -> list[str]:
        if self.kind in look.delegated:
            return []
        subjects = [UNLISTED_TASKS] if look.dump.unlisted_workers else []
        if _has_reason_to_ask(look):
            actors, leases = look.session.known_actors.bound, await known_leases(look)
            subjects += [k for k, x in leases.items() if k not in actors and x.may_be_for_a_task]
        return subjects

    async def judge(self, look: Look, subject: str) -> Verdict:
        if subject == UNLISTED_TASKS:
            return await _judge_unlisted_tasks(look)
        lease, before = await find_lease(look, subject), look.findings.get(subject)
        if lease is None:
            verdict = await judge_unlisted(look, subject)
            if isinstance(verdict, Leak) and subject not in look.killed:
                return await _with_remedy(look, replace(verdict.evidence, hold=None), None)
            return verdict

        worker = await _ask_worker(look, lease)
        if worker and (worker.actor_id or not worker.runs_tasks or has_moved_on(worker, before)):
            return Healthy()
        if before and subject in look.killed:
            return Leak(before)
        if worker is None:
            return await _judge_silent(look, lease)
        if before is None:
            # A task can only have lost its owner unnoticed if some worker died near a failover.
            if worker.tasks_running and not await _is_in_doubt(look, worker):
                return Healthy()
            return Leak(_evidence(look, lease, worker))
        if worker.tasks_running:
            return await _judge_running(look, lease, worker, before)
        return await _with_remedy(look, _evidence(look, lease, worker), worker.job_id)


def _has_reason_to_ask(look: Look) -> bool:
    # An exposed node whose queue has just emptied may have granted a dead owner's request.
    may_have_granted = look.exposed and not look.dump.queued
    # What the last dump left out may be in this one's list.
    may_be_listed_now = look.follows_an_unlisted_leak
    return look.owners_in_doubt or look.has_its_turn or may_have_granted or may_be_listed_now


async def _ask_worker(look: Look, lease: Lease) -> WorkerStats | None:
    """Through the raylet, which asks them all at once, or else directly."""
    with contextlib.suppress(ReadError):
        if worker := (await look.node_stats()).workers.get(lease.subject):
            return worker
    return await look.worker_stats(lease.subject) if await is_callable(look, lease) else None


async def _is_in_doubt(look: Look, worker: WorkerStats) -> bool:
    # A raylet that has not subscribed again goes on missing deaths.
    if look.owners_in_doubt or (look.thorough and await owners.is_unsubscribed(look)):
        return bool(await owners.missed_deaths(look, worker.job_id, at_first=True))
    return False


async def _judge_silent(look: Look, lease: Lease) -> Verdict:
    if await is_callable(look, lease) and await _lives_on(look, lease):
        return Unknown(_silence_of(lease))
    return lease_without_a_worker(Kind.ORPHANED_TASK, lease, look.graces)


async def _lives_on(look: Look, lease: Lease) -> bool:
    """A silent worker may be exiting, as it does after each task with a GPU. The GCS soon knows."""
    await asyncio.sleep(_TO_RECORD_A_DEATH)
    row = await look.ray.worker_row(lease.subject)
    return not (row and row.dead)


def _silence_of(lease: Lease) -> ReadError:
    message = f"Its worker for {lease.function}, pid {lease.pid}, does not answer."
    return ReadError(Cause.UNREACHABLE, f"{message} Check that process.")


async def _judge_running(
    look: Look, lease: Lease, worker: WorkerStats, before: Evidence
) -> Verdict:
    """The task must run both before and after the survey, or it may simply have ended."""
    task_id = await _running_task(look, lease)
    ended = Leak(replace(before, hold=Hold.UNCONFIRMED))
    if task_id is None:
        return ended
    is_new = before.details.get("task_id") != task_id
    survey = await owners.ask_for_owner(look, worker.job_id, task_id, fresh=is_new)
    if task_id in survey.owned:
        return Healthy()
    if await _running_task(look, lease) != task_id:
        return ended
    evidence = _evidence(look, lease, worker, task_id)
    return await _with_remedy(look, evidence, worker.job_id, survey.silent)


async def _running_task(look: Look, lease: Lease) -> str | None:
    answer = await look.ray.worker_tasks(look.node, await look.worker_row(lease.subject), 0)
    if answer is None and await _lives_on(look, lease):
        raise _silence_of(lease)
    return min(answer.running, default=None) if answer else None


async def _judge_unlisted_tasks(look: Look) -> Verdict:
    """All the quiet leases that the dump leaves out are one subject. The remedy needs no id."""
    grants = await unlisted_tasks(look)
    if not grants:
        return Gone()
    if UNLISTED_TASKS in look.killed:
        return Leak(look.findings[UNLISTED_TASKS])
    evidence = _unlisted_evidence(grants, look.graces.orphaned_task)
    if UNLISTED_TASKS not in look.findings:
        return Leak(evidence)
    return await _with_remedy(look, evidence, None)


async def _with_remedy(
    look: Look, evidence: Evidence, job_id: str | None, silent: Sequence[str] | None = None
) -> Verdict:
    """Add the deaths to publish, or the reason not to. An unused worker does not know its job."""
    before = look.findings[evidence.subject].details
    deaths = await owners.missed_deaths(look, job_id, at_first="dead_workers" not in before)
    if silent is None:
        silent = await owners.who_is_silent(look, job_id) if deaths else ()
    supported = await look.ray.gcs_rpc.first_offered(*PUBLISH_CALLS) is not None
    resubscribe = look.node.id if owners.may_be_unsubscribed(look) else None
    at_risk = await detached_actors.at_risk(look, deaths, resubscribe) if deaths else ()
    return Leak(
        prove(evidence, PublishDeaths(deaths, resubscribe), silent, at_risk, supported=supported)
    )


def prove(
    evidence: Evidence,
    remedy: PublishDeaths,
    silent: Sequence[str],
    at_risk: Sequence[str],
    *,
    supported: bool,
) -> Evidence:
    hold: Hold | None = evidence.hold if evidence.hold is Hold.OTHER_LANGUAGE else None
    if not remedy.worker_ids:
        hold = Hold.NO_RECORDED_DEATH
    elif not supported:
        hold = Hold.UNSUPPORTED_CALL
    elif at_risk:
        hold = Hold.DETACHED_ACTOR_STARTING
    details = {
        **evidence.details,
        "dead_workers": len(remedy.worker_ids),
        "silent_workers": list(silent[:3]),
        "starting_actors": list(at_risk[:3]),
    }
    if silent:
        # This hold times out, and the others do not. So under another one it has nothing to send.
        remedy, hold = PublishDeaths() if hold else remedy, Hold.OWNER_SILENT
    return replace(evidence, remedy=remedy, hold=hold, details=details)


def _evidence(
    look: Look, lease: Lease, worker: WorkerStats, task_id: str | None = None
) -> Evidence:
    """It has no deaths to publish yet."""
    if task_id:
        but = f"it runs task {short(task_id)}, which no worker or driver that answers owns"
    elif worker.tasks_running:
        but = "the task's owner may have died in a failover"
    else:
        but = "the worker runs nothing, and its count of tasks stands still"
    evidence = lease_evidence(
        Kind.ORPHANED_TASK,
        lease,
        but,
        grace=look.graces.orphaned_task,
        remedy=PublishDeaths(),
        hold=None,
        details={"worker": worker.details(), "task_id": task_id},
    )
    # Since the dump it may have given its lease back, and be in the idle pool.
    return replace(evidence, tentative=True)


def _unlisted_evidence(grants: Sequence[Grant], grace: float) -> Evidence:
    resources = added(grant.resources for grant in grants)
    functions = sorted({printable(grant.function, 60) for grant in grants})[:5]
    return Evidence(
        kind=Kind.ORPHANED_TASK,
        subject=UNLISTED_TASKS,
        reason=f"The raylet has granted {describe(resources)} in {counted(len(grants), 'lease')} "
        f"for {', '.join(functions)}. Its dump leaves them out, and no worker is using them.",
        grace=grace,
        remedy=PublishDeaths(),
        tentative=True,
        unlisted=True,
        resources=resources,
        details={"leases": len(grants), "functions": functions},
    )
