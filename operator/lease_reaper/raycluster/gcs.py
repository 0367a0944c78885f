"""Reads the GCS's tables of nodes, actors, workers, groups and jobs. Nothing here changes any.

A table that does not add up is an error, since a missing row could make a healthy worker look
leaked.
"""

import asyncio
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from lease_reaper.model.deaths import distance, nearest
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import (
    Actor,
    ActorState,
    Autoscaler,
    Gcs,
    Loads,
    Node,
    NodeTable,
    PlacementGroup,
    Task,
    WorkerRow,
)
from lease_reaper.model.resources import shape
from lease_reaper.raycluster import rows
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.raylet import read_load
from lease_reaper.raycluster.rpc import RpcClient, name_of

T = TypeVar("T")

SHUTDOWN_VARIABLE = "RAY_actor_graceful_shutdown_timeout_ms"

_CLUSTER_ID = "NodeInfoGcsService/GetClusterId"
_DRAINING = "NodeResourceInfoGcsService/GetDrainingNodes"
_WORKERS = "WorkerInfoGcsService/GetAllWorkerInfo"
_NODES = "NodeInfoGcsService/GetAllNodeInfo"
_ACTORS = "ActorInfoGcsService/GetAllActorInfo"
_GROUPS = "PlacementGroupInfoGcsService/GetAllPlacementGroup"
_TASKS = "TaskInfoGcsService/GetTaskEvents"
_JOBS = "JobInfoGcsService/GetAllJobInfo"
_PROBE_INTERVAL_SECONDS = 2
# A whole table may take this many times as long as one row.
_TABLE_TIMEOUT_FACTOR = 6
_OK, _NOT_FOUND = 0, 17
_MAX_TASK_EVENTS = 10_000
# In the order of an actor's life, so that none slips between two reads. A restart goes backwards,
# but an actor that does so has left its worker.
LIVE_STATES = (
    ActorState.DEPENDENCIES_UNREADY,
    ActorState.PENDING_CREATION,
    ActorState.RESTARTING,
    ActorState.ALIVE,
)


class GcsClient(RpcClient):
    """A connection to one GCS. Call `introduce` first."""

    role = "The GCS"
    cure = "Check that the head is up, and that this is its GCS port, usually 6379."
    error = GcsError
    tables = (_NODES, _ACTORS, _WORKERS, _GROUPS, _TASKS, _JOBS)

    async def introduce(self) -> Gcs:
        """The first call: it learns the cluster id, which the GCS wants on every other."""
        if not await self.offers(_CLUSTER_ID):
            raise GcsError(Cause.NOT_RAY, f"{self._name} is not a Ray GCS. {self.cure}")
        cluster_id: str = await self._read(_CLUSTER_ID, lambda reply: reply.cluster_id.hex())
        self.caller.cluster_id["ray_cluster_id"] = cluster_id
        pid = await self._pid()
        name = "InternalKVGcsService/GetInternalConfig"
        if not await self.offers(name):
            name = "NodeInfoGcsService/GetInternalConfig"
        gcs = Gcs(cluster_id, pid)
        return await self._read(name, lambda reply: configured(gcs, reply.config))

    async def until_broken(self, gcs: Gcs) -> NoReturn:
        """gRPC would reconnect silently, perhaps to a new GCS. So any break is an error."""
        disconnected = asyncio.create_task(self.until_disconnected())
        try:
            while not (await asyncio.wait([disconnected], timeout=_PROBE_INTERVAL_SECONDS))[0]:
                # A pod that is gone closes no socket, and nor does a proxy in front of the GCS.
                if await self._pid() != gcs.pid and gcs.pid:
                    break
        finally:
            disconnected.cancel()
        raise GcsError(Cause.UNREACHABLE, f"{self._name} went away. {self.cure}")

    async def nodes(self, only: str | None = None) -> list[Node]:
        draining: set[bytes] = set()
        if await self.offers(_DRAINING):
            draining = await self._read(_DRAINING, _draining)

        def read(reply: Any) -> list[Node]:
            alive = (row for row in reply.node_info_list if name_of(row, "state") == "ALIVE")
            return [rows.node(row, draining=row.node_id in draining) for row in alive]

        fields = {}
        if only:
            # Each generation of Ray has its own way to ask for one node, and the oldest has none.
            one = {"node_id": bytes.fromhex(only)}
            selectors = {"node_selectors": [one], "filters": one}
            fields = {
                key: selectors[key] for key in selectors.keys() & await self.request_fields(_NODES)
            }
        nodes = await self._read_table(_NODES, read, **fields)
        return [node for node in nodes if only in (None, node.id)]

    async def node_table(self) -> NodeTable:
        def read(reply: Any) -> list[tuple[Node, bool]]:
            known = ((row, name_of(row, "state") == "ALIVE") for row in reply.node_info_list)
            return [(rows.node(row), alive) for row, alive in known if alive or row.is_head_node]

        nodes = await self._read_table(_NODES, read)
        head_starts = [node.started for node, _ in nodes if node.is_head]
        return NodeTable({node.id: node for node, alive in nodes if alive}, head_starts)

    async def actors(self, states: Sequence[ActorState], *, whole: bool = False) -> list[Actor]:
        actors: list[Actor] = []

        def read(reply: Any) -> list[int]:
            """How many rows this piece says that there are, beyond those that it has."""
            actors.extend(rows.actor(row, whole=whole) for row in reply.actor_table_data)
            self._limit_rows(_ACTORS, len(actors))
            # `total` counts the whole table, and `num_filtered` the rows in other states.
            return [reply.total - reply.num_filtered - len(reply.actor_table_data)]

        # `show_dead_jobs` stays false: true reads the store, which lags behind the GCS.
        for state in states:
            if sum(await self._read_table(_ACTORS, read, filters={"state": state.value})) != 0:
                fault = "miscounted the actors that it listed, so some may be missing"
                raise GcsError(Cause.PARTIAL, f"{self._name} {fault}.")
        return actors

    async def actor(self, actor_id: str) -> Actor | None:
        def read(reply: Any) -> Actor | None:
            found = reply.HasField("actor_table_data")
            return rows.actor(reply.actor_table_data, whole=True) if found else None

        name = "ActorInfoGcsService/GetActorInfo"
        return await self._read(name, read, actor_id=bytes.fromhex(actor_id))

    async def worker(self, worker_id: str) -> WorkerRow | None:
        def read(reply: Any) -> WorkerRow | None:
            return (
                rows.worker(reply.worker_table_data)
                if reply.HasField("worker_table_data")
                else None
            )

        name = "WorkerInfoGcsService/GetWorkerInfo"
        return await self._read(name, read, worker_id=bytes.fromhex(worker_id))

    async def live_workers(self) -> list[WorkerRow]:
        def read(reply: Any) -> list[WorkerRow]:
            return rows.owners(row for row in reply.worker_table_data if row.is_alive)

        # An old Ray has no such filter, and sends the dead as well.
        can_filter = "is_alive" in await self.request_fields(_WORKERS, "filters")
        fields = {"filters": {"is_alive": True}} if can_filter else {}
        return await self._read_table(_WORKERS, read, **fields)

    async def dead_workers(self, near: Sequence[float], most: int) -> list[WorkerRow]:
        """An old GCS sends all that ever died. Only those that may be the nearest are kept."""
        kept: list[WorkerRow] = []
        earliest_ms, latest_ms, furthest = -math.inf, math.inf, math.inf

        def read(reply: Any) -> tuple[()]:
            nonlocal kept, earliest_ms, latest_ms, furthest
            # The first test follows from the last, and rules out most rows at far less cost.
            kept += rows.owners(
                row
                for row in reply.worker_table_data
                if earliest_ms < row.end_time_ms < latest_ms
                and not row.is_alive
                and distance(row.end_time_ms / 1000, near) < furthest
            )
            if len(kept) > 1.5 * most:
                kept = nearest(kept, near, most)
                furthest = distance(kept[-1].ended, near)
                earliest_ms, latest_ms = (
                    1000 * (min(near) - furthest),
                    1000 * (max(near) + furthest),
                )
            return ()

        await self._read_table(_WORKERS, read)
        return nearest(kept, near, most)

    async def loads(self) -> Loads:
        def read(reply: Any) -> Loads:
            usage = reply.resource_usage_data
            groups = map(rows.group, usage.placement_group_load.placement_group_data)
            nodes = {row.node_id.hex(): read_load(row) for row in usage.batch}
            return Loads(nodes, [group for group in groups if group.unplaced])

        return await self._read(
            "NodeResourceInfoGcsService/GetAllResourceUsage", read, _TABLE_TIMEOUT_FACTOR
        )

    async def placement_groups(self) -> list[PlacementGroup]:
        def read(reply: Any) -> list[PlacementGroup]:
            table = reply.placement_group_table_data
            return [rows.group(row) for row in table if name_of(row, "state") != "REMOVED"]

        return await self._read_table(_GROUPS, read)

    async def placement_group(self, group_id: str) -> PlacementGroup | None:
        def read(reply: Any) -> PlacementGroup | None:
            found = reply.HasField("placement_group_table_data")
            return rows.group(reply.placement_group_table_data) if found else None

        name = "PlacementGroupInfoGcsService/GetPlacementGroup"
        return await self._read(name, read, placement_group_id=bytes.fromhex(group_id))

    async def tasks(self, state: str) -> list[Task]:
        def read(reply: Any) -> list[Task]:
            return [rows.task_event(x) for x in reply.events_by_task if x.HasField("task_info")]

        if "state_filters" not in await self.request_fields(_TASKS, "filters"):
            return []
        filters = {"state_filters": [{"predicate": "EQUAL", "state": state}]}
        return await self._read_table(_TASKS, read, limit=_MAX_TASK_EVENTS, filters=filters)

    async def finished_jobs(self) -> dict[str, bool]:
        def read(reply: Any) -> list[tuple[str, bool]]:
            return [(row.job_id.hex(), row.is_dead) for row in reply.job_info_list]

        # For these the GCS would call every driver.
        skips = {x: True for x in await self.request_fields(_JOBS) if x.startswith("skip_")}
        return dict(await self._read_table(_JOBS, read, **skips))

    async def autoscaler(self) -> Autoscaler:
        """Its first version reports to the key-value store, and its second to a service."""
        match _json(await self.value("", "__autoscaling_status")):
            case {"autoscaler_report": {"pending_nodes": nodes, "pending_launches": launches}}:
                if nodes or launches:
                    return Autoscaler(is_adding_nodes=True)

        def read(reply: Any) -> Autoscaler:
            state = reply.autoscaling_state
            gangs = (x for each in state.infeasible_gang_resource_requests for x in each.requests)
            requests = [*state.infeasible_resource_requests, *gangs]
            is_adding_nodes = bool(state.pending_instance_requests or state.pending_instances)
            return Autoscaler(
                is_adding_nodes, frozenset(shape(x.resources_bundle) for x in requests)
            )

        name = "autoscaler.AutoscalerStateService/GetClusterStatus"
        return (
            await self.call(name, read, _TABLE_TIMEOUT_FACTOR)
            if await self.offers(name)
            else Autoscaler()
        )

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

    async def _pid(self) -> str:
        return (await self.value("", "gcs_pid") or b"").decode(errors="replace")

    async def _read(
        self, name: str, read: Callable[[Any], T], timeout_factor: float = 1, /, **fields: object
    ) -> T:
        checked = self._with_status_check(name, read, _OK, _NOT_FOUND)
        return await self.call(name, checked, timeout_factor, **fields)

    async def _read_table(
        self, name: str, read: Callable[[Any], Iterable[T]], **fields: object
    ) -> list[T]:
        return await self.call_for_table(
            name, self._with_status_check(name, read, _OK), _TABLE_TIMEOUT_FACTOR, **fields
        )

    def _with_status_check(
        self, name: str, read: Callable[[Any], T], *codes: int
    ) -> Callable[[Any], T]:
        def checked(reply: Any) -> T:
            # The GCS reports its own failures inside a reply that gRPC calls a success.
            if reply.status.code not in codes:
                raise GcsError(Cause.PARTIAL, f"{self._name} failed {name}: {reply.status.message}")
            return read(reply)

        return checked


def configured(gcs: Gcs, system_config: str) -> Gcs:
    config = json.loads(system_config or "{}")

    def seconds(name: str, default: float) -> float:
        return max(0, float(config.get(name, 0)) / 1000) or default

    return replace(
        gcs,
        dump_period=seconds("debug_dump_period_milliseconds", 10),
        graceful_shutdown=shutdown_seconds(str(config.get(SHUTDOWN_VARIABLE.removeprefix("RAY_")))),
        keepalive_timeout=seconds("grpc_keepalive_timeout_ms", gcs.keepalive_timeout),
    )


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
