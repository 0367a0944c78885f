"""Tests on real Ray of the advice on why a GPU is idle when the cause is not a leak."""

import time

import pytest

from lease_reaper.model.last_use import MOST_RECORDED_TASKS
from tests.support import product
from tests.support.local_ray import alive, ray_cluster
from tests.support.product import outcomes, scan
from tests.support.recipes import until_dump
from tests.support.releasing import PRELUDE, cluster_with_serve, job_that_finishes
from tests.support.waiting import eventually, until

ODD_NAME = "=a\"b'$(id)\n\x1b[31m[bold]|<i>"

AT_ONCE = {"forgotten_actor_seconds": 0.01, "idle_placement_group_seconds": 0.01}


def advice(ray, **settings):
    code, result = scan(ray.cluster, "--enforce", without=None, **settings)
    assert code == 0
    return result["findings"]


def seen_by_the_gcs(ray, condition):
    async def load(client, node):
        return (await client.loads()).get(node.id)

    until(lambda: (seen := ray.read(load)) and condition(seen), "the GCS to hear of it")


def until_a_group_waits(ray):
    async def waiting_groups(client, _):
        return (await client.loads()).waiting_groups

    until(lambda: ray.read(waiting_groups), "the group to wait")


@pytest.mark.long
def test_a_starved_gpu_gets_advice_and_an_unwanted_or_busy_gpu_does_not(ray):
    pids = [ray.occupy(name, "num_gpus=0") for name in ("first", ODD_NAME)]
    seen_by_the_gcs(ray, lambda load: not load.available.get("CPU"))
    until_dump(ray, lambda dump: len(dump.leases) == 2, "a dump with both")
    assert advice(ray) == [], "a free GPU that nobody wants"

    ray.queue("trainer")
    seen_by_the_gcs(ray, lambda load: load.queued)
    [finding] = advice(ray)
    assert outcomes([finding]) == [("starved-gpu", "advice")]
    assert (finding["resources"], finding["evidence"]["free"]) == ({}, {"GPU": 1})
    assert "actor Model named first" in finding["reason"]
    assert "num_cpus=0" in finding["reason"]
    table = product.run("scan", "--address", ray.cluster.address, env=ray.cluster.env).stdout
    assert r"\n\x1b[31m[bold]|<i>" in table
    assert all(map(alive, pids))

    ray.give_up("trainer")
    ray.driver.run("group = ray.util.placement_group([{'GPU': 1, 'CPU': 1}], name='gang')")
    until_a_group_waits(ray)
    seen_by_the_gcs(ray, lambda load: not load.queued)
    [finding] = advice(ray)
    assert (finding["kind"], finding["blocks"][0]["name"]) == ("starved-gpu", "gang")

    ray.driver.run("ray.util.remove_placement_group(group)\nstart('trainer 2')")
    ray.driver.run("ray.kill(actors['first'])")
    ray.driver.until("pid_of('trainer 2')", "the trainer")
    ray.queue("second trainer")
    seen_by_the_gcs(ray, lambda load: load.queued and not load.available.get("GPU"))
    assert advice(ray) == [], "a cluster that is merely full"


@pytest.mark.long
def test_an_idle_placement_group_gets_advice_and_a_young_or_busy_group_does_not(ray):
    ray.driver.run("group = ray.util.placement_group([{'GPU': 1, 'CPU': 1}], name='forgotten')")
    seen_by_the_gcs(ray, lambda load: any("GPU_group" in name for name in load.available))
    assert advice(ray) == [], "a group that is still young"

    [finding] = advice(ray, idle_placement_group_seconds=0.01)
    assert outcomes([finding]) == [("idle-placement-group", "advice")]
    assert finding["resources"] == {"GPU": 1}
    assert "forgotten" in finding["reason"]
    assert "ask its owner" in finding["reason"]

    inside = "ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)"
    ray.occupy("A", f"num_gpus=0, num_cpus=0.5, scheduling_strategy={inside}")
    seen_by_the_gcs(ray, lambda load: 0.5 in load.available.values())
    assert advice(ray, idle_placement_group_seconds=0.01) == [], "a group with work inside"


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.9.3", "2.61.0"])
def test_short_trials_keep_advice_away_from_an_old_placement_group_that_is_empty_now(version):
    def until_empty():
        seen_by_the_gcs(ray, lambda load: load.available.get(f"GPU_group_{group_id}") == 2)

    async def has_the_trial(client, _):
        return any(task.group_id == group_id for task in (await client.task_record()).tasks)

    with cluster_with_serve(version, {"gpus": 2}) as ray:
        ray.until_readable()
        ray.driver.run(f"{PRELUDE}\ngroup = ray.util.placement_group([{{'GPU': 2}}], name='sweep')")
        group_id = ray.driver.run("group.wait(60) and group.id.hex()")
        made = time.monotonic()
        until_empty()
        assert until(lambda: advice(ray, idle_placement_group_seconds=45), "the advice", 180)

        ray.driver.run("trial = nap.options(num_gpus=1, scheduling_strategy=Inside(group))")
        # The group is now older than this, and the trial is more recent by a wide margin.
        age = time.monotonic() - made
        ray.driver.run("ray.get(trial.remote(0.1))")
        until_empty()
        until(lambda: ray.read(has_the_trial), "Ray's record of the trial")
        assert advice(ray, idle_placement_group_seconds=age) == []

        ray.driver.run("long_trial = trial.remote()")
        seen_by_the_gcs(ray, lambda load: load.available.get(f"GPU_group_{group_id}") == 1)
        assert advice(ray, **AT_ONCE) == [], "a task has one of its two GPUs"


@pytest.mark.long
def test_a_detached_actor_gets_no_advice_for_another_pools_work_or_inside_a_call():
    async def is_in_a_call(client, node):
        return any(x.tasks_running for x in (await client.node_stats(node)).workers.values())

    red = {"RAY_OVERRIDE_LABELS": '{"pool": "red"}'}
    with ray_cluster(env=red) as ray:
        with job_that_finishes(ray) as job:
            job.run(
                "model = Sleeper.options(name='model', num_gpus=1, lifetime='detached').remote()"
            )
            job.run("ray.get(model.nap.remote(0))")
        ray.cluster.env["RAY_OVERRIDE_LABELS"] = '{"pool": "blue"}'
        ray.cluster.add_node()
        ray.occupy("trainer", "label_selector={'pool': 'blue'}")
        ray.driver.run("start('for blue', label_selector={'pool': 'blue'})")

        async def is_queued(client, _):
            return any(load.queued for load in (await client.loads()).values())

        until(lambda: ray.read(is_queued), "the request to wait")
        until_dump(ray, lambda dump: dump.leases, "the actor's lease")
        assert advice(ray, **AT_ONCE) == []

        ray.driver.run("start('for red', label_selector={'pool': 'red'})")
        [finding] = until(lambda: advice(ray, **AT_ONCE), "the advice")
        assert (finding["kind"], [x["name"] for x in finding["blocks"]]) == (
            "forgotten-actor",
            ["for red"],
        )

        ray.driver.run("call = ray.get_actor('model').nap.remote()")
        until(lambda: ray.read(is_in_a_call), "the call to start")
        assert advice(ray, **AT_ONCE) == []


@pytest.mark.long
def test_advice_on_arguments_that_the_head_pins_says_that_every_job_could_be_lost(ray):
    def until_the_heads_dump(wanted, what):
        async def is_so(client, _):
            return wanted(await client.dump(next(x for x in await client.nodes() if x.is_head)))

        until(lambda: ray.read(is_so), what)

    ray.driver.run(
        f"{PRELUDE}\n"
        "on_the_head = {'num_cpus': 0, 'resources': {'node:__internal_head__': 0.01}}\n"
        "@ray.remote(max_retries=0, **on_the_head)\n"
        "def hold(argument): time.sleep(3600)\n"
        "@ray.remote(**on_the_head)\n"
        "class Owner:\n"
        "    def submit(self):\n"
        "        self.task = hold.remote(ray.put(bytes(30_000_000)))\n"
        "        return os.getpid()\n"
        "owners = [Owner.remote() for _ in range(2)]\n"
        "pids = ray.get([each.submit.remote() for each in owners])"
    )
    until_the_heads_dump(lambda dump: len(dump.leases) == 4, "both tasks")
    ray.driver.run("waits = hold.remote(ray.put(bytes(15_000_000)))")
    until_the_heads_dump(lambda dump: dump.waiting_for_memory, "the third to wait")
    ray.driver.run("for pid in pids: os.kill(pid, 9)")
    until_the_heads_dump(lambda dump: not dump.leases, "the leases to end")
    [finding] = advice(ray)
    assert finding["kind"] == "pinned-arguments"
    assert finding["reason"].endswith("every job of the cluster.")


@pytest.mark.long
def test_a_record_of_more_tasks_than_one_read_takes_has_the_latest_and_the_failed_ones(ray):
    async def with_the_last_call(client, _):
        record = await client.task_record()
        return record if record.tasks and record.tasks[0].changed >= before_the_last else None

    group_id, before_the_last = ray.driver.run(
        f"{PRELUDE}\n"
        "group = ray.util.placement_group([{'GPU': 1}])\n"
        "ray.wait([nap.options(num_gpus=1, scheduling_strategy=Inside(group)).remote('fails')])\n"
        "busy = Sleeper.remote()\n"
        f"for _ in range({MOST_RECORDED_TASKS // 500 + 2}):\n"
        "    ray.get([busy.nap.remote(0) for _ in range(500)])\n"
        "now = time.time()\n"
        "ray.get(busy.nap.remote(0))\n"
        "group.id.hex(), now"
    )

    def check():
        record = until(lambda: ray.read(with_the_last_call), "the last call to be recorded")
        [failed] = [task for task in record.tasks if task.group_id == group_id]
        assert failed.changed < record.reaches_back_to < before_the_last

    eventually(check)
