"""Tests of the rules in docs/safety.md, against a model of Ray on a virtual clock."""

import asyncio
import math
from dataclasses import replace

import pytest

from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 1000
TORN = ReadError(Cause.PARTIAL, "Its dump is cut short.")


class TestRule1Audit:
    async def test_the_default_policy_reports_and_never_kills(self, world, node):
        world.policy = Policy()
        world.orphan(node)
        status = await world.run(LONG)
        assert world.outcomes == [(Outcome.WOULD_REAP, None)]
        assert world.kills == []
        assert not any(status.tally.reclaimed.values())

    async def test_an_audit_makes_the_last_check_too(self, world, node):
        world.policy = Policy()
        process = world.orphan(node)
        world.in_the_last_check("get_stats", lambda: world.start_actor_on(process))
        await world.run(LONG)
        assert world.changes_to(Outcome.WOULD_REAP) == []

    async def test_a_switch_to_audit_during_the_last_check_stops_the_kill(self, world, node):
        world.orphan(node)
        world.in_the_last_check("get_stats", lambda: setattr(world, "policy", Policy()), skip=1)
        await world.run(LONG)
        assert world.outcomes == [(Outcome.WOULD_REAP, None)]


class TestRule2BadReads:
    @pytest.mark.parametrize(
        ("spoil", "cause"),
        [
            (lambda node: setattr(node, "fault", TORN), Cause.PARTIAL),
            (lambda node: setattr(node, "fault", KeyError("a bug")), Cause.INTERNAL),
            (lambda node: node.in_dumps.update(node_id="another"), Cause.WRONG_NODE),
            (lambda node: node.in_dumps.update(written=0), Cause.OUTDATED),
        ],
    )
    async def test_a_node_with_a_bad_dump_is_not_inspected_rather_than_clean(
        self, world, node, spoil, cause
    ):
        world.orphan(node)
        spoil(node)
        status = await world.run(LONG)
        assert not status.complete
        assert [each.error.cause for each in status.nodes if not each.inspected] == [cause]
        assert status.tally.last_complete_scan == 0
        assert (status.findings, world.kills) == ([], [])
        assert len(world.heard(events.NotInspected)) == 1

    async def test_a_listed_leak_is_reaped_even_if_the_unlisted_workers_are_unknown(
        self, world, node
    ):
        node.cap = 1
        orphan = world.orphan(node)
        world.healthy_actor(node)
        world.healthy_actor(node).answers = False
        status = await world.run(LONG)
        assert (orphan.alive, world.reclaimed_gpus, status.complete) == (False, 1, False)

    async def test_a_lease_that_becomes_unlisted_after_its_kill_does_not_count_as_reaped(
        self, world, node
    ):
        node.in_dumps["workers"] = 200
        world.orphan(node).dies = False
        world.before["kill"].append(lambda: node.in_dumps.update(leases=()))
        await world.run(100)
        assert (len(world.changes_to(Outcome.FAILED)), world.reclaimed_gpus) == (1, 0)

    async def test_an_actor_that_the_gcs_has_no_row_for_is_held(self, world, node):
        world.orphan(node, actor_id="forgotten")
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.NO_GCS_ROW)]

    async def test_a_failed_read_in_the_last_check_stops_the_kill(self, world, node):
        def fail():
            node.fault = TORN
            raise TORN

        world.orphan(node)
        world.in_the_last_check("get_stats", fail, skip=1)
        await world.run(LONG)
        assert world.kills == []


class TestAZombiesProof:
    """The worker says that it is an actor. Each case is a row that the GCS has for that actor."""

    @pytest.mark.parametrize(
        ("state", "worker", "says"),
        [
            (ActorState.DEAD, "this", "says that it is DEAD"),
            (ActorState.ALIVE, "another", "has bound it to worker another"),
            (ActorState.RESTARTING, "another", "has bound it to worker another"),
            (ActorState.RESTARTING, None, "is restarting it without this worker"),
            (ActorState.RESTARTING, "this", None),
            (ActorState.PENDING_CREATION, None, None),
            (ActorState.DEPENDENCIES_UNREADY, None, None),
            (ActorState.ALIVE, None, None),
        ],
    )
    async def test_an_actor_is_a_zombie_only_if_the_gcs_contradicts_its_worker(
        self, world, node, state, worker, says
    ):
        process = world.healthy_actor(node)
        actor_id = process.says.actor_id
        world.actors[actor_id] = Actor(actor_id, state, process.id if worker == "this" else worker)
        await world.run(LONG)
        reaped = [each.evidence.reason for each in world.changes_to(Outcome.REAPED)]
        assert [each.endswith(f"but the GCS {says}.") for each in reaped] == [True] * bool(says)
        assert process.alive == (not says)


class TestRule3TwoDumps:
    async def test_one_dump_proves_nothing_however_often_it_is_read(self, world, node):
        world.orphan(node)
        await world.run(1)
        node.frozen = True
        await world.run(LONG)
        assert world.kills == []

    async def test_a_jump_of_the_nodes_clock_does_not_shorten_the_grace_period(self, world):
        node = world.add_node(started=5000)
        world.orphan(node)
        await world.run(15)
        node.in_dumps["written"] = clock.now() + LONG
        await world.run(200)
        assert world.seconds_to_kill() >= 120

    @pytest.mark.parametrize("interrupt", ["fail_over", "break_connection"])
    async def test_a_new_connection_to_the_gcs_restarts_the_grace_period(
        self, world, node, interrupt
    ):
        world.zombie(node)
        await world.run(55)
        getattr(world, interrupt)()
        await world.run(200)
        assert world.seconds_to_kill() >= 55 + 60

    async def test_a_failed_read_restarts_the_grace_period_on_that_node_only(self, world, node):
        delayed, on_time = world.zombie(node), world.zombie(world.add_node())
        await world.run(45)
        node.fault = TORN
        await world.run(10)
        node.fault = None
        await world.run(200)
        times = {process.id: time - world.began for process, time in world.kills}
        assert times[on_time.id] < 75
        assert times[delayed.id] >= 55 + 60

    async def test_a_finding_that_changes_its_kind_starts_a_new_grace_period(self, world, node):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process = world.zombie(node)
        await world.run(55)
        process.answers = False
        await world.run(LONG)
        assert world.seconds_to_kill() >= 55 + 120

    async def test_the_time_that_a_worker_is_in_use_does_not_count_towards_the_grace_period(
        self, world
    ):
        process = world.orphan(world.add_node(started=5000), owned=1)
        await world.run(200)
        process.become(owned=0)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 200 + 120

    @pytest.mark.parametrize(("allowed", "least"), [(0, 60), (300, 305)])
    async def test_a_zombie_is_not_killed_before_its_graceful_shutdown_times_out(
        self, world, node, allowed, least
    ):
        world.gcs = replace(world.gcs, graceful_shutdown=allowed)
        world.zombie(node)
        await world.run(LONG)
        assert least <= world.seconds_to_kill() < least + 30

    @pytest.mark.parametrize("answers", [True, False])
    async def test_a_shutdown_without_limit_is_never_cut_short(self, world, node, answers):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        world.gcs = replace(world.gcs, graceful_shutdown=math.inf)
        world.zombie(node).answers = answers
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.UNBOUNDED_SHUTDOWN)]


class TestRule4Identity:
    async def test_a_new_worker_with_the_same_pid_and_class_starts_a_new_grace_period(
        self, world, node
    ):
        first = world.zombie(node)
        await world.run(55)
        world.end(first)
        second = world.zombie(node)
        second.lease = replace(second.lease, pid=first.lease.pid)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 55 + 60

    async def test_a_lease_with_no_worker_id_is_never_killed(self, world, node):
        process = world.orphan(node)
        process.lease = replace(process.lease, worker_id=None)
        await world.run(LONG)
        assert (world.outcomes, world.kills) == ([(Outcome.HELD, Hold.NO_GCS_ROW)], [])


class TestRule5TheLastCheck:
    async def test_an_actor_that_the_gcs_has_just_bound_is_spared(self, world, node):
        process = world.orphan(node)
        bind = lambda: world.bind(process, "new", ActorState.PENDING_CREATION)  # noqa: E731
        world.in_the_last_check("get_stats", bind)
        await world.run(LONG)
        assert (world.outcomes, world.kills) == ([], [])

    @pytest.mark.parametrize("change", [{"tasks_running": 1}, {"owned": 1}, {"actor_id": "new"}])
    async def test_a_worker_that_comes_into_use_during_the_last_check_is_spared(
        self, world, node, change
    ):
        process = world.orphan(node)
        world.in_the_last_check("live_actors", lambda: process.become(**change))
        await world.run(LONG)
        assert world.kills == []

    async def test_the_actors_are_read_anew_even_for_a_leak_that_was_proven_long_ago(
        self, world, node
    ):
        world.policy = Policy()
        process = world.orphan(node)
        await world.run(305)
        world.policy = Policy(Mode.ENFORCE)
        world.bind(process, "new", ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert world.kills == []

    async def test_a_read_of_the_actors_that_began_before_the_worker_answered_is_not_used(
        self, world, node
    ):
        """Another node's check is still reading the actors from before this worker was bound."""
        process = world.orphan(node)

        async def slow_reply():
            world.bind(process, "new", ActorState.PENDING_CREATION)
            await asyncio.sleep(3)

        async def let_another_read_begin():
            world.after["live_actors"].append(slow_reply)
            self.reading = asyncio.create_task(sessions[0].actors.fresh())
            await asyncio.sleep(1)

        sessions, subjects = [], world.kinds[0].subjects
        world.kinds[0].subjects = lambda look: sessions.append(look.session) or subjects(look)
        world.in_the_last_check("get_stats", let_another_read_begin)
        await world.run(LONG)
        assert (self.reading.done(), world.kills) == (True, [])

    async def test_a_node_that_has_left_the_table_gets_no_kill(self, world, node):
        """The node's raylet still answers, as it would behind a cut link to the GCS."""
        world.orphan(node)
        world.before["refresh"].append(lambda: world.unlisted.add(node.node.id))
        await world.run(LONG)
        assert (world.kills, len(world.changes_to(Outcome.HELD))) == ([], 1)

    @pytest.mark.parametrize("call", ["refresh", "get_stats"])
    async def test_a_sidecar_does_not_kill_what_the_operator_has_just_taken_back(
        self, world, node, call
    ):
        def take_back():
            world.policy = Policy(Mode.ENFORCE, delegated=REMOTE_KINDS)

        world.orphan(node)
        if call == "refresh":
            world.before[call].append(take_back)
        else:
            world.in_the_last_check(call, take_back)
        await world.run(LONG)
        assert (world.kills, world.outcomes) == ([], [])
        assert [each.hold for each in world.changes_to(Outcome.HELD)] == [Hold.HANDED_OVER]
        assert [each.handed_over for each in world.heard(events.FindingUnwatched)] == [True]

    async def test_a_worker_that_has_become_another_dead_actor_waits_again(self, world, node):
        def becomes_another():
            process.become(actor_id=world.new_id())
            world.bind(process, process.says.actor_id, ActorState.DEAD)

        process = world.zombie(node)
        world.in_the_last_check("get_stats", becomes_another)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 2 * 60

    async def test_a_zombie_that_the_gcs_takes_back_is_spared(self, world, node):
        process = world.zombie(node)
        world.in_the_last_check("get_stats", lambda: world.start_actor_on(process))
        await world.run(LONG)
        assert world.kills == []

    async def test_nothing_comes_between_the_last_read_and_the_kill(self, world, node):
        world.orphan(node)
        await world.run(LONG)
        kill = world.calls.index("kill")
        reads = ["get_stats", "node_stats", "load", "live_actors", "get_stats"]
        assert world.calls[kill - 5 : kill] == reads

    @pytest.mark.parametrize("listed", [True, False])
    async def test_a_worker_that_ray_spares_is_no_reap_and_no_failure(self, world, node, listed):
        def becomes_an_actor():
            world.start_actor_on(process)
            node.in_dumps |= {} if listed else {"leases": ()}

        process = world.orphan(node)
        world.before["kill"].append(becomes_an_actor)
        status = await world.run(LONG)
        assert process.alive
        assert (status.findings, status.tally.reaps.total(), world.reclaimed_gpus) == ([], 0, 0)

    async def test_a_kill_that_did_not_work_is_not_retried_at_once(self, world, node):
        world.orphan(node).dies = False
        await world.run(300)
        assert world.outcomes == [(Outcome.FAILED, None)]
        assert len(world.kills) == 1


class TestRule6LeftAlone:
    @pytest.mark.parametrize(
        "lookalike",
        [
            {"runs_tasks": False},
            {"tasks_running": 1},
            {"function": "train", "tasks_running": 1},
        ],
    )
    async def test_a_driver_or_a_worker_that_runs_a_task_is_no_leak(self, world, node, lookalike):
        world.orphan(node, **lookalike)
        await world.run(LONG)
        assert world.events == []

    @pytest.mark.parametrize(
        "task",
        [
            {"function": "__init__"},
            {"function": "train"},
            {"function": "Job.run", "language": "JAVA", "tasks_run": 3},
        ],
    )
    async def test_the_worker_of_a_task_is_never_killed(self, world, node, task):
        world.orphan(node, **task)
        await world.run(LONG)
        assert (world.kills, world.outcomes) == ([], [(Outcome.HELD, Hold.NO_RECORDED_DEATH)])

    @pytest.mark.parametrize("answers", [True, False])
    async def test_a_worker_that_the_gcs_has_bound_to_an_actor_is_no_leak(
        self, world, node, answers
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        await world.run(1)
        node.live_requests.append(GPU)
        world.waiting_actor(node)
        process = world.orphan(node)
        process.answers = answers
        world.bind(process, "starting", ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert (world.heard(events.FindingChanged), world.kills) == ([], [])

    @pytest.mark.parametrize(
        ("worker", "hold"),
        [
            ({"language": "JAVA", "function": "Model.<init>"}, Hold.OTHER_LANGUAGE),
            ({"owned": 1}, Hold.WORKER_IN_USE),
            ({"tasks_run": 1}, Hold.WORKER_IN_USE),
        ],
    )
    async def test_a_worker_in_use_or_of_another_language_is_reported_and_never_reaped(
        self, world, node, worker, hold
    ):
        world.orphan(node, **worker)
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, hold)]

    @pytest.mark.parametrize(
        ("opted_in", "raylet_kills", "expected"),
        [
            (False, True, (Outcome.HELD, Hold.NOT_ENABLED)),
            (True, False, (Outcome.HELD, Hold.NO_RAYLET_KILL)),
            (True, True, (Outcome.REAPED, None)),
        ],
    )
    async def test_a_silent_worker_is_reaped_only_with_the_opt_in_and_a_raylet_that_can_kill(
        self, world, node, opted_in, raylet_kills, expected
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=opted_in)
        node.kills = raylet_kills
        world.orphan(node).answers = False
        await world.run(115)
        assert world.outcomes == [(Outcome.SUSPECT, None)]
        await world.run(LONG)
        assert world.outcomes == [expected]

    async def test_the_grace_period_restarts_when_the_raylet_gives_up_on_a_silent_worker(
        self, world, node
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        orphan, actor = world.orphan(node), world.healthy_actor(node)
        orphan.answers = actor.answers = False
        await world.run(100)
        orphan.given_up_on = actor.given_up_on = True
        await world.run(LONG)
        assert (len(world.changes_to(Outcome.REAPED)), actor.alive) == (1, True)
        assert world.seconds_to_kill() >= 100 + 120

    async def test_the_last_check_asks_the_raylet_again_about_a_worker_that_it_gave_up_on(
        self, world, node
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process = world.orphan(node)
        process.answers, process.given_up_on, process.firewalled = False, True, True
        world.in_the_last_check("node_stats", lambda: setattr(process, "answers", True))
        await world.run(LONG)
        assert world.seconds_to_kill() >= 2 * 120

    async def test_the_last_check_ends_by_asking_a_worker_that_its_raylet_gave_up_on(
        self, world, node
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process = world.orphan(node)
        process.answers, process.given_up_on = False, True

        def thaw():
            process.answers = True
            world.start_actor_on(process)

        world.before["refresh"].append(lambda: world.after["live_actors"].append(thaw))
        await world.run(LONG)
        assert (process.answers, world.kills) == (True, [])

    async def test_a_raylet_that_hangs_after_giving_up_on_a_worker_leaves_the_node_unknown(
        self, world, node
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process = world.orphan(node)
        process.answers, process.given_up_on = False, True
        await world.run(50)
        world.healthy_actor(node).answers = False
        assert ((await world.run(LONG)).inspected, world.kills) == (False, [])

    async def test_a_raylet_that_cannot_drop_a_worker_is_not_asked_for_its_node_stats(
        self, world, node
    ):
        world.policy, world.is_old = Policy(Mode.ENFORCE, reap_unresponsive_workers=True), True
        world.orphan(node).answers = False
        await world.run(LONG)
        assert (world.outcomes, "node_stats" in world.calls) == ([(Outcome.REAPED, None)], False)

    @pytest.mark.parametrize("raylet_says", ["the worker answers", "nothing"])
    async def test_a_worker_that_its_raylet_may_reach_gets_the_kill_that_spares_an_actor(
        self, world, node, raylet_says
    ):
        """A firewall blocks only the reaper. A second worker is frozen, and can hang the raylet.

        In neither case does the raylet say that it has given up on the first worker.
        """
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process, other = world.orphan(node), world.healthy_actor(node)
        process.firewalled = True
        other.answers, other.given_up_on = False, raylet_says == "the worker answers"
        world.before["kill"].append(lambda: world.start_actor_on(process))
        await world.run(LONG)
        assert (len(world.kills), process.alive) == (1, True)

    async def test_a_worker_on_which_the_first_kill_is_lost_is_dropped_by_its_raylet_later(
        self, world, node
    ):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process, other = world.orphan(node), world.healthy_actor(node)
        process.answers, process.given_up_on, other.answers = False, True, False
        await world.run(300)
        assert (len(world.changes_to(Outcome.FAILED)), process.alive) == (1, True)
        other.answers = True
        await world.run(LONG)
        assert (len(world.kills), process.alive, other.alive) == (2, False, True)

    async def test_a_leak_is_held_on_a_node_whose_dump_says_that_it_is_draining(self, world, node):
        world.orphan(node)
        node.in_dumps["draining"] = True
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.NODE_DRAINING)]

    async def test_a_leak_is_held_on_a_node_that_starts_to_drain_during_the_grace_period(
        self, world, node
    ):
        world.orphan(node)
        await world.run(5)
        node.node = replace(node.node, draining=True)
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.NODE_DRAINING)]


class TestRule7Counting:
    async def test_on_an_old_ray_a_reap_counts_only_once_a_dump_shows_it(self, world, node):
        world.is_old = True
        process = world.orphan(node)
        status = await world.run(15)
        assert not process.alive
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (0, 0)
        status = await world.run(10)
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (1, 1)

    async def test_a_lease_that_stays_listed_reclaims_nothing(self, world, node):
        world.orphan(node).dies = False
        await world.run(100)
        assert (len(world.kills), world.changes_to(Outcome.REAPED), world.reclaimed_gpus) == (
            1,
            [],
            0,
        )

    async def test_three_stale_requests_are_three_reaps_and_one_gpu(self, world, node):
        world.orphan(node)
        node.stale_requests = [GPU, GPU]
        await world.run(30)
        assert world.reclaimed_gpus == 0
        status = await world.run(LONG)
        assert (status.tally.reaps.total(), world.reclaimed_gpus, status.leaked) == (3, 1, {})

    async def test_a_gpu_that_passes_to_a_stale_lease_that_starts_slowly_is_reclaimed_once(
        self, world, node
    ):
        world.orphan(node)
        node.in_dumps["starting"] = 1
        await world.run(35)
        node.in_dumps.clear()
        world.orphan(node)
        status = await world.run(LONG)
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (2, 1)

    async def test_a_gpu_that_passes_to_healthy_work_is_reclaimed(self, world, node):
        world.orphan(node)
        node.stale_requests = [GPU]
        await world.run(20.3)
        world.start_actor_on(*node.processes.values())
        status = await world.run(LONG)
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (1, 1)

    async def test_a_kill_is_still_verified_after_a_failover(self, world, node):
        world.orphan(node)
        await world.run(15)
        world.fail_over()
        await world.run(LONG)
        assert world.reclaimed_gpus == 1

    async def test_leaked_seconds_count_from_when_the_leak_was_first_seen(self, world, node):
        world.policy = Policy()
        world.orphan(node, {"GPU": 2})
        status = await world.run(LONG)
        assert sum(status.tally.leaked_seconds.values()) == pytest.approx(2 * LONG, abs=25)


class TestRule8Limits:
    async def test_the_budget_holds_kills_for_a_minute(self, world):
        for _ in range(100):
            world.orphan(world.add_node())
        await world.run(65)
        assert len(world.kills) == 60
        assert world.outcomes.count((Outcome.HELD, Hold.BUDGET_SPENT)) == 40
        await world.run(60)
        assert world.reclaimed_gpus == 100

    async def test_three_failures_open_the_breaker_and_a_reset_replays_nothing(self, world, node):
        for _ in range(3):
            world.orphan(node).dies = False
        await world.run(40)
        zombie = world.zombie(node)
        status = await world.run(200)
        assert status.breaker_open
        assert len(world.heard(events.BreakerOpened)) == 1
        assert (Outcome.HELD, Hold.BREAKER_OPEN) in world.outcomes

        world.scanner.reset_breaker()
        await world.run(55)
        assert zombie.alive
        await world.run(30)
        assert not zombie.alive

    async def test_a_reap_that_works_resets_the_count_of_failures(self, world, node):
        for dies in (False, False, True, False, False):
            world.orphan(node).dies = dies
            status = await world.run(40)
        assert (len(world.kills), status.breaker_open) == (5, False)

    @pytest.mark.parametrize("hold", [Hold.PAUSED, Hold.NOT_LEADER, Hold.POLICY_UNKNOWN])
    async def test_the_policys_hold_stops_kills_until_it_is_lifted(self, world, node, hold):
        world.policy = Policy(Mode.ENFORCE, hold=hold)
        world.orphan(node)
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, hold)]
        world.policy = Policy(Mode.ENFORCE)
        await world.run(30)
        assert world.reclaimed_gpus == 1


class TestRule10Shutdown:
    async def test_no_kill_starts_once_the_shutdown_has_begun(self, world, node):
        world.orphan(node)
        await world.run(5)
        survivor = world.orphan(node)
        # The first kill keeps the scanner running until the second lease's grace period is over.
        node.processes[next(iter(node.processes))].dies = False
        await world.run(5.3)
        await world.scanner.stop()
        assert survivor.alive
        assert (Outcome.HELD, Hold.SHUTTING_DOWN) in world.outcomes

    async def test_the_shutdown_waits_to_record_a_kill_that_is_under_way(self, world, node):
        world.orphan(node)
        await world.run(15)
        await world.scanner.stop()
        assert world.reclaimed_gpus == 1

    async def test_the_shutdown_runs_once_and_reports_the_kill_that_it_could_not_verify(
        self, world, node
    ):
        world.is_old = True
        world.orphan(node)
        await world.run(15)
        node.fault = "hang"
        began = clock.now()
        await asyncio.gather(world.scanner.stop(), world.scanner.stop())
        await world.scanner.stop()
        assert len(world.heard(events.KillUnverified)) == 1
        assert clock.now() - began < 25
