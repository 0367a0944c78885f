"""Gathers the evidence for `stale-lease`, `zombie-actor` and `unresponsive-worker`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from lease_reaper.core import proofs
from lease_reaper.core.docket import Inspection
from lease_reaper.core.facts import Lease, LiveActors, Worker
from lease_reaper.core.findings import Claim, Kind
from lease_reaper.core.grace import queue_accounts_for
from lease_reaper.engine.ports import Approve, Look, Ray
from lease_reaper.engine.session import Session

T = TypeVar("T")
R = TypeVar("R")

_WORKERS_AT_ONCE = 32


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[R]], at_once: int = _WORKERS_AT_ONCE
) -> list[R]:
    """Some at a time, so that one frozen worker does not hold up the others of its node."""
    slots = asyncio.Semaphore(at_once)

    async def run(item: T) -> R:
        async with slots:
            return await work(item)

    tasks = [asyncio.create_task(run(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def still_leased(ray: Ray, look: Look, kinds: frozenset[Kind]) -> frozenset[str]:
    """Worker ids. Where a dump may omit leases, a kill has worked once the raylet has said so."""
    listed = {lease.worker_id for lease in look.dump.leases if lease.worker_id}
    if look.dump.may_omit_leases(ray.gcs):
        killed = {claim.worker_id for claim in look.killed.values() if claim.kind in kinds}
        for worker_id in filter(None, killed - listed):
            async with ray.worker(look.node, worker_id) as line:
                if not line.written_off:
                    listed.add(worker_id)
    return frozenset(listed)


class LeaseInspector:
    kinds = frozenset({Kind.STALE_LEASE, Kind.ZOMBIE_ACTOR, Kind.UNRESPONSIVE_WORKER})
    at_once = _WORKERS_AT_ONCE

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ray = session.ray
        self._graces = session.tuning.graces

    async def prepare(self) -> None:
        await self._session.actors.fresh()

    async def inspect(self, look: Look) -> Inspection:
        leases = [lease for lease in look.dump.leases if proofs.may_be_for_an_actor(lease)]
        known = await self._known_actors(look)
        unbound = [each for each in leases if each.worker_id and each.worker_id not in known.bound]
        claims = await for_each(unbound, lambda x: self._examine(look, x, known), self.at_once)
        return Inspection(
            claims=[claim for claim in claims if claim],
            present=await still_leased(self._ray, look, self.kinds),
            # The dump leaves out blocked workers, so one that was spared may be missing from it.
            healthy=frozenset(subject for subject in look.killed if subject in known.bound),
        )

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        """Safety rule 5: the worker, then the GCS, then the worker again, and nothing after."""
        lease = next(each for each in look.dump.leases if each.worker_id == claim.subject)
        # Finding the kill call takes a round trip, which must not come after the last read.
        await self._ray.raylet_kills(look.node)
        async with self._ray.worker(look.node, claim.subject) as line:
            if line.written_off:
                approve(None)
                return
            before = await line.ask()
            fresh = await self._judge(look, lease, before, None)
            after = await line.ask()
            if approve(fresh if _same_state(before, after) else None):
                await line.kill(claim.actor_id)

    async def _known_actors(self, look: Look) -> LiveActors:
        """Enough to tell which workers need not be called. It never supports a claim."""
        actors = self._session.actors
        return await (actors.fresh() if look.killed else actors.recent())

    async def _examine(self, look: Look, lease: Lease, known: LiveActors) -> Claim | None:
        assert lease.worker_id
        async with self._ray.worker(look.node, lease.worker_id) as line:
            if line.written_off:
                # It has exited since the dump was written, and its port may be another's by now.
                return None
            worker = await line.ask()
        return await self._judge(look, lease, worker, known)

    async def _judge(
        self, look: Look, lease: Lease, worker: Worker | None, known: LiveActors | None
    ) -> Claim | None:
        """The GCS is read after the worker, so an actor that has just been placed shows in it."""
        shutdown = self._ray.gcs.graceful_shutdown
        if worker and proofs.is_above_suspicion(worker):
            return None
        if worker and worker.actor_id:
            actor = await self._ray.actor(worker.actor_id)
            if known is not None and actor and actor.worker_id == worker.id:
                known.add(actor)
            return proofs.judge_actor(lease, worker, actor, self._graces, shutdown)

        settled = known is not None and lease.worker_id in look.settled
        shared = self._session.actors
        actors = await (shared.recent() if settled else shared.fresh())
        if worker is None:
            kills = await self._ray.raylet_kills(look.node)
            return proofs.judge_silence(lease, actors, self._graces, shutdown, raylet_kills=kills)
        quick = look.exposed and not settled and await self._no_grant_in_flight(look, actors)
        return proofs.judge_non_actor(lease, worker, actors, self._graces, no_grant_in_flight=quick)

    async def _no_grant_in_flight(self, look: Look, actors: LiveActors) -> bool:
        waiting = actors.waiting.get(look.node.id)
        if not waiting:
            return True
        seen_by_gcs = (await self._session.loads.fresh()).get(look.node.id)
        return queue_accounts_for(waiting, await self._ray.load(look.node), seen_by_gcs)


def _same_state(before: Worker | None, after: Worker | None) -> bool:
    """A zombie may go on counting tasks. Any other change means that the worker is in use."""
    if before and after and before.actor_id:
        return before.actor_id == after.actor_id
    return before == after
