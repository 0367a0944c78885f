"""The rules of docs/safety.md, against a model of Ray on a virtual clock."""

import asyncio
import math
from dataclasses import replace

import pytest

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import ActorState
from lease_reaper.core.findings import Hold, Outcome
from lease_reaper.core.policy import Mode, Policy
from lease_reaper.engine import clock, events
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 1000
TORN = ReadError(Cause.PARTIAL, "Its dump is cut short.")


def just_before_the_kill(world, call, action, skip=0):
    """Act at a call of the last check, which begins when the policy is refreshed."""
    world.before["refresh"].append(lambda: world.before[call].extend([*[None] * skip, action]))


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
        just_before_the_kill(world, "ask", lambda: world.start_actor_on(process))
        await world.run(LONG)
        assert world.changes_to(Outcome.WOULD_REAP) == []

    async def test_a_switch_to_audit_during_the_last_check_stops_the_kill(self, world, node):
        world.orphan(node)
        just_before_the_kill(world, "ask", lambda: setattr(world, "policy", Policy()), skip=1)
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
    async def test_the_node_is_not_inspected_rather_than_clean(self, world, node, spoil, cause):
        world.orphan(node)
        spoil(node)
        status = await world.run(LONG)
        assert not status.complete
        assert [each.error.cause for each in status.nodes if not each.inspected] == [cause]
        assert status.tally.last_complete_scan == 0
        assert (status.findings, world.kills) == ([], [])
        assert len(world.heard(events.NotInspected)) == 1

    async def test_a_cut_list_is_judged_as_far_as_it_goes_and_is_never_clean(self, world, node):
        node.in_dumps["workers"] = 200
        orphan = world.orphan(node)
        status = await world.run(LONG)
        assert (orphan.alive, world.reclaimed_gpus, status.complete) == (False, 1, False)

    async def test_a_lease_that_drops_off_a_cut_list_is_not_reaped(self, world, node):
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
        just_before_the_kill(world, "ask", fail, skip=1)
        await world.run(LONG)
        assert world.kills == []


class TestRule3TwoDumps:
    async def test_one_dump_proves_nothing_however_long_it_is_looked_at(self, world, node):
        world.orphan(node)
        await world.run(1)
        node.frozen = True
        await world.run(LONG)
        assert world.kills == []

    async def test_a_jump_of_the_nodes_clock_shortens_no_grace(self, world):
        node = world.add_node(started=5000)
        world.orphan(node)
        await world.run(15)
        node.in_dumps["written"] = clock.now() + LONG
        await world.run(200)
        assert world.seconds_to_kill() >= 120

    @pytest.mark.parametrize("interrupt", ["fail_over", "break_connection"])
    async def test_a_new_gcs_restarts_the_clock(self, world, node, interrupt):
        world.zombie(node)
        await world.run(55)
        getattr(world, interrupt)()
        await world.run(200)
        assert world.seconds_to_kill() >= 55 + 60

    async def test_a_failed_read_restarts_the_clock_of_that_node_only(self, world, node):
        delayed, on_time = world.zombie(node), world.zombie(world.add_node())
        await world.run(45)
        node.fault = TORN
        await world.run(10)
        node.fault = None
        await world.run(200)
        times = {process.id: time - world.began for process, time in world.kills}
        assert times[on_time.id] < 75
        assert times[delayed.id] >= 55 + 60

    async def test_another_kind_of_claim_starts_its_own_clock(self, world, node):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        process = world.zombie(node)
        await world.run(55)
        process.answers = False
        await world.run(LONG)
        assert world.seconds_to_kill() >= 55 + 120

    async def test_the_time_in_use_does_not_count_towards_the_grace(self, world):
        process = world.orphan(world.add_node(started=5000), owned=1)
        await world.run(200)
        process.become(owned=0)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 200 + 120

    @pytest.mark.parametrize(("allowed", "least"), [(0, 60), (300, 305)])
    async def test_a_zombie_outlasts_the_graceful_shutdown(self, world, node, allowed, least):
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


class TestTheShortGrace:
    async def test_it_applies_on_an_exposed_node(self, world, node):
        world.orphan(node)
        await world.run(LONG)
        assert 10 <= world.seconds_to_kill() < 15

    async def test_a_waiting_actor_that_is_in_the_queue_is_no_veto(self, world, node):
        world.orphan(node)
        world.waiting_actor(node)
        node.live_requests.append(GPU)
        await world.run(LONG)
        assert world.seconds_to_kill() < 15

    async def test_it_does_not_apply_on_a_node_younger_than_the_head(self, world):
        world.orphan(world.add_node(started=5000))
        await world.run(LONG)
        assert 120 <= world.seconds_to_kill() < 135

    async def test_it_ends_once_the_queue_has_been_seen_empty(self, world, node):
        await world.run(30)
        world.orphan(node)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 30 + 120

    @pytest.mark.parametrize("queue", [[], [{"CPU": 1}]])
    async def test_a_grant_on_its_way_to_the_gcs_survives(self, world, node, queue):
        granted = world.orphan(node)
        world.waiting_actor(node)
        node.live_requests += queue
        await world.run(100)
        world.start_actor_on(granted)
        await world.run(LONG)
        assert world.kills == []

    async def test_a_stale_request_does_not_stand_in_for_that_grant(self, world, node):
        world.waiting_actor(node)
        node.stale_requests, node.live_requests = [GPU], [GPU]
        node.unheard = 1
        world.orphan(node, node.live_requests.pop())
        await world.run(100)
        assert world.kills == []

    async def test_a_suspect_shows_the_grace_that_applies_now(self, world, node):
        world.orphan(node)
        [before] = (await world.run(5)).findings
        world.waiting_actor(node)
        [after] = (await world.run(30)).findings
        assert (before.claim.grace, after.claim.grace) == (10, 120)
        assert len(world.events) == 1

    async def test_it_must_apply_at_every_look(self, world, node):
        world.orphan(node)
        world.waiting_actor(node)
        await world.run(55)
        node.live_requests.append(GPU)
        await world.run(LONG)
        assert 55 + 10 <= world.seconds_to_kill() < 120


class TestRule4Identity:
    async def test_a_new_worker_with_the_same_pid_and_class_starts_a_new_clock(self, world, node):
        first = world.zombie(node)
        await world.run(55)
        world.end(first)
        second = world.zombie(node)
        second.lease = replace(second.lease, pid=first.lease.pid)
        await world.run(LONG)
        assert world.seconds_to_kill() >= 55 + 60

    async def test_a_lease_with_no_worker_id_is_not_judged(self, world, node):
        process = world.orphan(node)
        process.lease = replace(process.lease, worker_id=None)
        await world.run(LONG)
        assert (world.outcomes, world.kills) == ([], [])


class TestRule5TheLastCheck:
    async def test_an_actor_that_the_gcs_has_just_bound_is_spared(self, world, node):
        process = world.orphan(node)
        bind = lambda: world.bind(process, "new", ActorState.PENDING_CREATION)  # noqa: E731
        just_before_the_kill(world, "ask", bind)
        await world.run(LONG)
        assert (world.outcomes, world.kills) == ([], [])

    @pytest.mark.parametrize("change", [{"tasks_running": 1}, {"owned": 1}, {"actor_id": "new"}])
    async def test_the_worker_has_the_last_word(self, world, node, change):
        process = world.orphan(node)
        just_before_the_kill(world, "live_actors", lambda: process.become(**change))
        await world.run(LONG)
        assert world.kills == []

    async def test_a_zombie_that_the_gcs_takes_back_is_spared(self, world, node):
        process = world.zombie(node)
        just_before_the_kill(world, "ask", lambda: world.start_actor_on(process))
        await world.run(LONG)
        assert world.kills == []

    async def test_a_grant_that_comes_into_doubt_gets_the_long_grace(self, world, node):
        world.orphan(node)
        just_before_the_kill(world, "ask", lambda: world.waiting_actor(node))
        await world.run(LONG)
        assert world.seconds_to_kill() >= 120

    async def test_nothing_comes_between_the_last_read_and_the_kill(self, world, node):
        world.orphan(node)
        await world.run(LONG)
        kill = world.calls.index("kill")
        assert world.calls[kill - 3 : kill] == ["ask", "live_actors", "ask"]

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

    async def test_a_kill_that_did_not_work_is_not_retried(self, world, node):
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
            {"function": "__init__"},
            {"function": "train"},
            {"function": "Job.run", "language": "JAVA", "tasks_run": 3},
        ],
    )
    async def test_what_is_no_leak(self, world, node, lookalike):
        world.orphan(node, **lookalike)
        await world.run(LONG)
        assert world.events == []

    @pytest.mark.parametrize("answers", [True, False])
    async def test_a_worker_that_the_gcs_has_bound(self, world, node, answers):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        await world.run(1)
        node.live_requests.append(GPU)
        process = world.orphan(node)
        process.answers = answers
        world.bind(process, "starting", ActorState.PENDING_CREATION)
        await world.run(LONG)
        assert world.events == []

    @pytest.mark.parametrize(
        ("worker", "hold"),
        [
            ({"language": "JAVA", "function": "Model.<init>"}, Hold.OTHER_LANGUAGE),
            ({"owned": 1}, Hold.WORKER_IN_USE),
            ({"tasks_run": 1}, Hold.WORKER_IN_USE),
        ],
    )
    async def test_what_is_reported_and_never_reaped(self, world, node, worker, hold):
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
    async def test_a_silent_worker(self, world, node, opted_in, raylet_kills, expected):
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=opted_in)
        node.kills = raylet_kills
        world.orphan(node).answers = False
        await world.run(115)
        assert world.outcomes == [(Outcome.SUSPECT, None)]
        await world.run(LONG)
        assert world.outcomes == [expected]

    async def test_a_node_whose_dump_says_that_it_drains(self, world, node):
        world.orphan(node)
        node.in_dumps["draining"] = True
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.NODE_DRAINING)]

    async def test_a_node_that_starts_to_drain_during_the_grace(self, world, node):
        world.orphan(node)
        await world.run(5)
        node.node = replace(node.node, draining=True)
        await world.run(LONG)
        assert world.outcomes == [(Outcome.HELD, Hold.NODE_DRAINING)]


class TestRule7Counting:
    async def test_a_reap_counts_only_once_a_dump_shows_it(self, world, node):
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

    async def test_an_heir_that_is_slow_to_start_still_inherits(self, world, node):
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
        await world.run(25)
        world.start_actor_on(*node.processes.values())
        status = await world.run(LONG)
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (1, 1)

    async def test_a_kill_is_still_verified_after_a_failover(self, world, node):
        world.orphan(node)
        await world.run(15)
        world.fail_over()
        await world.run(LONG)
        assert world.reclaimed_gpus == 1

    async def test_lost_time_runs_from_the_first_sight(self, world, node):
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

        world.engine.reset_breaker()
        await world.run(55)
        assert zombie.alive
        await world.run(30)
        assert not zombie.alive

    async def test_a_reap_that_works_ends_the_run_of_failures(self, world, node):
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
    async def test_no_kill_starts_once_it_has_begun(self, world, node):
        world.orphan(node)
        await world.run(5)
        survivor = world.orphan(node)
        # The first kill keeps the engine running, past the second lease's grace.
        node.processes[next(iter(node.processes))].dies = False
        await world.run(14)
        await world.engine.stop()
        assert survivor.alive
        assert (Outcome.HELD, Hold.SHUTTING_DOWN) in world.outcomes

    async def test_it_waits_to_record_a_kill_under_way(self, world, node):
        world.orphan(node)
        await world.run(15)
        await world.engine.stop()
        assert world.reclaimed_gpus == 1

    async def test_it_runs_once_and_says_what_it_could_not_verify(self, world, node):
        world.orphan(node)
        await world.run(15)
        node.fault = "hang"
        began = clock.now()
        await asyncio.gather(world.engine.stop(), world.engine.stop())
        await world.engine.stop()
        assert len(world.heard(events.KillUnverified)) == 1
        assert clock.now() - began < 25
