"""Tests of the rules by which a holder is busy or idle, on the model and a virtual clock."""

import asyncio
from dataclasses import replace

import pytest

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.use import Card, UseState
from lease_reaper.model.waiting import Type
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.sampler import Sampler, sample
from tests.support.samples import cards

pytestmark = pytest.mark.looptime

BUSY, IDLE, UNKNOWN = UseState.BUSY, UseState.IDLE, UseState.UNKNOWN
WINDOW, BETWEEN_ACCOUNTS = 300, 30
# Long enough for a holder that does nothing to be idle.
LONG = WINDOW + 2 * BETWEEN_ACCOUNTS


class Stage:
    """Nodes of two cards each, with a sampler that gets their account every half minute."""

    def __init__(self, world):
        self.world, self.sampler, self.holders = world, Sampler(WINDOW), {}
        self.ray = world.connect()
        self.following = asyncio.create_task(self.sampler.follow(self.ray))
        self.errors = {}
        self.node = self.add_node()

    def add_node(self):
        raylet = self.world.add_node()
        self.holders[raylet] = []
        self.show(0, 0, on=raylet)
        return raylet

    def show(self, *percents, on=None, **options):
        self.world.cards[(on or self.node).node.id] = cards(*percents, **options)

    def actor(self, slot, amount=1, **fields):
        process = self.world.healthy_actor(self.node)
        known = {"id": process.says.actor_id, "pid": process.lease.pid, **fields}
        self.holders[self.node].append(Holder(Type.ACTOR, "model", amount, [slot], **known))
        return process

    def group(self, *raylets):
        group_id, inside = self.world.group(raylets[0], {"CPU": 1})
        for raylet in raylets:
            self.holders[raylet].append(Holder(Type.PLACEMENT_GROUP, "group", 1, [0], group_id))
        return inside

    async def account(self):
        nodes = [
            NodeAllocation(x.node, 2, 2 - len(held), 0, list(held), error=self.errors.get(x))
            for x, held in self.holders.items()
        ]
        return Allocation("GPU", nodes)

    async def run(self, seconds, each_round=lambda: None):
        """Let time pass, and return the use of each holder at the end."""
        await self.sampler.measure(self.ray, await self.account())
        for _ in range(seconds // BETWEEN_ACCOUNTS):
            each_round()
            await asyncio.sleep(BETWEEN_ACCOUNTS)
            self.last = await self.sampler.measure(self.ray, await self.account())
        return [holder.use for node in self.last.nodes for holder in node.holders]

    async def states(self, *arguments):
        return [use.state for use in await self.run(*arguments)]


@pytest.fixture
async def stage(world):
    stage = Stage(world)
    yield stage
    await tasks.cancel(stage.following)


def call(process):
    process.become(tasks_run=process.says.tasks_run + 1)


async def test_a_holder_is_idle_only_after_a_whole_window_at_zero(stage):
    stage.actor(0), stage.actor(1)
    stage.show(80, 0)
    assert await stage.states(WINDOW) == [BUSY, UNKNOWN]
    busy, idle = await stage.run(3600)
    assert (busy.state, busy.utilization, busy.memory_mib) == (BUSY, 80, 30_000)
    assert (idle.state, idle.utilization, idle.memory_mib) == (IDLE, 0, 30_000)
    assert 3600 + WINDOW - 2 * BETWEEN_ACCOUNTS <= idle.idle_seconds <= 3600 + WINDOW


async def test_one_reading_above_zero_makes_a_holder_busy_for_a_window(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.show(1, 0)
    await asyncio.sleep(5)
    stage.show(0, 0)
    [use] = await stage.run(WINDOW - BETWEEN_ACCOUNTS)
    assert (use.state, use.utilization) == (BUSY, 0.1)
    [use] = await stage.run(2 * BETWEEN_ACCOUNTS)
    assert (use.state, use.idle_seconds < LONG) == (IDLE, True)


async def test_a_new_holder_inherits_neither_the_idleness_nor_the_work_of_its_card(stage):
    stage.actor(0), stage.actor(1)
    stage.show(0, 90)
    assert await stage.states(LONG) == [IDLE, BUSY]
    stage.holders[stage.node].clear()
    stage.show(0, 0)
    await asyncio.sleep(10)
    stage.actor(0), stage.actor(1, since=clock.now())
    assert await stage.states(60) == [UNKNOWN, UNKNOWN]


async def test_an_actor_that_restarts_on_the_same_card_is_new(stage):
    before = stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.world.end(before)
    stage.world.healthy_actor(stage.node, actor_id=before.says.actor_id)
    assert await stage.states(60) == [UNKNOWN]


async def test_a_gap_in_the_samples_starts_the_window_again(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.world.cards.clear()
    [use] = await stage.run(30)
    assert (use.state, use.utilization) == (UNKNOWN, None)
    assert use.reason == "no recent sample has come from its node"
    stage.show(0, 0)
    assert await stage.states(WINDOW - BETWEEN_ACCOUNTS) == [UNKNOWN]
    assert await stage.states(60) == [IDLE]


async def test_a_quick_reconnection_keeps_the_history(stage):
    stage.actor(0)
    await stage.run(LONG)
    await tasks.cancel(stage.following)
    await asyncio.sleep(8)
    stage.following = asyncio.create_task(stage.sampler.follow(stage.world.connect()))
    assert await stage.states(30) == [IDLE]


async def test_a_cluster_that_outgrows_one_subscription_keeps_its_history(stage):
    stage.actor(0)
    await stage.run(LONG)
    for _ in range(250):
        stage.add_node()
    assert await stage.states(60) == [IDLE]
    assert all(each.is_current(clock.now()) for each in stage.sampler.history.nodes.values())
    stage.world.calls.clear()
    await asyncio.sleep(5)
    assert stage.world.calls.count("samples") == 3


async def test_a_failed_subscription_is_named_and_tried_again(stage):
    def fail():
        raise GcsError(Cause.UNAUTHENTICATED, "No.")

    stage.actor(0)
    stage.world.before["samples"] += [fail] * 5
    [use] = await stage.run(30)
    assert (use.state, use.reason) == (UNKNOWN, "the samples cannot be read (unauthenticated)")
    assert await stage.states(LONG + 90) == [IDLE]


async def test_an_actor_that_gets_calls_is_not_idle_though_its_card_reads_zero(stage):
    served = stage.actor(0)
    stage.actor(1).become(tasks_running=1)
    called, in_a_long_call = await stage.run(2 * LONG, lambda: call(served))
    assert (called.state, called.utilization) == (UNKNOWN, 0)
    assert (in_a_long_call.state, in_a_long_call.is_in_a_call) == (IDLE, True)


async def test_a_holder_whose_calls_cannot_be_read_is_not_idle(stage):
    process = stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    process.answers = False
    assert await stage.states(30) == [UNKNOWN]
    process.answers = True
    assert await stage.states(30) == [IDLE]
    process.exists = False
    assert await stage.states(LONG) == [UNKNOWN]


async def test_raylets_that_hang_do_not_hold_up_the_account(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.world.before["node_stats"] += [asyncio.Event().wait] * 2
    assert await asyncio.wait_for(stage.states(30), 150) == [UNKNOWN]


async def test_a_node_that_was_not_read_in_full_has_no_idle_holder(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.errors[stage.node] = ReadError(Cause.UNREACHABLE, "No dump.")
    [use] = await stage.run(30)
    assert (use.state, use.reason) == (UNKNOWN, "its node was not read in full")


async def test_a_card_whose_memory_changes_is_not_idle(stage):
    stage.actor(0)
    sizes = iter(range(2000, 3000))
    assert await stage.states(LONG, lambda: stage.show(0, 0, memory_mib=next(sizes))) == [UNKNOWN]


async def test_a_raylet_is_not_asked_for_calls_while_its_holders_are_busy(stage):
    stage.actor(0)
    stage.show(50, 0)
    await stage.run(LONG)
    assert "node_stats" not in stage.world.calls


async def test_tasks_get_their_cards_from_their_workers(stage):
    for slot in (1, 0):
        worker = stage.world.task(stage.node, stage.world.owner(stage.world.head))
        worker.become(devices={"GPU": [slot]})
        stage.holders[stage.node].append(Holder(Type.TASK, "train", 1, id=worker.id))
    stage.show(0, 30)
    assert await stage.states(LONG) == [BUSY, IDLE]
    assert [each.devices for each in stage.last.nodes[0].holders] == [[1], [0]]


async def test_fractions_share_their_cards_state(stage):
    stage.actor(0, 0.5), stage.actor(0, 0.5), stage.actor(1, 0.5), stage.actor(1, 0.5)
    stage.show(0, 30)
    assert await stage.states(LONG) == [IDLE, IDLE, BUSY, BUSY]


async def test_a_placement_group_is_one_holder_over_all_its_nodes(stage):
    other = stage.add_node()
    stage.group(stage.node, other)
    stage.show(60, 0, on=other)
    uses = await stage.run(LONG)
    assert [(x.state, x.utilization, x.memory_mib) for x in uses] == [(BUSY, 30, 60_000)] * 2
    stage.show(0, 0, on=other)
    assert await stage.states(LONG) == [IDLE, IDLE]
    del stage.world.cards[other.node.id]
    assert await stage.states(30) == [UNKNOWN, UNKNOWN]


async def test_calls_to_an_actor_without_a_gpu_count_for_its_placement_group(stage):
    replica = stage.world.healthy_actor(stage.node, resources=stage.group(stage.node))
    assert await stage.states(LONG, lambda: call(replica)) == [UNKNOWN]
    assert await stage.states(LONG) == [IDLE]


async def test_short_tasks_between_two_accounts_count_for_their_jobs_placement_group(stage):
    stage.group(stage.node)
    stage.holders[stage.node][0] = replace(stage.holders[stage.node][0], job_id="01")
    worker = stage.world.idle_worker(stage.node, job_id="01")
    assert await stage.states(LONG, lambda: call(worker)) == [UNKNOWN]


async def test_a_placement_group_is_not_idle_while_a_worker_on_its_node_is_silent(stage):
    stage.world.healthy_actor(stage.node, resources=stage.group(stage.node)).exists = False
    assert await stage.states(LONG) == [UNKNOWN]


@pytest.mark.parametrize(
    ("published", "words"),
    [
        ([], "cannot read the GPUs"),
        (cards(None, 0), "no utilization"),
        (cards(0), "has 1 card, and Ray has 2"),
        (cards(0, 0, 0, 0), "has 4 cards"),
        ([Card(0, "H100", 0), Card(1000, "H100", 0)], "not numbered from 0"),
        ([Card(0, "H100", 0), Card(1, "T4", 0)], "several models"),
    ],
)
async def test_readings_that_may_be_of_other_cards_make_the_use_unknown(stage, published, words):
    stage.actor(0)
    stage.world.cards[stage.node.node.id] = published
    [use] = await stage.run(LONG)
    assert (use.state, use.utilization) == (UNKNOWN, None)
    assert words in use.reason


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"starting": True}, "still starting"),
        ({"devices": []}, "which cards"),
        ({"devices": [0, 2]}, "which cards"),
    ],
)
async def test_a_holder_whose_cards_are_not_settled_has_no_known_use(stage, fields, words):
    stage.actor(0)
    stage.holders[stage.node][0] = replace(stage.holders[stage.node][0], **fields)
    [use] = await stage.run(LONG)
    assert use.state is UNKNOWN
    assert words in use.reason


async def test_a_holder_that_moves_to_another_card_is_new(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.holders[stage.node][0] = replace(stage.holders[stage.node][0], devices=[1])
    assert await stage.states(60) == [UNKNOWN]


async def test_readings_that_the_driver_did_not_give_start_the_window_again(stage):
    stage.actor(0)
    assert await stage.states(LONG) == [IDLE]
    stage.show(None, 0)
    await asyncio.sleep(10)
    stage.show(0, 0)
    await asyncio.sleep(10)
    assert await stage.states(60) == [UNKNOWN]


async def test_readings_of_other_cards_do_not_count_for_the_window(stage):
    stage.actor(0)
    stage.world.cards[stage.node.node.id] = [Card(n, "H100", 0, 30_000) for n in (2, 3)]
    await stage.run(LONG)
    stage.show(0, 0)
    assert await stage.states(60) == [UNKNOWN]


async def test_a_placement_group_is_not_idle_while_only_one_of_its_nodes_gets_calls(stage):
    replica = stage.world.healthy_actor(stage.node, resources=stage.group(stage.node))
    other = stage.add_node()
    stage.holders[other] = list(stage.holders[stage.node])
    assert await stage.states(LONG, lambda: call(replica)) == [UNKNOWN, UNKNOWN]


async def test_a_placement_group_is_not_idle_while_one_of_its_cards_has_just_changed(stage):
    stage.group(stage.node, stage.add_node())
    assert await stage.states(LONG) == [IDLE, IDLE]
    stage.show(0, 0, memory_mib=40_000)
    assert await stage.states(60) == [UNKNOWN, UNKNOWN]


async def test_the_work_in_a_placement_group_has_the_groups_use_and_its_calls_count(stage):
    stage.group(stage.node)
    process = stage.world.healthy_actor(stage.node)
    inside = [Holder(Type.ACTOR, "rank-0", 1, [0], process.says.actor_id)]
    stage.holders[stage.node][0] = replace(stage.holders[stage.node][0], inside=inside)
    assert await stage.states(LONG, lambda: call(process)) == [UNKNOWN]
    assert await stage.states(LONG) == [IDLE]
    assert stage.last.nodes[0].holders[0].inside[0].use.state is IDLE


async def test_a_pod_that_renumbers_its_cards_has_no_known_use(stage):
    stage.actor(0), stage.actor(1)
    stage.node.node = replace(stage.node.node, renumbers_gpus=True)
    stage.show(0, 90)
    assert await stage.states(LONG) == [UNKNOWN, UNKNOWN]


async def test_a_holders_pid_on_another_card_shows_that_the_cards_are_renumbered(stage):
    pid = stage.actor(0).lease.pid
    stage.actor(1)
    stage.world.cards[stage.node.node.id] = [Card(0, "H100", 0), Card(1, "H100", 90, 9, (pid,))]
    assert await stage.states(LONG) == [UNKNOWN, UNKNOWN]


async def test_a_holder_with_an_empty_card_is_not_idle_while_a_free_card_works(stage):
    stage.actor(0)
    stage.show(0, 90, memory_mib=500)
    assert await stage.states(LONG) == [UNKNOWN]
    stage.show(0, 90, memory_mib=30_000)
    assert await stage.states(LONG) == [IDLE]


@pytest.mark.parametrize(
    ("percent", "pids", "memory_mib", "state"),
    [
        (90, (7, 8), 500, UNKNOWN),
        (90, (7,), 500, IDLE),
        (0, (7, 8), 500, IDLE),
        (90, (7, 8), 30_000, IDLE),
    ],
)
async def test_a_holder_with_an_empty_card_is_not_idle_while_it_may_work_on_its_neighbours(
    stage, percent, pids, memory_mib, state
):
    """Its code has chosen card 1, it is in one long call, and the driver gives the host's pids."""
    stage.actor(0).become(tasks_running=1)
    stage.actor(1)
    host_pids = tuple(4_000_000 + each for each in pids)
    published = [Card(0, "H100", 0, memory_mib), Card(1, "H100", percent, 60_000, host_pids)]
    stage.world.cards[stage.node.node.id] = published
    assert (await stage.states(LONG))[0] is state


async def test_a_card_that_works_without_a_holder_is_reported(stage):
    stage.actor(0)
    stage.show(90, 90)
    await stage.run(30)
    assert stage.last.nodes[0].busy_without_a_holder == [1]

    stage.holders[stage.node].clear()
    just_ended = await stage.sampler.measure(stage.ray, await stage.account())
    assert just_ended.nodes[0].busy_without_a_holder == [1]

    stage.holders[stage.node].append(Holder(Type.TASK, "its cards are not known", 1))
    assert await stage.states(30) == [UNKNOWN]
    assert stage.last.nodes[0].busy_without_a_holder == []


async def test_sampling_for_some_seconds_judges_those_seconds(stage):
    stage.actor(0), stage.actor(1)
    stage.show(40, 0)
    silent = stage.add_node()
    stage.group(silent)
    del stage.world.cards[silent.node.id]
    allocation = await sample(stage.ray, stage.account, 10)
    states = [holder.use.state for node in allocation.nodes for holder in node.holders]
    assert states == [BUSY, IDLE, UNKNOWN]


async def test_a_raylet_that_may_not_be_asked_gets_no_call_and_has_no_idle_holder(stage):
    async def account():
        [node] = (await Stage.account(stage)).nodes
        return Allocation("GPU", [replace(node, may_ask_raylet=False)])

    stage.actor(0)
    stage.account = account
    assert await stage.states(LONG) == [UNKNOWN]
    assert "node_stats" not in stage.world.calls
