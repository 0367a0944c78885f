"""A session lasts as long as one connection to one GCS, and holds what the nodes' looks share.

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
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.lanes import Lanes
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.shared import SharedRead
from lease_reaper.runtime import clock

T = TypeVar("T")

# How old a raylet's load may be when it is reused.
_LOAD_REUSE_SECONDS = 6


class Session:
    """No read is carried over to the next session, since that may be with another GCS."""

    def __init__(self, ray: Ray, tuning: Tuning) -> None:
        self.ray = ray
        self.tuning = tuning
        self.started = clock.now()
        self.scans = 0
        self.head: Node | None = None
        # When each head has started, as far as that has been read.
        self.head_starts: Sequence[float] = ()
        # By node id: the last time at which its raylet was seen not to have subscribed to this GCS.
        self.unsubscribed_at: dict[str, float] = {}
        self._rounds = 1
        self.nodes = SharedRead(self._read_nodes)
        self.actors = SharedRead(self._read_actors)
        self.loads = SharedRead(ray.loads)
        self.links = SharedRead(ray.links)
        # Up to a scan old. It tells which workers need not be called, and is never evidence.
        self.known_actors = LiveActors()
        self._shared: dict[object, SharedRead[Any]] = {}
        self._raylet_loads: dict[str, SharedRead[Load]] = {}
        self.lanes = Lanes(tuning.slow_node)

    def shared(self, read: Callable[..., Awaitable[T]], *arguments: Hashable) -> SharedRead[T]:
        """For a check's own `read(session, *arguments)`. Its result is kept until the next scan."""
        key = read, arguments
        if key not in self._shared:
            self._shared[key] = SharedRead(partial(read, self, *arguments))
        return self._shared[key]

    async def begin_scan(self) -> None:
        self.scans += 1
        self._shared.clear()
        if self.tuning.scan_reads_actor_table:
            await self.actors.fresh()
        else:
            self.actors.forget()
            self.known_actors = LiveActors()

    def close(self) -> None:
        """Drop the tables now. A session is part of reference cycles, and may linger for long."""
        self._shared.clear()
        self._raylet_loads.clear()
        for read in (self.nodes, self.actors, self.loads, self.links):
            read.forget()
        self.known_actors = LiveActors()

    async def current_dump(self, node: Node) -> Dump:
        """Safety rule 2: one that is another node's, or is old, is refused."""
        dump = await self.ray.dump(node)
        if dump.node_id != node.id:
            fault = f"Its dump is that of node {dump.node_id}."
            raise ReadError(Cause.WRONG_NODE, f"{fault} Give each raylet its own --temp-dir.")
        if (age := clock.now() - dump.written) > oldest_dump(dump.period):
            fault = f"Its dump is {age:.0f} s old."
            raise ReadError(Cause.OUTDATED, f"{fault} Check that the raylet is running.")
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
        """For reads that are too dear to make on every node of a large cluster at every scan."""
        return zlib.crc32(node.id.encode()) % self._rounds == self.scans % self._rounds

    async def _read_nodes(self) -> dict[str, Node]:
        nodes = await self.ray.nodes()
        heads = (node for node in nodes if node.is_head)
        self.head = max(heads, key=lambda node: node.started, default=None)
        self._rounds = math.ceil(len(nodes) / (self.tuning.nodes_in_turn or math.inf)) or 1
        by_id = {node.id: node for node in nodes}
        for gone in self._raylet_loads.keys() - by_id.keys():
            del self._raylet_loads[gone]
        return by_id

    async def _read_actors(self) -> LiveActors:
        self.known_actors = LiveActors(await self.ray.live_actors())
        return self.known_actors
