"""Reads a raylet's present state over gRPC.

These calls give facts that the raylet's dump lacks, or shows only seconds later.
"""

from collections import Counter
from typing import Any

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Demand, Load, NodeStats, Shape
from lease_reaper.model.labels import any_of
from lease_reaper.model.resources import shape
from lease_reaper.raycluster import rows
from lease_reaper.raycluster.rpc import RpcClient
from lease_reaper.raycluster.worker import read_stats


class RayletClient(RpcClient):
    """A gRPC client for one raylet."""

    role = "The raylet"

    async def load(self) -> Load:
        """Return the node's queued requests, and its free and total resources."""
        name = "NodeManagerService/GetResourceLoad"
        return await self.call(name, lambda reply: read_load(reply.resources))

    async def node_stats(self) -> NodeStats:
        """Return the stats of all the node's workers.

        The raylet asks each worker in order to answer, so one frozen worker makes this call time
        out.
        """

        def read(reply: Any) -> NodeStats:
            # A worker that the raylet could not reach leaves an empty entry.
            entries = reply.core_workers_stats
            workers = [read_stats(entry) for entry in entries if entry.worker_id]
            return NodeStats({each.id: each for each in workers}, len(entries) - len(workers))

        try:
            return await self.call("NodeManagerService/GetNodeStats", read)
        except ReadError as error:
            if error.cause is not Cause.UNREACHABLE:
                raise
            hint = "This call also hangs while any worker of the node is frozen."
            raise ReadError(error.cause, f"{error} {hint}") from None

    async def live_pids(self) -> set[int] | None:
        """Return the pids of the live workers, or None if this Ray lacks the call."""
        name = "NodeManagerService/GetWorkerPIDs"
        return await self.call(name, lambda r: set(r.pids)) if await self.offers(name) else None

    async def is_worker_dead(self, worker_id: str) -> bool:
        """Return whether the raylet says that the worker is dead. False if Ray lacks the call."""
        name, worker = "NodeManagerService/IsLocalWorkerDead", bytes.fromhex(worker_id)
        if not await self.offers(name):
            return False
        return await self.call(name, lambda reply: bool(reply.is_dead), 1, worker_id=worker)

    async def supports_kill_local_actor(self) -> bool:
        return await self.offers("NodeManagerService/KillLocalActor")


def read_load(row: Any) -> Load:
    """Convert one node's resource report, from its raylet or from the GCS, to a Load."""
    queued: Counter[Shape] = Counter()
    demands = [_demand(each) for each in row.resource_load_by_shape.resource_demands]
    for demand in demands:
        queued[demand.shape] += demand.ready + demand.infeasible
    return Load(+queued, dict(row.resources_available), dict(row.resources_total), demands)


def _demand(row: Any) -> Demand:
    return Demand(
        shape(row.shape),
        any_of(*map(rows.selector, getattr(row, "label_selectors", ()))),
        row.num_ready_requests_queued,
        row.num_infeasible_requests_queued,
        row.backlog_size,
    )
