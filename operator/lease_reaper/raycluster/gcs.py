"""Reads the GCS's tables. Nothing here changes anything."""

import asyncio
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from lease_reaper.core.errors import Cause, GcsError
from lease_reaper.core.facts import Actor, ActorState, Gcs, Load, Node, PlacementGroup
from lease_reaper.core.resources import Resources
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.raylet import read_load
from lease_reaper.raycluster.rpc import Server, id_of, name_of

T = TypeVar("T")

SHUTDOWN_VARIABLE = "RAY_actor_graceful_shutdown_timeout_ms"

_CLUSTER_ID = "NodeInfoGcsService/GetClusterId"
_DRAINING = "NodeResourceInfoGcsService/GetDrainingNodes"
_PROBE_INTERVAL = 2
# A whole table may take this many times as long as one row.
_BULK = 6
_OK, _NOT_FOUND = 0, 17
_NOTHING: Resources = {}
# In the order of an actor's life, so that none slips between two reads. A restart goes backwards,
# but an actor that does so has left its worker.
_LIVE_STATES = (
    ActorState.DEPENDENCIES_UNREADY,
    ActorState.PENDING_CREATION,
    ActorState.RESTARTING,
    ActorState.ALIVE,
)


class WorkerRow(NamedTuple):
    alive: bool
    node_id: str | None
    port: int


class GcsClient(Server):
    role = "The GCS"
    cure = "Check that the head is up, and that this is its GCS port, usually 6379."
    error = GcsError
    largest_reply = 128 << 20

    async def introduce(self) -> Gcs:
        """The first call: it learns the cluster id, which the GCS wants on every other."""
        if not await self.offers(_CLUSTER_ID):
            raise GcsError(Cause.NOT_RAY, f"{self._name} is not a Ray GCS. {self.cure}")
        cluster_id: str = await self._read(_CLUSTER_ID, lambda reply: reply.cluster_id.hex())
        self.caller.cluster_id["ray_cluster_id"] = cluster_id
        pid = (await self.value("", "gcs_pid") or b"").decode(errors="replace")
        name = "InternalKVGcsService/GetInternalConfig"
        if not await self.offers(name):
            name = "NodeInfoGcsService/GetInternalConfig"
        return await self._read(name, lambda reply: _gcs(cluster_id, pid, reply.config))

    async def until_broken(self) -> NoReturn:
        """gRPC would reconnect silently, perhaps to a new GCS. So any break is an error."""
        disconnected = asyncio.create_task(self.until_disconnected())
        try:
            while not (await asyncio.wait([disconnected], timeout=_PROBE_INTERVAL))[0]:
                # A pod that is gone closes no socket.
                await self.value("", "gcs_pid")
        finally:
            disconnected.cancel()
        raise GcsError(Cause.UNREACHABLE, f"{self._name} went away. {self.cure}")

    async def nodes(self, only: str | None = None) -> list[Node]:
        draining: set[bytes] = set()
        if await self.offers(_DRAINING):
            draining = await self._read(_DRAINING, _draining)

        def read(reply: Any) -> list[Node]:
            alive = (row for row in reply.node_info_list if name_of(row, "state") == "ALIVE")
            return [_node(row, row.node_id in draining) for row in alive]

        name, fields = "NodeInfoGcsService/GetAllNodeInfo", {}
        if only:
            # Each generation of Ray has its own way to ask for one node, and the oldest has none.
            one = {"node_id": bytes.fromhex(only)}
            ways = {"node_selectors": [one], "filters": one}
            fields = {key: ways[key] for key in ways.keys() & await self.request_fields(name)}
        pieces = await self._read_table(name, read, **fields)
        return [node for nodes in pieces for node in nodes if only in (None, node.id)]

    async def live_actors(self) -> list[Actor]:
        actors: list[Actor] = []

        def read(reply: Any) -> int:
            """How many rows this piece says that there are, beyond those that it has."""
            actors.extend(map(_actor, reply.actor_table_data))
            # `total` counts the whole table, and `num_filtered` the rows in other states.
            return int(reply.total - reply.num_filtered - len(reply.actor_table_data))

        # `show_dead_jobs` stays false: true reads the store, which lags behind the GCS.
        name = "ActorInfoGcsService/GetAllActorInfo"
        for state in _LIVE_STATES:
            if sum(await self._read_table(name, read, filters={"state": state.value})) != 0:
                raise GcsError(Cause.PARTIAL, f"{self._name} miscounted the actors that it listed.")
        return actors

    async def actor(self, actor_id: str) -> Actor | None:
        def read(reply: Any) -> Actor | None:
            return _actor(reply.actor_table_data) if reply.HasField("actor_table_data") else None

        name = "ActorInfoGcsService/GetActorInfo"
        return await self._read(name, read, actor_id=bytes.fromhex(actor_id))

    async def worker(self, worker_id: str) -> WorkerRow | None:
        def read(reply: Any) -> WorkerRow | None:
            if not reply.HasField("worker_table_data"):
                return None
            row = reply.worker_table_data
            return WorkerRow(row.is_alive, _node_id(row.worker_address), row.worker_address.port)

        name = "WorkerInfoGcsService/GetWorkerInfo"
        return await self._read(name, read, worker_id=bytes.fromhex(worker_id))

    async def loads(self) -> dict[str, Load]:
        def read(reply: Any) -> dict[str, Load]:
            return {row.node_id.hex(): read_load(row) for row in reply.resource_usage_data.batch}

        return await self._read("NodeResourceInfoGcsService/GetAllResourceUsage", read, _BULK)

    async def placement_groups(self) -> list[PlacementGroup]:
        def read(reply: Any) -> list[PlacementGroup]:
            rows = reply.placement_group_table_data
            return [_group(row) for row in rows if name_of(row, "state") == "CREATED"]

        pieces = await self._read_table("PlacementGroupInfoGcsService/GetAllPlacementGroup", read)
        return [group for groups in pieces for group in groups]

    async def agent_port(self, node: Node) -> int | None:
        """Before Ray 2.55 only the key-value store has it: `[ip, http, grpc]` or `[http, grpc]`."""
        for prefix in ("DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX", "DASHBOARD_AGENT_PORT_PREFIX"):
            match _json(await self.value("dashboard", f"{prefix}:{node.id}")):
                case [*_, int(port), int()] if 0 < port < 65536:
                    return port
        return None

    async def dashboard(self) -> Address | None:
        stored = await self.value("dashboard", "dashboard") or b""
        return Address.parse(stored.decode(errors="replace"))

    async def value(self, namespace: str, key: str) -> bytes | None:
        name = "InternalKVGcsService/InternalKVGet"
        fields = {"namespace": namespace.encode(), "key": key.encode()}
        return await self._read(name, lambda reply: reply.value or None, 1, **fields)

    async def _read(
        self, name: str, read: Callable[[Any], T], patience: float = 1, /, **fields: object
    ) -> T:
        checked = self._checking(name, read, _OK, _NOT_FOUND)
        return await self.call(name, checked, patience, **fields)

    async def _read_table(self, name: str, read: Callable[[Any], T], **fields: object) -> list[T]:
        return await self.call_for_table(name, self._checking(name, read, _OK), _BULK, **fields)

    def _checking(self, name: str, read: Callable[[Any], T], *codes: int) -> Callable[[Any], T]:
        def checked(reply: Any) -> T:
            # The GCS reports its own failures inside a reply that gRPC calls a success.
            if reply.status.code not in codes:
                raise GcsError(Cause.PARTIAL, f"{self._name} failed {name}: {reply.status.message}")
            return read(reply)

        return checked


def _gcs(cluster_id: str, pid: str, system_config: str) -> Gcs:
    config = json.loads(system_config or "{}")
    period = float(config.get("debug_dump_period_milliseconds", 0)) / 1000
    shutdown = shutdown_seconds(str(config.get(SHUTDOWN_VARIABLE.removeprefix("RAY_"))))
    gcs = Gcs(cluster_id, pid, period if period > 0 else 10, shutdown)
    listed = config.get("worker_max_resource_analysis_iteration", gcs.listed_workers)
    return replace(gcs, listed_workers=int(listed))


def shutdown_seconds(milliseconds: str) -> float:
    """0 if it is not set. Ray takes -1 for no limit."""
    try:
        seconds = float(milliseconds) / 1000
    except ValueError:
        return 0
    return seconds if seconds >= 0 else math.inf


def _json(stored: bytes | None) -> object:
    try:
        return json.loads(stored or b"")
    except ValueError:
        return None


def _draining(reply: Any) -> set[bytes]:
    if hasattr(reply, "draining_nodes"):
        return {row.node_id for row in reply.draining_nodes}
    return set(reply.node_ids)


def _node(row: Any, draining: bool) -> Node:
    return Node(
        id=row.node_id.hex(),
        address=row.node_manager_address,
        raylet_port=row.node_manager_port,
        agent_port=getattr(row, "dashboard_agent_listen_port", 0),
        resources=dict(row.resources_total),
        started=row.start_time_ms / 1000,
        is_head=row.is_head_node,
        draining=draining,
    )


def _node_id(address: Any) -> str | None:
    return id_of(address.node_id if hasattr(address, "node_id") else address.raylet_id)


def _actor(row: Any) -> Actor:
    worker_id, node_id = id_of(row.address.worker_id), _node_id(row.address)
    return Actor(
        id=row.actor_id.hex(),
        state=ActorState(name_of(row, "state")),
        worker_id=worker_id,
        node_id=node_id and sys.intern(node_id),
        name=row.name,
        resources=_NOTHING if worker_id else dict(row.required_resources),
    )


def _group(row: Any) -> PlacementGroup:
    reserved: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for bundle in row.bundles:
        for name, amount in bundle.unit_resources.items():
            reserved[bundle.node_id.hex()][name] += amount
    created = row.stats.creation_request_received_ns / 1e9
    age = time.time() - created if created else 0
    return PlacementGroup(row.placement_group_id.hex(), row.name, age, reserved)
