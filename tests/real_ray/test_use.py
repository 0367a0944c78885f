"""Tests of real use on real Ray, whose agent reads stand-in cards."""

import asyncio
import contextlib
import json

import pytest

from lease_reaper.model.errors import ReadError
from tests.real_ray.test_gpus import PRELUDE, gpus
from tests.support.local_ray import old_ray_cluster, ray_cluster
from tests.support.mounted_cluster import MountedCluster
from tests.support.recipes import until_dump
from tests.support.stand_in_cards import StandInCards, card, sliced_card
from tests.support.waiting import eventually

GPUS = 8
# A pid of the host, which no process in a pod has.
HOST_PID = 4_000_000
WORK = f"""{PRELUDE}
import threading

def call_often(actor):
    while True:
        ray.get(actor.pid.remote())
        time.sleep(0.2)

group = ray.util.placement_group([{{'GPU': 1, 'CPU': 0.5}}] * 2, name='trainer')
assert group.wait(60)
start('rank-0', num_gpus=0, num_cpus=0.5, scheduling_strategy=Inside(group))
for name in ('busy', 'idle', 'called'):
    start(name)
start('half-1', num_gpus=0.5)
start('half-2', num_gpus=0.5)
task = nap.options(num_gpus=1).remote()
threading.Thread(target=call_often, args=[actors['called']], daemon=True).start()
"""


def cluster_of(version, node):
    return old_ray_cluster(version, node, kind=MountedCluster) if version else ray_cluster(node)


@contextlib.contextmanager
def cluster_at_work(version, folder):
    cards = StandInCards(folder, GPUS)
    node = {"cpus": 8, "gpus": GPUS, "env": cards.env}
    with cluster_of(version, node) as ray:
        ray.driver.run(WORK)
        for name in ("rank-0", "busy", "idle", "called", "half-1", "half-2"):
            ray.until_started(name)
        until_dump(ray, lambda dump: len(dump.leases) == 7, "all the leases")
        yield ray, cards


def sampled(ray):
    [node] = json.loads(gpus(ray, "--sample", "2", "--output", "json"))["nodes"]
    return node


def holders_of(node):
    return {"nap" if x["type"] == "task" else x["name"]: x for x in node["holders"]}


def states(node):
    return {name: each["use"]["state"] for name, each in holders_of(node).items()}


@pytest.mark.parametrize("version", [None, pytest.param("2.40.0", marks=pytest.mark.long)])
def test_each_holder_gets_the_use_of_its_own_cards(version, tmp_path):
    with cluster_at_work(version, tmp_path) as (ray, cards):
        [node] = json.loads(gpus(ray, "--output", "json"))["nodes"]
        assert set(states(node).values()) == {"unknown"}, "nothing was measured"
        slots = {name: each["devices"] for name, each in holders_of(node).items()}
        [free] = set(range(GPUS)).difference(*slots.values())
        percents = {slots["busy"][0]: 77, slots["trainer"][1]: 90, free: 50}
        readings = [card(percents.get(x, 0), 30_000, HOST_PID + x) for x in range(GPUS)]
        cards.show(*readings)

        def check():
            node = sampled(ray)
            assert states(node) == {
                **dict.fromkeys(["busy", "trainer"], "busy"),
                **dict.fromkeys(["idle", "half-1", "half-2", "nap"], "idle"),
                "called": "unknown",
            }
            use = {name: each["use"] for name, each in holders_of(node).items()}
            assert (use["busy"]["utilization"], use["busy"]["memory_mib"]) == (77, 30_000)
            assert (use["trainer"]["utilization"], use["trainer"]["memory_mib"]) == (45, 60_000)
            assert use["idle"]["idle_seconds"] >= 2
            assert "has had calls" in use["called"]["reason"]
            assert (node["busy_without_a_holder"], node["gpu_model"]) == ([free], "H100")

        # On a busy machine the samples can have a gap, which rightly makes a use unknown.
        eventually(check)


@pytest.mark.long
@pytest.mark.parametrize("version", [None, "2.40.0"])
def test_readings_that_cannot_be_trusted_make_nobody_idle(version, tmp_path):
    with cluster_at_work(version, tmp_path) as (ray, cards):
        idle = holders_of(sampled(ray))["idle"]
        elsewhere = [card(0, 30_000)] * GPUS
        elsewhere[idle["devices"][0] - 1] = card(80, 30_000, idle["pid"])
        cases = {
            "no utilization": [card(-1)] * GPUS,
            "9 cards": [card()] * (GPUS + 1),
            "MIG": [card()] * (GPUS - 1) + [sliced_card(1)],
            "another card": elsewhere,
        }
        for words, readings in cases.items():
            cards.show(*readings)
            holders = holders_of(sampled(ray))
            # An old Ray lists a sliced card whole, so only that card's holder is unknown.
            if words == "MIG" and version:
                continue
            assert {each["use"]["state"] for each in holders.values()} == {"unknown"}
            assert words in holders["idle"]["use"]["reason"]

        cards.break_driver()
        assert "cannot read the GPUs" in holders_of(sampled(ray))["idle"]["use"]["reason"]


@pytest.mark.long
@pytest.mark.parametrize("version", [None, "2.40.0"])
def test_a_subscription_outlives_a_failover_and_leaves_nothing_behind(version, tmp_path):
    cards = StandInCards(tmp_path, 1)

    async def until_it_reads(percent, subscription, node):
        cards.show(card(percent))
        async with asyncio.timeout(180):
            while True:
                # The first calls to the new GCS fail, until gRPC has connected again.
                with contextlib.suppress(ReadError):
                    samples = await subscription.next([node.id])
                    assert {each.node_id for each in samples} <= {node.id}, "not the head's"
                    if any(x.utilization == percent for each in samples for x in each.cards):
                        return True
                await asyncio.sleep(0.2)

    async def follow(client, node):
        async with client.samples() as subscription:
            await until_it_reads(10, subscription, node)
            await asyncio.to_thread(ray.cluster.fail_over)
            await until_it_reads(20, subscription, node)

        async with client.samples() as another:
            await until_it_reads(30, another, node)
        # Whatever the GCS still had for the first subscriber, it has queued nothing since.
        with contextlib.suppress(TimeoutError):
            left = await asyncio.wait_for(subscription._poll(), 3)
            assert 30 not in [x.utilization for each in left for x in each.cards]
        return True

    with cluster_of(version, {"env": cards.env}) as ray:
        assert ray.read(follow)
