"""Tests on real Ray of the advice on why a GPU is idle when the cause is not a leak."""

import pytest

from tests.support import product
from tests.support.local_ray import alive
from tests.support.product import outcomes, scan
from tests.support.recipes import until_dump
from tests.support.waiting import until

ODD_NAME = "=a\"b'$(id)\n\x1b[31m[bold]|<i>"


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
