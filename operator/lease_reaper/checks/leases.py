"""Helps the checks of leases to choose which leases to judge, and to word their evidence."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Evidence, Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.remedies import NoRemedy, Remedy
from lease_reaper.model.resources import describe, plain
from lease_reaper.model.text import short
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.reads.look import Look


async def known_leases(look: Look) -> Mapping[str, Lease]:
    """Those that the dump lists, and those that its workers and its counts show beyond doubt."""
    if look.dump.unlisted_workers and (look.killed or Kind.STALE_LEASE not in look.delegated):
        # The listed ones are judged all the same. `unaccounted-resources` reports this failure.
        with contextlib.suppress(ReadError):
            return {**look.leases, **(await look.census()).leases}
    return look.leases


async def find_lease(look: Look, subject: str) -> Lease | None:
    return look.leases.get(subject) or (await known_leases(look)).get(subject)


async def unexplained_leases(look: Look) -> list[str]:
    """The leases for actors that no live actor is known to have, and those under suspicion."""
    bound = look.session.known_actors.bound
    return [
        subject
        for subject, lease in (await known_leases(look)).items()
        if (subject not in bound or subject in look.findings) and lease.may_be_for_an_actor
    ]


async def is_callable(look: Look, lease: Lease) -> bool:
    """Safety rule 4: not without its id, and not if it is dead, as its port may be another's."""
    return lease.worker_id is not None and not (await look.worker_row(lease.worker_id)).dead


async def judge_unlisted(look: Look, subject: str) -> Verdict:
    """The verdict on a finding whose lease is not in this dump. That need not mean released."""
    evidence = look.findings[subject]
    row = await look.find_worker_row(subject) if evidence.worker_id else None
    if row is None or row.dead:
        return Gone(row.reaped_by if row else None)
    # A dump leaves out blocked workers, so one that has become an actor may be missing from it.
    is_task = evidence.kind is Kind.ORPHANED_TASK
    if not is_task and subject in (await look.live_actors(subject)).bound:
        return Healthy()
    if not look.dump.unlisted_workers:
        return Gone()
    if subject in look.killed:
        return Leak(evidence)

    census = await look.census()
    worker = census.workers.get(subject)
    if worker is None and (await look.node_stats()).silent:
        message = f"Its dump leaves out worker {short(subject)}, which does not answer."
        return Unknown(ReadError(Cause.PARTIAL, message))
    is_as_before = worker and not worker.is_at_work and not has_moved_on(worker, evidence)
    # One whose task has only just ended is not among the quiet yet. The next census tells.
    remainder = census.firm_remainder
    may_hold_it = remainder.leases or remainder.may_include(evidence.resources)
    if subject in look.shown and is_as_before and (may_hold_it or worker not in census.quiet):
        return Leak(replace(evidence, hold=Hold.UNLISTED, unlisted=True))
    # If the balance is still open, `unaccounted-resources` takes over.
    return Gone()


def has_moved_on(worker: WorkerStats, before: Evidence | None) -> bool:
    """Whether it has been sent another task since. Ray counts one as it starts."""
    said = before and before.details.get("worker")
    return isinstance(said, Mapping) and worker.tasks_run != said.get("tasks_run")


def lease_without_a_worker(kind: Kind, lease: Lease, graces: Graces) -> Leak:
    """Most often the worker has exited since the dump was written, and the next dump clears it."""
    but = "the GCS says that the worker is dead" if lease.worker_id else "it has no such worker"
    evidence = lease_evidence(
        kind,
        lease,
        but,
        grace=graces.stale_lease,
        remedy=NoRemedy(),
        hold=Hold.DEAD_IN_GCS if lease.worker_id else Hold.NO_GCS_ROW,
        details={"worker": None, "gcs": {"worker_is_alive": False} if lease.worker_id else None},
    )
    return Leak(replace(evidence, tentative=True))


def lease_evidence(
    kind: Kind,
    lease: Lease,
    but: str,
    *,
    grace: float,
    remedy: Remedy,
    hold: Hold | None,
    details: Mapping[str, object],
) -> Evidence:
    """It adds who holds what. A worker that is not Python is held, whatever else shows."""
    reason = f"The raylet leases {describe(lease.resources)} to pid {lease.pid} "
    reason += f"for {lease.function}; {but}."
    if lease.listing in (Listing.COUNTED, Listing.PRESUMED):
        reason += " The dump leaves the lease out, but counts it, and no idle worker."
    if lease.language != "PYTHON":
        hold = Hold.OTHER_LANGUAGE
    elif lease.listing is Listing.PRESUMED:
        hold = Hold.UNCONFIRMED
    return Evidence(
        kind=kind,
        subject=lease.subject,
        reason=reason,
        grace=grace,
        remedy=remedy,
        hold=hold,
        tentative=lease.listing is Listing.PRESUMED,
        unlisted=lease.listing is not Listing.LISTED,
        details={"lease": {"language": lease.language, "function": lease.function}, **details},
        resources=plain(lease.resources),
        worker_id=lease.worker_id,
        pid=lease.pid,
        class_name=lease.class_name,
    )
