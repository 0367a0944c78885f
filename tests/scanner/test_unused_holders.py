"""Tests on the model of the advice on unused actors and placement groups, and of Ray's own."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.last_use import last_call, last_work, unfinished_tasks
from lease_reaper.controller.kinds import operator_kinds
from lease_reaper.kinds.forgotten_actor import ForgottenActor
from lease_reaper.kube.annotations import Annotations
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import (
    Actor,
    ActorState,
    Bundle,
    PlacementGroup,
    Task,
    WorkerStats,
    WorkerTasks,
)
from lease_reaper.model.jobs import Job
from lease_reaper.model.last_use import LastUse, RecordedTask, TaskRecord
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.rays_own import Manager, RaysOwn
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type
from lease_reaper.runtime import clock
from tests.scanner.test_advice import advice, named, sized, wait
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

HOUR = 3600


def ago(seconds):
    return clock.wall_time() - seconds


@pytest.fixture
def gpu_node(world):
    sized(world.head)
    return sized(world.add_node(started=10**6), GPU=2, CPU=4)


def detached(world, raylet, *, finished=True, calls=(), **row):
    """Add a detached actor that started an hour ago. `calls` are the times that Ray recorded."""
    process = world.healthy_actor(raylet)
    actor = world.actors[process.says.actor_id]
    world.actors[actor.id] = replace(actor, detached=True, started=ago(HOUR), **row)
    world.jobs[actor.job_id] = Job(actor.job_id, finished, "nightly", "alice")
    world.recorded_tasks += [RecordedTask(x, actor_id=actor.id) for x in (ago(HOUR), *calls)]
    process.become(tasks_run=1 + len(calls))
    return process


class TestForgottenActor:
    async def test_two_unused_actors_get_advice_once_they_block_a_request(self, world, gpu_node):
        first = detached(world, gpu_node, name="notebook", calls=[ago(1230)])
        detached(world, gpu_node)
        assert await advice(world) == [], "nobody waits"
        assert "jobs" not in world.calls
        wait(world, gpu_node, "urgent", {"GPU": 2})
        findings = await advice(world)
        assert named(findings) == [("forgotten-actor", ["urgent"])] * 2
        reason = findings[0].evidence.reason
        assert reason.startswith("Detached actor notebook")
        assert "no call for at least 20m" in reason
        assert "(submission nightly, user alice) has finished" in reason
        assert "would lose its state" in reason
        assert reason.endswith(f"--actor {first.says.actor_id}.")
        assert world.calls.count("task_record") == 2, "once for each actor"

    async def test_an_unused_actor_gets_no_advice_if_a_busy_one_blocks_the_request_too(
        self, world, gpu_node
    ):
        detached(world, gpu_node)
        detached(world, gpu_node, calls=[ago(5)])
        wait(world, gpu_node, "urgent", {"GPU": 2})
        assert await advice(world) == []

    async def test_the_ten_minutes_begin_when_a_long_call_ends(self, world, gpu_node):
        actor = detached(world, sized(gpu_node, GPU=1, CPU=4), calls=[ago(HOUR)])
        actor.become(tasks_running=1)
        wait(world, gpu_node, "urgent")
        assert await advice(world, HOUR + 1) == []
        actor.become(tasks_running=0)
        assert await advice(world, 650) == []
        assert len(await advice(world, 120)) == 1

    async def test_a_call_that_outlived_its_caller_may_have_ended_just_now(self, world, gpu_node):
        detached(world, sized(gpu_node, GPU=1, CPU=4), calls=[ago(HOUR - 60)])
        world.recorded_tasks[-1] = replace(world.recorded_tasks[-1], has_ended=False)
        wait(world, gpu_node, "urgent")
        assert await advice(world, 590) == []
        assert len(await advice(world, 120)) == 1

    @pytest.mark.parametrize("recorded", [1, 2])
    def test_the_record_does_not_date_the_last_call_of_an_actor_that_has_restarted(self, recorded):
        actor = Actor("a", ActorState.ALIVE, started=5, restarts=1)
        worker, record = WorkerStats("w", tasks_run=recorded), [RecordedTask(9)] * recorded
        assert last_call(actor, worker, TaskRecord(record)) == LastUse(latest=9)

    async def test_an_actor_that_is_inside_a_call_at_first_sight_gets_no_advice(
        self, world, gpu_node
    ):
        detached(world, sized(gpu_node, GPU=1, CPU=4)).become(tasks_running=1)
        wait(world, gpu_node, "urgent")
        await world.run(HOUR)
        assert world.changes_to(Outcome.ADVICE) == []
        record, worker = TaskRecord(), WorkerStats("w", tasks_run=1, tasks_running=1)
        assert last_call(Actor("a", ActorState.ALIVE, started=5), worker, record).is_running

    @pytest.mark.parametrize("work", ["actor", "running task", "waiting task"])
    async def test_an_actor_gets_no_advice_while_other_work_would_end_with_it(
        self, world, gpu_node, work
    ):
        coordinator = detached(world, sized(gpu_node, GPU=1, CPU=4))
        child = world.owner(gpu_node).says.actor_id
        row = replace(world.actors[child], creator=coordinator.id, detached=True)
        world.actors[child] = replace(row, detached=work != "actor")
        if work == "running task":
            world.task(gpu_node, coordinator, {"CPU": 1})
        elif work == "waiting task":
            coordinator.waits_for = [Task("id", "train", GPU)]
        wait(world, gpu_node, "urgent")
        assert await advice(world, 900) == []
        world.actors[child], coordinator.owns, coordinator.waits_for = row, set(), []
        assert len(await advice(world, 120)) == 1

    async def test_a_list_of_tasks_that_is_cut_short_does_not_count_as_empty(self):
        async def worker_tasks(*_):
            return WorkerTasks(is_whole=False)

        assert (
            await unfinished_tasks(SimpleNamespace(worker_tasks=worker_tasks), None, None) is None
        )

    async def test_an_actor_whose_job_is_not_in_the_table_gets_no_advice(self, world, gpu_node):
        detached(world, sized(gpu_node, GPU=1, CPU=4))
        world.jobs.clear()
        wait(world, gpu_node, "urgent")
        assert await advice(world) == []

    async def test_an_actor_that_misses_a_question_gets_no_advice(self, world, gpu_node):
        detached(world, sized(gpu_node, GPU=1, CPU=4)).firewalled = True
        wait(world, gpu_node, "urgent")
        assert await advice(world) == []

    async def test_a_call_in_the_queue_that_is_not_counted_yet_withdraws_the_advice(
        self, world, gpu_node
    ):
        actor = detached(world, sized(gpu_node, GPU=1, CPU=4))
        wait(world, gpu_node, "urgent")
        assert len(await advice(world)) == 1
        actor.become(tasks_running=1)
        is_asked = asyncio.Event()
        world.after["get_stats"].append(is_asked.set)
        await is_asked.wait()
        assert await advice(world, 1) == []

    async def test_an_actor_that_falls_silent_gets_no_advice(self, world, gpu_node):
        actor = detached(world, sized(gpu_node, GPU=1, CPU=4))
        wait(world, gpu_node, "urgent")
        world.kinds = [ForgottenActor()]

        def fall_silent():
            actor.answers = False

        def answer():
            actor.answers = True

        world.before["worker_tasks"] += [fall_silent] * 100
        world.before["get_stats"] += [answer] * 100
        assert await advice(world) == []

    async def test_an_actor_that_is_not_detached_gets_no_advice(self, world, gpu_node):
        actor_id = detached(world, sized(gpu_node, GPU=1, CPU=4)).says.actor_id
        world.actors[actor_id] = replace(world.actors[actor_id], detached=False)
        wait(world, gpu_node, "urgent")
        assert await advice(world) == []

    async def test_an_actor_gets_no_advice_for_work_that_waits_for_another_pool(
        self, world, gpu_node
    ):
        red, blue = gpu_node, world.add_node(started=10**6)
        sized(red, GPU=1, CPU=4, red=1), sized(blue, GPU=1, CPU=4, blue=1)
        detached(world, red), world.healthy_actor(blue)
        wait(world, blue, "rollout", GPU | {"blue": 1})
        assert await advice(world) == []

    async def test_an_actor_gets_no_advice_for_work_that_wants_only_its_cpu(self, world, gpu_node):
        detached(world, sized(gpu_node, GPU=1, CPU=1))
        wait(world, gpu_node, "small", {"CPU": 1})
        wait(world, gpu_node, "too large", {"GPU": 8})
        assert "forgotten-actor" not in [each.kind.name for each in await advice(world)]

    async def test_the_advice_does_not_make_a_raylet_give_up_on_a_frozen_worker(
        self, world, gpu_node
    ):
        """An old Ray can no longer end a frozen worker once its raylet has tried to call it."""
        world.kinds = [ForgottenActor()]
        detached(world, sized(gpu_node, GPU=1, CPU=4))
        wait(world, gpu_node, "urgent")
        assert len(await advice(world)) == 1
        assert "node_stats" not in world.calls

    async def test_short_calls_that_ray_does_not_record_keep_the_advice_away(self, world, gpu_node):
        actor = detached(world, sized(gpu_node, GPU=1, CPU=4))
        wait(world, gpu_node, "urgent")
        for count in range(2, 8):
            actor.become(tasks_run=count)
            assert await advice(world, 500) == []
        assert len(await advice(world, 240)) == 1
        actor.become(tasks_run=8)
        assert await advice(world) == [], "a new call withdraws it"

    @pytest.mark.parametrize(
        "row",
        [
            {"finished": False},
            {"name": "_ray_internal_job_actor_nightly"},
            {"name": "SERVE_REPLICA::a#b#c", "namespace": "serve"},
            {"module": "ray.data._internal.stats"},
            {"group_id": "of serve"},
        ],
        ids=str,
    )
    async def test_rays_own_actors_and_those_of_a_running_job_get_no_advice(
        self, world, gpu_node, row
    ):
        world.groups.append(PlacementGroup("of serve", "SERVE_REPLICA::a#b#c", 0, []))
        detached(world, sized(gpu_node, GPU=1, CPU=4), **row)
        wait(world, gpu_node, "urgent")
        assert await advice(world, 900) == []


class TestIdlePlacementGroup:
    def old_group(self, world, raylet, **row):
        group_id, inside = world.group(raylet, {"GPU": 2})
        world.change_group(group_id, **{"created": ago(HOUR), **row})
        return group_id, inside

    async def test_the_advice_says_whose_it_is_and_counts_from_the_last_task(self, world, gpu_node):
        group_id, _ = self.old_group(world, gpu_node)
        world.jobs[group_id[-8:]] = Job(group_id[-8:], False, "sweep", "alice")
        world.recorded_tasks += [RecordedTask(ago(1230), group_id), RecordedTask(ago(1), "other")]
        [finding] = await advice(world)
        assert "(submission sweep, user alice) reserves 2 GPU" in finding.evidence.reason
        assert "no work in it for at least 20m" in finding.evidence.reason
        assert "would fail any work that is sent to it later" in finding.evidence.reason

    async def test_a_new_group_gets_no_advice_for_ten_minutes(self, world, gpu_node):
        self.old_group(world, gpu_node, created=ago(60))
        assert await advice(world) == []

    @pytest.mark.parametrize("second_node", ["has a task", "has not reported its bundle"])
    async def test_a_group_must_be_seen_empty_on_all_its_nodes(self, world, gpu_node, second_node):
        group_id, inside = self.old_group(world, gpu_node)
        other = sized(world.add_node(started=10**6), GPU=2, CPU=4)
        bundles = [Bundle(n, x.node.id, {"GPU": 2}) for n, x in enumerate((gpu_node, other))]
        world.change_group(group_id, bundles=bundles)
        if second_node == "has a task":
            other.bundles[group_id] = {"GPU": 2}
            world.task(other, world.owner(other), inside)
        assert await advice(world) == []

    async def test_a_call_to_an_actor_that_the_gcs_has_forgotten_may_have_been_inside(
        self, world, gpu_node
    ):
        self.old_group(world, gpu_node)
        world.recorded_tasks.append(RecordedTask(ago(25), actor_id="forgotten"))
        assert await advice(world) == []

    async def test_a_trial_that_no_scan_saw_keeps_the_advice_away(self, world, gpu_node):
        group_id, _ = self.old_group(world, gpu_node)
        world.recorded_tasks.append(RecordedTask(ago(25), group_id))
        assert await advice(world) == []

    async def test_a_call_to_an_actor_that_has_left_the_group_counts(self, world, gpu_node):
        group_id, _ = self.old_group(world, gpu_node)
        world.actors["gone"] = Actor("gone", ActorState.DEAD, group_id=group_id)
        world.recorded_tasks.append(RecordedTask(ago(25), actor_id="gone"))
        assert await advice(world) == []

    async def test_there_is_no_advice_where_ray_records_no_tasks(self, world, gpu_node):
        self.old_group(world, gpu_node)
        world.recorded_tasks.clear()
        assert await advice(world, 900) == []

    async def test_a_record_that_cannot_be_read_is_reported_and_gives_no_advice(
        self, world, gpu_node
    ):
        def fail():
            raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

        self.old_group(world, gpu_node)
        world.before["task_record"] += [fail] * 100
        assert await advice(world) == []
        assert "did not answer" in str(world.scanner.status().advice_error)

    @pytest.mark.parametrize("latest", [None, 7000])
    async def test_a_record_that_is_cut_short_counts_only_as_far_back_as_it_goes(
        self, world, latest
    ):
        inside = [RecordedTask(latest, "g")] if latest else []
        record = TaskRecord([RecordedTask(9000), *inside], reaches_back_to=8000)
        use = await last_work(PlacementGroup("g", "", 1, []), record, (), world.connect().actor)
        assert use == LastUse(latest=latest, unused_since=8000)

    async def test_a_group_that_is_older_than_the_gcs_is_watched_for_ten_minutes(
        self, world, gpu_node
    ):
        self.old_group(world, gpu_node, created=world.head.node.started - 1)
        assert await advice(world, 590) == []
        assert len(await advice(world, 120)) == 1

    async def test_the_ten_minutes_begin_when_a_task_that_ray_did_not_record_ends(
        self, world, gpu_node
    ):
        _, inside = self.old_group(world, gpu_node)
        # As on an old Ray, the task takes one of the two GPUs, and none of the bundle's marker.
        one_gpu = {name: 1 for name in inside if name.startswith("GPU")}
        task = world.task(gpu_node, world.owner(gpu_node), one_gpu)
        assert await advice(world, HOUR) == []
        world.end(task)
        assert await advice(world, 590) == []
        assert len(await advice(world, 180)) == 1

    async def test_an_actor_that_takes_nothing_of_its_bundle_is_work(self, world, gpu_node):
        group_id, _ = self.old_group(world, gpu_node)
        actor_id = world.owner(gpu_node).says.actor_id
        world.actors[actor_id] = replace(world.actors[actor_id], group_id=group_id)
        assert await advice(world) == []

    async def test_a_group_that_serve_has_made_gets_no_advice(self, world, gpu_node):
        self.old_group(world, gpu_node, name="SERVE_REPLICA::app#Chat#abc")
        assert await advice(world) == []


class TestTheOperatorsMeasurements:
    @pytest.fixture(params=["forgotten-actor", "idle-placement-group"])
    async def measured(self, request, world, gpu_node):
        """Add an unused holder, and run the operator's kinds. Its `use` is what the account has."""
        sized(gpu_node, GPU=1, CPU=4)
        if request.param == "forgotten-actor":
            holder = Holder(Type.ACTOR, "", 1, id=detached(world, gpu_node).says.actor_id)
        else:
            holder = Holder(Type.PLACEMENT_GROUP, "", 1, id=world.group(gpu_node, {"GPU": 1})[0])
            world.change_group(holder.id, created=ago(HOUR))
        wait(world, gpu_node, "urgent")
        measured = SimpleNamespace(use=None, is_inside=False)

        def account():
            holders = [replace(holder, use=Use(measured.use))]
            if measured.is_inside:
                holders = [Holder(Type.PLACEMENT_GROUP, "", 1, id="around", inside=holders)]
            node = NodeAllocation(gpu_node.node, 1, 0, 0, holders)
            return Allocation("GPU", [node]) if measured.use else None

        # An exemption from `idle-gpu` must not hide the account from these kinds.
        exempt = Annotations(idle_exempt_until=ago(-HOUR))
        world.kinds = operator_kinds(account, SimpleNamespace(annotations=exempt))
        return measured

    async def test_an_unused_holder_gets_no_advice_while_its_gpu_works(self, world, measured):
        measured.use = UseState.BUSY
        assert await advice(world, HOUR) == []
        measured.use = UseState.IDLE
        assert len(await advice(world, 80)) == 1

    async def test_a_holder_is_found_inside_a_placement_group_too(self, world, measured):
        measured.use, measured.is_inside = UseState.BUSY, True
        assert await advice(world, 300) == []

    async def test_an_operator_that_has_just_started_waits_for_its_first_samples(
        self, world, measured
    ):
        await world.run(5)
        measured.use = UseState.UNKNOWN
        await world.run(60)
        measured.use = UseState.BUSY
        await world.run(HOUR)
        assert world.changes_to(Outcome.ADVICE) == []

    async def test_a_holder_whose_cards_cannot_be_measured_still_gets_advice(self, world, measured):
        measured.use = UseState.UNKNOWN
        assert len(await advice(world, 120)) == 1


class TestRaysOwn:
    def actor(self, name, **row):
        return Actor(name, ActorState.ALIVE, f"worker of {name}", **row)

    def test_what_a_library_has_made_is_its_own_unless_that_is_a_detached_actor(self):
        actors = [
            self.actor("controller", module="ray.train.v2._internal.execution.controller"),
            self.actor("child", creator="worker of controller"),
            self.actor("grandchild", creator="worker of child"),
            self.actor("inside", group_id="made"),
            self.actor("detached", creator="worker of controller", detached=True),
            self.actor("lookalike", module="ray.training_tools"),
        ]
        own = RaysOwn(actors, [PlacementGroup("made", "", 0, [], creator="controller")])
        assert list(map(own.manager_of_actor, actors)) == [*[Manager.TRAIN] * 4, None, None]
        assert own.manager_of_group("made") is Manager.TRAIN

    def test_a_users_group_is_rays_own_while_it_holds_rays_actor_but_its_neighbour_is_not(self):
        mapper = self.actor("mapper", module="ray.data._internal.execution", group_id="g")
        neighbour = self.actor("neighbour", group_id="g")
        own = RaysOwn([mapper, neighbour], [PlacementGroup("g", "mine", 0, [])])
        assert (own.manager_of_group("g"), own.manager_of_actor(neighbour)) == (Manager.DATA, None)

    def test_two_actors_whose_workers_made_each_other_are_a_users(self):
        actors = [self.actor("a", creator="worker of b"), self.actor("b", creator="worker of a")]
        assert RaysOwn(actors, []).manager_of_actor(actors[0]) is None

    @pytest.mark.parametrize("kind", [Type.ACTOR, Type.PLACEMENT_GROUP])
    def test_gpus_marks_only_a_users_holder_as_perhaps_forgotten(self, kind):
        holder = Holder(kind, "model", 1, job_finished=True)
        assert holder.may_be_forgotten
        assert not replace(holder, managed_by=Manager.SERVE).may_be_forgotten
