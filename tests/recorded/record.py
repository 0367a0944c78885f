"""Records what real Ray answers to our clients, into `tests/data/replies`.

    make record RECORDED="2.9.3 2.61.0"

Record again when a client makes a new call, or asks for something new: add it to `read_everything`.
An older Ray needs root and Redis.
"""

import contextlib
import importlib.metadata
import json
import socket
import sys
from pathlib import Path
from unittest import mock

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict

from benchmarks.matrix import MountedCluster
from lease_reaper.demo.driver import Driver
from lease_reaper.remedies.drop_worker import DROP_WORKER_CALL, DropWorker
from lease_reaper.remedies.publish_deaths import PublishDeaths
from lease_reaper.remedies.release_bundles import ReleaseBundles
from tests.recorded.replay import (
    RECORDINGS,
    UNKNOWN_ACTOR,
    UNKNOWN_GROUP,
    UNKNOWN_WORKER,
    address_in,
    kill_as,
    method_in,
)
from tests.recorded.schemas import message_types
from tests.support.local_ray import alive, leak, old_ray_cluster, ray_cluster, until_ended
from tests.support.recipes import until_dump
from tests.support.remedies import send
from tests.support.tiers import ROOT, TOOLS
from tests.support.waiting import until

NODE = {"cpus": 4, "gpus": 5, "slot": 1}


class Recorder:
    """Keeps the last answer of each server to each request."""

    def __init__(self, version, cluster):
        self._version, self._calls = version, {}
        self._token = cluster.env["RAY_AUTH_TOKEN"].encode()
        paths = (cluster.folder, TOOLS.resolve(), ROOT, sys.base_prefix)
        self._private_paths = [str(path).encode() for path in paths]

    @contextlib.contextmanager
    def listening(self):
        connect = grpc.aio.insecure_channel

        def connect_and_listen(target, options):
            return connect(target, options, interceptors=[_Listener(self, address_in(target))])

        with mock.patch.object(grpc.aio, "insecure_channel", connect_and_listen):
            yield

    def keep(self, server, method, request, reply=None, error=None):
        request_type, reply_type = message_types(self._version, method)
        call = {"server": server, "method": method}
        call["request"] = self._by_name(request_type, request)
        key = json.dumps(call, sort_keys=True)
        if error:
            call["error"] = {"code": error.code().name, "details": error.details()}
        else:
            call["reply"] = self._by_name(reply_type, reply)
        self._calls[key] = call

    def _by_name(self, message_type, serialized):
        assert self._token not in serialized
        # A replacement of the same length leaves the message valid.
        for text in self._private_paths:
            serialized = serialized.replace(text, b"x" * len(text))
        message = message_type.FromString(serialized)
        fields = MessageToDict(message, preserving_proto_field_name=True)
        # This fails if the server has sent a field that the schema in Ray's package lacks.
        assert ParseDict(fields, message_type()) == message
        return fields

    def save(self, facts):
        """Write the recording, with one line for each call to keep the file short."""
        calls = ",\n".join(json.dumps(self._calls[key]) for key in sorted(self._calls))
        text = f'{{"facts": {json.dumps(facts, indent=1)},\n"calls": [\n{calls}\n]}}\n'
        text = text.replace(json.dumps(socket.gethostname()), '"xx"')
        (RECORDINGS / f"{self._version}.json").write_text(text)


class _Listener(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self, recorder, server):
        self._recorder, self._server = recorder, server

    async def intercept_unary_unary(self, continuation, details, request):
        call, path = await continuation(details, request), details.method.decode()
        if method := method_in(path):
            asked = self._server, method, request
            try:
                self._recorder.keep(*asked, reply=await call)
            except grpc.aio.AioRpcError as error:
                self._recorder.keep(*asked, error=error)
        return call


def set_the_scene(ray):
    """Make a stale lease with its actor waiting behind it, and healthy work. Returns the facts."""
    orphan = leak(ray, options="resources={'slot': 1}")
    dump = until_dump(ray, lambda dump: [x.pid for x in dump.leases] == [orphan], "the orphan")
    run = ray.driver.run
    run(Path(__file__).with_name("scene.py").read_text())
    facts = {"gcs": ray.cluster.address, "workers": run("start_actors()")}
    facts["tasks"] = run("ray.get(handles['owner'].submit_tasks.remote())")
    task = ray.driver.until("ray.get(handles['owner'].get_task_worker.remote())", "the task")
    facts["workers"] |= {"task": task, "driver": run("identity()")}
    facts["workers"]["orphan"] = {"pid": orphan, "worker_id": dump.leases[0].worker_id}
    [flag] = [word for word in ray.node.launched[0].args if "agent-listen-port=" in word]
    facts["agent_port"] = int(flag.partition("=")[2])
    facts["groups"] = run("make_groups()")
    facts["waiting_actor"] = run("actors['B']._actor_id.hex()")
    facts["nodes"] = run("{node['NodeID']: node['Alive'] for node in ray.nodes()}")
    facts["finished_job"] = Driver.on(ray.cluster, ray.node).run(
        "job_id = ray.get_runtime_context().get_job_id()\nray.shutdown()\njob_id"
    )
    return facts


async def has_settled(client, node, facts):
    """Whether the GCS has caught up. It learns of loads, task events and deaths seconds late."""
    loads, jobs = await client.loads(), await client.jobs("user")
    victim = await client.worker_row(facts["workers"]["victim"]["worker_id"])
    load = await client.load(node)
    in_step = loads[node.id].available == load.available and loads[node.id].queued == load.queued
    has_finished = jobs[facts["finished_job"]].finished
    return in_step and loads.waiting_groups and has_finished and victim.dead


async def read_everything(client, node, facts):
    await client.node_table()
    await client.gcs_rpc.nodes(only=node.id)
    await client.gcs_rpc.agent_port(node)
    await client.live_actors()
    await client.live_workers()
    await client.dead_workers([0], 1000)
    await client.placement_groups()
    await client.loads()
    await client.links()
    await client.jobs("user")
    await client.autoscaler()
    await client.node_state(node)
    await client.live_pids(node)
    await client.worker_row(UNKNOWN_WORKER)
    for state in ("RUNNING", "PENDING_NODE_ASSIGNMENT"):
        await client.tasks(state)
    for group_id in (*facts["groups"].values(), UNKNOWN_GROUP):
        await client.placement_group(group_id)
    actor_ids = [worker.get("actor_id") for worker in facts["workers"].values()]
    for actor_id in (*filter(None, actor_ids), facts["waiting_actor"], UNKNOWN_ACTOR):
        await client.actor(actor_id)
    for name, worker in facts["workers"].items():
        row = await client.worker_row(worker["worker_id"])
        await client.is_worker_dead(node, row.id)
        async with client.worker(node, row) as connection:
            await connection.get_stats()
        if name != "victim":
            for most_owned in (1, 1000):
                await client.worker_tasks(node, row, most_owned)


async def kill_the_victim(client, node, facts):
    victim = facts["workers"]["victim"]
    row = await client.worker_row(victim["worker_id"])
    await kill_as(client, node, row, victim["actor_id"], through_the_worker=True)


async def send_each_remedy(client, node, facts):
    ids = {name: worker["worker_id"] for name, worker in facts["workers"].items()}
    for name in ("trainer", "orphan"):
        await kill_as(client, node, await client.worker_row(ids[name]), actor_id=None)
    await send(PublishDeaths((ids["victim"],)), client, node)
    removed = await client.placement_group(facts["groups"]["removed"])
    await send(ReleaseBundles(removed.id, removed.bundles), client, node)
    if await client.raylet(node).offers(DROP_WORKER_CALL):
        await send(DropWorker(ids["victim"]), client, node)


def record(version):
    if version == importlib.metadata.version("ray"):
        cluster = ray_cluster(NODE)
    else:
        cluster = old_ray_cluster(version, NODE, kind=MountedCluster)
    with cluster as ray:
        facts, recorder = set_the_scene(ray), Recorder(version, ray.cluster)

        def record_step(step):
            async def run(client, node):
                await step(client, node, facts)
                return True

            with recorder.listening():
                assert ray.read(run), f"A read failed in {step.__name__}."

        record_step(kill_the_victim)
        until(lambda: ray.read(lambda *given: has_settled(*given, facts)), "the GCS to catch up")
        record_step(read_everything)
        record_step(send_each_remedy)
        # This proves that real Ray has obeyed each recorded kill, or has rightly refused it.
        until_ended(*(facts["workers"][name]["pid"] for name in ("victim", "orphan")))
        assert alive(facts["workers"]["trainer"]["pid"])
    recorder.save(facts)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        record(each)
