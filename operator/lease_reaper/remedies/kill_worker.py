"""Ends a worker with Ray's compare-and-kill call.

The call names the actor that we believe the worker to be, or no actor. Ray compares that with the
truth, so a worker that has become an actor since our last read survives (safety rule 5).
"""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.reads.ports import RayControl, Rpc, WorkerControl
from lease_reaper.remedies.remedy import Done, Remedy, Result, Spared, StillThere, call_once

_NO_ACTOR = b"\xff" * 16


@dataclass(frozen=True)
class WorkerTarget:
    """Open connections to a worker and to its raylet."""

    worker: WorkerControl
    # None on an old Ray, whose raylet has no `KillLocalActor`. The call then goes to the worker.
    raylet: Rpc | None
    # The snapshot of the last check, which remembers what the worker said at its start.
    snapshot: NodeSnapshot


@dataclass(frozen=True)
class KillWorker(Remedy[WorkerTarget]):
    """Ends a worker, but only if it is still this actor, or still no actor."""

    worker_id: str
    actor_id: str | None = None

    @contextlib.asynccontextmanager
    async def prepare(self, ray: RayControl, snapshot: NodeSnapshot) -> AsyncIterator[WorkerTarget]:
        node, row = snapshot.node, await snapshot.worker_row(self.worker_id)
        async with ray.worker(node, row) as worker:
            raylet = ray.raylet(node) if await ray.supports_kill_local_actor(node) else None
            yield WorkerTarget(worker, raylet, snapshot)

    async def is_target_unchanged(self, connection: WorkerTarget) -> bool:
        """Ask the worker again, in case it was put to use while the GCS was being read."""
        snapshot = connection.snapshot
        if (await snapshot.worker_row(self.worker_id)).dead:
            # Another process may have its port by now (safety rule 4).
            return True
        before = await snapshot.worker_stats(self.worker_id)
        after = await connection.worker.get_stats()
        if before and after and before.actor_id:
            # A zombie actor may still be running tasks, so only its identity has to stay the same.
            return before.actor_id == after.actor_id
        return before == after

    async def send(self, connection: WorkerTarget, cause: str) -> str | None:
        """A raylet finds the worker by its id, and SIGKILLs a worker that stays silent for 5 s."""
        fields: dict[str, object] = {
            "intended_actor_id": bytes.fromhex(self.actor_id) if self.actor_id else _NO_ACTOR,
            "force_kill": True,
        }
        if connection.raylet:
            server, name = connection.raylet, "NodeManagerService/KillLocalActor"
            fields["worker_id"] = bytes.fromhex(self.worker_id)
        else:
            server, name = connection.worker, "CoreWorkerService/KillActor"
        # The last check has fetched the server's schema, so this line waits for nothing.
        if "death_cause" in await server.request_fields(name):
            fields["death_cause"] = {"actor_died_error_context": {"error_message": cause}}
        return await call_once(server, name, **fields)

    async def result(self, snapshot: NodeSnapshot) -> Result:
        is_alive = not await snapshot.is_dead_in_gcs(self.worker_id)
        if is_alive and self.worker_id in (await snapshot.session.actors.fresh()).bound:
            return Spared()
        return await result_of_ending(self.worker_id, snapshot)


async def result_of_ending(worker_id: str, snapshot: NodeSnapshot) -> Done | StillThere:
    """Whether the raylet has released the lease of a worker that it was asked to end."""
    is_listed = worker_id in snapshot.leases
    if not await snapshot.is_dead_in_gcs(worker_id):
        return StillThere() if is_listed or snapshot.dump.unlisted_workers else Done()
    # The raylet can confirm the release long before it writes its next dump.
    if is_listed and not await snapshot.ray.is_worker_dead(snapshot.node, worker_id):
        return StillThere()
    row = await snapshot.find_worker_row(worker_id)
    return Done(row.reaped_by if row else None)
