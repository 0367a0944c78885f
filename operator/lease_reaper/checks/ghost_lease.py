"""`ghost-lease`: the raylet lists a lease whose process no longer exists.

A child that the worker forked keeps its socket to the raylet open, so the raylet never learns of
the death. Only a sidecar can see that the process is gone.
"""

import asyncio
from collections.abc import Callable

from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import (
    is_callable,
    judge_unlisted,
    lease_evidence,
    lease_without_a_worker,
)
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.remedies import ReleaseLease
from lease_reaper.model.verdicts import Healthy, Leak, Unknown, Verdict
from lease_reaper.reads.look import Look

_UNLISTED = "unlisted workers"
_TO_NOTICE_AN_EXIT = 1


class GhostLease(Check):
    """It judges the leases of tasks as well as those of actors."""

    kind = Kind.GHOST_LEASE

    def __init__(self, pid_exists: Callable[[int], bool]) -> None:
        self._exists = pid_exists

    async def subjects(self, look: Look) -> list[str]:
        ghosts = [subject for subject, lease in look.leases.items() if not self._exists(lease.pid)]
        return [*ghosts, _UNLISTED] if look.dump.unlisted_workers else ghosts

    async def is_delegated(self, look: Look, subject: str) -> bool:
        """With no actor bound to it, the operator reports it as an `unresponsive-worker`."""
        lease = look.leases.get(subject)
        if Kind.UNRESPONSIVE_WORKER not in look.delegated or not (lease and lease.class_name):
            return False
        if not await is_callable(look, lease):
            return False
        actors = await look.session.actors.recent(look.session.tuning.scan_interval)
        return subject not in actors.bound

    async def judge(self, look: Look, subject: str) -> Verdict:
        if subject == _UNLISTED:
            return await self._judge_unlisted_workers(look)
        lease = look.leases.get(subject)
        if lease is None:
            return await judge_unlisted(look, subject)
        if not await is_callable(look, lease):
            if lease.may_be_for_an_actor and subject not in look.findings:
                # Ray knows of the death. If the lease stays listed, `stale-lease` reports that.
                return Healthy()
            return lease_without_a_worker(self.kind, lease, look.graces)
        supported = await look.ray.supports_kill_local_actor(look.node)
        worker = await look.worker_stats(subject)
        # Looked up last, since the raylet releases the lease by killing whatever has that pid.
        exists = self._exists(lease.pid)
        return prove(lease, worker, look.graces, pid_exists=exists, killable=supported)

    async def _judge_unlisted_workers(self, look: Look) -> Verdict:
        """With no line in the dump there is no worker id to release. It is still not clean."""
        listed = {lease.pid for lease in look.dump.leases}
        gone = {pid for pid in await look.live_pids() or () if not self._exists(pid)} - listed
        if gone:
            await asyncio.sleep(_TO_NOTICE_AN_EXIT)
            gone &= await look.ray.live_pids(look.node) or set()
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
        Kind.GHOST_LEASE,
        lease,
        "that process no longer exists, and the worker does not answer",
        grace=graces.ghost_lease,
        remedy=ReleaseLease(lease.subject),
        hold=None if killable else Hold.NO_RAYLET_KILL,
        details={"worker": None},
    )
    return Leak(evidence)
