"""Tests of when the scanner checks a node, and of how many calls it makes to the cluster."""

import asyncio
from dataclasses import replace

import pytest

from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.reads.lanes import Lanes
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from tests.support.model import GPU

pytestmark = pytest.mark.looptime


async def calls_in(world, seconds):
    world.calls.clear()
    await world.run(seconds)
    return world.calls


async def test_a_quiet_cluster_is_scanned_once_a_minute_and_no_worker_is_called(world, node):
    world.healthy_actor(node)
    await world.run(30)
    calls = await calls_in(world, 600)
    assert calls.count("live_actors") == calls.count(f"dump {node.node.id}") == 10
    assert "get_stats" not in calls


async def test_every_dump_of_an_exposed_node_is_fetched_once(world, node):
    node.stale_requests.append(GPU)
    status = await world.run(5)
    assert [each.node for each in status.nodes if each.exposed] == [node.node]
    calls = await calls_in(world, 600)
    sweeps = calls.count("live_actors")
    assert sweeps == 10
    assert 60 <= calls.count(f"dump {node.node.id}") <= 60 + sweeps


async def test_a_stale_request_that_is_granted_hours_later_is_still_reaped_within_seconds(
    world, node
):
    holder = world.healthy_actor(node)
    node.stale_requests.append(GPU)
    await world.run(4 * 3600 + 1)
    world.end(holder)
    granted = clock.now()
    await world.run(30)
    assert world.kills[0][1] - granted < 25


async def test_a_grace_period_that_ends_during_slow_advice_does_not_wait_for_another_dump(
    world, node
):
    node.stale_requests += [GPU, GPU]
    await world.run(35)
    world.grant(node, node.stale_requests)
    advice = next(kind for kind in world.kinds if kind.is_advice)
    advice.subjects = lambda _: asyncio.sleep(0.8, [])
    await world.run(30)
    assert 40 < world.seconds_to_kill() < 42


async def test_an_old_leak_in_audit_costs_no_extra_reads_of_the_actors(world, node):
    world.policy = Policy()
    world.orphan(node)
    await world.run(200)
    assert (await calls_in(world, 600)).count("live_actors") == 10


async def test_an_actor_that_ended_since_the_dump_is_no_suspect(world, node):
    process = world.zombie(node)
    world.before[f"dump {node.node.id}"].append(lambda: world.end(process))
    await world.run(100)
    assert world.events == []


async def test_nodes_share_their_reads_of_the_gcs(world):
    for _ in range(50):
        world.orphan(world.add_node())
    assert (await calls_in(world, 5)).count("live_actors") <= 3


async def test_hanging_nodes_do_not_delay_the_reap_on_another_node(world):
    for _ in range(200):
        world.add_node().fault = "hang"
    world.orphan(world.add_node())
    await world.run(30)
    assert world.seconds_to_kill() < 15


async def test_64_nodes_are_read_at_once_in_the_order_of_the_node_table(world):
    for _ in range(200):
        world.add_node()
    # The head hangs too, because a node that answers would pass its turn to the next node.
    for raylet in world.raylets.values():
        raylet.fault = "hang"
    fetches = [call for call in await calls_in(world, 0.2) if call.startswith("dump")]
    assert fetches == [f"dump {node_id}" for node_id in world.raylets][:64]


@pytest.mark.parametrize("differs", ["pid", "cluster_id"])
async def test_each_restart_of_the_gcs_is_seen_within_five_seconds(world, node, differs):
    await world.run(100)
    for restarts in (1, 2):
        world.restart_gcs(**{differs: f"new{restarts}"})
        assert (await world.run(5)).tally.gcs_restarts == restarts
    assert (await world.run(100)).tally.gcs_restarts == 2


@pytest.mark.parametrize(
    "meanwhile",
    [
        pytest.param(lambda world: None, id="one connection"),
        pytest.param(lambda world: world.scanner.prompt(reconnect=True), id="a late pod status"),
        pytest.param(lambda world: world.break_connection(), id="a broken connection"),
    ],
)
async def test_a_head_that_registers_after_its_gcs_is_the_same_restart(world, node, meanwhile):
    await world.run(100)
    world.restart_gcs(pid="2")
    await world.run(5)
    meanwhile(world)
    await world.run(5)
    world.replace_head()
    assert (await world.run(100)).tally.gcs_restarts == 1
    world.fail_over()
    assert (await world.run(5)).tally.gcs_restarts == 2


@pytest.mark.parametrize("first_pid", ["1", "2"])
async def test_a_new_head_whose_gcs_has_the_same_pid_is_a_restart(world, node, first_pid):
    await world.run(100)
    world.gcs = replace(world.gcs, pid=first_pid)
    for restarts in (1, 2):
        world.fail_over()
        assert (await world.run(5)).tally.gcs_restarts == restarts


@pytest.mark.parametrize("restarts", [0, 1])
async def test_connecting_before_the_head_has_registered_counts_no_extra_restart(world, restarts):
    head = world.raylets.pop(world.head.node.id)
    await world.run(5)
    if restarts:
        world.restart_gcs(pid="2")
        await world.run(5)
    world.raylets[head.node.id] = head
    assert (await world.run(15)).complete
    world.fail_over()
    assert (await world.run(5)).tally.gcs_restarts == restarts + 1


async def test_a_broken_connection_is_no_restart(world, node):
    await world.run(100)
    world.gcs_is_up = False
    world.break_connection()
    status = await world.run(100)
    assert not status.complete
    assert not any(each.inspected for each in status.nodes)
    world.gcs_is_up = True
    status = await world.run(5)
    assert (status.complete, status.tally.gcs_restarts) == (True, 0)
    assert len(world.heard(events.NotInspected)) == 1


async def test_the_findings_of_a_node_are_cleared_when_the_node_is_gone(world, node):
    world.policy = Policy()
    world.orphan(node)
    await world.run(30)
    del world.raylets[node.node.id]
    world.scanner.prompt()
    status = await world.run(3)
    assert (status.findings, status.leaked, len(status.nodes)) == ([], {}, 1)
    assert len(world.heard(events.FindingCleared)) == 1


class TestScan:
    async def test_scan_checks_a_clean_cluster_once_and_does_not_wait(self, world, node):
        world.healthy_actor(node)
        await world.start(once=True)
        assert clock.now() - world.began < 1
        assert world.scanner.status().complete

    async def test_scan_continues_until_no_stale_request_is_left(self, world, node):
        world.orphan(node)
        node.stale_requests = [GPU, GPU]
        await world.start(once=True)
        assert world.outcomes == [(Outcome.REAPED, None)] * 3
        assert world.reclaimed_gpus == 1

    async def test_scan_waits_for_the_reap_budget(self, world, node):
        world.orphan(node)
        world.orphan(node)
        await world.start(once=True, reaps_per_minute=1)
        assert world.reclaimed_gpus == 2

    async def test_scan_does_not_wait_for_suspects_that_came_later(self, world, node):
        world.policy = Policy()
        world.orphan(node)
        world.before["get_stats"].append(lambda: world.zombie(node))
        await world.start(once=True)
        assert world.outcomes == [(Outcome.WOULD_REAP, None), (Outcome.SUSPECT, None)]


async def test_a_stored_error_keeps_no_traceback_in_memory(world, node):
    node.fault = "hang"
    [kept] = [each.error for each in (await world.run(30)).nodes if each.error]
    world.gcs_is_up = False
    world.break_connection()
    assert kept.__traceback__ is (await world.run(30)).error.__traceback__ is None


async def test_a_head_that_registers_after_its_gcs_answers_still_triggers_a_check(world):
    node = world.add_node(started=1500)
    await world.run(5)
    node.stale_requests.append(GPU)
    world.break_connection()
    await world.run(8)
    world.add_node(is_head=True, started=2000)
    world.orphan(node)
    await world.run(100)
    assert world.seconds_to_kill() < 13 + 30


async def test_no_more_nodes_are_read_at_once_when_every_node_is_equally_slow():
    """This happens when all the reads wait for the reaper's own CPU."""
    lanes, cpu, reading = Lanes(0.25), asyncio.Lock(), []

    async def read():
        async with lanes.take():
            reading.append(reading[-1] + 1 if reading else 1)
            async with cpu:
                await asyncio.sleep(0.01)
            reading.append(reading[-1] - 1)

    await asyncio.gather(*(read() for _ in range(2000)))
    assert max(reading) == 64
