"""`stale-lease`: the raylet has leased a worker for an actor, and no actor will ever start on it.

The request came from a GCS that has since died, so the raylet's reply went to nobody. Three sources
must agree: the raylet lists a lease for a constructor, the worker says that it has never run
anything, and the GCS has no live actor on that worker.

A live grant, whose reply is only slow to reach the GCS, looks the same. `live_grant.py` rules that
out. As a last guard, the kill itself is conditional: Ray ends the worker only if it is still no
actor at that instant.
"""

from dataclasses import replace

from lease_reaper.account.balance import is_held_by_no_work
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds import live_grant
from lease_reaper.kinds.kind import Earlier
from lease_reaper.kinds.leases import ActorLeaseKind, lease_evidence, lease_of_a_dead_worker
from lease_reaper.kinds.live_grant import GrantCheck
from lease_reaper.kinds.verdicts import Evidence, Healthy, Leak, Verdict
from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.outcomes import Hold
from lease_reaper.remedies.kill_worker import KillWorker


class StaleLease(ActorLeaseKind):
    """Finds workers that are leased for an actor that will never start on them.

    The base class calls `judge_lease` for each lease for an actor that no live actor is known to
    have. `Leak` starts a grace period, after which `scanner/reap.py` calls it again, and kills.
    """

    name = "stale-lease"

    async def judge_lease(
        self, snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None
    ) -> Verdict:
        if not await snapshot.has_a_live_worker(lease):
            return lease_of_a_dead_worker(lease, snapshot.graces)

        worker = await snapshot.worker_stats(lease.subject)
        if worker is None or worker.actor_id:
            # `unresponsive-worker` judges a silent worker, and `zombie-actor` judges an actor.
            return Healthy()
        if not worker.runs_tasks or worker.tasks_running:
            # It is a driver or an I/O worker, or it is busy, as when a constructor is unpickling.
            return Healthy()

        # The short grace periods apply only on an exposed node: one that may still have a dead
        # GCS's requests. Skip their extra reads for a finding that has outlasted the long period.
        may_hurry = snapshot.exposed and not (earlier and earlier.is_old)
        is_confirmed = may_hurry and await _raylet_confirms(snapshot, lease, earlier)
        # The GCS is read after the worker, so that an actor which was just placed shows in it.
        grant = await live_grant.examine(snapshot, lease, earlier)
        if lease.subject in grant.actors.bound:
            return Healthy()
        if not worker.is_unused and lease.class_name is None:
            # A Java or C++ worker between two tasks. A dump does not tell that from a constructor.
            return Healthy()

        evidence = _evidence(lease, worker, grant, snapshot.graces.stale_lease)
        if grant.hold or not may_hurry:
            return Leak(evidence)
        if is_confirmed:
            return Leak(
                replace(evidence, grace=snapshot.graces.raylet_confirms, raylet_confirms=True)
            )
        return Leak(replace(evidence, grace=snapshot.graces.exposed))


async def _raylet_confirms(snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None) -> bool:
    """Whether the raylet's live figures confirm a dump that was written under this GCS."""
    if lease.listing is not Listing.LISTED or snapshot.dump.written <= snapshot.session.started:
        return False
    try:
        stats = await snapshot.node_stats()
        return is_held_by_no_work(lease, await snapshot.load(fresh=not earlier), stats)
    except ReadError:
        # This happens while another worker of the node is frozen. The next dump confirms instead.
        return False


def _evidence(lease: Lease, worker: WorkerStats, grant: GrantCheck, grace: float) -> Evidence:
    says = "has run nothing and owns nothing" if worker.is_unused else "is no actor"
    evidence = lease_evidence(
        lease,
        worker,
        f"the GCS has no live actor on that worker, and the worker says that it {says}",
        grace=grace,
        remedy=KillWorker(worker.id),
        hold=grant.hold if worker.is_unused else Hold.WORKER_IN_USE,
        details={
            "gcs": {"bound_actor": None},
            "no_grant_in_flight": not grant.pending.may_own_the_lease,
        },
    )
    return grant.added_to(evidence)
