"""Tests of tasks whose raylet missed their owner's death, and of healthy tasks that look alike.

They run on the model. The remedy is to publish a notice of the death again.
"""

import asyncio

import pytest

from lease_reaper.account import owners
from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model import deaths
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import ActorState, Task, WorkerRow
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.remedies.remedy import HOLD_TIMEOUT_SECONDS
from lease_reaper.scanner import events
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 1000
WOULD_REAP = (Outcome.WOULD_REAP, None)
OWNER_SILENT = (Outcome.HELD, Hold.OWNER_SILENT)
ASKING = {"live_workers", "dead_workers", "worker_tasks", "node_table"}


@pytest.fixture
def home(world):
    return world.add_node()


@pytest.fixture
async def owner(world, home):
    return world.owner(home)


def make(world, node, owner, form):
    """Make a task's lease in one of `FORMS`. A blocked task waits in `ray.get`."""
    if "unlisted" in form:
        node.cap = 0
        world.idle_worker(node)
    task = world.task(node, owner, runs=form != "granted later")
    task.blocked = form == "blocked"
    if "ended" in form:
        task.finish()
    return task


def miss_the_new_gcs(world, *raylets):
    """Fail over, and leave these raylets unsubscribed, as can happen on an older Ray.

    In the model, `end` dates a death more than five minutes after the failover.
    """
    world.replace_head()
    for raylet in world.raylets.values():
        raylet.gcs_restarts = 1 if raylet in raylets else 2
    for raylet in raylets:
        raylet.kills, raylet.subscribed, raylet.in_dumps["serial"] = False, False, 1


def starting_detached_actor(world, raylet, creator):
    process = world.healthy_actor(raylet, resources={})
    process.become(tasks_running=1)
    row = world.actors[process.says.actor_id]
    row.detached, row.creator = True, creator.id


FORMS = ["ended", "granted later", "running", "blocked", "ended, unlisted", "running, unlisted"]


@pytest.mark.parametrize("form", FORMS)
class TestEachFormOfOrphanedTask:
    async def test_an_audit_reports_the_orphaned_task_and_publishes_nothing(
        self, world, node, owner, form
    ):
        world.policy = Policy()
        make(world, node, owner, form)
        world.die_unheard(owner)
        status = await world.run(90)
        assert (world.outcomes, world.notices) == ([WOULD_REAP], [])
        assert status.leaked == {("orphaned-task", "GPU"): 1, ("orphaned-task", "CPU"): 1}
        await world.run(LONG)
        assert (world.outcomes, world.heard(events.FindingCleared)) == ([WOULD_REAP], [])

    async def test_the_death_is_published_and_no_worker_is_killed(
        self, world, node, home, owner, form
    ):
        orphan, healthy = make(world, node, owner, form), world.task(node, world.owner(home))
        world.die_unheard(owner)
        status = await world.run(LONG)
        assert (world.notices, world.kills) == ([[owner.id]], [])
        assert (orphan.alive, healthy.alive, world.reclaimed_gpus) == (False, True, 1)
        assert (world.outcomes, status.complete) == ([(Outcome.REAPED, None)], True)

    async def test_an_orphaned_task_is_held_while_a_possible_owner_is_silent(
        self, world, node, home, owner, form
    ):
        orphan, stopped = make(world, node, owner, form), world.owner(home)
        stopped.answers = False
        world.die_unheard(owner)
        await world.run(150)
        assert (world.outcomes, world.notices) == ([OWNER_SILENT], [])
        stopped.answers = True
        await world.run(140)
        assert not orphan.alive

    async def test_a_worker_that_stays_silent_does_not_hold_an_orphaned_task_forever(
        self, world, node, home, owner, form
    ):
        orphan = make(world, node, owner, form)
        world.owner(home).answers = False
        world.die_unheard(owner)
        await world.run(HOLD_TIMEOUT_SECONDS + 100)
        assert (orphan.alive, world.reclaimed_gpus, world.notices) == (False, 1, [[owner.id]])

    async def test_a_raylet_that_never_subscribed_is_told_to_subscribe_before_the_notices(
        self, world, node, owner, form
    ):
        orphan = make(world, node, owner, form)
        miss_the_new_gcs(world, node)
        await world.run(100)
        world.end(owner)
        await world.run(LONG)
        assert (orphan.alive, world.resubscribed) == (False, [node])
        assert (world.reclaimed_gpus, world.changes_to(Outcome.FAILED)) == (1, [])


class TestBesideAStoppedWorker:
    @pytest.fixture
    async def stopped(self, world, home):
        process = world.owner(home, job_id="03000000")
        process.answers, process.prestarted = False, True
        return process

    async def test_a_stopped_actor_does_not_delay_the_reaping_of_other_jobs_tasks(
        self, world, node, home, stopped
    ):
        dead = [world.owner(home, job_id) for job_id in ("01000000", "02000000")]
        orphans = [world.task(node, each) for each in dead]
        orphans[0].finish()
        its_own = world.task(node, stopped)
        for each in dead:
            world.die_unheard(each)
        await world.run(150)
        assert [each.alive for each in (*orphans, its_own)] == [False, False, True]

    async def test_the_leases_of_a_stopped_owner_survive_and_open_no_breaker(
        self, world, node, home, stopped
    ):
        world.die_unheard(world.owner(home, job_id="03000000"))
        leases = []
        for _ in range(4):
            leases.append(world.task(node, stopped))
            leases[-1].finish()
            status = await world.run(LONG)
        assert (all(each.alive for each in leases), world.outcomes) == (True, [OWNER_SILENT] * 4)
        assert (len(world.notices), status.breaker_open) == (4, False)
        assert world.changes_to(Outcome.FAILED) == []

    async def test_an_audit_never_calls_the_lease_of_a_stopped_owner_a_proven_leak(
        self, world, node, home, stopped
    ):
        world.policy = Policy()
        world.task(node, stopped).finish()
        world.die_unheard(world.owner(home, job_id="03000000"))
        await world.run(LONG)
        assert (world.outcomes, world.notices) == ([OWNER_SILENT], [])

    async def test_the_timeout_for_a_silent_owner_does_not_endanger_a_starting_detached_actor(
        self, world, node, home, owner, stopped
    ):
        node.kills = False
        world.task(node, owner, runs=False)
        starting_detached_actor(world, home, owner)
        world.die_unheard(owner)
        await world.run(LONG)
        assert (world.outcomes, world.notices) == ([OWNER_SILENT], [])


class TestARayletThatMissedTheNewGcs:
    async def test_an_audit_does_not_tell_a_raylet_to_subscribe(self, world, node, owner):
        world.policy = Policy()
        world.task(node, owner).finish()
        miss_the_new_gcs(world, node)
        world.end(owner)
        await world.run(LONG)
        assert (world.outcomes, world.resubscribed) == ([WOULD_REAP], [])

    async def test_an_unsubscribed_raylet_with_only_healthy_tasks_is_left_alone(
        self, world, node, home, owner
    ):
        world.task(node, owner)
        miss_the_new_gcs(world, node)
        world.end(world.owner(home))
        status = await world.run(LONG)
        assert (world.events, world.resubscribed, status.complete) == ([], [], True)

    async def test_only_the_unsubscribed_raylets_are_told_to_subscribe(self, world, node, owner):
        second, subscribed = world.add_node(), world.add_node()
        for raylet in (subscribed, node, second):
            world.task(raylet, owner).finish()
        miss_the_new_gcs(world, node, second)
        world.die_unheard(owner)
        node.gcs_restarts = second.gcs_restarts = 1
        await world.run(200)
        assert (set(world.resubscribed), world.reclaimed_gpus) == ({node, second}, 3)
        assert world.changes_to(Outcome.FAILED) == []

    async def test_a_death_in_another_job_is_still_published_after_the_raylet_subscribes(
        self, world, node, home, owner
    ):
        other = world.owner(home, job_id="02000000")
        world.task(node, owner).finish()
        later = world.task(node, other)
        later.task_id = None
        miss_the_new_gcs(world, node)
        world.end(owner)
        world.end(other)
        await world.run(200)
        later.finish()
        await world.run(200)
        assert (world.resubscribed, later.alive) == ([node], False)

    async def test_a_raylet_is_not_told_to_subscribe_while_a_detached_actor_starts_on_it(
        self, world, node, home, owner
    ):
        """The raylet would also learn of ended nodes and jobs, and might kill the actor."""
        world.task(node, owner).finish()
        starting_detached_actor(world, node, world.owner(home))
        miss_the_new_gcs(world, node)
        world.end(owner)
        await world.run(LONG)
        held = (Outcome.HELD, Hold.DETACHED_ACTOR_STARTING)
        assert (world.outcomes, world.resubscribed) == ([held], [])

    async def test_a_sidecar_cures_an_unsubscribed_raylet_though_its_scan_reads_no_head(
        self, world, node, owner
    ):
        orphan = world.task(node, owner)
        orphan.finish()
        miss_the_new_gcs(world, node)
        world.unlisted = set(world.raylets) - {node.node.id}
        world.end(owner)
        await world.run(LONG)
        assert not orphan.alive


class TestBesideADetachedActor:
    """On an older Ray, a notice of its creator's death kills a detached actor that is starting.

    The actor is safe once its constructor has ended.
    """

    @pytest.fixture(autouse=True)
    async def orphan(self, world, node, owner):
        node.kills = False
        world.task(node, owner).finish()
        world.die_unheard(owner)

    @pytest.fixture
    async def child(self, world, home, owner):
        process = world.healthy_actor(home, resources={})
        row = world.actors[process.says.actor_id]
        row.detached, row.creator = True, owner.id
        return process, row

    @pytest.mark.parametrize("sign", ["pending", "restarting", "constructor runs", "silent"])
    async def test_the_notices_wait_until_the_detached_actor_has_started(
        self, world, owner, child, sign
    ):
        process, row = child
        states = {"pending": ActorState.PENDING_CREATION, "restarting": ActorState.RESTARTING}
        row.state = states.get(sign, ActorState.ALIVE)
        process.become(tasks_running=int(sign == "constructor runs"), job_id="02000000")
        process.answers = sign != "silent"
        await world.run(LONG)
        held = (Outcome.HELD, Hold.DETACHED_ACTOR_STARTING)
        assert (world.notices, world.outcomes) == ([], [held])

        row.state, process.answers = ActorState.ALIVE, True
        process.become(tasks_run=2, tasks_running=1)
        await world.run(LONG)
        assert world.notices == [[owner.id]]

    async def test_a_detached_actor_that_restarts_in_the_last_check_stops_the_notices(
        self, world, child
    ):
        world.before["refresh"].append(lambda: setattr(child[1], "state", ActorState.RESTARTING))
        await world.run(LONG)
        assert world.notices == []

    @pytest.mark.parametrize("why", ["its creator lives", "this Ray is newer"])
    async def test_a_detached_actor_that_the_notices_cannot_kill_does_not_delay_them(
        self, world, node, home, owner, child, why
    ):
        process, row = child
        process.become(tasks_running=1)
        if why == "its creator lives":
            row.creator = world.owner(home).id
        else:
            node.kills = True
        await world.run(100)
        assert world.notices == [[owner.id]]


class TestDeathNotices:
    async def test_one_publication_reaps_on_every_node(self, world, owner):
        for _ in range(5):
            world.task(world.add_node(), owner).finish()
        world.die_unheard(owner)
        status = await world.run(LONG)
        assert (len(world.notices), status.tally.reaps.total(), world.reclaimed_gpus) == (1, 5, 5)

    async def test_a_lost_publication_counts_as_one_failure_and_is_sent_again(self, world, owner):
        def lose():
            raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

        for _ in range(5):
            world.task(world.add_node(), owner).finish()
        world.die_unheard(owner)
        world.before["publish"].append(lose)
        status = await world.run(200)
        assert ["did not get through" in x.evidence.reason for x in status.findings] == [True] * 5
        status = await world.run(LONG)
        assert (status.breaker_open, len(world.notices), world.reclaimed_gpus) == (False, 2, 5)

    async def test_a_publication_that_a_broken_connection_interrupts_is_sent_again(
        self, world, node, owner
    ):
        async def cut():
            world.break_connection()
            await asyncio.sleep(5)

        task = world.task(node, owner)
        task.finish()
        world.die_unheard(owner)
        world.before["publish"].append(cut)
        await world.run(LONG)
        assert (len(world.notices), task.alive) == (2, False)
        assert "was interrupted" in world.changes_to(Outcome.FAILED)[0].evidence.reason

    async def test_a_worker_that_is_alive_in_the_last_check_gets_no_notice(
        self, world, node, owner
    ):
        def is_alive_after_all():
            del world.dead[owner.id]
            owner.raylet.processes[owner.id] = owner
            world.start_actor_on(owner)

        world.task(node, owner).finish()
        world.die_unheard(owner)
        world.before["refresh"].append(is_alive_after_all)
        await world.run(LONG)
        assert (world.notices, world.outcomes) == ([], [(Outcome.HELD, Hold.NO_RECORDED_DEATH)])

    async def test_the_notices_are_limited_in_number_and_begin_with_the_likeliest_owner(
        self, world, node, home, owner
    ):
        for _ in range(deaths.MOST_NOTICES + 50):
            world.end(world.owner(home))
        world.end(other_job := world.owner(home, job_id="02000000"))
        world.task(node, owner).finish()
        world.replace_head()
        world.die_unheard(owner)
        await world.run(200)
        [sent] = world.notices
        assert (len(sent), sent[0], other_job.id in sent) == (deaths.MOST_NOTICES, owner.id, False)

    async def test_a_death_that_seems_long_after_the_failover_is_published_too(
        self, world, node, owner
    ):
        world.task(node, owner).finish()
        world.end(owner)
        await world.run(LONG)
        assert (len(world.notices), world.outcomes) == (1, [(Outcome.REAPED, None)])

    async def test_notices_that_did_not_help_are_not_repeated_and_do_not_open_the_breaker(
        self, world, node, home, owner
    ):
        world.task(node, world.owner(home)).finish()
        world.die_unheard(owner)
        status = await world.run(3 * LONG)
        assert (len(world.notices), status.breaker_open) == (1, False)
        assert world.outcomes == [(Outcome.HELD, Hold.NO_RECORDED_DEATH)]

    @pytest.mark.parametrize("hold", [Hold.UNSUPPORTED_CALL, Hold.PAUSED, Hold.BREAKER_OPEN])
    async def test_the_notices_are_held_for_the_same_reasons_as_a_kill(
        self, world, node, owner, hold
    ):
        world.task(node, owner).finish()
        world.die_unheard(owner)
        world.is_old = hold is Hold.UNSUPPORTED_CALL
        world.policy = Policy(Mode.ENFORCE, hold=hold if hold is Hold.PAUSED else None)
        await world.run(1)
        world.scanner.breaker.is_open = hold is Hold.BREAKER_OPEN
        await world.run(LONG)
        assert (world.notices, world.outcomes) == ([], [(Outcome.HELD, hold)])


class TestHealthyTasks:
    async def test_the_owner_of_a_long_task_is_searched_for_only_once(
        self, world, node, home, owner
    ):
        node.live_requests.append(GPU)
        owner.waits_for.append(Task("next", "train", GPU))
        world.task(node, owner)
        world.die_unheard(world.owner(home))
        await world.run(30)
        assert set(world.calls) >= ASKING
        world.calls.clear()
        status = await world.run(LONG)
        assert (set(world.calls) & ASKING, world.events, status.complete) == (set(), [], True)

    async def test_no_worker_is_asked_for_its_tasks_if_no_worker_has_died(self, world, node, owner):
        world.task(node, owner)
        await world.run(LONG)
        assert ("worker_tasks" in world.calls, world.events) == (False, [])

    async def test_a_worker_that_is_always_seen_between_two_tasks_is_no_leak(
        self, world, node, home, owner
    ):
        worker = world.task(node, owner, runs=False)
        world.die_unheard(world.owner(home))
        for number in range(1, 300):
            worker.become(tasks_run=number)
            await world.run(1)
        assert (world.events, world.notices) == ([], [])

    async def test_a_task_that_ends_during_the_search_for_owners_is_not_named_as_ownerless(
        self, world, node, home, owner
    ):
        task = world.task(node, owner)
        world.die_unheard(world.owner(home))
        world.after["worker_tasks"].append(task.finish)
        status = await world.run(15)
        assert [each.evidence.details["task_id"] for each in status.findings] == [None]

    async def test_a_task_whose_id_is_unknown_causes_no_notices(self, world, node, home, owner):
        world.task(node, owner).task_id = None
        world.die_unheard(world.owner(home))
        await world.run(LONG)
        assert world.notices == []

    @pytest.mark.parametrize("beside_an_orphan", [False, True])
    async def test_a_task_whose_owner_has_60_000_other_tasks_is_healthy(
        self, world, node, home, owner, beside_an_orphan
    ):
        healthy, dead = world.task(node, owner), world.owner(home)
        owner.owns |= {f"-{number}" for number in range(60_000)}
        if beside_an_orphan:
            world.task(node, dead)
        world.die_unheard(dead)
        status = await world.run(200)
        assert (status.complete, healthy.alive) == (True, True)
        assert world.reclaimed_gpus == beside_an_orphan

    async def test_an_owner_with_too_many_tasks_to_list_leaves_the_node_unknown(
        self, world, node, home, owner, monkeypatch
    ):
        monkeypatch.setattr(owners, "MOST_OWNED", 10)
        world.task(node, owner)
        owner.owns |= {f"-{number}" for number in range(owners.MOST_OWNED)}
        world.die_unheard(world.owner(home))
        status = await world.run(200)
        assert [each.error.cause for each in status.nodes if each.error] == [Cause.TOO_LARGE]
        assert world.notices == []

    async def test_a_worker_that_exits_during_the_search_for_owners_is_no_silent_owner(
        self, world, node, home, owner
    ):
        world.task(node, owner).finish()
        world.die_unheard(owner)
        exiting = world.owner(home)
        world.before["worker_tasks"].append(lambda: world.end(exiting))
        await world.run(75)
        assert len(world.notices) == 1

    async def test_a_table_of_workers_that_is_too_large_makes_the_scan_incomplete(
        self, world, node, owner
    ):
        def refuse():
            raise GcsError(Cause.TOO_LARGE, "The GCS answers with over 512 MiB.")

        world.task(node, owner)
        world.before["dead_workers"] += [refuse] * 1000
        status = await world.run(200)
        assert [each.error.cause for each in status.nodes if each.error] == [Cause.TOO_LARGE]
        assert not status.complete

    async def test_a_frozen_worker_makes_the_scan_incomplete(self, world, node, owner):
        world.task(node, owner).answers = False
        status = await world.run(200)
        assert (status.complete, status.findings) == (False, [])


class TestWhenOrphanedTasksAreChecked:
    @pytest.mark.parametrize("form", ["running", "running, unlisted"])
    async def test_a_proven_leak_stays_reported_when_its_task_ends(self, world, node, owner, form):
        world.policy = Policy()
        task = make(world, node, owner, form)
        world.die_unheard(owner)
        await world.run(100)
        task.finish()
        await world.run(100)
        assert (world.outcomes, world.heard(events.FindingCleared)) == ([WOULD_REAP], [])

    async def test_an_unlisted_task_that_ends_just_after_the_first_check_never_reads_as_clean(
        self, world, node, owner
    ):
        """The next dump cannot distinguish its worker from the idle one. A later dump lists it."""
        world.policy = Policy()
        task = make(world, node, owner, "running, unlisted")
        world.die_unheard(owner)
        await world.run(5)
        task.finish()
        await world.run(10)
        node.cap = 129
        for _ in range(30):
            status = await world.run(5)
            assert status.leaked or not status.complete
        assert world.outcomes == [(Outcome.WOULD_REAP, None)]

    async def test_a_raylet_that_subscribes_late_is_checked_again(self, world, node, owner):
        task = world.task(node, owner)
        await world.run(100)
        world.die_unheard(owner)
        await world.run(150)
        assert not task.alive

    async def test_a_dead_owners_last_request_is_seen_as_it_is_granted(self, world, node, owner):
        for _ in range(100):
            world.add_node(started=10**6)
        node.stale_requests.append(GPU)
        world.die_unheard(owner)
        await world.run(75, nodes_in_turn=1)
        node.stale_requests.clear()
        task = world.task(node, owner, runs=False)
        await world.run(90)
        assert not task.alive

    async def test_with_no_failover_nodes_are_asked_in_turn(self, world):
        nodes = [world.add_node(started=10**6) for _ in range(200)]
        owner = world.owner(nodes[0])
        tasks = [world.task(node, owner) for node in nodes]
        for node in nodes * 2:
            world.task(node, owner)
        await world.run(4 * 60 - 1)
        assert (world.calls.count("node_stats"), set(world.calls) & ASKING) == (200, set())
        for task in tasks:
            task.finish()
        await asyncio.sleep(5 * 60 + 30)
        assert world.outcomes == [(Outcome.HELD, Hold.NO_RECORDED_DEATH)] * 200


async def test_no_notice_is_sent_for_a_worker_whose_row_is_alive(node):
    rows = [WorkerRow("dead", dead=True, ended=5), WorkerRow("alive", ended=5)]
    assert deaths.missed_deaths(rows, [10], None) == ("dead",)


async def test_a_sidecar_that_takes_a_node_back_asks_for_the_owners_again(world, node, owner):
    """The sidecar asks even if no check of the node has succeeded since it last had the node."""
    task = world.task(node, owner)
    await world.run(100)
    node.fault = ReadError(Cause.UNREACHABLE, "It did not answer in time.")
    world.policy = Policy(Mode.ENFORCE, delegated=REMOTE_KINDS)
    world.die_unheard(owner)
    node.gcs_restarts -= 1
    await world.run(100)
    node.fault, world.policy = None, Policy(Mode.ENFORCE)
    await world.run(200)
    assert not task.alive
