"""Whatever way a resource is lost, the node is not clean. And a healthy one is, at any size."""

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
    """Healthy actors fill the dump's list. Returns one of them, which can own tasks."""
    node.cap = 3
    return [world.owner(node) for _ in range(5)][-1]


async def churn(world, node, owner, seconds):
    """CPU tasks start and end, each on a new worker, and one is always starting."""
    node.starting.append(Grant("train", CPU))
    tasks = []
    for _ in range(seconds // 7):
        tasks.append(world.task(node, owner, CPU))
        if len(tasks) > 3:
            world.end(tasks.pop(0))
        await world.run(7)


@virtual
class TestAHealthyNode:
    async def test_of_any_size_is_complete_for_one_call_a_scan(self, world, node):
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

    async def test_with_only_actors_and_work_in_bundles_takes_its_turn_for_other_calls(self, world):
        node = world.add_node(started=10**6)
        world.healthy_actor(node)
        world.healthy_actor(node, resources=world.group(node)[1])
        world.idle_worker(node)
        for _ in range(200):
            world.add_node(started=10**6)
        await world.run(4 * 60 - 1)
        assert (world.calls.count("node_stats"), world.calls.count("placement_group")) == (1, 1)

    async def test_a_blocked_task_keeps_its_gpu_and_lends_its_cpu(self, world, node):
        owner = world.owner(node)
        world.task(node, owner).blocked = True
        world.task(node, owner, CPU)
        world.idle_worker(node)
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_a_runtime_environment_may_take_ten_minutes(self, world, node):
        world.waiting_actor(node)
        node.starting += [Grant("Model.__init__", GPU), Grant("train", {"TPU": 4})]
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_and_may_be_for_an_actor_like_one_that_is_alive(self, world, node):
        world.healthy_actor(node)
        world.waiting_actor(node)
        node.starting.append(Grant("Model.__init__", GPU))
        assert ((await world.run(LONG)).complete, world.events) == (True, [])

    async def test_with_idle_workers_that_start_after_each_dump_and_exit_before_the_next(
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

    async def test_with_work_that_comes_and_goes(self, world, node):
        world.idle_worker(node)
        await churn(world, node, big(world, node), LONG)
        assert world.events == []

    async def test_with_a_stream_of_gpu_tasks_that_is_seldom_seen_at_work(self, world, node):
        worker = world.task(node, big(world, node))
        world.idle_worker(node)
        for number in range(2, LONG):
            await world.run(1)
            worker.become(tasks_run=number, tasks_running=0)
        assert world.events == []

    async def test_a_gap_that_closes_now_and_then(self, world, node):
        for lost in itertools.islice(itertools.cycle([{"GPU": 1}, {"TPU": 1}]), 20):
            node.lost = [lost]
            await world.run(100)
        assert world.changes_to(Outcome.HELD) == []


@virtual
class TestAnUnknownLeak:
    @pytest.mark.parametrize("lost", [GPU, {"TPU": 4}, {"CPU": 0.5}, {"licence": 0.0001}])
    async def test_is_held_with_its_amount_and_its_cure(self, world, node, lost):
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

    async def test_inside_a_bundle(self, world, node):
        node.lost.append(world.group(node)[1])
        assert total((await world.run(LONG)).leaked) == GPU

    async def test_is_not_put_down_to_a_worker_that_starts_later(self, world, node):
        big(world, node)
        world.idle_worker(node)
        world.orphan(node)
        await world.run(30)
        node.starting.append(Grant("Actor.__init__", {}))
        await world.run(LONG)
        assert (world.outcomes, world.heard(events.FindingCleared)) == ([UNACCOUNTED], [])

    async def test_is_not_put_down_to_a_grant_that_has_had_its_share(self, world, node):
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

    async def test_is_unknown_while_a_worker_does_not_answer(self, world, node):
        big(world, node)
        world.healthy_actor(node).exists = False
        status = await world.run(60)
        assert (status.inspected, status.leaked) == (False, {})

    async def test_even_if_the_dump_still_counts_a_task_of_its_size(self, world, node):
        big(world, node)
        node.overcounted.append(Grant("train", GPU))
        await world.run(60)
        process = world.orphan(node)
        process.answers, process.given_up_on = False, True
        assert not (await world.run(LONG)).inspected

    async def test_and_so_is_a_gap_whose_grants_cannot_be_read(self, world, node):
        node.starting.append(Grant("train", GPU))
        node.in_dumps["grants"] = None
        assert not (await world.run(LONG)).inspected


@virtual
class TestALeaseThatTheDumpLeavesOut:
    async def test_with_an_empty_pool_all_are_reaped(self, world, node):
        big(world, node)
        shapes = [GPU, {"GPU": 2}, {"slot": 1}]
        leaks = [world.zombie(node), *(world.orphan(node, each) for each in shapes)]
        status = await world.run(200)
        assert {process for process, _ in world.kills} == set(leaks)
        assert total(status.tally.reclaimed) == {"GPU": 4, "CPU": 2, "slot": 1}
        assert {each.outcome for each in status.findings} == {Outcome.REAPED}

    async def test_none_is_reaped_by_count_while_some_worker_does_not_answer(self, world, node):
        big(world, node)
        world.orphan(node)
        world.orphan(node).exists = False
        status = await world.run(LONG)
        assert (world.kills, status.complete and not status.findings) == ([], False)

    async def test_an_audit_counts_each_once(self, world, node):
        world.policy = Policy()
        owner = big(world, node)
        world.zombie(node)
        world.orphan(node, {"GPU": 2})
        world.task(node, owner, {"GPU": 4}).finish()
        node.lost.append({"GPU": 8})
        assert total((await world.run(LONG)).leaked)["GPU"] == 15

    @pytest.mark.parametrize("resources", [GPU, {}])
    async def test_beside_an_idle_worker_it_is_reported_and_nobody_is_killed(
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

    async def test_nor_is_one_that_may_be_a_stopped_owners(self, world, node):
        owner = big(world, node)
        world.task(node, owner, runs=False)
        node.overcounted.append(Grant("Model.__init__", GPU))
        status = await world.run(LONG)
        assert (world.kills, total(status.leaked)) == ([], GPU)

    async def test_nor_is_it_when_a_constructor_passes_for_its_task(self, world, node):
        world.task(node, big(world, node), runs=False)
        world.orphan(node, tasks_running=1)
        await world.run(LONG)
        assert world.kills == []

    async def test_nor_one_of_more_unused_workers_than_there_are_grants(self, world, node):
        big(world, node)
        world.orphan(node)
        world.idle_worker(node)
        node.in_dumps["idle_workers"] = 0
        await world.run(LONG)
        assert world.kills == []

    async def test_nor_a_worker_that_is_younger_than_the_dump(self, world, node):
        """Each dump counts a live grant. By the census it is an actor, and a new worker is idle."""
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

    async def test_a_task_is_told_from_the_stale_leases_beside_it(self, world, node):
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
    async def test_one_dump_without_an_old_gap_does_not_make_it_clean(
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

    async def test_a_sidecar_does_not_call_a_ghost_clean(self, world, node):
        world.kinds, world.processes = [GhostLease()], node
        world.policy = Policy(delegated=REMOTE_KINDS)
        big(world, node)
        assert (await world.run(30, check_interval=5)).complete
        world.healthy_actor(node).exists = False
        assert not (await world.run(30)).complete

    async def test_a_live_grant_whose_reply_is_held_up_survives(self, world, node):
        big(world, node)
        world.waiting_actor(node)
        with node.link.delaying():
            process = world.orphan(node)
            await world.run(200)
        world.start_actor_on(process)
        await world.run(LONG)
        assert world.kills == []

    @pytest.mark.parametrize("kind", ["unaccounted-resources", "orphaned-task"])
    async def test_it_shows_among_cpu_tasks_that_come_and_go(self, world, node, kind):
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
def test_scan_waits_for_what_a_gap_turns_out_to_be(monkeypatch, idle, comes_into_the_list):
    def arrange(world, node):
        big(world, node)
        world.orphan(node)
        for _ in range(idle):
            world.idle_worker(node)
        if comes_into_the_list:
            world.after["node_stats"].append(lambda: setattr(node, "cap", 129))

    assert scan_the_model(monkeypatch, arrange)[0] == scan.LEAK


@pytest.mark.parametrize(("lost", "code"), [([GPU], scan.LEAK), ([], scan.NO_LEAK)])
def test_scan_does_not_rest_on_a_guess_of_its_first_census(monkeypatch, lost, code):
    """A task has ended since the dump, and the grant that the dump still counts may be its own."""

    def arrange(world, node):
        task = world.task(node, big(world, node), CPU)
        world.before["node_stats"].append(lambda: world.end(task))
        node.overcounted.append(Grant("train", GPU))
        node.lost += lost

    assert scan_the_model(monkeypatch, arrange)[0] == code


@pytest.mark.parametrize(("idle_for", "code"), [(90, scan.NO_LEAK), (LONG, scan.LEAK)])
def test_scan_waits_a_while_for_the_pool_to_empty_again(monkeypatch, idle_for, code):
    def arrange(world, _):
        # It is younger than the head, so its leak gets the long grace period.
        node = world.add_node(started=5000)

        def start_an_idle_worker():
            asyncio.get_running_loop().call_later(idle_for, world.end, world.idle_worker(node))

        big(world, node)
        world.orphan(node)
        asyncio.get_running_loop().call_later(55, start_an_idle_worker)

    assert scan_the_model(monkeypatch, arrange, mode="enforce")[0] == code


@virtual
class TestALeakThatChangesItsName:
    """The node is clean only while the leak is younger than a grace, under whatever names."""

    async def begin(self, world, node):
        world.policy = Policy()
        owner = big(world, node)
        idle = world.idle_worker(node)
        world.start(scan_interval=10)
        await world.run(35)
        return owner, idle

    async def test_a_suspect_passes_its_age_on(self, world):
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

    async def test_a_young_one_leaves_the_node_clean(self, world):
        node = world.add_node(started=10**6)
        await self.begin(world, node)
        world.orphan(node)
        await world.run(30)
        node.cap = 129
        assert (await world.run(50)).complete

    async def test_its_successor_may_be_open_already(self, world):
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
