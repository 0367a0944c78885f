"""Connects the scanner to the model of Ray, without gRPC or HTTP."""

import asyncio
import contextlib
from dataclasses import dataclass

from lease_reaper.model.autoscaler import OwnedObjects
from lease_reaper.model.deaths import nearest
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import (
    ActorState,
    LiveActors,
    Loads,
    Node,
    NodeStats,
    NodeTable,
    WorkerTasks,
)
from lease_reaper.model.last_use import TaskRecord
from lease_reaper.raycluster.rpc import id_of
from lease_reaper.runtime import clock
from tests.support.samples import Subscription


class Connection:
    """Implements the scanner's `Ray` port on the model.

    Every call goes through `request` and `reply`, which subclasses override to inject faults.
    """

    def __init__(self, cluster):
        self.cluster = cluster

    async def __aenter__(self):
        if not self.cluster.gcs_is_up:
            raise GcsError(Cause.UNREACHABLE, "The GCS is down.")
        self._broken = self.cluster.broken
        return self

    async def __aexit__(self, *_):
        pass

    async def request(self, name, node=None):
        await asyncio.sleep(0.001)

    async def reply(self, name, value):
        return value

    async def _call(self, name, read, node=None):
        await self.request(name, node)
        if node and node.id not in self.cluster.raylets:
            raise ReadError(Cause.UNREACHABLE, "Its node is gone.")
        return await self.reply(name, read())

    @property
    def gcs(self):
        return self.cluster.gcs

    async def until_broken(self):
        await self._broken.wait()
        raise GcsError(Cause.UNREACHABLE, "The GCS went away.")

    async def nodes(self):
        def read():
            raylets = self.cluster.raylets
            return [raylets[key].node for key in raylets if key not in self.cluster.unlisted]

        return await self._call("nodes", read)

    async def waiting_actors(self):
        def read():
            asking = (ActorState.PENDING_CREATION, ActorState.RESTARTING)
            return [
                x for x in self.cluster.actors.values() if x.state in asking and not x.worker_id
            ]

        return await self._call("waiting_actors", read)

    async def tasks(self, state):
        return await self._call("tasks", lambda: list(self.cluster.task_events.get(state, ())))

    async def jobs(self, user_key):
        return await self._call("jobs", lambda: dict(self.cluster.jobs))

    async def submission(self, submission_id, user_key):
        return await self._call("submission", lambda: self.cluster.submissions.get(submission_id))

    async def task_record(self, actor_id=None):
        def read():
            tasks = (x for x in self.cluster.recorded_tasks if actor_id in (None, x.actor_id))
            return TaskRecord(sorted(tasks, key=lambda task: -task.changed))

        return await self._call("task_record", read)

    async def autoscaler(self):
        return await self._call("autoscaler", lambda: self.cluster.autoscaler)

    async def activity(self):
        return await self._call("activity", lambda: self.cluster.activity)

    async def owned_objects(self, node, row):
        objects = self.cluster.objects
        return await self._call("owned_objects", lambda: objects.get(row.id, OwnedObjects()), node)

    async def kubernetes(self):
        return await self._call("kubernetes", lambda: self.cluster.kubernetes)

    async def node_state(self, node):
        return await self.load(node), await self.node_stats(node)

    async def live_actors(self, whole=False):
        def read():
            return [x for x in self.cluster.actors.values() if x.state is not ActorState.DEAD]

        return await self._call("live_actors", read)

    async def actor(self, actor_id):
        return await self._call("actor", lambda: self.cluster.actors.get(actor_id))

    async def worker_row(self, worker_id):
        return await self._call("worker_row", lambda: self.cluster.row_of(worker_id))

    async def live_workers(self):
        def read():
            return [row for row in self.cluster.rows() if not row.dead]

        return await self._call("live_workers", read)

    async def dead_workers(self, near, most):
        def read():
            return nearest((row for row in self.cluster.rows() if row.dead), near, most)

        return await self._call("dead_workers", read)

    async def node_table(self):
        def read():
            alive = {key: raylet.node for key, raylet in self.cluster.raylets.items()}
            return NodeTable(alive, list(self.cluster.head_starts))

        return await self._call("node_table", read)

    async def node_stats(self, node):
        def read():
            processes = self.cluster.raylets[node.id].processes.values()
            reached = [each for each in processes if not each.is_cut_off]
            if not all(each.answers for each in reached):
                return None
            workers = {each.id: each.stats for each in reached}
            return NodeStats(workers, len(processes) - len(workers))

        if (stats := await self._call("node_stats", read, node)) is None:
            await asyncio.sleep(5)
            raise ReadError(Cause.UNREACHABLE, "The raylet did not answer in time.")
        return stats

    async def worker_tasks(self, node, row, most_owned):
        def read():
            process = self.cluster.worker(row.id)
            if not (process.alive and process.answers):
                return None
            running = [process.task_id] if process.says.tasks_running and process.task_id else []
            owned = sorted(process.owns)
            waiting = list(process.waits_for)
            whole = len(owned) <= most_owned
            return WorkerTasks(frozenset(running), frozenset(owned[:most_owned]), whole, waiting)

        return await self._call("worker_tasks", read, node)

    async def placement_group(self, group_id):
        def read():
            return next((each for each in self.cluster.groups if each.id == group_id), None)

        return await self._call("placement_group", read)

    async def placement_groups(self):
        return await self._call(
            "placement_groups", lambda: [x for x in self.cluster.groups if x.state != "REMOVED"]
        )

    async def loads(self):
        def read():
            nodes = {key: raylet.load for key, raylet in self.cluster.raylets.items()}
            return Loads(
                nodes, [x for x in self.cluster.groups if x.state == "PENDING" and x.unplaced]
            )

        return await self._call("loads", read)

    async def links(self):
        def read():
            # Each actor that waits for a node is one open call of the GCS's.
            waiting = LiveActors(self.cluster.actors.values()).waiting
            return {
                each.node.raylet_address: each.link.counters({x.id for x in waiting.get(key, ())})
                for key, each in self.cluster.raylets.items()
            }

        return await self._call("links", read)

    def samples(self):
        return contextlib.nullcontext(Subscription(self))

    async def load(self, node):
        return await self._call("load", lambda: self.cluster.raylets[node.id].load, node)

    async def is_worker_dead(self, node, worker_id):
        def read():
            return not (self.cluster.is_old or self.cluster.worker(worker_id).alive)

        return await self._call("is_worker_dead", read, node)

    async def live_pids(self, node):
        def read():
            return {each.lease.pid for each in self.cluster.raylets[node.id].processes.values()}

        return await self._call("live_pids", read, node)

    async def supports_kill_local_actor(self, node):
        raylet = self.cluster.raylets.get(node.id)
        return raylet is None or raylet.kills

    async def dump(self, node):
        await self.request(f"dump {node.id}", node)
        raylet = self.cluster.raylets.get(node.id)
        if raylet is None or raylet.fault == "hang":
            await asyncio.sleep(10)
            raise ReadError(Cause.UNREACHABLE, "Its agent did not answer in time.")
        if raylet.fault:
            raise raylet.fault
        return await self.reply("dump", raylet.dump)

    @property
    def gcs_rpc(self):
        return Server(self, None, None)

    def raylet(self, node):
        return Server(self, node, None)

    def worker(self, node, row):
        return contextlib.nullcontext(Server(self, node, self.cluster.worker(row.id)))

    async def kill(self, process, actor_id, cause):
        self.cluster.kills.append((process, clock.now()))
        await self.request("kill", process.raylet.node)
        self.cluster.deliver_kill(process, actor_id, cause)

    async def publish(self, worker_ids):
        self.cluster.notices.append(worker_ids)
        await self.request("publish")
        self.cluster.deliver_notices(worker_ids)

    async def resubscribe(self, node):
        def subscribe():
            raylet = self.cluster.raylets[node.id]
            self.cluster.resubscribed.append(raylet)
            raylet.subscribed, raylet.gcs_restarts = True, raylet.gcs_restarts + 1

        await self._call("resubscribe", subscribe, node)

    async def release(self, node, group_id):
        self.cluster.releases.append(group_id)
        await self.request("release", node)
        self.cluster.deliver_release(self.cluster.raylets[node.id], group_id)


@dataclass
class Server:
    """A model of the gRPC server of a worker, a raylet or the GCS.

    It receives each remedy with the method name and the fields of Ray's own request.
    """

    connection: Connection
    node: Node | None
    process: object

    async def get_stats(self):
        def read():
            process = self.process
            is_heard = process.alive and process.answers and not process.firewalled
            return process.stats if is_heard else None

        return await self.connection._call("get_stats", read, self.node)

    async def request_fields(self, name):
        return {"intended_actor_id", "force_kill", "death_cause"}

    async def first_offered(self, *names):
        return None if self.connection.cluster.is_old else names[0]

    async def call(self, name, read, patience, **fields):
        if name.endswith("/GcsPublish"):
            await self.connection.publish([each["key_id"].hex() for each in fields["pub_messages"]])
        elif name.endswith("/NotifyGCSRestart"):
            await self.connection.resubscribe(self.node)
        elif name.endswith("/RemovePlacementGroupBundles"):
            await self.connection.release(self.node, fields["placement_group_id"].hex())
        elif name.endswith("/CancelLocalTask"):
            process = self.connection.cluster.worker(fields["executor_worker_id"].hex())
            await self.connection.kill(process, None, "")
        else:
            await self._kill(name, **fields)

    async def _kill(self, name, *, intended_actor_id, death_cause, **fields):
        assert name.endswith("/KillActor" if self.process else "/KillLocalActor")
        process = self.process or self.connection.cluster.worker(fields["worker_id"].hex())
        cause = death_cause["actor_died_error_context"]["error_message"]
        await self.connection.kill(process, id_of(intended_actor_id), cause)


class ScriptedConnection(Connection):
    async def request(self, name, node=None):
        self.cluster.calls.append(name)
        await super().request(name)
        await self._act(self.cluster.before[name])

    async def reply(self, name, value):
        await self._act(self.cluster.after[name])
        return value

    async def _act(self, script):
        if script and (action := script.pop(0)) and asyncio.iscoroutine(result := action()):
            await result
