"""`unresponsive-worker`: as `stale-lease`, but the worker does not answer.

Only two of the three ledgers can be read, and the silence may be a firewall's. So it is reaped only
for users who opt in, and only through the raylet, which can end a worker that is frozen.
"""

from lease_reaper.checks import live_grant
from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import (
    find_lease,
    is_callable,
    judge_unlisted,
    lease_evidence,
    unexplained_leases,
)
from lease_reaper.checks.live_grant import LiveGrant
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Gcs
from lease_reaper.model.findings import Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.remedies import KillWorker, ReleaseLease
from lease_reaper.model.verdicts import Healthy, Leak, Unknown, Verdict
from lease_reaper.reads.look import Look
from lease_reaper.reads.ports import DROP_WORKER_CALL


class UnresponsiveWorker(Check):
    """It judges every silent worker, so that silence never passes for health."""

    kind = Kind.UNRESPONSIVE_WORKER

    async def subjects(self, look: Look) -> list[str]:
        return await unexplained_leases(look)

    async def judge(self, look: Look, subject: str) -> Verdict:
        lease = await find_lease(look, subject)
        if lease is None:
            return await judge_unlisted(look, subject)
        if not await is_callable(look, lease) or await look.worker_stats(subject):
            return Healthy()
        supported = await look.ray.supports_kill_local_actor(look.node)
        # The compare-and-kill ends a silent worker only while the raylet's own call to it hangs.
        is_cut_off = supported and await _raylet_cannot_connect(look, subject)
        remedy = ReleaseLease(subject) if is_cut_off else KillWorker(subject)
        grant = await live_grant.examine(look, lease)
        if subject in grant.actors.bound:
            return Healthy()
        return prove(lease, grant, remedy, look.graces, look.ray.gcs, killable=supported)


async def _raylet_cannot_connect(look: Look, worker_id: str) -> bool:
    """If a worker froze before its raylet had connected, the raylet's calls fail after 20 s."""
    if not await look.ray.raylet(look.node).first_offered(DROP_WORKER_CALL):
        # To ask could make that connection fail, and this Ray has only the compare-and-kill.
        return False
    before = look.findings.get(worker_id)
    was_so = before is not None and isinstance(before.remedy, ReleaseLease)
    if look.is_last_check and not was_so:
        # The call would hang for nothing: the compare-and-kill does not rest on it.
        return False
    try:
        stats = await look.node_stats()
    except ReadError:
        if was_so:
            raise
        return False
    return bool(stats.silent) and worker_id not in stats.workers


def prove(
    lease: Lease,
    grant: LiveGrant,
    remedy: KillWorker | ReleaseLease,
    graces: Graces,
    gcs: Gcs,
    *,
    killable: bool,
) -> Verdict:
    """For a silent worker that no live actor is bound to."""
    if lease.class_name is None:
        message = f"Its {lease.language} worker, pid {lease.pid}, does not say what it runs."
        return Unknown(ReadError(Cause.UNREACHABLE, f"{message} Check that process."))
    # It may be a dead actor that is too busy shutting down to answer.
    grace, hold = graces.past_shutdown(graces.unresponsive_worker, gcs.graceful_shutdown)
    evidence = lease_evidence(
        Kind.UNRESPONSIVE_WORKER,
        lease,
        "the GCS has no live actor on that worker, and the worker does not answer",
        grace=grace,
        remedy=remedy,
        hold=(hold or grant.hold) if killable else Hold.NO_RAYLET_KILL,
        details={"worker": None, "gcs": {"bound_actor": None}},
    )
    return Leak(grant.noted_in(evidence))
