"""`ghost-lease`: the raylet lists a lease whose process no longer exists.

A child that the worker forked keeps the worker's socket to the raylet open, so the raylet never
learns of the death. Only a sidecar can see that the process is gone.
"""

import asyncio

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, LeakKind, Scope
from lease_reaper.kinds.leases import judge_missing_lease, lease_evidence, lease_of_a_dead_worker
from lease_reaper.kinds.processes import processes_of
from lease_reaper.kinds.verdicts import Healthy, Leak, Unknown, Verdict
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.outcomes import Hold
from lease_reaper.remedies.drop_worker import DropWorker

_UNLISTED_WORKERS = "unlisted workers"
_SECONDS_TO_NOTICE_AN_EXIT = 1


class GhostLease(LeakKind):
    """Finds the leases of actors and tasks whose worker's process has ended."""

    name = "ghost-lease"
    scope = Scope.PROCESSES

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        exists = processes_of(snapshot).exists
        ghosts = [subject for subject, lease in snapshot.leases.items() if not exists(lease.pid)]
        return [*ghosts, _UNLISTED_WORKERS] if snapshot.dump.unlisted_workers else ghosts

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        if subject == _UNLISTED_WORKERS:
            return await _judge_unlisted_workers(snapshot)
        lease = snapshot.leases.get(subject)
        if lease is None:
            return await judge_missing_lease(snapshot, subject, earlier)
        if not await snapshot.has_a_live_worker(lease):
            if lease.may_be_for_an_actor and not earlier:
                # Ray knows of the death. If the lease stays listed, `stale-lease` reports that.
                return Healthy()
            return lease_of_a_dead_worker(lease, snapshot.graces)
        can_kill = await snapshot.ray.supports_kill_local_actor(snapshot.node)
        worker = await snapshot.worker_stats(subject)
        # The pid is checked last, because the raylet frees the lease by killing whatever has it.
        exists = processes_of(snapshot).exists(lease.pid)
        return prove(lease, worker, snapshot.graces, pid_exists=exists, killable=can_kill)


async def _judge_unlisted_workers(snapshot: NodeSnapshot) -> Verdict:
    """An unlisted ghost cannot be reaped, since its id is unknown. But the node is not clean."""
    exists, listed = processes_of(snapshot).exists, {lease.pid for lease in snapshot.dump.leases}
    gone = {pid for pid in await snapshot.live_pids() or () if not exists(pid)} - listed
    if gone:
        await asyncio.sleep(_SECONDS_TO_NOTICE_AN_EXIT)
        gone &= await snapshot.ray.live_pids(snapshot.node) or set()
    if not gone:
        return Healthy()
    message = f"Its raylet still counts pid {min(gone)}, which has ended and is unlisted."
    return Unknown(ReadError(Cause.PARTIAL, f"{message} End the child that it forked."))


def prove(
    lease: Lease, worker: WorkerStats | None, graces: Graces, *, pid_exists: bool, killable: bool
) -> Verdict:
    if pid_exists or worker:
        return Healthy()
    evidence = lease_evidence(
        lease,
        None,
        "that process no longer exists, and the worker does not answer",
        grace=graces.ghost_lease,
        remedy=DropWorker(lease.subject, process_exists=False),
        hold=None if killable else Hold.NO_RAYLET_KILL,
        details={},
    )
    return Leak(evidence)
