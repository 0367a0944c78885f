"""Tests on the model of the races and faults that a release must withstand."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lease_reaper.model.errors import Cause, GcsError, ReadError, UsageError
from lease_reaper.model.facts import ActorState
from lease_reaper.model.last_use import RecordedTask
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.waiting import Type
from lease_reaper.release import steps, wording
from lease_reaper.release.ending import Unconfirmed
from lease_reaper.release.names import NoSingleMatch
from lease_reaper.release.record import Signer
from lease_reaper.runtime import clock
from tests.scanner.test_advice import sized
from tests.support.connection import ScriptedConnection, Server
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

KILL, REMOVE, PUT = "KillActorViaGcs", "RemovePlacementGroup", "InternalKVPut"


class Worker(Server):
    async def call(self, name, read, *, intended_actor_id, force_kill):
        await self.connection.kill(self.process, intended_actor_id.hex(), "It was released.")


class Connection(ScriptedConnection):
    """The model, with the calls of a release. Those in `ignored` succeed and do nothing."""

    ignored = ()

    @property
    def gcs_rpc(self):
        return self

    def worker(self, node, row):
        return contextlib.nullcontext(Worker(self, node, self.cluster.worker(row.id)))

    async def first_offered(self, *names):
        return names[0]

    async def call(self, name, read, **fields):
        world, method = self.cluster, name.partition("/")[2]
        await self.request(method)
        if method == KILL and KILL not in self.ignored:
            actor = world.actors[fields["actor_id"].hex()]
            world.actors[actor.id] = replace(actor, state=ActorState.DEAD)
            if actor.worker_id and "worker" not in self.ignored:
                world.end(world.worker(actor.worker_id))
        elif method == REMOVE and REMOVE not in self.ignored:
            world.change_group(group_id := fields["placement_group_id"].hex(), state="REMOVED")
            if "bundles" not in self.ignored:
                for raylet in world.raylets.values():
                    world.deliver_release(raylet, group_id)
        return read(SimpleNamespace(status=SimpleNamespace(code=0)))


class Person:
    """Looks a holder up, and later releases it. `events` are the reasons that were posted."""

    def __init__(self, world):
        self.world, self.ray = world, Connection(world)
        self.events, self.warnings = [], []

    async def look_up(self, name, kind=Type.ACTOR):
        self.shown = await steps.look_up(self.ray, kind, name, "user")
        return "\n".join(wording.description(self.shown, clock.wall_time()))

    async def release(self, *, yes=False):
        async def post_event(reason, _):
            await self.ray.request("event")
            self.events.append(reason)

        return await steps.release(
            self.ray,
            self.shown,
            source=self.world,
            signer=Signer("alice", post_event),
            user_key="user",
            even_if_used=yes,
            warn=self.warnings.append,
        )

    @contextlib.contextmanager
    def ends_nothing(self, match, error=steps.NotReleased):
        with pytest.raises(error, match=match):
            yield
        assert not {KILL, REMOVE} & set(self.world.calls)


@pytest.fixture
def person(world):
    return Person(world)


@pytest.fixture
def raylet(world):
    return sized(world.add_node(), GPU=1, CPU=4)


def actor(world, raylet, name, resources=GPU, **row):
    process = world.healthy_actor(raylet, resources=resources)
    actor_id = process.says.actor_id
    row = {"name": name, "resources": resources, "started": 1, **row}
    world.actors[actor_id] = replace(world.actors[actor_id], **row)
    return process


def group(world, raylet):
    group_id, inside = world.group(raylet)
    world.change_group(group_id, name="sweep", created=2000)
    return group_id, inside


def raising(error):
    def fail():
        raise error

    return fail


class TestTheRecord:
    async def test_the_record_comes_before_the_last_read_and_the_kill(self, world, raylet, person):
        actor(world, raylet, "model")
        await person.look_up("model")
        world.calls.clear()
        assert await person.release() == f"Free now: 1 GPU on {raylet.node.address}."
        assert world.calls[:2] == ["event", PUT]
        assert world.calls[world.calls.index(KILL) - 1] == "get_stats"
        assert person.events == ["ReleaseRequested", "Released"]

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

    async def test_all_that_ends_with_an_actor_is_shown(self, world, raylet, person):
        parent = actor(world, raylet, "parent")
        child = actor(world, raylet, "child", {}, creator=parent.id)
        actor(world, raylet, "independent", {}, creator=parent.id, detached=True)
        group_id, _ = world.group(raylet, {"CPU": 1})
        world.change_group(group_id, creator=child.says.actor_id)
        actor(world, raylet, "guest", {}, group_id=group_id)
        shown = await person.look_up("parent")
        assert [x in shown for x in ("child", group_id, "guest", "independent")] == [1, 1, 1, 0]

    async def test_a_frozen_actor_is_never_shown_as_unused(self, world, raylet, person):
        actor(world, raylet, "model").answers = False
        assert "unknown, because a worker does not answer" in await person.look_up("model")
        assert "Free now" in await person.release()

    async def test_a_group_is_never_shown_as_empty_if_its_workers_do_not_answer(
        self, world, raylet, person
    ):
        _, inside = group(world, raylet)
        world.task(raylet, world.owner(raylet), inside).answers = False
        shown = await person.look_up("sweep", Type.PLACEMENT_GROUP)
        assert ("does not answer" in shown, "nothing" in shown) == (True, False)


class TestSuccess:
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
