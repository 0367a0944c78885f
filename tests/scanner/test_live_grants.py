"""Tests of safety rule 3 for the lease of an actor's constructor.

A live grant is a lease that the current GCS asked for. A lease is reaped quickly where a live grant
is ruled out, and is held otherwise.

The model writes a dump every 10 s from its start, and each test begins 1 s after a dump.
"""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from lease_reaper.kinds.live_grant import could_be_for
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.replies import Channel, Link
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from tests.support.gcs_link import Layout
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 400
CPU = {"CPU": 1}
DUMP = 30


async def begin(world, node, *, waiter=True, **tuning):
    """Queue a stale request and, if `waiter`, a pending actor of the same class and shape."""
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


class TestReapingAtTheFirstDump:
    async def test_with_no_pending_actor_the_counters_are_not_read(self, world, node):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert 0.5 <= await seconds_after_the_dump(world) < 1
        assert "links" not in world.calls

    @pytest.mark.parametrize(("layout", "polls"), [(Layout.NEW_RAY, 1), (Layout.OLD_RAY, 2)])
    async def test_with_a_pending_actor_a_later_reply_is_awaited(self, world, node, layout, polls):
        node.link.layout = layout
        await begin(world, node)
        world.grant(node, node.stale_requests)
        assert polls <= await seconds_after_the_dump(world) < polls + 1.5
        assert world.changes_to(Outcome.HELD) == []
        assert world.changes_to(Outcome.REAPED)[0].evidence.details["no_grant_in_flight"]

    async def test_under_tls_replies_count_if_they_come_on_the_connection_of_the_grants(
        self, world, node
    ):
        node.link.layout = Layout.NEW_RAY_WITH_TLS
        await begin(world, node)
        world.grant(node, node.stale_requests)
        for seconds in (3, 6):
            await at(world, DUMP + seconds)
            node.link.health_check()
        assert 6 < await seconds_after_the_dump(world) < 9

    async def test_a_pending_actor_that_the_raylets_queue_omits_does_not_delay_the_reap(
        self, world, node
    ):
        """Ray leaves a request with a node affinity out of the load."""
        world.waiting_actor(node)
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert await seconds_after_the_dump(world) < 3

    @pytest.mark.parametrize("other", [{"class_name": "Other"}, {"resources": CPU}])
    async def test_an_actor_of_another_class_or_shape_delays_nothing(self, world, node, other):
        world.waiting_actor(node, **other)
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert await seconds_after_the_dump(world) < 2

    async def test_an_actor_that_came_after_the_lease_was_seen_delays_nothing(self, world, node):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        await at(world, DUMP + 0.3)
        world.waiting_actor(node)
        assert await seconds_after_the_dump(world) < 2

    async def test_five_stale_requests_take_five_dumps(self, world, node):
        node.stale_requests += [GPU] * 4
        await begin(world, node)
        world.grant(node, node.stale_requests)
        await world.run(LONG)
        assert [int(when - world.began) // 10 for _, when in world.kills] == [3, 4, 5, 6, 7]
        assert world.reclaimed_gpus == 1

    async def test_a_raylet_that_dumps_every_second_is_followed_at_that_pace(self, world, node):
        world.dump_period = 1
        await begin(world, node, waiter=False)
        await at(world, 24.5)
        world.grant(node, node.stale_requests)
        await world.run(LONG)
        assert world.seconds_to_kill() < 24.5 + 2


class TestReapingAtTheNextDump:
    async def test_a_dump_from_before_the_connection_to_this_gcs_needs_a_second_dump(
        self, world, node
    ):
        world.orphan(node)
        await world.run(LONG)
        assert 10 <= world.seconds_to_kill() < 12

    async def test_the_reap_waits_if_the_raylets_free_resources_contradict_the_dump(
        self, world, node
    ):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        node.resources = {"available": GPU}
        assert 10 <= await seconds_after_the_dump(world) < 12

    async def test_the_reap_waits_if_other_work_may_have_the_resources_of_the_lease(
        self, world, node
    ):
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        world.healthy_actor(node)
        node.resources = {"available": {}}
        assert 10 <= await seconds_after_the_dump(world) < 12

    async def test_the_reap_waits_if_a_frozen_worker_keeps_the_raylet_from_confirming(
        self, world, node
    ):
        world.healthy_actor(node).answers = False
        await begin(world, node, waiter=False)
        world.grant(node, node.stale_requests)
        assert 10 <= await seconds_after_the_dump(world) < 30


class TestTheLongGracePeriod:
    async def test_a_leak_on_a_node_younger_than_the_head_gets_the_long_grace_period(self, world):
        world.orphan(world.add_node(started=5000))
        await world.run(LONG)
        assert 120 <= world.seconds_to_kill() < 135

    async def test_a_leak_gets_the_long_grace_period_once_the_queue_has_been_seen_empty(
        self, world, node
    ):
        await world.run(30)
        world.orphan(node)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 30 + 120

    async def test_a_suspect_shows_the_grace_period_that_applies_now(self, world, node):
        world.waiting_actor(node)
        world.orphan(node)
        with node.link.delaying():
            [before] = (await world.run(1)).findings
            [after] = (await world.run(30)).findings
        assert (before.evidence.grace, after.evidence.grace) == (10, 120)
        assert not after.evidence.details["no_grant_in_flight"]
        assert len(world.events) == 1

    @pytest.mark.parametrize("waiter", [False, True])
    @pytest.mark.parametrize("seconds", [10, 45])
    async def test_a_grace_period_that_a_user_has_set_is_waited_out(
        self, world, node, seconds, waiter
    ):
        graces = Settings(exposed_grace_seconds=seconds).tuning().graces
        await begin(world, node, waiter=waiter, graces=graces)
        world.grant(node, node.stale_requests)
        assert seconds <= await seconds_after_the_dump(world) < seconds + 1


class TestWhenTheCountersProveNothing:
    """Under TLS the polls have their own connection, and the grants' connection may be quiet."""

    @pytest.fixture(autouse=True)
    def _tls(self, node):
        node.link.layout = Layout.NEW_RAY_WITH_TLS

    @pytest.mark.parametrize(
        ("keepalive", "settings", "seconds"),
        [
            (20, {}, 60),
            (5, {}, 60),
            (30, {}, 90),
            (20, {"stale_lease_grace_seconds": 5}, 60),
            (20, {"stale_lease_grace_seconds": 300}, 300),
        ],
    )
    async def test_the_kill_waits_until_ray_has_dropped_an_undelivered_reply(
        self, world, node, keepalive, settings, seconds
    ):
        world.gcs = replace(world.gcs, keepalive_timeout=keepalive)
        await begin(world, node, graces=Settings(**settings).tuning().graces)
        world.grant(node, node.stale_requests)
        assert seconds <= await seconds_after_the_dump(world) < seconds + 1
        assert world.calls.count("links") < 60

    async def test_a_new_connection_restarts_the_wait(self, world, node):
        await begin(world, node)
        world.grant(node, node.stale_requests)
        await at(world, DUMP + 55)
        node.link.reconnect()
        assert 55 + 60 < await seconds_after_the_dump(world) < 160

    async def test_the_lease_is_held_while_the_calls_of_the_gcs_only_fail(self, world, node):
        await begin(world, node)
        with node.link.delaying(only_grants=True):
            granted = world.grant(node, node.live_requests)
            await at(world, DUMP + 15)
            node.link.health_check()
            await is_held_in_doubt(world, granted)

    async def test_a_link_that_keeps_reconnecting_shows_the_lease_as_held(self, world, node):
        await begin(world, node)
        world.grant(node, node.stale_requests)
        for _ in range(10):
            await world.run(30)
            node.link.reconnect()
        assert (world.kills, leaks(world)) == ([], [(Outcome.HELD, Hold.GRANT_IN_DOUBT)])


def leaks(world):
    return [each for each in world.outcomes if each[0] is not Outcome.ADVICE]


async def is_held_in_doubt(world, process):
    await world.run(200)
    assert (process.alive, world.kills) == (True, [])
    assert leaks(world) == [(Outcome.HELD, Hold.GRANT_IN_DOUBT)]


@pytest.mark.parametrize("layout", list(Layout))
class TestBehindACutLink:
    """A stale request hides a live one in the queue, and the cut outlasts every grace period."""

    @pytest.fixture(autouse=True)
    def _layout(self, node, layout):
        node.link.layout = layout

    @pytest.mark.parametrize("answers", [True, False])
    async def test_the_lease_is_held_until_the_link_is_back(self, world, node, answers):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        await begin(world, node)
        [actor_id] = world.actors
        with node.link.delaying():
            granted = world.grant(node, node.live_requests)
            granted.answers = answers
            await is_held_in_doubt(world, granted)
        world.bind(granted, actor_id, ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert (world.kills, world.scanner.status().leaked) == ([], {})

    async def test_a_stale_lease_is_reaped_once_the_link_is_back(self, world, node):
        await begin(world, node)
        with node.link.delaying():
            stale = world.grant(node, node.stale_requests)
            await is_held_in_doubt(world, stale)
        await world.run(25)
        assert not stale.alive

    async def test_a_short_grace_period_that_a_user_has_set_does_not_end_before_the_proof(
        self, world, node
    ):
        world.dump_period = 1
        short = Settings(exposed_grace_seconds=0.5, stale_lease_grace_seconds=1)
        await begin(world, node, graces=short.tuning().graces)
        with node.link.delaying():
            await is_held_in_doubt(world, world.grant(node, node.live_requests))

    async def test_an_unlisted_lease_is_held_for_a_pending_actor_of_any_class(self, world, node):
        node.cap = 0
        world.waiting_actor(node, class_name="Other")
        node.ask()
        await begin(world, node, waiter=False)
        with node.link.delaying():
            await is_held_in_doubt(world, world.grant(node, node.live_requests))

    async def test_late_replies_to_calls_from_before_the_grant_prove_nothing(self, world, node):
        await begin(world, node)
        [actor_id] = world.actors
        with node.link.delaying(15):
            await at(world, DUMP + 9.9)
            granted = world.grant(node, node.live_requests)
            await asyncio.sleep(15)
        world.bind(granted, actor_id, ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert world.kills == []

    @pytest.mark.parametrize("back_after", [-0.5, 9.5, 19.5])
    async def test_the_gcs_gets_time_to_repeat_a_request_whose_reply_was_lost(
        self, world, node, back_after
    ):
        """Until the GCS repeats the request it has no open call, as if it had every reply."""
        await begin(world, node)
        with node.link.delaying():
            granted = world.grant(node, node.live_requests)
            await at(world, DUMP + back_after)
        node.link.reconnect()
        await asyncio.sleep(1)
        with node.link.delaying():
            await is_held_in_doubt(world, granted)


class TestInTheLastCheck:
    async def test_the_actors_are_read_after_the_counters(self, world, node):
        """The reply arrives after the last check's first read of actors, before the counters."""
        await begin(world, node)
        [actor_id] = world.actors
        granted = world.grant(node, node.live_requests)
        world.in_the_last_check(
            "links", lambda: world.bind(granted, actor_id, ActorState.PENDING_CREATION)
        )
        await world.run(LONG)
        assert world.kills == []

    async def test_a_new_connection_starts_the_proof_again(self, world, node):
        await begin(world, node)
        world.grant(node, node.stale_requests)
        world.in_the_last_check("links", node.link.reconnect)
        assert 1 + 3 + 1 < await seconds_after_the_dump(world) < 10

    async def test_the_gcs_gets_a_moment_to_handle_a_reply_that_it_has_counted(self, world, node):
        def bind_soon():
            bound = granted, actor_id, ActorState.PENDING_CREATION
            asyncio.get_running_loop().call_later(0.3, world.bind, *bound)

        await begin(world, node)
        [actor_id] = world.actors
        with node.link.delaying():
            granted = world.grant(node, node.live_requests)
            await at(world, DUMP + 2)
        world.before["links"].append(bind_soon)
        await world.run(LONG)
        assert world.kills == []

    async def test_a_new_pending_actor_needs_a_new_proof_for_an_unlisted_lease(self, world, node):
        """Counts do not say which lease a worker has, so the worker may have a new lease."""
        cut = contextlib.ExitStack()

        def ask_behind_a_cut():
            cut.enter_context(node.link.delaying())
            world.waiting_actor(node)

        node.cap = 0
        await begin(world, node)
        world.in_the_last_check("live_actors", ask_behind_a_cut)
        with cut:
            await is_held_in_doubt(world, world.grant(node, node.stale_requests))


class TestWithoutCounters:
    @pytest.mark.parametrize("channels", [{}, {1: Channel(None, 9, 5, succeeded=4, failed=1)}])
    async def test_with_no_channel_that_is_connected_nothing_is_proven(self, world, node, channels):
        node.link.counters = lambda _: Link(channels, age=100)
        await begin(world, node)
        await is_held_in_doubt(world, world.grant(node, node.stale_requests))

    async def test_a_failed_read_of_the_counters_makes_the_scan_incomplete(self, world, node):
        def fail(_):
            raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

        node.link.counters = fail
        await begin(world, node)
        world.grant(node, node.stale_requests)
        assert not (await world.run(LONG)).complete
        assert world.kills == []

    async def test_a_new_gcs_restarts_the_wait_even_if_its_channel_ids_are_the_same(
        self, world, node
    ):
        node.link.layout = Layout.NEW_RAY_WITH_TLS
        await begin(world, node)
        world.grant(node, node.stale_requests)
        await at(world, DUMP + 50)
        world.restart_gcs(pid="2")
        assert await seconds_after_the_dump(world) > 50 + 60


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
def test_a_lease_could_be_for_an_actor_only_if_class_and_resources_may_match(
    function, held, class_name, wanted, could
):
    actor = Actor("id", ActorState.PENDING_CREATION, resources=wanted, class_name=class_name)
    assert could_be_for(Lease("PYTHON", function, 1, "worker", held), actor) == could
