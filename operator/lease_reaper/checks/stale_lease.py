"""`stale-lease`: the raylet has leased a worker for an actor, and no actor will ever come.

The request was a dead GCS's, so the raylet's reply went to nobody. Three ledgers must agree on it:
the raylet lists a constructor's lease, the worker says that it has never run anything, and the GCS
has no live actor on that worker.

A live grant whose reply is slow to reach the GCS looks just the same. `live_grant.py` rules it out.
"""

from dataclasses import replace
from enum import Enum, auto

from lease_reaper.checks import live_grant
from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import (
    find_lease,
    judge_unlisted,
    lease_evidence,
    lease_without_a_worker,
    unexplained_leases,
)
from lease_reaper.checks.live_grant import LiveGrant
from lease_reaper.model.balance import is_held_by_no_work
from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.remedies import KillWorker
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.reads.look import Look


class Awaits(Enum):
    """What must follow the dump that first lists a lease, before it is believed to be stale."""

    LIVE_BALANCE = auto()
    NEXT_DUMP = auto()
    LONG_GRACE = auto()


class StaleLease(Check):
    """Finds workers that are leased for an actor that will never start on them."""

    kind = Kind.STALE_LEASE

    async def subjects(self, look: Look) -> list[str]:
        """The worker id of each lease for a constructor, unless its actor is known to be alive."""
        return await unexplained_leases(look)

    async def judge(self, look: Look, subject: str) -> Verdict:
        lease = await find_lease(look, subject)
        if lease is None:
            # An open finding whose lease has left the dump. It is Gone, unless it is left out.
            return await judge_unlisted(look, subject)
        if lease.worker_id is None or (await look.worker_row(subject)).dead:
            if subject in look.killed and await look.ray.is_worker_dead(look.node, subject):
                # The raylet confirms the kill, of a stale lease or any other, ahead of its dump.
                return Gone((await look.worker_row(subject)).reaped_by)
            # Its port may be another's by now, so it is not called. It is reported, never killed.
            return lease_without_a_worker(self.kind, lease, look.graces)

        worker = await look.worker_stats(subject)
        if worker is None or worker.actor_id:
            # A silent worker is for `unresponsive-worker` to judge, an actor for `zombie-actor`.
            return Healthy()
        if not worker.runs_tasks or worker.tasks_running:
            # A driver, an I/O worker, or one at work: a constructor that is unpickling, say.
            return Healthy()
        # The short grace period applies only after a failover. Skip its extra reads once the long
        # period is over.
        may_hurry = look.exposed and subject not in look.past_every_grace
        in_live_balance = may_hurry and await _is_in_live_balance(look, lease)
        # The GCS is read after the worker, so that an actor that has just been placed shows in it.
        grant = await live_grant.examine(look, lease)

        if grant.hold or not may_hurry:
            awaits = Awaits.LONG_GRACE
        elif in_live_balance:
            awaits = Awaits.LIVE_BALANCE
        else:
            awaits = Awaits.NEXT_DUMP
        return prove(lease, worker, grant, awaits, _grace(awaits, look.graces))


def _grace(awaits: Awaits, graces: Graces) -> float:
    """By default 0.5 s, 10 s or 120 s."""
    match awaits:
        case Awaits.LIVE_BALANCE:
            return graces.witnessed_live
        case Awaits.NEXT_DUMP:
            return graces.exposed
    return graces.stale_lease


def prove(
    lease: Lease, worker: WorkerStats, grant: LiveGrant, awaits: Awaits, grace: float
) -> Verdict:
    """For a worker that says that it is no actor."""
    if worker.id in grant.actors.bound:
        # The GCS's row of a live actor names this worker.
        return Healthy()
    # Pristine: it has never run a task, and owns no object, actor or task.
    if not worker.pristine and lease.class_name is None:
        # A Java or C++ worker between two tasks.
        return Healthy()
    says = "has run nothing and owns nothing" if worker.pristine else "is no actor"
    evidence = lease_evidence(
        Kind.STALE_LEASE,
        lease,
        f"the GCS has no live actor on that worker, and the worker says that it {says}",
        grace=grace,
        remedy=KillWorker(worker.id),
        hold=grant.hold if worker.pristine else Hold.WORKER_IN_USE,
        details={
            "worker": worker.details(),
            "gcs": {"bound_actor": None},
            "no_grant_in_flight": not grant.grantees.may_own_the_lease,
        },
    )
    return Leak(replace(grant.noted_in(evidence), witnessed_live=awaits is Awaits.LIVE_BALANCE))


async def _is_in_live_balance(look: Look, lease: Lease) -> bool:
    """Safety rule 3: the raylet is the second witness, to a dump from the time of this GCS."""
    if lease.listing is not Listing.LISTED or look.dump.written <= look.session.started:
        return False
    try:
        stats = await look.node_stats()
        load = await look.load(fresh=lease.subject not in look.findings)
        return is_held_by_no_work(lease, load, stats)
    except ReadError:
        # As when another worker of the node is frozen. The next dump will do instead.
        return False
