"""Tests on real Ray of `gpus`, and of the advice on which work blocks other work."""

import json
from collections import Counter

import pytest

from lease_reaper.demo.driver import Driver
from lease_reaper.model.resources import shape
from tests.real_ray.test_advice import ODD_NAME, advice, seen_by_the_gcs, until_a_group_waits
from tests.support import product
from tests.support.local_ray import ray_cluster
from tests.support.recipes import until_dump
from tests.support.waiting import until

PRELUDE = """
import time
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside

@ray.remote(num_cpus=0)
def nap():
    time.sleep(3600)
"""


def until_task_events(ray, running=(), waiting=()):
    """Wait for Ray's task events, which give names and ages. They come up to a second late."""

    async def have_come(client, _):
        wanted = {"RUNNING": running, "PENDING_NODE_ASSIGNMENT": waiting}
        listed = {state: Counter(x.name for x in await client.tasks(state)) for state in wanted}
        return all(Counter(names) <= listed[state] for state, names in wanted.items())

    until(lambda: ray.read(have_come), f"the task events of {running} and {waiting}")


async def has_a_finished_job(client, _):
    return any(job.finished for job in (await client.jobs("user")).values())


def gpus(ray, *flags):
    done = product.run("gpus", "--address", ray.cluster.address, *flags, env=ray.cluster.env)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def account(ray, resource="GPU"):
    """Return the node and the waiting work from `gpus`, and check that the sums match Ray's own."""
    result = json.loads(gpus(ray, "--output", "json", "--resource", resource))
    [node] = result["nodes"]
    held = sum(each["amount"] for each in node["holders"])
    assert (result["complete"], node["unaccounted"]) == (True, 0)
    assert node["free"] == round(node["total"] - held, 4)
    ray.driver.until(f"free({resource!r}) == {node['free']}", "Ray to have as much free")
    return node, result["waiting"]


def brief(holders):
    return sorted((each["type"], each["name"], each["amount"]) for each in holders)


def test_gpus_explains_every_gpu_of_a_full_node_and_advice_names_each_holders_job():
    with ray_cluster({"cpus": 8, "gpus": 8}, env={"RAY_CLOUD_INSTANCE_ID": "gpu-pod"}) as ray:
        notebook = Driver.on(ray.cluster, ray.node)
        for name, count in (("notebook", 2), (ODD_NAME, 1)):
            notebook.run(f"start({name!r}, num_gpus={count}, lifetime='detached')")
            notebook.until(f"pid_of({name!r})", "the detached actor")
        ray.driver.run(
            f"{PRELUDE}\n"
            "busy = ray.util.placement_group([{'GPU': 1, 'CPU': 1}] * 3, name='busy')\n"
            "idle = ray.util.placement_group([{'GPU': 2}], name='idle')\n"
            "assert busy.wait(60) and idle.wait(60)\n"
            "task = nap.options(num_gpus=0.5, scheduling_strategy=Inside(busy)).remote()"
        )
        ray.occupy("tenant", "scheduling_strategy=Inside(busy)")
        ray.queue("urgent", options="num_gpus=3")
        until_dump(ray, lambda dump: len(dump.leases) == 4, "all the leases")
        seen_by_the_gcs(ray, lambda load: shape({"GPU": 3, "CPU": 1}) in load.queued)
        until_task_events(ray, running=["nap"], waiting=["urgent:Model.__init__"])
        assert advice(ray) == [], "a cluster that is merely full"

        notebook.run("ray.shutdown()")
        until(lambda: ray.read(has_a_finished_job), "the notebook's job to end")
        node, [urgent] = account(ray)
        holders = {each["name"]: each for each in node["holders"]}
        assert brief(node["holders"]) == [
            *(("actor", ODD_NAME, 1), ("actor", "notebook", 2)),
            *(("placement-group", "busy", 3), ("placement-group", "idle", 2)),
        ]
        assert sorted(x for each in holders.values() for x in each["devices"]) == list(range(8))
        assert brief(holders["busy"]["inside"]) == [("actor", "tenant", 1), ("task", "nap", 0.5)]
        assert [holders[x]["job_finished"] for x in ("notebook", "busy")] == [True, False]
        assert all(
            each["since"] for each in [*holders.values(), *holders["busy"]["inside"], urgent]
        )
        assert (node["pod"], urgent["name"]) == ("gpu-pod", "urgent")
        assert (urgent["cause"], "gpu-pod, which has 0 of 8 GPU free" in urgent["reason"]) == (
            "full",
            True,
        )
        table = gpus(ray)
        assert "gpu-pod  [AAAGGGGG]  8 of 8 in use" in table
        assert (max(map(len, table.splitlines())) <= 80, "\x1b" in table) == (True, False)
        account(ray, "CPU")

        findings = advice(ray, idle_placement_group_seconds=0.01, forgotten_actor_seconds=0.01)
        kinds = sorted((x["kind"], x["pod"], len(x["blocks"])) for x in findings)
        assert kinds == [("forgotten-actor", "gpu-pod", 1)] * 2 + [
            ("idle-placement-group", "gpu-pod", 0)
        ]
        for finding in findings:
            assert f"job {holders[finding['evidence']['name']]['job_id']}" in finding["reason"]


@pytest.mark.long
def test_gpus_and_advice_explain_fractions_unschedulable_requests_and_a_stale_request():
    with ray_cluster({"cpus": 4, "gpus": 2}) as ray:
        ray.driver.run(f"{PRELUDE}\ntask = nap.options(num_gpus=0.6).remote()")
        ray.occupy("A", "num_gpus=0.6")
        until_dump(ray, lambda dump: len(dump.leases) == 2, "both leases")
        until_task_events(ray, running=["nap"])
        node, _ = account(ray)
        assert brief(node["holders"]) == [("actor", "A", 0.6), ("task", "nap", 0.6)]

        ray.queue("half", options="num_gpus=0.5")
        ray.driver.run(
            "wide = nap.options(num_gpus=4).remote()\n"
            "group = ray.util.placement_group([{'GPU': 0.1, 'CPU': 64}], name='huge')\n"
            "whole = nap.options(num_gpus=1, name='whole').remote()"
        )
        until_a_group_waits(ray)
        seen_by_the_gcs(ray, lambda load: len(load.queued) == 3)
        until_task_events(ray, waiting=["nap", "whole"])
        findings = {each["blocks"][0]["name"]: each for each in advice(ray)}
        assert {name: (x["kind"], x["evidence"]["cause"]) for name, x in findings.items()} == {
            "half": ("unschedulable-request", "devices-shared"),
            "nap": ("unschedulable-request", "too-large"),
            "huge": ("unschedulable-request", "too-large"),
        }

        async def add_a_node(client, _):
            state = {"autoscaler_state_version": 1, "pending_instance_requests": [{"count": 1}]}
            name = "autoscaler.AutoscalerStateService/ReportAutoscalingState"
            return await client.gcs_rpc.call(name, lambda _: True, autoscaling_state=state)

        assert ray.read(add_a_node)
        assert advice(ray) == [], "the autoscaler is at it"

        # A task's request outlives a failover too, and is not stale.
        ray.driver.run("ray.cancel(wide)\nray.util.remove_placement_group(group)")
        until(lambda: ray.queued() == 2, "the request to be dropped")
        ray.cluster.fail_over()
        ray.until_readable()
        ray.driver.until("any(not node['Alive'] for node in ray.nodes())", "the old head to go")
        until(lambda: ray.queued() == 3, "the new GCS to repeat its request")
        seen_by_the_gcs(ray, lambda load: sum(load.queued.values()) == 3)
        until_dump(ray, lambda dump: dump.gcs_restarts, "the raylet to hear of the GCS")
        [stale] = [each for each in advice(ray) if each["kind"] == "stale-request"]
        assert (stale["resources"], bool(stale["failover"])) == ({"GPU": 0.5, "CPU": 1}, True)
        assert sorted(each["name"] for each in account(ray)[1]) == ["half", "whole"]

        ray.give_up("half")
        ray.driver.run("ray.cancel(whole)")
        until(lambda: ray.queued() == 1, "the request to be dropped")
        orphan = ray.release("A")
        ray.queue("urgent")
        seen_by_the_gcs(ray, lambda load: shape({"GPU": 1, "CPU": 1}) in load.queued)
        node, [urgent] = account(ray)
        [leak] = [each for each in node["holders"] if each["type"] == "leak"]
        assert (leak["pid"], leak["amount"], len(leak["devices"])) == (orphan, 0.5, 1)
        assert urgent["reason"] == "a leak holds what it needs"


@pytest.mark.long
def test_arguments_that_ended_leases_still_pin_get_advice(ray):
    ray.driver.run(
        f"{PRELUDE}\n"
        "@ray.remote(num_cpus=0.1, max_retries=0)\n"
        "def hold(argument): time.sleep(3600)\n"
        "@ray.remote(num_cpus=0.1)\n"
        "class Owner:\n"
        "    def submit(self):\n"
        "        self.task = hold.remote(ray.put(bytes(30_000_000)))\n"
        "        return os.getpid()\n"
        "owners = [Owner.remote() for _ in range(2)]\n"
        "pids = ray.get([each.submit.remote() for each in owners])"
    )
    until_dump(ray, lambda dump: len(dump.leases) == 4, "both tasks")
    ray.driver.run("waits = hold.options(num_gpus=1).remote(ray.put(bytes(15_000_000)))")
    until_dump(ray, lambda dump: dump.waiting_for_memory, "the third to wait")
    seen_by_the_gcs(ray, lambda load: load.queued)
    until_task_events(ray, waiting=["hold"])
    assert advice(ray) == [], "the tasks that pin them are alive"

    ray.driver.run("for pid in pids: os.kill(pid, 9)")
    until_dump(ray, lambda dump: not dump.leases, "the leases to end")
    [finding] = advice(ray)
    assert (finding["kind"], finding["blocks"][0]["name"]) == ("pinned-arguments", "hold")
    assert "Replacing the node ends every actor and task" in finding["reason"]
