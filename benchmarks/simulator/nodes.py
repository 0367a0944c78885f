"""A simulated node and GCS: the recorded rows and dumps, under other ids."""

import functools
import math
import random
import re
import time
from collections import deque
from dataclasses import dataclass

from benchmarks.simulator.samples import Publisher

PERIOD = 10
# Every node has the same ids for the workers of its tasks, so that one server can be every raylet.
TASK_WORKERS = [bytes([number + 1]) * 28 for number in range(8)]
# The most that the GCS keeps, from Ray 2.58.0. An older GCS keeps them all.
DEAD_WORKERS = 100_000
# Every node has an address of its own, so all can use the same ports.
AGENT_PORT, RAYLET_PORT, WORKER_PORT, GCS_PORT = 19365, 19366, 19367, 19379
_LEASES = re.compile(r"(?<=\nResource usage \{\n)( *- \(language.*\n)*")
_LEASE = "    - (language=PYTHON actor_or_task{} pid={} worker_id={}): {{GPU: 1, CPU: 1}}\n"
_CONSTRUCTOR = "Model.__init__"
_AMOUNTS = re.compile(r'(Local resources: \{"total":)(.*?)(, "available": )(.*?)(?=, "labels")')
# The count of a raylet's dumps, from which the product learns how often it writes one.
_COUNTS = re.compile(rb"(\n\tNodeManager\S*\.debug_state_dump - )\d+(?= total)")


def balanced(text, leases, devices):
    """A recorded dump with these leases, and with the amounts and counts that go with them."""
    count = leases.count("\n")

    def amounts(recorded, used):
        gpus = ", ".join(["0"] * used + ["10000"] * (devices - used))
        recorded = re.sub(r"GPU: \[.*?\]", f"GPU: [{gpus}]", recorded)
        return re.sub(r"CPU: \[.*?\]", f"CPU: [{(devices - used) * 10000}]", recorded)

    text = _AMOUNTS.sub(lambda x: x[1] + amounts(x[2], 0) + x[3] + amounts(x[4], count), text)
    text = re.sub(r"num PYTHON workers: \d+", f"num PYTHON workers: {count}", text)
    text = re.sub(r"num idle workers: \d+", "num idle workers: 0", text)
    return _LEASES.sub(leases, text, count=1)


def _with_failovers(text, count):
    """Add the dump's count of the calls in which a new GCS has announced itself to the raylet."""
    line = f"\n\tNodeManagerService.grpc_server.NotifyGCSRestart - {count} total"
    text = re.sub(r"\n\t\S*\.NotifyGCSRestart - .*", "", text)
    return text.replace("\nEvent stats:\n\t", f"\nEvent stats:{line}\n\t", 1)


async def serve_raylets(replay, gcs):
    """Serve every raylet of a cluster. Each says that the workers of its tasks are all busy."""
    stats, size = replay.empty("GetNodeStats"), replay.node_size
    for device, worker_id in enumerate(TASK_WORKERS[: size.tasks], size.actors):
        stats.core_workers_stats.append(replay.reply("GetCoreWorkerStats").core_worker_stats)
        row = stats.core_workers_stats[-1]
        row.worker_id, row.num_running_tasks, row.num_executed_tasks = worker_id, 1, 1
        row.used_resources["GPU"].resource_slots.add(slot=device, allocation=1)
    load = replay.reply("GetResourceLoad")
    load.resources.ClearField("resource_load_by_shape")
    _fill(load.resources, size.gpus, size.actors + size.tasks)
    addresses = (f"{ip}:{RAYLET_PORT}" for ip in gcs.nodes)
    answers = {"GetNodeStats": lambda _: stats, "GetResourceLoad": lambda _: load}
    answers |= {"KillLocalActor": gcs.kill, "IsLocalWorkerDead": gcs.is_dead}
    return await replay.serve(*addresses, **answers)


@functools.cache
def dead_workers(replay, count):
    """Build the GCS's table of dead workers, in no order. All are of a job that has ended."""
    table = replay.empty("GetAllWorkerInfo")
    table.worker_table_data.append(replay.reply("GetWorkerInfo").worker_table_data)
    [row] = table.worker_table_data
    row.is_alive, row.exit_detail, row.job_id = False, "x" * 100, b"past"

    def another():
        row.worker_address.worker_id = random.randbytes(28)
        row.end_time_ms = random.randrange(10**12)
        return table.SerializeToString()

    return b"".join(another() for _ in range(count))


def _fill(load, total, used):
    for name in ("GPU", "CPU"):
        load.resources_total[name], load.resources_available[name] = total, total - used


@dataclass
class Orphan:
    id: bytes
    granted: float
    killed: float = math.inf


class Node:
    def __init__(self, replay, ip, *, is_head=False, empty_until=0):
        self.ip, self.id, self._replay = ip, random.randbytes(28), replay
        self.hangs, self.orphan, self.server = False, None, None
        self.failovers = 0
        self._first_dump = time.time() - random.uniform(0, PERIOD)
        size = replay.node_size
        workers = [random.randbytes(28) for _ in range(0 if is_head else size.actors)]
        self.actor_count = len(workers)
        held = [(_CONSTRUCTOR, worker) for worker in workers]
        held += [] if is_head else [("train", worker) for worker in TASK_WORKERS[: size.tasks]]
        numbered = enumerate(held, 100)
        self._leases = "".join(_LEASE.format(name, pid, w.hex()) for pid, (name, w) in numbered)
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
        [gpu] = [each for each in recorded.resource_mapping if each.name == "GPU"]
        for device, worker in enumerate(workers):
            gpu.resource_ids[0].index = device
            recorded.actor_id, recorded.address.worker_id = random.randbytes(16), worker
            recorded.address.node_id = self.id
            actors.actor_table_data.append(recorded)
        self.actors = actors.SerializeToString()

        usage = replay.reply("GetAllResourceUsage")
        batch = usage.resource_usage_data.batch
        batch.sort(key=lambda row: "GPU" not in row.resources_total)
        del batch[1:]
        batch[0].node_id = self.id
        _fill(batch[0], size.gpus, len(held))
        self.usage = usage.SerializeToString()

    def dump(self):
        """Return the bytes of the current dump, and the time at which it was written."""
        serial = (time.time() - self._first_dump) // PERIOD
        written = self._first_dump + serial * PERIOD
        orphan = self.orphan
        exposed = bool(orphan and written < orphan.killed)
        listed = orphan.id if exposed and orphan.granted <= written else None
        leases = self._leases if written > self._empty_until else ""
        if (state := (exposed, listed, leases, self.failovers)) not in self._texts:
            recording = self._replay.recording
            text = recording.exposed_dump if exposed else recording.quiet_dump
            text = re.sub(r"Node ID: \w+", f"Node ID: {self.id.hex()}", text)
            if self.failovers:
                text = _with_failovers(text, self.failovers)
            extra = _LEASE.format(_CONSTRUCTOR, 99, listed.hex()) if listed else ""
            text = balanced(text, leases + extra, self._replay.node_size.gpus)
            self._texts = {state: _COUNTS.split(text.encode())}
        pieces = self._texts[state].copy()
        for at in range(1, len(pieces), 2):
            pieces[at] += b"%d" % serial
        return b"".join(pieces), written

    def run_only_tasks(self, pids):
        """Replace the node's leases with tasks on these real processes, which a sidecar can see."""
        workers = zip(pids, TASK_WORKERS, strict=True)
        self._leases = "".join(_LEASE.format("train", pid, w.hex()) for pid, w in workers)
        self.actors, self.actor_count = b"", 0

    async def leak(self, delay):
        """Queue a stale request, which is granted after `delay` seconds."""
        self.orphan = Orphan(random.randbytes(28), time.time() + delay)
        self.server = self.server or await self._replay.serve(
            f"{self.ip}:{WORKER_PORT}", GetCoreWorkerStats=self._stats
        )

    def _stats(self, _):
        reply = self._replay.reply("GetCoreWorkerStats")
        reply.core_worker_stats.worker_id = self.orphan.id
        return reply


class Gcs:
    def __init__(self, replay, ip, dead_actors, dead_worker_count):
        self._replay, self._ip, self._dead_actors = replay, ip, dead_actors
        self._dead_workers = dead_workers(replay, dead_worker_count)
        self.worker_table_reads = 0
        self.nodes = {}
        self._dead_rows = deque(maxlen=1000)
        self._server = None

    async def start(self):
        """Start the GCS, or restart it with a new head."""
        if self._server:
            await self._server.stop(0)
            await self.remove(self._ip)
            for node in self.nodes.values():
                node.failovers += 1
        self.nodes[self._ip] = Node(self._replay, self._ip, is_head=True)
        recorded, size = self._replay.recording.replies, self._replay.node_size
        self._server = await self._replay.serve(
            f"{self._ip}:{GCS_PORT}",
            GetClusterId=lambda _: recorded["GetClusterId"],
            GetDrainingNodes=lambda _: recorded["GetDrainingNodes"],
            GetAllPlacementGroup=lambda _: recorded["GetAllPlacementGroup"],
            GetAllJobInfo=lambda _: recorded["GetAllJobInfo"],
            GetTaskEvents=lambda _: b"",
            # The reply has no settings, so Ray's defaults apply.
            GetInternalConfig=lambda _: b"",
            InternalKVGet=lambda _: b"",
            GetAllNodeInfo=lambda _: self._joined("row") + b"".join(self._dead_rows),
            GetAllResourceUsage=lambda _: self._joined("usage"),
            GetAllActorInfo=self._actors,
            GetWorkerInfo=self._worker,
            GetAllWorkerInfo=self._workers,
            # On each node, the last task is idle.
            **Publisher(self._replay, size.gpus, size.actors + size.tasks - 1).answers,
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

    def kill(self, request):
        self._orphan(request).killed = time.time()
        return b""

    def is_dead(self, request):
        reply = self._replay.empty("IsLocalWorkerDead")
        reply.is_dead = self._orphan(request).killed < math.inf
        return reply

    def _orphan(self, request):
        orphans = (node.orphan for node in self.nodes.values() if node.orphan)
        [orphan] = [each for each in orphans if each.id == request.worker_id]
        return orphan

    def _workers(self, request):
        self.worker_table_reads += 1
        return b"" if request.filters.is_alive else self._dead_workers

    def _worker(self, request):
        for node in self.nodes.values():
            if node.orphan and node.orphan.id == request.worker_id:
                reply = self._replay.reply("GetWorkerInfo")
                row = reply.worker_table_data
                row.is_alive = node.orphan.killed == math.inf
                row.worker_address.node_id, row.worker_address.port = node.id, WORKER_PORT
                row.worker_address.worker_id = request.worker_id
                return reply
        return b""
