"""Makes the JSON of `gpus` for a model cluster that has every sort of holder and waiter."""

from dataclasses import replace

from lease_reaper.account.holders import Allocation
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Task
from lease_reaper.model.jobs import Job
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.views.allocation_document import allocation_document
from tests.support.model import GPU, JOB, World

REPLICA = {"namespace": "serve", "name": "SERVE_REPLICA::a", "class_name": "ServeReplica:app:chat"}


async def gpus_documents():
    """Return the document for the model cluster, and another for an unreachable cluster."""
    world, error = World(), ReadError(Cause.UNREACHABLE, "It cannot be reached.")
    node, broken = world.add_node(), world.add_node()
    node.node = replace(node.node, resources={"GPU": 6, "CPU": 6}, pod="worker")
    broken.fault = error

    def describe(actor_id, **fields):
        world.actors[actor_id] = replace(world.actors[actor_id], **fields)
        job_id = world.actors[actor_id].job_id
        world.jobs[job_id] = Job(job_id)

    details = {"started": 1000, "pid": 7, "devices": {"GPU": [0]}, **REPLICA}
    describe(world.healthy_actor(node).says.actor_id, resources=GPU, **details)
    world.task(node, world.owner(node))
    _, inside = world.group(node)
    describe(world.healthy_actor(node, resources=inside).says.actor_id, resources=inside, **details)
    world.orphan(node)
    node.lost.append({"GPU": 2})

    describe(world.waiting_actor(node), **REPLICA)
    waiting_task = Task(world.new_id(), "train", GPU, since=1000, job_id=JOB)
    world.task_events["PENDING_NODE_ASSIGNMENT"] = [waiting_task]
    node.live_requests += [GPU, GPU]

    for raylet in world.raylets.values():
        raylet.write_dump()
    async with world.connect() as ray:
        allocation = await AllocationReader(Session(ray, Tuning()), "GPU", 100).read()
    return [allocation_document(each) for each in (allocation, Allocation("GPU", errors=[error]))]
