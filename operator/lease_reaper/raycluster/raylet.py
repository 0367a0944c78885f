"""Calls to a raylet.

`ReleaseUnusedActorWorkers` and `CancelLeasesWithResourceShapes` look like cures for the leak.
Both can hit healthy work, and neither is ever called.
"""

from collections import Counter
from typing import Any

from lease_reaper.core.facts import Load, Shape
from lease_reaper.core.resources import shape
from lease_reaper.raycluster.rpc import Server

_KILL = "NodeManagerService/KillLocalActor"


class RayletClient(Server):
    role = "The raylet"

    async def load(self) -> Load:
        name = "NodeManagerService/GetResourceLoad"
        return await self.call(name, lambda reply: read_load(reply.resources))

    async def worker_ids(self) -> dict[int, str]:
        """By pid. One frozen worker makes this hang, so it is only for dumps that lack the ids."""

        def read(reply: Any) -> dict[int, str]:
            return {row.pid: row.worker_id.hex() for row in reply.core_workers_stats if row.pid}

        return await self.call("NodeManagerService/GetNodeStats", read)

    async def live_pids(self) -> set[int] | None:
        """The workers that it has not written off. None if this Ray cannot say."""
        name = "NodeManagerService/GetWorkerPIDs"
        return await self.call(name, lambda r: set(r.pids)) if await self.offers(name) else None

    async def kills(self) -> bool:
        return await self.offers(_KILL)

    async def kill(self, worker_id: str, actor_id: bytes) -> None:
        """The raylet spares a worker whose actor id differs, and SIGKILLs a silent one in 5 s."""
        fields = {"worker_id": bytes.fromhex(worker_id), "intended_actor_id": actor_id}
        await self.call(_KILL, lambda _: None, 1, force_kill=True, **fields)


def read_load(row: Any) -> Load:
    queued: Counter[Shape] = Counter()
    for demand in row.resource_load_by_shape.resource_demands:
        count = demand.num_ready_requests_queued + demand.num_infeasible_requests_queued
        queued[shape(demand.shape)] += count
    return Load(+queued, dict(row.resources_available), dict(row.resources_total))
