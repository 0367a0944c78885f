"""A session lasts as long as one connection to one GCS, and holds the reads that all nodes share.

The GCS's tables are large, so one read serves every node that wants it at the same time.
"""

import math
import zlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from lease_reaper.model.dump import Dump, oldest_dump
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import LiveActors, Load, Node
from lease_reaper.model.last_use import QuietWatch
from lease_reaper.model.resources import Resources
from lease_reaper.model.tuning import Tuning
from lease_reaper.processes.node import NodeProcesses
from lease_reaper.reads.lanes import Lanes
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.shared import SharedRead
from lease_reaper.runtime import clock

T = TypeVar("T")

# How old a raylet's load may be when it is reused.
_LOAD_REUSE_SECONDS = 6


class Session:
    """The reads of one connection. None is kept for the next, which may reach a new GCS."""

    def __init__(self, ray: Ray, tuning: Tuning, processes: NodeProcesses | None = None) -> None:
        self.ray = ray
        # Only a sidecar can see its node's processes.
        self.processes = processes
        self.tuning = tuning
        self.started = clock.now()
        self.scans = 0
        self.head: Node | None = None
        # When each head has started, as far as that has been read.
        self.head_starts: Sequence[float] = ()
        # By node id: the last time at which its raylet was seen not to have subscribed to this GCS.
        self.unsubscribed_at: dict[str, float] = {}
        self.quiet = QuietWatch()
        self._rounds = 1
        self.nodes = SharedRead(self._read_nodes)
        self.actors = SharedRead(self._read_actors)
        self.loads = SharedRead(ray.loads)
        self.links = SharedRead(ray.links)
        self.jobs = SharedRead(partial(ray.jobs, tuning.user_key))
        # The live actors as of this scan. They show which workers need no call, but prove nothing.
        self.known_actors = LiveActors()
        # The last dump that was read of each node. It helps to say why work waits.
        self.known_dumps: dict[str, Dump] = {}
        # The names of the placement groups by their ids, if their table has been read.
        self.known_group_names: dict[str, str] = {}
        self._shared: dict[object, SharedRead[Any]] = {}
        self._raylet_loads: dict[str, SharedRead[Load]] = {}
        self.lanes = Lanes(tuning.slow_node)

    def shared(self, read: Callable[..., Awaitable[T]], *arguments: Hashable) -> SharedRead[T]:
        """Share a kind's `read(session, *arguments)`. Its result is kept until the next scan."""
        key = read, arguments
        if key not in self._shared:
            self._shared[key] = SharedRead(partial(read, self, *arguments))
        return self._shared[key]

    async def begin_scan(self) -> None:
        self.scans += 1
        self._shared.clear()
        if not self.tuning.reads_one_node:
            await self.actors.fresh()
        else:
            self.actors.forget()
            self.known_actors = LiveActors()

    def close(self) -> None:
        """Free the tables now, because reference cycles can keep a session in memory for long."""
        self._shared.clear()
        self._raylet_loads.clear()
        self.known_dumps.clear()
        self.known_group_names.clear()
        for read in (self.nodes, self.actors, self.loads, self.links, self.jobs):
            read.forget()
        self.known_actors = LiveActors()

    async def current_dump(self, node: Node) -> Dump:
        """The node's dump. A dump that is old or belongs to another node is refused (rule 2)."""
        dump = await self.ray.dump(node)
        if dump.node_id != node.id:
            fault = f"The raylet's dump is that of node {dump.node_id}."
            raise ReadError(Cause.WRONG_NODE, f"{fault} Give each raylet its own --temp-dir.")
        if (age := clock.now() - dump.written) > oldest_dump(dump.period):
            fault = f"The raylet's dump is {age:.0f} s old."
            raise ReadError(Cause.OUTDATED, f"{fault} Check that the raylet is running.")
        self.known_dumps[node.id] = dump
        return dump

    async def load_of(self, node: Node, *, fresh: bool) -> Load:
        """A node's load, from its raylet."""
        if node.id not in self._raylet_loads:
            self._raylet_loads[node.id] = SharedRead(partial(self.ray.load, node))
        read = self._raylet_loads[node.id]
        return await (read.fresh() if fresh else read.recent(_LOAD_REUSE_SECONDS))

    def outlived_a_gcs(self, node: Node) -> bool:
        return self.head is not None and node.started < self.head.started

    def is_turn_of(self, node: Node) -> bool:
        """The nodes of a large cluster take turns at expensive reads, some in each scan."""
        return zlib.crc32(node.id.encode()) % self._rounds == self.scans % self._rounds

    async def _read_nodes(self) -> dict[str, Node]:
        nodes = await self.ray.nodes()
        heads = (node for node in nodes if node.is_head)
        self.head = max(heads, key=lambda node: node.started, default=None)
        self._rounds = math.ceil(len(nodes) / (self.tuning.nodes_in_turn or math.inf)) or 1
        by_id = {node.id: node for node in nodes}
        for gone in self._raylet_loads.keys() - by_id.keys():
            del self._raylet_loads[gone]
        for gone in self.known_dumps.keys() - by_id.keys():
            del self.known_dumps[gone]
        return by_id

    async def _read_actors(self) -> LiveActors:
        self.known_actors = LiveActors(await self.ray.live_actors())
        return self.known_actors


async def read_waiting_actors(session: Session) -> dict[str | None, list[Resources]]:
    """What the waiting actors ask for, by the id of the node that they wait for."""
    wanted: dict[str | None, list[Resources]] = {}
    for actor in await session.ray.waiting_actors():
        wanted.setdefault(actor.node_id, []).append(actor.resources)
    return wanted
