"""The work on a cluster while its replies are recorded. This runs inside a Ray driver.

Each function returns values from Ray's Python API, so that the tests can compare our clients'
answers with them.
"""

import os
import time

import ray


def identity():
    context = ray.get_runtime_context()
    return {
        "pid": os.getpid(),
        "worker_id": context.get_worker_id(),
        "actor_id": context.get_actor_id(),
        "node_id": context.get_node_id(),
        "job_id": context.get_job_id(),
        "gpus": [int(index) for index in ray.get_gpu_ids()],
    }


@ray.remote(num_cpus=0, max_retries=0)
def train(owner):
    owner.set_task_worker.remote(identity())
    time.sleep(3600)


@ray.remote(num_cpus=0.5)
class Worker:
    def __init__(self):
        self.task_worker = None

    def identity(self):
        return identity()

    def submit_tasks(self):
        itself = ray.get_runtime_context().current_actor
        self.tasks = {
            "finished": ray.remote(num_cpus=0)(lambda: bytes(1_000_000)).remote(),
            "running": train.options(num_gpus=1).remote(itself),
            "waiting": train.options(resources={"slot": 1}).remote(itself),
        }
        ray.get(self.tasks["finished"])
        return {state: result.task_id().hex() for state, result in self.tasks.items()}

    def set_task_worker(self, worker):
        self.task_worker = worker

    def get_task_worker(self):
        return self.task_worker


handles = {}


def start_actors():
    """Start the actors, and return the identity of each by name.

    The recorder kills the victim, which leaves a row in the table of dead workers.
    """
    options = {"trainer": {"num_gpus": 1, "lifetime": "detached"}, "owner": {}, "victim": {}}
    for name, more in options.items():
        handles[name] = Worker.options(name=name, **more).remote()
    return {name: ray.get(handle.identity.remote()) for name, handle in handles.items()}


def make_groups():
    live = ray.util.placement_group([{"GPU": 1}], name="live")
    removed = ray.util.placement_group([{"GPU": 0.5}, {"GPU": 0.25}], name="removed")
    assert live.wait(60)
    assert removed.wait(60)
    ray.util.remove_placement_group(removed)
    waiting = ray.util.placement_group([{"GPU": 2}] * 2, "STRICT_PACK", name="waiting")
    return {"live": live.id.hex(), "removed": removed.id.hex(), "waiting": waiting.id.hex()}
