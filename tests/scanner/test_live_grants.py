"""Safety rule 3 for a constructor's lease: fast where a live grant is ruled out, and else held.

The model writes a dump every 10 s from its start, and each scene begins 1 s after one.
"""

import asyncio
import contextlib
import math
from dataclasses import replace

import pytest

from lease_reaper.checks.live_grant import could_be_for
from lease_reaper.model.dump import Grant, Lease
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.model.findings import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 1000
CPU = {"CPU": 1}
DUMP = 30


async def begin(world, node, *, waiter=True, **tuning):
    """A stale request is queued, and an actor of its class and shape waits behind it."""
    node.stale_requests.append(GPU)
    if waiter:
        world.waiting_actor(node)
        node.ask()
    await world.run(DUMP - 9, **tuning)


async def at(world, seconds):
    await asyncio.sleep(world.began + seconds - clock.now())


async def seconds_after_the_dump(world):
    await world.run(LONG)
    return world.seconds_to_kill() - DUMP


async def keep_starting_actors(world, node):
    while True:
        actor_id = world.waiting_actor(node, CPU)
        node.ask(CPU)
        await asyncio.sleep(0.7)
        node.live_requests.remove(CPU)
        process = world.orphan(node, CPU, actor_id=actor_id)
        world.start_actor_on(process)
        await asyncio.sleep(2)
        world.bind(process, actor_id, ActorState.DEAD)
        world.end(process)


@contextlib.contextmanager
def faked_polls(node):
    async def poll():
        while True:
            node.load_calls += 1
            await asyncio.sleep(1)

    polling = asyncio.create_task(poll())
    yield
    polling.cancel()


class TestAtTheFirstDump:
    @pytest.mark.parametrize("waiter", [False, True])
    async def test_on_a_quiet_node(self, world, node, waiter):
        await begin(world, node, waiter=waiter)
        world.grant(node, node.stale_requests)
        assert 0.5 <= await seconds_after_the_dump(world) < 1

    @pytest.mark.parametrize("other", [{"class_name": "Other"}, {"resources": CPU}])
    async def test_an_actor_of_another_class_or_shape_delays_nothing(self, world, node, other):
        world.waiting_actor(node, **other)
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert await seconds_after_the_dump(world) < 2

    async def test_nor_does_one_that_came_after_the_lease_was_seen(self, world, node):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        await at(world, DUMP + 0.3)
        world.waiting_actor(node)
        assert await seconds_after_the_dump(world) < 2

    async def test_on_a_busy_node_a_later_grant_shows_that_the_gcs_hears(self, world, node):
        await begin(world, node)
        world.churn = asyncio.create_task(keep_starting_actors(world, node))
        world.grant(node, node.stale_requests)
        await world.run(30)
        world.churn.cancel()
        assert [process.lease.resources for process, _ in world.kills] == [GPU]
        assert DUMP + 3 < world.seconds_to_kill() < DUMP + 8

    async def test_after_a_later_grant_the_gcs_gets_time_to_ask_again(self, world, node):
        """It would, had the reply been lost with its connection. The grace is long over by then."""
        later_grant = DUMP + 5.5
        graces = Settings(exposed_grace_seconds=0.5).tuning().graces
        await begin(world, node, graces=graces)
        await at(world, DUMP - 1)
        world.grant(node, node.stale_requests)
        await at(world, later_grant)
        world.healthy_actor(node, resources=CPU)
        await world.run(LONG)
        assert later_grant + 3 <= world.seconds_to_kill() < later_grant + 5

    async def test_five_stale_requests_take_five_dumps(self, world, node):
        node.stale_requests += [GPU] * 4
        await begin(world, node)
        world.grant(node, node.stale_requests)
        await world.run(LONG)
        assert [math.ceil(when - world.began) for _, when in world.kills] == [31, 41, 51, 61, 71]
        assert world.reclaimed_gpus == 1

    async def test_a_raylet_that_dumps_every_second_is_followed_at_that_pace(self, world, node):
        world.dump_period = 1
        await begin(world, node, waiter=False)
        await at(world, 24.5)
        world.grant(node, node.stale_requests)
        await world.run(LONG)
        assert world.seconds_to_kill() < 24.5 + 2

    async def test_the_gcs_gets_a_poll_to_catch_up_with_the_queue(self, world, node):
        await begin(world, node)
        world.grant(node, node.stale_requests)
        await at(world, DUMP + 0.4)
        with node.cut_off():
            node.ask()
            await asyncio.sleep(0.9)
        assert await seconds_after_the_dump(world) < 3
        assert world.changes_to(Outcome.HELD) == []


class TestAtTheNextDump:
    async def test_a_dump_from_before_this_gcs_was_met_is_no_witness(self, world, node):
        world.orphan(node)
        await world.run(LONG)
        assert 10 <= world.seconds_to_kill() < 12

    async def test_the_live_balance_does_not_bear_the_dump_out(self, world, node):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        node.resources = {"available": GPU}
        assert 10 <= await seconds_after_the_dump(world) < 12

    async def test_work_has_the_resources_of_the_lease(self, world, node):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        world.healthy_actor(node)
        node.resources = {"available": {}}
        assert 10 <= await seconds_after_the_dump(world) < 12

    async def test_a_frozen_worker_hides_the_live_balance(self, world, node):
        world.healthy_actor(node).answers = False
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert 10 <= await seconds_after_the_dump(world) < 30

    async def test_the_worker_started_just_before_the_dump(self, world, node):
        await begin(world, node)
        await at(world, DUMP - 1)
        world.grant(node, node.stale_requests)
        assert 10 <= await seconds_after_the_dump(world) < 12


class TestTheLongGrace:
    async def test_no_failover_explains_a_leak_on_a_node_younger_than_the_head(self, world):
        world.orphan(world.add_node(started=5000))
        await world.run(LONG)
        assert 120 <= world.seconds_to_kill() < 135

    async def test_nor_once_the_queue_has_been_seen_empty(self, world, node):
        await world.run(30)
        world.orphan(node)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 30 + 120

    async def test_a_waiting_actor_is_not_in_the_queue(self, world, node):
        world.waiting_actor(node)
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert 120 <= await seconds_after_the_dump(world) < 135

    @pytest.mark.parametrize(("waiter", "seconds"), [(True, 120), (False, 0.5)])
    async def test_under_tls_the_polls_do_not_speak_for_a_grant(self, world, node, waiter, seconds):
        world.gcs = replace(world.gcs, uses_tls=True)
        await begin(world, node, waiter=waiter)
        world.grant(node, node.stale_requests)
        assert seconds <= await seconds_after_the_dump(world) < seconds + 11

    async def test_it_follows_patient_health_checks(self, world, node):
        world.gcs = replace(world.gcs, health_check_patience=400)
        world.waiting_actor(node)
        world.orphan(node)
        await world.run(LONG)
        assert 400 <= world.seconds_to_kill() < 415

    async def test_a_suspect_shows_the_grace_that_applies_now(self, world, node):
        world.waiting_actor(node)
        world.orphan(node)
        node.ask()
        [before] = (await world.run(1)).findings
        node.live_requests.clear()
        [after] = (await world.run(30)).findings
        assert (before.evidence.grace, after.evidence.grace) == (10, 120)
        assert len(world.events) == 1

    async def test_a_short_grace_counts_only_from_when_it_applies(self, world, node):
        world.orphan(node)
        world.waiting_actor(node)
        await world.run(55)
        node.ask()
        await world.run(LONG)
        assert 55 + 0.5 <= world.seconds_to_kill() < 120

    @pytest.mark.parametrize("seconds", [10, 45])
    async def test_a_grace_that_a_user_has_set_is_waited_out(self, world, node, seconds):
        graces = Settings(exposed_grace_seconds=seconds).tuning().graces
        await begin(world, node, waiter=False, graces=graces)
        world.grant(node, node.stale_requests)
        assert seconds <= await seconds_after_the_dump(world) < seconds + 1


class TestBehindACutLink:
    """A stale request stands in for the live one in the queue, and the cut outlasts every grace."""

    async def survives(self, world, process):
        await world.run(LONG)
        leaks = [each for each in world.outcomes if each[0] is not Outcome.ADVICE]
        assert (process.alive, world.kills) == (True, [])
        assert leaks == [(Outcome.HELD, Hold.GRANT_IN_DOUBT)]

    @pytest.mark.parametrize("answers", [True, False])
    async def test_the_lease_is_held_until_the_link_is_back(self, world, node, answers):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        await begin(world, node)
        [actor_id] = world.actors
        with node.cut_off():
            granted = world.grant(node, node.live_requests)
            granted.answers = answers
            await self.survives(world, granted)
        world.bind(granted, actor_id, ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert (world.kills, world.scanner.status().leaked) == ([], {})

    async def test_a_stale_lease_is_reaped_once_it_is_back(self, world, node):
        await begin(world, node)
        with node.cut_off():
            stale = world.grant(node, node.stale_requests)
            await self.survives(world, stale)
        await world.run(25)
        assert not stale.alive

    async def test_the_queues_differ_though_others_fake_the_polls(self, world, node):
        await begin(world, node)
        with node.cut_off(), faked_polls(node):
            await self.survives(world, world.grant(node, node.live_requests))

    @pytest.mark.parametrize("dump_period", [1, 10])
    @pytest.mark.parametrize("before_the_dump", [0.1, 0.9, 1.9, 3, 8])
    async def test_it_left_the_queue_before_the_cut(
        self, world, node, before_the_dump, dump_period
    ):
        world.dump_period = dump_period
        await begin(world, node)
        node.starting.append(Grant("Model.__init__", node.live_requests.pop()))
        await at(world, DUMP - before_the_dump)
        with node.cut_off():
            await asyncio.sleep(0.05)
            await self.survives(world, world.grant(node, [node.starting.pop().resources]))

    @pytest.mark.parametrize("task_comes", [DUMP - 0.2, DUMP + 0.02])
    async def test_a_task_takes_its_place_in_the_queue(self, world, node, task_comes):
        await begin(world, node)
        await at(world, DUMP - 0.5)
        with node.cut_off():
            prestarted = world.grant(node, node.live_requests)
            prestarted.started -= LONG
            await at(world, task_comes)
            node.ask()
            await self.survives(world, prestarted)

    async def test_its_worker_was_started_in_advance_as_another_request_came(self, world, node):
        await begin(world, node)
        await at(world, DUMP - 0.5)
        with node.cut_off():
            prestarted = world.grant(node, node.live_requests)
            prestarted.started -= 6
            node.ask()
            await self.survives(world, prestarted)

    @pytest.mark.parametrize("polls_are_counted", [True, False])
    async def test_its_request_is_in_no_load_as_with_node_affinity(
        self, world, node, polls_are_counted
    ):
        node.in_dumps |= {} if polls_are_counted else {"polls": None}
        world.waiting_actor(node)
        await begin(world, node, waiter=False)
        await at(world, DUMP - 0.5)
        with node.cut_off():
            prestarted = world.grant(node, [GPU])
            prestarted.started -= LONG
            await self.survives(world, prestarted)

    @pytest.mark.parametrize(("first", "second"), [(3.9, 5), (8, 2), (15, 2)])
    async def test_polls_that_were_held_up_do_not_hide_a_second_cut(
        self, world, node, first, second
    ):
        """The cuts begin so many seconds before one dump, and after it."""
        await begin(world, node)
        node.starting.append(Grant("Model.__init__", node.live_requests.pop()))
        await at(world, DUMP + 10 - first)
        with node.cut_off():
            await at(world, DUMP + 11)
        await at(world, DUMP + 10 + second)
        with node.cut_off():
            await asyncio.sleep(0.2)
            await self.survives(world, world.grant(node, [node.starting.pop().resources]))

    async def test_nor_do_they_speak_for_a_grant_from_the_first(self, world, node):
        """Each direction has its own back-off, so in a short gap polls may pass and no reply."""
        graces = Settings(exposed_grace_seconds=0.5).tuning().graces
        await begin(world, node, graces=graces)
        await at(world, DUMP - 0.5)
        with node.cut_off():
            granted = world.grant(node, node.live_requests)
            granted.started -= LONG
            node.ask()
            await at(world, DUMP + 21)
        await at(world, DUMP + 21.5)
        with node.cut_off():
            await self.survives(world, granted)

    async def test_on_a_ray_without_the_marker_the_polls_may_be_any_reapers(self, world, node):
        world.is_old = True
        await begin(world, node)
        with node.cut_off(), faked_polls(node):
            granted = world.grant(node, node.live_requests)
            node.ask()
            await self.survives(world, granted)

    async def test_a_short_grace_that_a_user_has_set_does_not_end_before_the_proof(
        self, world, node
    ):
        world.dump_period = 1
        await begin(world, node, graces=Settings(exposed_grace_seconds=0.5).tuning().graces)
        with node.cut_off():
            granted = world.grant(node, node.live_requests)
            node.ask()
            await self.survives(world, granted)

    async def test_an_actor_that_died_unheard_is_no_later_grant(self, world, node):
        holder = world.healthy_actor(node)
        await begin(world, node)
        await at(world, DUMP - 0.5)
        with node.cut_off():
            del node.processes[holder.id]
            granted = world.grant(node, node.live_requests)
            node.ask()
            await self.survives(world, granted)

    async def test_the_actors_are_read_again_after_the_gcs_was_seen_to_hear(self, world, node):
        """The link comes back in the last check, between its read of the actors and the queues."""

        async def mend():
            world.bind(granted, actor_id, ActorState.PENDING_CREATION)

        await begin(world, node)
        [actor_id] = world.actors
        granted = world.grant(node, node.live_requests)
        world.in_the_last_check("loads", mend)
        await world.run(LONG)
        assert world.kills == []

    async def test_a_lease_that_the_dump_leaves_out_may_be_any_waiting_actors(self, world, node):
        node.cap = 0
        world.waiting_actor(node, class_name="Other")
        node.ask()
        await begin(world, node, waiter=False)
        with node.cut_off():
            await self.survives(world, world.grant(node, node.live_requests))


@pytest.mark.parametrize(
    ("function", "held", "class_name", "wanted", "could"),
    [
        ("Model.__init__", GPU, "Model", GPU, True),
        ("Model.__init__", GPU, "main.<locals>.Model", GPU, True),
        ("5:Llm.__init__", GPU, "ServeReplica:qwen2.5:Llm", GPU, True),
        ("Model.__init__", {"x": 1234.57, "memory": 1.2e9}, "Model", {"x": 1234.5678}, True),
        ("Model.__init__", GPU, "", {}, True),
        ("Model.__init__", GPU, "Models", GPU, False),
        ("Model.__init__", GPU, "Model", CPU, False),
        ("Model.__init__", CPU, "Model", GPU, False),
    ],
)
def test_whom_a_lease_could_be_for(function, held, class_name, wanted, could):
    actor = Actor("id", ActorState.PENDING_CREATION, resources=wanted, class_name=class_name)
    assert could_be_for(Lease("PYTHON", function, 1, "worker", held), actor) == could
