"""Tests on the model of the races and faults that a release must withstand."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from lease_reaper.model.dump import Grant
from lease_reaper.model.errors import Cause, GcsError, ReadError, UsageError
from lease_reaper.model.facts import ActorState, Task
from lease_reaper.model.last_use import RecordedTask
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.waiting import Type
from lease_reaper.release import steps
from lease_reaper.release.ending import Unconfirmed
from lease_reaper.release.names import NoSingleMatch
from lease_reaper.runtime import clock
from tests.release.person import KILL, PUT, REMOVE, actor, group, raising
from tests.scanner.test_advice import sized
from tests.support.model import GPU

pytestmark = pytest.mark.looptime


class TestTheRecord:
    async def test_the_record_comes_before_the_last_read_and_the_kill(self, world, raylet, person):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.calls.clear()
        assert await person.release() == f"Free now: 1 GPU on {raylet.node.address}."
        assert world.calls[:2] == ["event", PUT]
        assert world.calls[world.calls.index(KILL) - 1] == "get_stats"
        assert person.events == person.stored == ["ReleaseRequested", "Released"]
        for entry in person.ray.stored:
            assert entry["user"] == "alice"
            assert entry["message"].startswith("Release by alice of actor model")

    @pytest.mark.parametrize("place", ["event", PUT])
    async def test_nothing_ends_if_a_record_cannot_be_written(self, world, raylet, person, place):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before[place].append(raising(UsageError("It is full.")))
        with person.ends_nothing("must be recorded first.*It is full"):
            await person.release(yes=True)

    async def test_a_result_that_cannot_be_recorded_is_still_a_success(self, world, raylet, person):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before["event"] += [None, raising(UsageError("It is full."))]
        assert "Free now" in await person.release()
        assert "could not be recorded. It is full." in person.warnings[0]
        assert person.stored == ["ReleaseRequested", "Released"], "the other place still gets it"

    async def test_an_event_is_taken_back_if_the_gcs_refuses_the_record(
        self, world, raylet, person
    ):
        actor(world, raylet, "model")
        await person.look_up("model")
        person.ray.status_code = 5
        with person.ends_nothing("did not store the record"):
            await person.release(yes=True)
        assert person.events == ["ReleaseRequested", "ReleaseAbandoned"]

    @pytest.mark.parametrize(
        ("call", "error", "reason"),
        [
            ("load", steps.NotReleased, "ReleaseAbandoned"),
            (KILL, Unconfirmed, "ReleaseUnconfirmed"),
        ],
    )
    async def test_ctrl_c_leaves_a_record_of_how_far_it_had_come(
        self, world, raylet, person, call, error, reason
    ):
        actor(world, raylet, "model")
        await person.look_up("model")
        releasing = asyncio.create_task(person.release())
        world.before[call].append(releasing.cancel)
        with pytest.raises(error, match="interrupted"):
            await releasing
        assert person.events == person.stored == ["ReleaseRequested", reason]

    async def test_every_job_that_loses_something_is_warned(self, world, raylet, person):
        parent = actor(world, raylet, "parent")
        child = world.owner(raylet, "02000000").says.actor_id
        world.actors[child] = replace(world.actors[child], creator=parent.id)
        await person.look_up("parent")
        await person.release()
        assert sorted(person.ray.warned) == ["02000000", parent.says.actor_id[-8:]]


class TestWhileThePersonThinks:
    @pytest.mark.parametrize("policy", [Policy(Mode.AUDIT), Policy(Mode.ENFORCE, hold=Hold.PAUSED)])
    async def test_a_dry_run_or_a_new_pause_ends_nothing(self, world, raylet, person, policy):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before["refresh"].append(lambda: setattr(world, "policy", policy))
        with person.ends_nothing("dry run|paused"):
            await person.release(yes=True)
        assert person.events == ["ReleaseRequested", "ReleaseAbandoned"]

    async def test_a_call_stops_the_release_unless_nobody_was_asked(self, world, raylet, person):
        process = actor(world, raylet, "model")
        assert "never called" in await person.look_up("model")
        process.become(tasks_run=2)
        with person.ends_nothing("has been used since"):
            await person.release()
        assert "Free now" in await person.release(yes=True)

    async def test_more_calls_do_not_save_an_actor_that_was_shown_busy(self, world, raylet, person):
        process = actor(world, raylet, "model")
        process.become(tasks_run=2, tasks_running=1)
        assert "NOW" in await person.look_up("model")
        process.become(tasks_run=3)
        assert "Free now" in await person.release()

    async def test_a_restart_stops_the_release(self, world, raylet, person):
        first = actor(world, raylet, "model")
        await person.look_up("model")
        world.end(first)
        row, second = world.actors[first.says.actor_id], world.orphan(raylet)
        world.actors[row.id] = replace(row, worker_id=second.id, restarts=1)
        with person.ends_nothing("restarted"):
            await person.release(yes=True)

    async def test_a_name_that_has_passed_to_another_actor_ends_nothing(
        self, world, raylet, person
    ):
        first = actor(world, raylet, "model")
        await person.look_up("model")
        world.end(first)
        del world.actors[first.says.actor_id]
        actor(world, raylet, "model")
        with person.ends_nothing("no longer exists"):
            await person.release(yes=True)

    async def test_a_call_whose_count_was_shown_but_that_runs_only_now_stops_the_release(
        self, world, raylet, person
    ):
        process = actor(world, raylet, "model")
        await person.look_up("model")
        # A call in the worker's queue is not counted yet.
        process.become(tasks_running=1)
        with person.ends_nothing("has been used since"):
            await person.release()

    async def test_a_task_that_the_actor_submits_stops_the_release(self, world, raylet, person):
        process = actor(world, raylet, "model")
        await person.look_up("model")
        world.task(raylet, process, {"CPU": 1})
        with person.ends_nothing("has been used since"):
            await person.release()

    async def test_a_new_child_of_the_actor_stops_the_release(self, world, raylet, person):
        parent = actor(world, raylet, "parent")
        await person.look_up("parent")
        actor(world, raylet, "child", {}, creator=parent.id)
        with person.ends_nothing("child would now end too"):
            await person.release(yes=True)

    async def test_a_short_task_in_the_group_stops_the_release(self, world, raylet, person):
        group_id, _ = group(world, raylet)
        assert "Inside      nothing" in await person.look_up("sweep", Type.PLACEMENT_GROUP)
        world.recorded_tasks.append(RecordedTask(clock.wall_time(), group_id))
        with person.ends_nothing("has been used since"):
            await person.release()

    @pytest.mark.parametrize(("module", "why"), [("", "was not shown"), ("ray.data.x", "Ray Data")])
    async def test_a_new_actor_in_the_group_stops_the_release(
        self, world, raylet, person, module, why
    ):
        group_id, inside = group(world, raylet)
        await person.look_up("sweep", Type.PLACEMENT_GROUP)
        actor(world, raylet, "newcomer", inside, group_id=group_id, module=module)
        with person.ends_nothing(why):
            await person.release(yes=True)

    @pytest.mark.parametrize("call", ["live_actors", "placement_groups", "load", "task_record"])
    async def test_a_failed_read_stops_the_release(self, world, raylet, person, call):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before[call].append(raising(GcsError(Cause.UNREACHABLE, "No answer.")))
        with person.ends_nothing("No answer", ReadError):
            await person.release(yes=True)


class TestWhatIsShown:
    async def test_a_name_that_two_actors_have_gives_both_as_candidates(
        self, world, raylet, person
    ):
        twins = [actor(world, raylet, "twin", namespace=x).says.actor_id for x in ("a", "b")]
        with pytest.raises(NoSingleMatch, match="2 actors are named twin") as refused:
            await person.look_up("twin")
        assert [each.id for each in refused.value.candidates] == twins

    @pytest.mark.parametrize("name", ["Model", "mod", "MODEL", "sweep"])
    async def test_a_class_a_part_of_a_name_or_a_groups_name_finds_no_actor(
        self, world, raylet, person, name
    ):
        actor(world, raylet, "model", class_name="Model")
        group(world, raylet)
        with pytest.raises(NoSingleMatch, match="No live actor") as refused:
            await person.look_up(name)
        assert [each.name for each in refused.value.candidates] == ["model"]

    @pytest.mark.parametrize(
        ("row", "refusal"),
        [
            ({"name": "_ray_internal_job_actor_nightly"}, "supervises the submitted job nightly"),
            ({"name": "SERVE_REPLICA::a#b#c", "namespace": "serve"}, "belongs to Ray Serve"),
            ({"name": "worker", "module": "ray.train._internal"}, "belongs to Ray Train"),
        ],
    )
    async def test_rays_own_actor_is_refused(self, world, raylet, person, row, refusal):
        process = actor(world, raylet, **row)
        with person.ends_nothing(refusal):
            await person.look_up(process.says.actor_id)

    async def test_the_group_that_an_llm_replicas_engine_has_made_is_refused(
        self, world, raylet, person
    ):
        replica = actor(world, raylet, "SERVE_REPLICA::a#b#c", {}, namespace="serve")
        engine = actor(world, raylet, "engine", {}, creator=replica.id)
        group_id, _ = group(world, raylet)
        world.change_group(group_id, creator=engine.says.actor_id)
        with person.ends_nothing("belongs to Ray Serve"):
            await person.look_up("sweep", Type.PLACEMENT_GROUP)

    async def test_a_users_group_with_a_part_of_a_replica_inside_is_refused(
        self, world, raylet, person
    ):
        replica = actor(world, raylet, "SERVE_REPLICA::a#b#c", {}, namespace="serve")
        group_id, inside = group(world, raylet)
        actor(world, raylet, "shard", inside, creator=replica.id, group_id=group_id)
        with person.ends_nothing("belongs to Ray Serve"):
            await person.look_up("sweep", Type.PLACEMENT_GROUP)

    async def test_the_unfinished_tasks_of_an_actor_are_shown(self, world, raylet, person):
        process = actor(world, raylet, "coordinator")
        assert "submitted" not in await person.look_up("coordinator")
        world.task(raylet, process, {"CPU": 1})
        process.waits_for = [Task("id", "train", GPU)]
        assert "May end too 2 unfinished tasks" in await person.look_up("coordinator")

    async def test_an_actor_that_a_task_in_the_group_has_made_is_shown(self, world, raylet, person):
        task = world.task(raylet, world.owner(raylet), group(world, raylet)[1])
        actor(world, raylet, "child", {}, creator=task.id)
        shown = await person.look_up("sweep", Type.PLACEMENT_GROUP)
        assert ("May end too actor child" in shown, "NOW" in shown) == (True, True)

    @pytest.mark.parametrize("work", ["starting", "cut off", "cut off beside an idle actor"])
    async def test_a_group_is_never_shown_as_unused_if_its_raylet_has_work_inside(
        self, world, raylet, person, work
    ):
        group_id, inside = group(world, raylet)
        if work == "starting":
            raylet.starting.append(Grant("train", inside))
        else:
            task = world.task(raylet, world.owner(raylet), inside)
            task.answers, task.given_up_on = False, True
        if "idle actor" in work:
            actor(world, raylet, "tenant", {}, group_id=group_id)
        shown = await person.look_up("sweep", Type.PLACEMENT_GROUP)
        assert ("Last use    unknown" in shown, "nothing" in shown) == (True, False)

    async def test_a_group_is_never_shown_as_unused_if_an_actor_inside_is_cut_off(
        self, world, raylet, person
    ):
        process = actor(world, raylet, "tenant", {}, group_id=group(world, raylet)[0])
        process.answers, process.given_up_on = False, True
        assert "Last use    unknown" in await person.look_up("sweep", Type.PLACEMENT_GROUP)

    async def test_a_group_is_shown_as_unused_only_since_the_failover(self, world, raylet, person):
        group(world, raylet)
        world.head.node = replace(world.head.node, started=clock.wall_time() - 300)
        assert "in the last 5m" in await person.look_up("sweep", Type.PLACEMENT_GROUP)

    async def test_an_actor_on_a_node_that_has_just_joined_is_not_shown_as_waiting(
        self, world, person
    ):
        world.before["live_actors"].append(lambda: actor(world, world.add_node(), "model"))
        assert "Holds       1 GPU" in await person.look_up("model")

    async def test_all_that_ends_with_an_actor_is_shown(self, world, raylet, person):
        parent = actor(world, raylet, "parent")
        child = actor(world, raylet, "child", {}, creator=parent.id)
        actor(world, raylet, "independent", {}, creator=parent.id, detached=True)
        group_id, _ = world.group(raylet, {"CPU": 1})
        world.change_group(group_id, creator=child.says.actor_id)
        actor(world, raylet, "guest", {}, group_id=group_id)
        shown = await person.look_up("parent")
        assert [x in shown for x in ("child", group_id, "guest", "independent")] == [1, 1, 1, 0]

    @pytest.mark.parametrize(
        ("recorded", "last_use"),
        [(0, "unknown, because Ray's record"), (1, "5m ago or later"), (2, "5m ago\n")],
    )
    async def test_a_gap_in_rays_record_of_the_calls_is_shown(
        self, world, raylet, person, recorded, last_use
    ):
        process = actor(world, raylet, "model")
        process.become(tasks_run=2)
        call = RecordedTask(clock.wall_time() - 300, actor_id=process.says.actor_id)
        world.recorded_tasks += [call] * recorded
        assert f"Last use    {last_use}" in await person.look_up("model")

    async def test_a_frozen_actor_is_never_shown_as_unused(self, world, raylet, person):
        actor(world, raylet, "model").answers = False
        shown = await person.look_up("model")
        assert "unknown, because a worker does not answer" in shown
        assert "any unfinished tasks" in shown
        assert "Free now" in await person.release()

    async def test_a_group_is_never_shown_as_empty_if_its_workers_do_not_answer(
        self, world, raylet, person
    ):
        _, inside = group(world, raylet)
        world.task(raylet, world.owner(raylet), inside).answers = False
        shown = await person.look_up("sweep", Type.PLACEMENT_GROUP)
        assert ("does not answer" in shown, "nothing" in shown) == (True, False)


class TestSuccess:
    async def test_a_restartable_actor_stays_ended(self, world, raylet, person):
        process = actor(world, raylet, "model", max_restarts=-1)
        await person.look_up("model")
        await person.release()
        assert world.actors[process.says.actor_id].state is ActorState.DEAD

    async def test_a_gpu_that_waiting_work_takes_is_a_success(self, world, raylet, person):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before["actor"].append(lambda: world.healthy_actor(raylet))
        assert "Taken by waiting work: 1 GPU" in await person.release()

    async def test_a_gpu_that_was_free_before_is_not_taken_for_the_released_one(
        self, world, raylet, person
    ):
        actor(world, sized(raylet, GPU=2, CPU=4), "model")
        raylet.stale_requests.append(GPU)
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match="is neither free"):
            await person.release()

    async def test_a_worker_that_was_starting_does_not_excuse_a_new_leak(
        self, world, raylet, person
    ):
        actor(world, sized(raylet, GPU=2, CPU=4), "model")
        starting = world.orphan(raylet)
        raylet.stale_requests.append(GPU)
        await person.look_up("model")
        world.before[KILL].append(lambda: world.start_actor_on(starting))
        with pytest.raises(Unconfirmed, match="is neither free"):
            await person.release()

    async def test_a_taken_gpu_is_no_success_while_the_nodes_workers_do_not_answer(
        self, world, raylet, person
    ):
        actor(world, raylet, "model")
        raylet.stale_requests.append(GPU)
        world.owner(raylet).answers = False
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match="is neither free"):
            await person.release()

    async def test_a_worker_with_no_row_in_the_gcs_does_not_pass_for_waiting_work(
        self, world, raylet, person
    ):
        actor(world, raylet, "model")
        world.row_of, person.ray.ignored = lambda _: None, ["worker"]
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match="still runs"):
            await person.release()

    async def test_a_worker_that_outlives_its_actor_exits_when_it_is_asked_as_that_actor(
        self, world, raylet, person
    ):
        actor(world, raylet, "model")
        person.ray.ignored = ["worker"]
        await person.look_up("model")
        assert "Free now: 1 GPU" in await person.release()

    async def test_a_frozen_worker_that_outlives_its_actor_is_no_success(
        self, world, raylet, person
    ):
        process = actor(world, raylet, "model", {})
        process.answers, process.dies, person.ray.ignored = False, False, ["worker"]
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match="still runs"):
            await person.release()

    @pytest.mark.parametrize("is_taken", [False, True])
    async def test_the_name_of_a_resource_stays_text(self, world, raylet, person, is_taken):
        odd = {"\x1b[2Jlicence": 1}
        actor(world, sized(raylet, **odd), "model", odd)
        raylet.stale_requests += [odd] * is_taken
        await person.look_up("model")
        with contextlib.suppress(Unconfirmed):
            await person.release()
        assert r"1 \x1b[2Jlicence" in person.ray.stored[-1]["message"]

    async def test_only_the_actors_inside_the_group_end(self, world, raylet, person):
        group_id, inside = group(world, sized(raylet, GPU=2, CPU=4))
        other_id, inside_the_other = world.group(raylet)
        tenant = actor(world, raylet, "tenant", inside, group_id=group_id)
        neighbour = actor(world, raylet, "neighbour", inside_the_other, group_id=other_id)
        outsider = actor(world, raylet, "outsider", {})
        assert "neighbour" not in await person.look_up("sweep", Type.PLACEMENT_GROUP)
        await person.release()
        assert [each.alive for each in (tenant, neighbour, outsider)] == [False, True, True]

    async def test_the_actors_inside_end_before_their_group(self, world, raylet, person):
        group_id, inside = group(world, raylet)
        actor(world, raylet, "tenant", inside, group_id=group_id)
        await person.look_up("sweep", Type.PLACEMENT_GROUP)
        assert "Free now: 1 GPU" in await person.release()
        assert [x for x in world.calls if x in (KILL, REMOVE)] == [KILL, REMOVE]

    @pytest.mark.parametrize(
        ("ignored", "doubt"),
        [(KILL, "as alive"), (REMOVE, "as CREATED"), ("bundles", "still reserves")],
    )
    async def test_a_call_without_effect_is_no_success(self, world, raylet, person, ignored, doubt):
        group_id, inside = group(world, raylet)
        actor(world, raylet, "tenant", inside, group_id=group_id)
        await person.look_up("sweep", Type.PLACEMENT_GROUP)
        person.ray.ignored = [ignored]
        with pytest.raises(Unconfirmed, match=doubt):
            await person.release()
        assert person.events[-1] == "ReleaseUnconfirmed"

    async def test_the_worker_of_an_actor_that_would_restart_is_not_asked_to_exit(
        self, world, raylet, person
    ):
        actor(world, raylet, "model", max_restarts=-1)
        await person.look_up("model")
        person.ray.ignored = [KILL]
        with pytest.raises(Unconfirmed, match="as alive"):
            await person.release()
        assert world.kills == []

    async def test_a_worker_that_outlives_its_actor_is_asked_to_exit_and_is_no_success(
        self, world, raylet, person
    ):
        process = actor(world, raylet, "model")
        process.dies, person.ray.ignored = False, ["worker"]
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match="still runs"):
            await person.release()
        assert [killed for killed, _ in world.kills] == [process]

    async def test_a_gpu_that_a_stale_request_takes_is_no_success(self, world, raylet, person):
        actor(world, raylet, "model")
        raylet.stale_requests.append(GPU)
        await person.look_up("model")
        with pytest.raises(Unconfirmed, match=r"1 GPU on .* is neither free"):
            await person.release()

    async def test_a_kill_whose_reply_is_lost_is_not_called_harmless(self, world, raylet, person):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.before[KILL].append(raising(GcsError(Cause.UNREACHABLE, "No answer.")))
        with pytest.raises(Unconfirmed, match="No answer"):
            await person.release()
