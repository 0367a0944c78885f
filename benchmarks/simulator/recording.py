"""Records a real cluster's schema and replies, before a failover and during the leak."""

from dataclasses import dataclass, field
from functools import partial

from tests.support.local_ray import leak, ray_cluster

GCS_CALLS = (
    "InternalKVGcsService/GetInternalConfig",
    "NodeResourceInfoGcsService/GetDrainingNodes",
    "NodeResourceInfoGcsService/GetAllResourceUsage",
    "NodeInfoGcsService/GetAllNodeInfo",
    "PlacementGroupInfoGcsService/GetAllPlacementGroup",
    "JobInfoGcsService/GetAllJobInfo",
    "TaskInfoGcsService/GetTaskEvents",
)


@dataclass
class Recording:
    files: dict = field(default_factory=dict)
    replies: dict = field(default_factory=dict)
    quiet_dump: str = ""
    exposed_dump: str = ""

    async def note(self, server, name, **fields):
        reply = await server.call(name, lambda reply: reply, **fields)
        self.replies[name.partition("/")[2]] = reply.SerializeToString()
        self._note_file((await server._method(name)).containing_service.file)

    def _note_file(self, file):
        for dependency in file.dependencies:
            self._note_file(dependency)
        self.files[file.name] = file.serialized_pb


def record():
    recording = Recording()
    with ray_cluster({"gpus": 2}) as ray:
        ray.occupy("healthy")
        recording.quiet_dump = ray.read(_dump_text)
        ray.read(partial(_tables, recording))
        orphan = leak(ray)
        recording.exposed_dump = ray.read(_dump_text)
        ray.read(partial(_orphan, recording, orphan))
    return recording


async def _dump_text(client, node):
    while not (content := (await client._routes(node)[0]()).content):
        pass
    return content.decode()


async def _tables(recording, client, _):
    for name in GCS_CALLS:
        await recording.note(client._gcs, name)
    alive = {"state": "ALIVE"}
    await recording.note(client._gcs, "ActorInfoGcsService/GetAllActorInfo", filters=alive)
    client._caller.cluster_id.clear()
    await recording.note(client._gcs, "NodeInfoGcsService/GetClusterId")


async def _orphan(recording, pid, client, node):
    [worker_id] = [each.worker_id for each in (await client.dump(node)).leases if each.pid == pid]
    name = "WorkerInfoGcsService/GetWorkerInfo"
    await recording.note(client._gcs, name, worker_id=bytes.fromhex(worker_id))
    await recording.note(client.raylet(node), "NodeManagerService/GetResourceLoad")
    async with client.worker(node, await client.worker_row(worker_id)) as worker:
        await recording.note(worker, "CoreWorkerService/GetCoreWorkerStats")
