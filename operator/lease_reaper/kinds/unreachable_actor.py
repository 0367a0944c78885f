"""`unreachable-actor`: the GCS says that an actor is alive, but nobody can reach its worker.

If a worker dies while a child that it forked lives on, as with `ProcessPoolExecutor`, the child
keeps the worker's socket open. The raylet then never learns of the death, and keeps the lease.

From outside the node, a frozen but healthy actor looks the same. So this kind is only reported. A
sidecar can see whether the process exists, and reaps a dead one as a `ghost-lease`.
"""

from dataclasses import replace

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, LeakKind
from lease_reaper.kinds.leases import lease_evidence, leases_without_a_known_actor
from lease_reaper.kinds.verdicts import Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import accelerators, plain
from lease_reaper.remedies.drop_worker import DROP_WORKER_CALL
from lease_reaper.remedies.remedy import NoRemedy


class UnreachableActor(LeakKind):
    """Finds actors with an accelerator that answer neither their raylet nor the reaper."""

    name = "unreachable-actor"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not snapshot.is_full:
            return []
        bound = snapshot.session.known_actors.bound
        leases = snapshot.leases.items()
        holders = [key for key, x in leases if key in bound and accelerators(plain(x.resources))]
        if not holders or await _asking_could_spoil_a_kill(snapshot):
            return []
        try:
            stats = await snapshot.node_stats()
        except ReadError:
            # The raylet's call hangs while any worker is silent, so ask each of these directly.
            return holders
        return [each for each in holders if each not in stats.workers] if stats.silent else []

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        lease = snapshot.leases.get(subject)
        is_released = lease is None and not snapshot.dump.unlisted_workers
        if is_released or await snapshot.is_dead_in_gcs(subject):
            return Gone()
        if await snapshot.worker_stats(subject):
            return Healthy()
        if lease is None:
            # A large node's dump has left the lease out, and nothing else has changed.
            return Leak(earlier.evidence) if earlier else Healthy()
        actor = (await snapshot.session.actors.recent()).bound.get(subject)
        if actor is None:
            # `unresponsive-worker` judges a silent worker that has no live actor.
            return Healthy()
        try:
            stats = await snapshot.node_stats()
        except ReadError:
            # The raylet is still waiting for some worker. It gives up on a dead one after 20 s.
            message = f"The worker of actor {lease.class_name}, pid {lease.pid}, does not answer."
            return Unknown(ReadError(Cause.UNREACHABLE, f"{message} It may be frozen, or dead."))
        if subject in stats.workers:
            # The raylet reaches the worker, so only a firewall keeps the reaper from it.
            return Healthy()
        evidence = lease_evidence(
            lease,
            None,
            f"the GCS says that actor {actor.id} is alive on it, but the worker answers neither "
            "its raylet nor the reaper",
            grace=snapshot.graces.unresponsive_worker,
            remedy=NoRemedy(),
            hold=Hold.NEEDS_SIDECAR,
            details={"gcs": {"bound_actor": actor.id}},
        )
        # Tentative, because the worker may have exited a moment ago, and the GCS not know yet.
        return Leak(replace(evidence, tentative=True))


async def _asking_could_spoil_a_kill(snapshot: NodeSnapshot) -> bool:
    """Asking makes a raylet give up on a frozen worker, which an old Ray can then never end."""
    if not await leases_without_a_known_actor(snapshot):
        return False
    return not await snapshot.ray.raylet(snapshot.node).first_offered(DROP_WORKER_CALL)
