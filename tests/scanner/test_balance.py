"""Tests of a node's balance, which compares its resources in use with their known holders.

However a resource is lost, the node is not clean. A healthy node is clean at any size.
"""

import asyncio
import itertools

import pytest

from lease_reaper.cli import scan
from lease_reaper.kinds.ghost_lease import GhostLease
from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.dump import Grant
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.scanner import events
from lease_reaper.views.documents import total
from tests.support.model import GPU
from tests.support.scan import scan_the_model

virtual = pytest.mark.looptime

LONG = 1000
CPU = {"CPU": 1}
UNACCOUNTED = (Outcome.HELD, Hold.HOLDER_UNKNOWN)


def big(world, node):
    """Fill the dump's list of workers with healthy actors. Returns an actor that can own tasks."""
    node.cap = 3
    return [world.owner(node) for _ in range(5)][-1]


async def churn(world, node, owner, seconds):
    """Start and end CPU tasks, each on a new worker, while one more worker is always starting."""
    node.starting.append(Grant("train", CPU))
    tasks = []
    for _ in range(seconds // 7):
        tasks.append(world.task(node, owner, CPU))
        if len(tasks) > 3:
            world.end(tasks.pop(0))
        await world.run(7)


@virtual
class TestAHealthyNode:
    async def test_a_large_node_is_fully_checked_with_one_call_per_scan(self, world, node):
        owner = world.owner(node)
        for _ in range(100):
            world.healthy_actor(node)
            world.task(node, owner)
            world.idle_worker(node)
        await world.run(30)
        world.calls.clear()
        status = await world.run(600)
        assert (status.complete, world.events) == (True, [])
        assert (world.calls.count("node_stats"), "get_stats" in world.calls) == (10, False)

    async def test_a_node_with_only_actors_and_bundles_gets_expensive_reads_only_in_its_turn(
        self, world
    ):
        node = world.add_node(started=10**6)
        world.healthy_actor(node)
        world.healthy_actor(node, resources=world.group(node)[1])
        world.idle_worker(node)
        for _ in range(200):
            world.add_node(started=10**6)
        await world.run(4 * 60 - 1)
        assert (world.calls.count("node_stats"), world.calls.count("placement_group")) == (1, 1)

    async def test_a_blocked_task_that_keeps_its_gpu_and_lends_its_cpu_is_no_leak(
        self, world, node
    ):
        owner = world.owner(node)
        world.task(node, owner).blocked = True
        world.task(node, owner, CPU)
        world.idle_worker(node)
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_a_worker_that_waits_long_for_its_runtime_environment_is_no_leak(
        self, world, node
    ):
        world.waiting_actor(node)
        node.starting += [Grant("Model.__init__", GPU), Grant("train", {"TPU": 4})]
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_a_starting_worker_is_no_leak_beside_a_live_actor_of_the_same_class(
        self, world, node
    ):
        world.healthy_actor(node)
        world.waiting_actor(node)
        node.starting.append(Grant("Model.__init__", GPU))
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_idle_workers_that_start_and_exit_between_two_dumps_are_no_leak(
        self, world, node
    ):
        big(world, node)

        def start_one():
            asyncio.get_running_loop().call_later(2, world.end, world.idle_worker(node))

        world.before["node_stats"] += [start_one] * LONG
        await world.run(LONG)
        assert world.events == []

    async def test_a_worker_that_waits_to_exit_has_no_lease(self, world, node):
        world.orphan(node, {}, "train", tasks_run=1, owned=1).blocked = True
        node.in_dumps["grants"] = []
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_tasks_that_come_and_go_are_no_leak(self, world, node):
        world.idle_worker(node)
        await churn(world, node, big(world, node), LONG)
        assert world.events == []

    async def test_a_stream_of_gpu_tasks_that_is_seldom_seen_running_is_no_leak(self, world, node):
        worker = world.task(node, big(world, node))
        world.idle_worker(node)
        for number in range(2, LONG):
            await world.run(1)
            worker.become(tasks_run=number, tasks_running=0)
        assert world.events == []

    async def test_unexplained_resources_that_keep_clearing_are_not_reported(self, world, node):
        for lost in itertools.islice(itertools.cycle([{"GPU": 1}, {"TPU": 1}]), 20):
            node.lost = [lost]
            await world.run(100)
        assert world.changes_to(Outcome.HELD) == []


@virtual
class TestUnexplainedResources:
    @pytest.mark.parametrize("lost", [GPU, {"TPU": 4}, {"CPU": 0.5}, {"licence": 0.0001}])
    async def test_lost_resources_are_reported_with_their_amount_and_their_cure(
        self, world, node, lost
    ):
        node.lost.append(lost)
        status = await world.run(100)
        assert (status.complete, status.leaked) == (False, {})
        status = await world.run(40)
        assert (world.outcomes, total(status.leaked), world.kills) == ([UNACCOUNTED], lost, [])
        assert (
            "only a new raylet frees it. Replacing the node ends"
            in status.findings[0].evidence.reason
        )
        node.lost.append(lost)
        assert total((await world.run(20)).leaked) == {name: 2 * x for name, x in lost.items()}

    async def test_resources_that_are_lost_inside_a_bundle_are_reported(self, world, node):
        node.lost.append(world.group(node)[1])
        assert total((await world.run(LONG)).leaked) == GPU

    async def test_a_worker_that_starts_later_does_not_explain_an_earlier_loss(self, world, node):
        big(world, node)
        world.idle_worker(node)
        world.orphan(node)
        await world.run(30)
        node.starting.append(Grant("Actor.__init__", {}))
        await world.run(LONG)
        assert (world.outcomes, world.heard(events.FindingCleared)) == ([UNACCOUNTED], [])

    async def test_one_starting_worker_does_not_explain_a_lost_gpu_as_well_as_its_own(
        self, world, node
    ):
        owner = big(world, node)
        node.starting.append(Grant("train", GPU))
        node.lost.append(GPU)
        await world.run(5)
        for _ in range(15):
            # Each dump counts a task that is over by the time the workers are asked.
            task = world.task(node, owner, CPU)
            world.before["node_stats"].append(lambda task=task: world.end(task))
            await world.run(10)
        assert total(world.scanner.status().leaked) == GPU

    async def test_a_node_is_not_inspected_while_an_unlisted_worker_does_not_answer(
        self, world, node
    ):
        big(world, node)
        world.healthy_actor(node).exists = False
        status = await world.run(60)
        assert (status.inspected, status.leaked) == (False, {})

    async def test_an_overcounted_task_does_not_explain_the_lease_of_a_silent_worker(
        self, world, node
    ):
        big(world, node)
        node.overcounted.append(Grant("train", GPU))
        await world.run(60)
        process = world.orphan(node)
        process.answers, process.given_up_on = False, True
        assert not (await world.run(LONG)).inspected

    async def test_a_node_with_unexplained_resources_and_unreadable_grants_is_not_inspected(
        self, world, node
    ):
        node.starting.append(Grant("train", GPU))
        node.in_dumps["grants"] = None
        assert not (await world.run(LONG)).inspected


@virtual
class TestUnlistedLeases:
    async def test_every_unlisted_leak_is_reaped_when_no_worker_is_idle(self, world, node):
        big(world, node)
        shapes = [GPU, {"GPU": 2}, {"slot": 1}]
        leaks = [world.zombie(node), *(world.orphan(node, each) for each in shapes)]
        status = await world.run(200)
        assert {process for process, _ in world.kills} == set(leaks)
        assert total(status.tally.reclaimed) == {"GPU": 4, "CPU": 2, "slot": 1}
        assert {each.outcome for each in status.findings} == {Outcome.REAPED}

    async def test_no_unlisted_lease_is_reaped_by_count_while_a_worker_does_not_answer(
        self, world, node
    ):
        big(world, node)
        world.orphan(node)
        world.orphan(node).exists = False
        status = await world.run(LONG)
        assert (world.kills, status.complete and not status.findings) == ([], False)

    async def test_an_audit_counts_each_unlisted_leak_once(self, world, node):
        world.policy = Policy()
        owner = big(world, node)
        world.zombie(node)
        world.orphan(node, {"GPU": 2})
        world.task(node, owner, {"GPU": 4}).finish()
        node.lost.append({"GPU": 8})
        assert total((await world.run(LONG)).leaked)["GPU"] == 15

    @pytest.mark.parametrize("resources", [GPU, {}])
    async def test_an_unlisted_leak_beside_an_idle_worker_is_reported_and_nobody_is_killed(
        self, world, node, resources
    ):
        big(world, node)
        idle, orphan = world.idle_worker(node), world.orphan(node, resources)
        node.overcounted.append(Grant("Model.__init__", {}))
        status = await world.run(LONG)
        assert (world.outcomes, world.kills) == ([UNACCOUNTED], [])
        pids = [idle.lease.pid, orphan.lease.pid]
        assert status.findings[0].evidence.details["possible_holders"] == pids
        world.end(idle)
        for _ in range(200):
            status = await world.run(1)
            assert not orphan.alive or not status.complete or world.outcomes[0][0].is_leaking
        assert not orphan.alive

    async def test_an_unlisted_lease_that_may_belong_to_a_stopped_owner_is_not_killed(
        self, world, node
    ):
        owner = big(world, node)
        world.task(node, owner, runs=False)
        node.overcounted.append(Grant("Model.__init__", GPU))
        status = await world.run(LONG)
        assert (world.kills, total(status.leaked)) == ([], GPU)

    async def test_an_unlisted_task_lease_is_not_killed_beside_a_running_constructor(
        self, world, node
    ):
        world.task(node, big(world, node), runs=False)
        world.orphan(node, tasks_running=1)
        await world.run(LONG)
        assert world.kills == []

    async def test_nobody_is_killed_when_unused_workers_outnumber_the_grants(self, world, node):
        big(world, node)
        world.orphan(node)
        world.idle_worker(node)
        node.in_dumps["idle_workers"] = 0
        await world.run(LONG)
        assert world.kills == []

    async def test_a_worker_that_is_younger_than_the_dump_is_not_killed(self, world, node):
        """Each dump counts a live grant, which becomes an actor before the workers are asked.

        A new idle worker could then be mistaken for the worker of that grant.
        """
        big(world, node)
        node.live_requests.append(GPU)
        await world.run(1, scan_interval=5)
        young = world.orphan(node)
        await asyncio.sleep(9.5)
        world.start_actor_on(young)
        young = world.idle_worker(node)
        node.in_dumps |= {"idle_workers": 0, "grants": [Grant("Model.__init__", CPU)]}
        await world.run(14)
        assert world.kills == []

    async def test_an_unlisted_orphaned_task_is_distinguished_from_a_stale_lease_beside_it(
        self, world, node
    ):
        world.policy = Policy()
        owner = big(world, node)
        world.orphan(node)
        await world.run(200)
        world.task(node, owner, runs=False)
        world.die_unheard(owner)
        status = await world.run(200)
        gpus = {kind: amount for (kind, name), amount in status.leaked.items() if name == "GPU"}
        assert gpus == {"stale-lease": 1, "orphaned-task": 1}

    @pytest.mark.parametrize("comes_back", [False, True])
    async def test_one_dump_without_a_reported_loss_does_not_make_the_node_clean(
        self, world, node, comes_back
    ):
        big(world, node)
        node.lost.append(GPU)
        await world.run(205)
        assert world.outcomes == [UNACCOUNTED]
        node.lost.clear()
        status = await world.run(10)
        assert (status.findings, status.complete) == ([], False)
        node.lost += [GPU] * comes_back
        assert (await world.run(30)).complete != comes_back

    async def test_a_sidecar_does_not_call_a_node_with_an_unlisted_ghost_lease_clean(
        self, world, node
    ):
        world.kinds, world.processes = [GhostLease()], node
        world.policy = Policy(delegated=REMOTE_KINDS)
        big(world, node)
        assert (await world.run(30, check_interval=5)).complete
        world.healthy_actor(node).exists = False
        assert not (await world.run(30)).complete

    async def test_an_unlisted_live_grant_whose_reply_is_delayed_is_not_killed(self, world, node):
        big(world, node)
        world.waiting_actor(node)
        with node.link.delaying():
            process = world.orphan(node)
            await world.run(200)
        world.start_actor_on(process)
        await world.run(LONG)
        assert world.kills == []

    @pytest.mark.parametrize("kind", ["unaccounted-resources", "orphaned-task"])
    async def test_an_unlisted_leak_is_found_among_cpu_tasks_that_come_and_go(
        self, world, node, kind
    ):
        owner = big(world, node)
        world.idle_worker(node)
        if kind == "orphaned-task":
            world.task(node, owner).finish()
        else:
            world.orphan(node)
        await churn(world, node, owner, 400)
        assert total(world.scanner.status().leaked)["GPU"] == 1


@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("comes_into_the_list", [False, True])
def test_scan_waits_until_unexplained_resources_are_reported_as_a_leak(
    monkeypatch, idle, comes_into_the_list
):
    def arrange(world, node):
        big(world, node)
        world.orphan(node)
        for _ in range(idle):
            world.idle_worker(node)
        if comes_into_the_list:
            world.after["node_stats"].append(lambda: setattr(node, "cap", 129))

    assert scan_the_model(monkeypatch, arrange)[0] == scan.LEAK


@pytest.mark.parametrize(("lost", "code"), [([GPU], scan.LEAK), ([], scan.NO_LEAK)])
def test_scan_does_not_trust_a_guess_from_its_first_count_of_unlisted_workers(
    monkeypatch, lost, code
):
    """A task has ended since the dump, so a grant that the dump counts may be that task's."""

    def arrange(world, node):
        task = world.task(node, big(world, node), CPU)
        world.before["node_stats"].append(lambda: world.end(task))
        node.overcounted.append(Grant("train", GPU))
        node.lost += lost

    assert scan_the_model(monkeypatch, arrange)[0] == code


@pytest.mark.parametrize(("idle_for", "code"), [(90, scan.NO_LEAK), (LONG, scan.LEAK)])
def test_scan_waits_a_limited_time_for_an_idle_worker_to_exit(monkeypatch, idle_for, code):
    def arrange(world, _):
        # This node is younger than the head, so its leak gets the long grace period.
        node = world.add_node(started=5000)

        def start_an_idle_worker():
            asyncio.get_running_loop().call_later(idle_for, world.end, world.idle_worker(node))

        big(world, node)
        world.orphan(node)
        asyncio.get_running_loop().call_later(55, start_an_idle_worker)

    assert scan_the_model(monkeypatch, arrange, mode="enforce")[0] == code


@virtual
class TestALeakThatChangesItsKind:
    """A node is clean only while its leak is younger than a grace period, whatever its kind was."""

    async def begin(self, world, node):
        world.policy = Policy()
        owner = big(world, node)
        idle = world.idle_worker(node)
        world.start(scan_interval=10)
        await world.run(35)
        return owner, idle

    async def test_a_new_suspect_inherits_the_age_of_the_suspect_that_it_replaces(self, world):
        node = world.add_node(started=10**6)
        await self.begin(world, node)
        world.orphan(node)
        await world.run(100)
        node.cap = 129
        status = await world.run(60)
        [finding] = status.findings
        assert (finding.kind.name, finding.outcome) == ("stale-lease", Outcome.SUSPECT)
        assert not status.complete
        assert (await world.run(120)).complete

    async def test_a_young_leak_that_changes_its_kind_leaves_the_node_clean(self, world):
        node = world.add_node(started=10**6)
        await self.begin(world, node)
        world.orphan(node)
        await world.run(30)
        node.cap = 129
        assert (await world.run(50)).complete

    async def test_a_suspect_that_is_already_open_inherits_the_age_of_a_reported_leak(self, world):
        node = world.add_node(started=10**6)
        owner, _ = await self.begin(world, node)
        task = world.task(node, owner)
        task.finish()
        node.in_dumps = {"grants": []}
        await world.run(200)
        assert world.outcomes == [UNACCOUNTED]
        node.in_dumps = {}
        status = await world.run(45)
        [finding] = status.findings
        assert (finding.kind.name, finding.outcome) == ("orphaned-task", Outcome.SUSPECT)
        assert not status.complete
