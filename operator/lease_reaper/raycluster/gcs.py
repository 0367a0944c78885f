"""Reads the GCS's tables of nodes, actors, workers, placement groups and tasks.

Nothing in this module changes a table. A table that seems to lack rows is an error, because a
missing row could make a healthy worker look leaked.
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
    Gcs,
    Loads,
    Node,
    NodeTable,
    PlacementGroup,
    Task,
    WorkerRow,
)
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
JOBS = "JobInfoGcsService/GetAllJobInfo"
_PROBE_INTERVAL_SECONDS = 2
# The timeout for reading a whole table is this many times the timeout for one row.
TABLE_TIMEOUT_FACTOR = 6
# Ray's own status codes, which the GCS puts inside its replies.
_OK, _NOT_FOUND = 0, 17
_MAX_TASK_EVENTS = 10_000
# The states are read one after another, in the order in which an actor passes through them. So an
# actor that changes state between two reads is still listed. An actor that restarts goes back to an
# earlier state and may be missed, but such an actor has left its worker.
LIVE_STATES = (
    ActorState.DEPENDENCIES_UNREADY,
    ActorState.PENDING_CREATION,
    ActorState.RESTARTING,
    ActorState.ALIVE,
)


class GcsClient(RpcClient):
    """A gRPC client for one GCS. Call `introduce` before any other method."""

    role = "The GCS"
    cure = "Check that the head is up, and that this is its GCS port, usually 6379."
    error = GcsError
    tables = (_NODES, _ACTORS, _WORKERS, _GROUPS, _TASKS, JOBS)

    async def introduce(self) -> Gcs:
        """Read the GCS's cluster id, pid and system config.

        This must be the first call, because the GCS requires the cluster id on every other call.
        """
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
        """Wait until the connection breaks or another GCS answers, and then raise GcsError.

        gRPC would reconnect silently, perhaps to a new GCS after a failover. The caller must know
        of that, so every break is an error.
        """
        disconnected = asyncio.create_task(self.until_disconnected())
        try:
            while not (await asyncio.wait([disconnected], timeout=_PROBE_INTERVAL_SECONDS))[0]:
                # The connection can outlast the GCS: a pod that has vanished closes no socket, and
                # neither does a proxy in front of the GCS. So also poll the GCS's pid.
                if await self._pid() != gcs.pid and gcs.pid:
                    break
        finally:
            disconnected.cancel()
        raise GcsError(Cause.UNREACHABLE, f"{self._name} went away. {self.cure}")

    async def nodes(self, only: str | None = None) -> list[Node]:
        """Return the nodes that are alive, or only the node whose id is `only`."""
        draining: set[bytes] = set()
        if await self.offers(_DRAINING):
            draining = await self._read(_DRAINING, _draining)

        def read(reply: Any) -> list[Node]:
            alive = (row for row in reply.node_info_list if name_of(row, "state") == "ALIVE")
            return [rows.node(row, draining=row.node_id in draining) for row in alive]

        fields = {}
        if only:
            # The request field that selects one node differs between Ray versions. The oldest
            # versions have no such field, and send every node.
            one = {"node_id": bytes.fromhex(only)}
            selectors = {"node_selectors": [one], "filters": one}
            fields = {
                key: selectors[key] for key in selectors.keys() & await self.request_fields(_NODES)
            }
        nodes = await self.read_table(_NODES, read, **fields)
        return [node for node in nodes if only in (None, node.id)]

    async def node_table(self) -> NodeTable:
        """Return the live nodes, and the start time of every head node, dead heads included."""

        def read(reply: Any) -> list[tuple[Node, bool]]:
            known = ((row, name_of(row, "state") == "ALIVE") for row in reply.node_info_list)
            return [(rows.node(row), alive) for row, alive in known if alive or row.is_head_node]

        nodes = await self.read_table(_NODES, read)
        head_starts = [node.started for node, _ in nodes if node.is_head]
        return NodeTable({node.id: node for node, alive in nodes if alive}, head_starts)

    async def actors(self, states: Sequence[ActorState], *, whole: bool = False) -> list[Actor]:
        """Return the actors in the given states. With `whole`, keep every field of each actor."""
        actors: list[Actor] = []

        def read(reply: Any) -> list[int]:
            """Collect the actors in one piece of the reply.

            Returns the number of rows that the piece announces, minus the number that it holds. The
            sum over all the pieces of a complete reply is zero.
            """
            actors.extend(rows.actor(row, whole=whole) for row in reply.actor_table_data)
            self._limit_rows(_ACTORS, len(actors))
            # `total` counts the whole table, and `num_filtered` the rows in other states.
            return [reply.total - reply.num_filtered - len(reply.actor_table_data)]

        # Leave `show_dead_jobs` false. If it is true, the GCS answers from its persistent store,
        # which lags behind the GCS's memory.
        for state in states:
            if sum(await self.read_table(_ACTORS, read, filters={"state": state.value})) != 0:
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

        # An old Ray has no such filter, and sends the dead workers as well.
        can_filter = "is_alive" in await self.request_fields(_WORKERS, "filters")
        fields = {"filters": {"is_alive": True}} if can_filter else {}
        return await self.read_table(_WORKERS, read, **fields)

    async def dead_workers(self, near: Sequence[float], most: int) -> list[WorkerRow]:
        """Return up to `most` dead workers: those that died closest to any of the times in `near`.

        An old GCS sends every worker that has ever died. To bound memory, rows that cannot be among
        the closest are dropped as they arrive.
        """
        kept: list[WorkerRow] = []
        earliest_ms, latest_ms, furthest = -math.inf, math.inf, math.inf

        def read(reply: Any) -> tuple[()]:
            nonlocal kept, earliest_ms, latest_ms, furthest
            # The last condition implies the first. The first is there because it rules out most
            # rows much faster.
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

        await self.read_table(_WORKERS, read)
        return nearest(kept, near, most)

    async def loads(self) -> Loads:
        def read(reply: Any) -> Loads:
            usage = reply.resource_usage_data
            groups = map(rows.group, usage.placement_group_load.placement_group_data)
            nodes = {row.node_id.hex(): read_load(row) for row in usage.batch}
            return Loads(nodes, [group for group in groups if group.unplaced])

        return await self._read(
            "NodeResourceInfoGcsService/GetAllResourceUsage", read, TABLE_TIMEOUT_FACTOR
        )

    async def placement_groups(self) -> list[PlacementGroup]:
        def read(reply: Any) -> list[PlacementGroup]:
            table = reply.placement_group_table_data
            return [rows.group(row) for row in table if name_of(row, "state") != "REMOVED"]

        return await self.read_table(_GROUPS, read)

    async def placement_group(self, group_id: str) -> PlacementGroup | None:
        def read(reply: Any) -> PlacementGroup | None:
            found = reply.HasField("placement_group_table_data")
            return rows.group(reply.placement_group_table_data) if found else None

        name = "PlacementGroupInfoGcsService/GetPlacementGroup"
        return await self._read(name, read, placement_group_id=bytes.fromhex(group_id))

    async def tasks(self, state: str) -> list[Task]:
        """Return the tasks in a state. Empty if this Ray cannot filter tasks by state."""

        def read(reply: Any) -> list[Task]:
            known = (x for x in reply.events_by_task if x.HasField("task_info"))
            # A call to an actor holds no resources, and waits for none.
            return [
                rows.task_event(x) for x in known if name_of(x.task_info, "type") != "ACTOR_TASK"
            ]

        if "state_filters" not in await self.request_fields(_TASKS, "filters"):
            return []
        filters = {"state_filters": [{"predicate": "EQUAL", "state": state}]}
        return await self.read_table(_TASKS, read, limit=_MAX_TASK_EVENTS, filters=filters)

    async def agent_port(self, node: Node) -> int | None:
        """Return the HTTP port of a node's dashboard agent, from the GCS's key-value store.

        Before Ray 2.55 the node table lacks this port. The stored value is either `[ip, http port,
        grpc port]` or `[http port, grpc port]`.
        """
        for prefix in ("DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX", "DASHBOARD_AGENT_PORT_PREFIX"):
            match await self.json_value("dashboard", f"{prefix}:{node.id}"):
                case [*_, int(port), int()] if 0 < port < 65536:
                    return port
        return None

    async def dashboard(self) -> Address | None:
        stored = await self.value("dashboard", "dashboard") or b""
        return Address.parse(stored.decode(errors="replace"))

    async def value(self, namespace: str, key: str) -> bytes | None:
        """Return a value from the GCS's key-value store, or None if it is missing or empty."""
        name = "InternalKVGcsService/InternalKVGet"
        fields = {"namespace": namespace.encode(), "key": key.encode()}
        return await self._read(name, lambda reply: reply.value or None, 1, **fields)

    async def json_value(self, namespace: str, key: str) -> object:
        """Like `value`, for a value that is JSON. Returns None if it is not."""
        try:
            return json.loads(await self.value(namespace, key) or b"")
        except ValueError:
            return None

    async def _pid(self) -> str:
        return (await self.value("", "gcs_pid") or b"").decode(errors="replace")

    async def _read(
        self, name: str, read: Callable[[Any], T], timeout_factor: float = 1, /, **fields: object
    ) -> T:
        checked = self._with_status_check(name, read, _OK, _NOT_FOUND)
        return await self.call(name, checked, timeout_factor, **fields)

    async def read_table(
        self, name: str, read: Callable[[Any], Iterable[T]], **fields: object
    ) -> list[T]:
        return await self.call_for_table(
            name, self._with_status_check(name, read, _OK), TABLE_TIMEOUT_FACTOR, **fields
        )

    def _with_status_check(
        self, name: str, read: Callable[[Any], T], *codes: int
    ) -> Callable[[Any], T]:
        """Wrap `read` so that it raises GcsError unless the reply's status is one of `codes`."""

        def checked(reply: Any) -> T:
            # The GCS reports its own failures inside a reply that gRPC treats as a success.
            if reply.status.code not in codes:
                raise GcsError(Cause.PARTIAL, f"{self._name} failed {name}: {reply.status.message}")
            return read(reply)

        return checked


def configured(gcs: Gcs, system_config: str) -> Gcs:
    """Return `gcs` with the dump period and the timeouts from the GCS's system config, in JSON."""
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
    """Convert Ray's graceful-shutdown timeout from milliseconds to seconds.

    Returns 0 if the timeout is not set, and infinity for -1, which to Ray means no limit.
    """
    try:
        seconds = float(milliseconds) / 1000
    except ValueError:
        return 0
    return seconds if seconds >= 0 else math.inf


def _draining(reply: Any) -> set[bytes]:
    if hasattr(reply, "draining_nodes"):
        return {row.node_id for row in reply.draining_nodes}
    return set(reply.node_ids)
