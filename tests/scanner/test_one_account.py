"""Tests that a lost GPU never reads as clean, and that every output names the same holder.

The outputs are `gpus`, the metrics and the findings.
"""

import asyncio
import random
from dataclasses import replace

import pytest

from lease_reaper.model.dump import Grant
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Policy
from lease_reaper.model.tuning import Tuning
from lease_reaper.model.waiting import Type
from lease_reaper.reads.session import Session
from lease_reaper.scanner import events
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.views.documents import total
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

QUARTER = {"GPU": 0.25, "CPU": 1}


def fill_the_dumps_list(world, node):
    """Make every later worker unlisted. Returns an actor that can own tasks."""
    node.cap = 1
    return world.owner(node)


async def bursts_of_small_tasks(world, node, owner, seconds, seed):
    """Yields the scanner's status each second, while tasks start and end on new workers."""
    chance, running = random.Random(seed), []
    for _ in range(seconds):
        for _ in range(min(len(running), chance.choice([0, 2, 12]))):
            world.end(running.pop(0))
        for _ in range(min(12 - len(running), chance.choice([0, 3, 12]))):
            running.append(world.task(node, owner, QUARTER))
        node.starting = [Grant("train", QUARTER)] * chance.choice([0, 1, 2])
        yield await world.run(chance.uniform(0.5, 1.5))


def answer_late(world):
    """Make the workers answer some seconds after each dump, when other tasks are running."""
    world.before["node_stats"] += [lambda: asyncio.sleep(3)] * 1000


@pytest.mark.parametrize("seed", range(4))
async def test_a_stale_lease_that_was_listed_stays_a_finding_through_bursts(world, node, seed):
    world.policy, owner = Policy(), world.owner(node)
    orphan = world.orphan(node)
    world.idle_worker(node)
    await world.run(30)
    node.cap = 1
    answer_late(world)
    async for status in bursts_of_small_tasks(world, node, owner, 300, seed):
        assert [each.subject for each in status.findings] == [orphan.id]


@pytest.mark.parametrize("seed", range(4))
async def test_a_stale_lease_that_was_never_listed_is_found_among_bursts(world, node, seed):
    world.policy, owner = Policy(), fill_the_dumps_list(world, node)
    world.idle_worker(node)
    answer_late(world)
    await world.run(30)
    world.orphan(node)
    statuses = [x async for x in bursts_of_small_tasks(world, node, owner, 400, seed)]
    # Tasks that begin and end between two dumps can add to the amount for one dump.
    assert min(total(status.leaked).get("GPU", 0) for status in statuses[200:]) == 1


@pytest.mark.parametrize("seed", range(4))
async def test_bursts_of_tasks_alone_are_no_leak(world, node, seed):
    owner = fill_the_dumps_list(world, node)
    world.idle_worker(node)
    answer_late(world)
    async for status in bursts_of_small_tasks(world, node, owner, 400, seed):
        assert not status.leaked


async def test_a_gpu_that_passes_to_a_stale_request_whose_worker_never_starts_is_not_reclaimed(
    world, node
):
    world.orphan(node)
    world.before["kill"].append(lambda: node.starting.append(Grant("Model.__init__", GPU)))
    status = await world.run(200)
    assert (len(world.kills), world.reclaimed_gpus, total(status.leaked)["GPU"]) == (1, 0, 1)


@pytest.mark.parametrize("seconds_ahead", [360, -3600])
async def test_a_dead_owners_task_is_cured_whatever_its_nodes_clock_says(
    world, node, seconds_ahead
):
    task = world.task(node, world.owner(node))
    world.die_unheard(task.owner)
    world._ended[task.owner.id] += seconds_ahead
    await world.run(200)
    assert (task.alive, world.reclaimed_gpus) == (False, 1)


def task_of_a_dead_owner(world, node):
    world.die_unheard(world.task(node, world.owner(node)).owner)
    return "orphaned-task"


def dead_actor_that_is_shutting_down(world, node):
    world.zombie(node)
    return "zombie-actor"


def stale_lease_past_the_cap(world, node):
    fill_the_dumps_list(world, node)
    world.orphan(node)
    return "stale-lease"


@pytest.mark.parametrize(
    "arrange", [task_of_a_dead_owner, dead_actor_that_is_shutting_down, stale_lease_past_the_cap]
)
async def test_gpus_the_metrics_and_the_findings_name_the_same_holder(world, node, arrange):
    world.policy = Policy()
    world.head.node = replace(world.head.node, resources={})
    kind = arrange(world, node)
    status = await world.run(25)
    async with world.connect() as ray:
        [account] = (await AllocationReader(Session(ray, Tuning()), "GPU", 10).read()).nodes

    assert [each.kind.name for each in status.findings] == [kind]
    assert [(x.type, x.kind, x.amount) for x in account.holders] == [(Type.LEAK, kind, 1)]
    assert {x: n for (x, name), n in status.amounts.items() if name == "GPU"} == {Type.LEAK: 1}


def dead_actor_with_a_forked_child(world, node):
    actor = world.healthy_actor(node)
    actor.exists = actor.answers = False
    return actor


async def test_an_actor_that_nobody_can_reach_is_reported_and_never_killed(world, node):
    actor = dead_actor_with_a_forked_child(world, node)
    [finding] = (await world.run(1000)).findings
    assert (finding.subject, finding.hold, world.kills) == (actor.id, Hold.NEEDS_SIDECAR, [])
    node.cap = 0
    assert actor.id in [each.subject for each in (await world.run(100)).findings]
    world.end(actor)
    assert (await world.run(20)).findings == []


@pytest.mark.parametrize("has_a_frozen_neighbour", [False, True])
async def test_an_actor_that_someone_can_reach_is_healthy(world, node, has_a_frozen_neighbour):
    world.healthy_actor(node).firewalled = not has_a_frozen_neighbour
    world.owner(node).answers = not has_a_frozen_neighbour
    status = await world.run(1000)
    assert (status.complete, world.events) == (True, [])


async def test_a_node_with_gpu_actors_that_hang_is_neither_clean_nor_leaking(world, node):
    world.healthy_actor(node).answers = False
    status = await world.run(1000)
    assert (status.complete, status.findings) == (False, [])


async def test_gpus_names_an_actor_that_nobody_can_reach_as_a_leak(world, node):
    world.head.node = replace(world.head.node, resources={})
    actor_id = dead_actor_with_a_forked_child(world, node).says.actor_id
    world.actors[actor_id] = replace(world.actors[actor_id], resources=GPU)
    node.write_dump()
    async with world.connect() as ray:
        [account] = (await AllocationReader(Session(ray, Tuning()), "GPU", 10).read()).nodes
    assert [(x.type, x.kind) for x in account.holders] == [(Type.LEAK, "unreachable-actor")]


@pytest.mark.parametrize(("wants", "lost"), [(GPU, 3), ({"CPU": 1}, 4)])
async def test_a_waiting_actor_explains_one_starting_worker_of_its_own_shape(
    world, node, wants, lost
):
    node.starting += [Grant("Model.__init__", GPU)] * 4
    world.waiting_actor(node, wants)
    assert total((await world.run(300)).leaked)["GPU"] == lost


@pytest.mark.parametrize("raylet_has_given_up", [False, True])
async def test_a_silent_actor_does_not_keep_the_short_grace_period_in_force(
    world, node, raylet_has_given_up
):
    actor = world.healthy_actor(node)
    actor.answers, actor.given_up_on = False, raylet_has_given_up
    await world.run(600)
    world.orphan(node)
    await world.run(300)
    assert world.seconds_to_kill() > 600 + 120


async def test_on_an_old_ray_no_call_makes_the_raylet_give_up_on_a_frozen_orphan(world, node):
    world.is_old = True
    world.healthy_actor(node)
    world.orphan(node).answers = False
    await world.run(100)
    assert "node_stats" not in world.calls


async def test_notices_that_end_no_lease_do_not_open_the_breaker(world, node):
    world.die_unheard(world.owner(node))
    owner = world.owner(node)
    for _ in range(4):
        world.task(node, owner, runs=False)
        status = await world.run(200)
    assert (len(world.notices), status.breaker_open) == (4, False)


async def test_an_actor_that_starts_just_after_a_dump_does_not_clear_a_lease_that_was_listed(
    world, node
):
    """The actor has the same resources as the leak, and takes the worker that was counted idle."""
    world.policy, orphan, idle = Policy(), world.orphan(node), world.idle_worker(node)
    await world.run(35)
    node.cap = 0
    await world.run(30)

    def start_an_actor():
        idle.pooled = False
        world.start_actor_on(idle)

    world.before["node_stats"].append(start_an_actor)
    status = await world.run(100)
    assert [each.subject for each in status.findings] == [orphan.id]
    assert world.heard(events.FindingCleared) == []
