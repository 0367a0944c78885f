"""A simulated node and GCS: the recorded rows and dumps, under other ids."""

import math
import random
import re
import time
from collections import deque
from dataclasses import dataclass

PERIOD = 10
ACTORS_A_NODE = 20
# Every node has an address of its own, so all can use the same ports.
AGENT_PORT, RAYLET_PORT, GCS_PORT = 19365, 19366, 19379
_LEASES = re.compile(r"(?<=\nResource usage \{\n)( *- \(language.*\n)*")
_LEASE = (
    "    - (language=PYTHON actor_or_taskModel.__init__ pid={} worker_id={}): {{GPU: 1, CPU: 1}}\n"
)


@dataclass
class Orphan:
    id: bytes
    granted: float
    killed: float = math.inf


class Node:
    def __init__(self, replay, ip, *, is_head=False, empty_until=0):
        self.ip, self.id, self._replay = ip, random.randbytes(28), replay
        self.hangs, self.orphan, self.server = False, None, None
        self._phase = random.uniform(0, PERIOD)
        workers = [random.randbytes(28) for _ in range(0 if is_head else ACTORS_A_NODE)]
        self.actor_count = len(workers)
        self._leases = "".join(_LEASE.format(pid, w.hex()) for pid, w in enumerate(workers, 100))
        self._texts, self._empty_until = {}, empty_until

        # Serialized messages add up by concatenation, so each node keeps its part of each table.
        self.table = replay.reply("GetAllNodeInfo")
        [row] = [each for each in self.table.node_info_list if each.is_head_node == is_head]
        row.node_id, row.node_manager_address, row.node_manager_port = self.id, ip, RAYLET_PORT
        row.dashboard_agent_listen_port, row.start_time_ms = AGENT_PORT, int(time.time() * 1000)
        self.table = type(self.table)(node_info_list=[row])
        self.row = self.table.SerializeToString()

        actors = replay.empty("GetAllActorInfo")
        [recorded] = replay.reply("GetAllActorInfo").actor_table_data
        for worker in workers:
            recorded.actor_id, recorded.address.worker_id = random.randbytes(16), worker
            recorded.address.node_id = self.id
            actors.actor_table_data.append(recorded)
        self.actors = actors.SerializeToString()

        usage = replay.reply("GetAllResourceUsage")
        batch = usage.resource_usage_data.batch
        batch.sort(key=lambda row: "GPU" not in row.resources_total)
        del batch[1:]
        batch[0].node_id = self.id
        self.usage = usage.SerializeToString()

    def dump(self):
        """The bytes, and when they were written."""
        written = time.time() - (time.time() - self._phase) % PERIOD
        orphan = self.orphan
        exposed = bool(orphan and written < orphan.killed)
        listed = orphan.id if exposed and orphan.granted <= written else None
        leases = self._leases if written > self._empty_until else ""
        if (state := (exposed, listed, leases)) not in self._texts:
            recording = self._replay.recording
            text = recording.exposed_dump if exposed else recording.quiet_dump
            text = re.sub(r"Node ID: \w+", f"Node ID: {self.id.hex()}", text)
            extra = _LEASE.format(99, listed.hex()) if listed else ""
            text = _LEASES.sub(leases + extra, text, count=1)
            self._texts = {state: text.rpartition(" ")[0].encode()}
        return self._texts[state] + b" %d" % round(written), written

    async def leak(self, delay):
        """A stale request waits here, and is granted after that many seconds."""
        self.orphan = Orphan(random.randbytes(28), time.time() + delay)
        self.server = self.server or await self._replay.serve(
            f"{self.ip}:{RAYLET_PORT}", GetCoreWorkerStats=self._stats, KillLocalActor=self._kill
        )

    def _stats(self, _):
        reply = self._replay.reply("GetCoreWorkerStats")
        reply.core_worker_stats.worker_id = self.orphan.id
        return reply

    def _kill(self, request):
        assert request.worker_id == self.orphan.id
        self.orphan.killed = time.time()
        return b""


class Gcs:
    def __init__(self, replay, ip, dead_actors):
        self._replay, self._ip, self._dead_actors = replay, ip, dead_actors
        self.nodes = {}
        self._dead_rows = deque(maxlen=1000)
        self._server = None

    async def start(self):
        """Or restart, with a new head."""
        if self._server:
            await self._server.stop(0)
            await self.remove(self._ip)
        self.nodes[self._ip] = Node(self._replay, self._ip, is_head=True)
        recorded = self._replay.recording.replies
        self._server = await self._replay.serve(
            f"{self._ip}:{GCS_PORT}",
            GetClusterId=lambda _: recorded["GetClusterId"],
            GetDrainingNodes=lambda _: recorded["GetDrainingNodes"],
            # With no setting, so Ray's defaults hold.
            GetInternalConfig=lambda _: b"",
            InternalKVGet=lambda _: b"",
            GetAllNodeInfo=lambda _: self._joined("row") + b"".join(self._dead_rows),
            GetAllResourceUsage=lambda _: self._joined("usage"),
            GetAllActorInfo=self._actors,
            GetWorkerInfo=self._worker,
        )

    async def remove(self, ip):
        node = self.nodes.pop(ip)
        node.table.node_info_list[0].state = "DEAD"
        self._dead_rows.append(node.table.SerializeToString())
        if node.server:
            await node.server.stop(0)

    def _joined(self, part):
        return b"".join(getattr(node, part) for node in self.nodes.values())

    def _actors(self, request):
        states = request.filters.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number
        state = states[request.filters.state].name if request.filters.HasField("state") else None
        assert state not in (None, "DEAD"), "The dead actors must never be read in bulk."
        alive = sum(node.actor_count for node in self.nodes.values())
        counts = self._replay.empty("GetAllActorInfo")
        counts.total = alive + self._dead_actors
        counts.num_filtered = self._dead_actors if state == "ALIVE" else counts.total
        return (self._joined("actors") if state == "ALIVE" else b"") + counts.SerializeToString()

    def _worker(self, request):
        for node in self.nodes.values():
            if node.orphan and node.orphan.id == request.worker_id:
                reply = self._replay.reply("GetWorkerInfo")
                row = reply.worker_table_data
                row.is_alive = node.orphan.killed == math.inf
                row.worker_address.node_id, row.worker_address.port = node.id, RAYLET_PORT
                return reply
        return b""
