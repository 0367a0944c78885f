"""What Ray's task events say of an actor's last call, on real Ray."""

import time

import pytest

from lease_reaper.account.last_use import last_call
from tests.support.releasing import cluster_with_serve, job_that_finishes
from tests.support.waiting import until

ACTORS = """
import os, time

@ray.remote(num_cpus=0, num_gpus=0.5, lifetime="detached")
class Trainer:
    def fail(self):
        raise ValueError

    def train_until(self, path):
        while not os.path.exists(path):
            time.sleep(0.1)

failed, left_running = (Trainer.options(name=x).remote() for x in ("failed", "left running"))
ray.wait([failed.fail.remote(), left_running.__ray_ready__.remote()], num_returns=2)
"""


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.9.3", "2.61.0"])
def test_a_call_that_outlives_its_caller_is_not_dated_by_the_callers_exit(version):
    def read(name):
        async def actor_worker_and_record(client, node):
            [actor] = [x for x in await client.live_actors(whole=True) if x.name == name]
            worker = (await client.node_stats(node)).workers[actor.worker_id]
            return actor, worker, await client.task_record(actor.id)

        return ray.read(actor_worker_and_record)

    def calls_recorded(name):
        return [task.has_ended for task in read(name)[2].tasks]

    with cluster_with_serve(version, {"gpus": 1}) as ray:
        flag = ray.node.folder / "trained"
        with job_that_finishes(ray) as job:
            job.run(f"{ACTORS}\ncall = left_running.train_until.remote({str(flag)!r})")
            until(lambda: calls_recorded("left running") == [False, True, True], "the long call")
            until(lambda: calls_recorded("failed") == [True, True], "the call that has raised")
        ended_after = time.time()
        flag.touch()
        until(lambda: not read("left running")[1].tasks_running, "the long call to end")

        actor, worker, record = read("left running")
        assert len(record.tasks) == worker.tasks_run, "so the count alone shows no gap"
        assert last_call(actor, worker, record).unused_since is None
        assert last_call(*read("failed")).unused_since < ended_after
