"""Tests of `why` on the model: races between its reads, failed reads, names and long queues."""

from dataclasses import replace

import pytest
from rich.cells import cell_len

from lease_reaper.account.holders import Allocation, Keeper, NodeAllocation
from lease_reaper.model.dump import Grant
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import Bundle, Demand, Node, PlacementGroup, Task
from lease_reaper.model.jobs import Job
from lease_reaper.model.labels import any_of, parse_selector
from lease_reaper.model.policy import Policy
from lease_reaper.model.resources import shape
from lease_reaper.model.waiting import Type, Waiting
from lease_reaper.views import table
from lease_reaper.views.why import answer_document, answer_for, print_answer
from tests.scanner.test_advice import sized, wait
from tests.support import product
from tests.support.model import GPU
from tests.views.test_gpus import actor, read
from tests.views.test_gpus import printed as table_of_gpus
from tests.views.test_odd_names import ODD

pytestmark = pytest.mark.looptime

EVENTS = "PENDING_NODE_ASSIGNMENT"
GROUP = "cd" * 18
NO_ANSWER = GcsError(Cause.UNREACHABLE, "The GCS did not answer.")


@pytest.fixture
async def full(world):
    """A node whose GPU is held by the actor `model`, beside a node with a free GPU."""
    sized(world.head)
    raylet = world.add_node(started=10**6, pod="full")
    world.add_node(started=10**6, pod="spare")
    actor(world, raylet)
    return raylet


def pin(world, raylet):
    """Add an actor that waits on a node, and is missing from that node's load."""
    raylet.in_dumps["queued"] = 1
    return world.waiting_actor(raylet)


def ask_for_a_group(world, *bundles, creator=None):
    unplaced = [Bundle(index, None, each) for index, each in enumerate(bundles)]
    world.groups.append(PlacementGroup("ab" * 18, "llm", 5, unplaced, "PENDING", creator=creator))


def holder_of(raylet):
    [process] = raylet.processes.values()
    return process.says.actor_id


async def causes(world, *arguments):
    return [each.cause for each in (await read(world, *arguments)).waiting]


def printed(allocation, name=None):
    out = table.console()
    with out.capture() as captured:
        print_answer(answer_for(allocation, name), out, 0)
    return captured.get()


def fail(error):
    def action():
        raise error

    return action


async def test_an_actor_that_its_nodes_load_omits_has_a_node_affinity(world, full):
    pin(world, full)
    [waiting] = (await read(world)).waiting
    assert waiting.reason == (
        "it has a node affinity for full, which has 0 of 1 GPU free (actor model holds 1 GPU); "
        "spare has 1 GPU free"
    )


async def test_an_actor_that_is_newer_than_the_gcss_load_has_no_node_affinity(world, full):
    world.waiting_actor(full)
    world.after["loads"].append(full.ask)
    assert await causes(world) == ["not-moved"]


async def test_an_actor_that_starts_between_two_reads_is_not_listed(world, full):
    actor_id = world.waiting_actor(full)
    world.after["waiting_actors"].append(lambda: world.actors.pop(actor_id))
    assert await causes(world) == []


async def test_an_actor_that_took_the_last_gpu_is_starting_and_does_not_wait_for_it(world):
    sized(world.head)
    raylet = world.add_node(started=10**6)
    world.waiting_actor(raylet)

    def grant():
        raylet.starting.append(Grant("Model.__init__", GPU))

    assert await causes(world, grant) == ["unknown"], "neither the load nor the dump shows it"
    assert await causes(world) == ["starting"]


@pytest.mark.parametrize(("failures", "cause"), [(0, "starting"), (1, "worker-not-registered")])
async def test_a_long_wait_alone_does_not_show_that_a_worker_failed_to_register(
    world, full, failures, cause
):
    wait(world, full, "slow", since=1000)
    full.live_requests, full.demands = [], [Demand(shape(GPU))]
    full.in_dumps["failed_registrations"] = failures
    assert await causes(world) == [cause]


async def test_a_raylet_that_reports_only_part_of_its_queue_shows_no_node_affinity(world, full):
    full.demands = [Demand(shape({f"other{n}": 1}), infeasible=1) for n in range(100)]
    pin(world, full)
    assert await causes(world) == ["unknown"]


async def test_the_event_of_a_task_that_no_raylet_has_is_not_a_waiting_task(world, full):
    world.task_events[EVENTS] = [Task("id", "train", GPU, since=1000)]
    assert await causes(world) == []
    full.in_dumps["queued"] = 1
    assert await causes(world) == ["pinned"]


async def test_without_task_events_the_owners_name_a_task_with_a_node_affinity(world, full):
    world.owner(full).waits_for = [Task("id", "train", GPU)]
    assert (await causes(world), "worker_tasks" in world.calls) == ([], False)
    full.in_dumps["queued"] = 1
    assert await causes(world) == ["pinned"]


async def test_tasks_without_names_are_counted(world, full):
    full.demands = [Demand(shape({"GPU": 2}), infeasible=10, backlog=20_990)]
    world.task_events[EVENTS] = [Task(str(n), "train", {"GPU": 2}) for n in range(50)]
    allocation = await read(world)
    assert answer_document(answer_for(allocation, None))["waiting_count"] == 21_000
    assert "And 20950 more that Ray does not name" in printed(allocation)


async def test_a_name_finds_waiting_work_by_its_job_and_says_so_of_work_that_runs(world, full):
    job = Job(pin(world, full)[-8:], submission_id="raysubmit_1", user="alice")
    world.jobs[job.id] = job
    wait(world, full, "licensed", {"licence": 1})
    allocation = await read(world)
    assert "job raysubmit_1, user alice" in printed(allocation, "Model")
    assert [x.name for x in answer_for(allocation, "raysubmit_1").waiting] == ["Model", "licensed"]
    assert printed(allocation, "model").startswith("Not waiting: actor model")
    assert printed(allocation, "full").startswith("full has 1 of 1 GPU in use.")
    assert [x.name for x in answer_for(allocation, "full").waiting] == ["Model"]
    assert not answer_for(allocation, "mod").is_found


@pytest.mark.parametrize("call", ["waiting_actors", "tasks"])
async def test_a_failed_read_never_looks_as_if_nothing_waits(world, full, call):
    world.before[call].append(fail(NO_ANSWER))
    allocation = await read(world)
    assert not allocation.complete
    assert printed(allocation).startswith("Part of the cluster could not be read")
    assert "more work may wait than is shown" in table_of_gpus(allocation)


@pytest.mark.parametrize("call", ["tasks", "actor", "placement_group"])
async def test_a_failed_read_of_names_or_creators_loses_none_of_the_waiting_work(world, full, call):
    wait(world, full, "inside", {f"GPU_group_{GROUP}": 1})
    ask_for_a_group(world, {"GPU": 1}, {"GPU": 1}, creator=holder_of(full))
    world.before[call].append(fail(NO_ANSWER))
    allocation = await read(world)
    assert [str(each) for each in allocation.errors] == [str(NO_ANSWER)]
    assert sorted(each.name for each in allocation.waiting) == ["inside", "llm"]
    assert "A read has failed" in printed(allocation)


async def test_an_actor_that_a_silent_raylet_does_not_report_has_no_known_affinity(world, full):
    world.waiting_actor(full)
    world.before["load"] += [fail(ReadError(Cause.UNREACHABLE, "No answer."))] * 2
    assert await causes(world) == ["unknown"]


async def test_actors_that_join_a_queue_after_the_gcss_load_are_not_called_starting(world, full):
    wait(world, full, "first")
    world.waiting_actor(full)
    world.after["loads"].append(full.ask)
    assert await causes(world) == ["not-moved"] * 2


async def test_a_creator_that_holds_what_its_group_needs_is_in_a_deadlock(world, full):
    ask_for_a_group(world, {"GPU": 1}, {"GPU": 1})
    assert await causes(world) == ["full"]
    world.groups = [replace(world.groups[0], creator=holder_of(full))]
    [waiting] = (await read(world)).waiting
    assert waiting.cause == "deadlock"
    assert waiting.reason.startswith("its creator, actor model, holds 1 GPU, 1 CPU")


@pytest.mark.parametrize(("bundles", "cause"), [(2, "leak"), (3, "full")])
async def test_a_leak_is_the_cause_only_if_the_work_would_start_without_it(
    world, full, bundles, cause
):
    world.orphan(world.add_node())
    ask_for_a_group(world, *[{"GPU": 1}] * bundles)
    assert await causes(world) == [cause]


async def test_work_for_a_group_that_waits_or_is_gone_says_so(world, full):
    wait(world, full, "inside", {f"GPU_group_{GROUP}": 1})
    assert await causes(world) == ["group-removed"]
    world.groups.append(PlacementGroup(GROUP, "llm", 5, [Bundle(0, None, {"GPU": 2})], "PENDING"))
    inside, _ = (await read(world)).waiting
    assert inside.reason.startswith("its placement group llm is not placed: no node has 2 GPU")


async def test_queued_tasks_of_many_owners_are_all_counted_without_a_backlog(world, full):
    full.demands = [Demand(shape({"GPU": 2}), infeasible=250)]
    assert answer_document(answer_for(await read(world), None))["waiting_count"] == 250


async def test_an_actor_is_listed_even_if_its_raylet_does_not_answer(world, full):
    pin(world, full)
    world.before["load"] += [fail(ReadError(Cause.UNREACHABLE, "No answer."))] * 2
    assert await causes(world) == ["pinned"]


async def test_odd_names_and_labels_stay_text_within_80_columns(world, full):
    selectors = any_of(parse_selector({ODD: ODD}))
    actor_id = world.waiting_actor(full, {ODD: 1}, ODD)
    world.actors[actor_id] = replace(world.actors[actor_id], selectors=selectors)
    full.demands = [Demand(shape({ODD: 1}), selectors, infeasible=1)]
    allocation = await read(world)
    assert allocation.other_waiting[0].reason.isprintable()
    lines = printed(allocation).splitlines()
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)


def test_an_allocation_from_a_stored_report_is_enough_for_pods_and_for_waiting_work():
    keeper = Keeper("min-replicas", "minReplicas is 1")
    node = NodeAllocation(Node("id", "10.0.0.1", pod="idle"), 4, 4, 0, [], kept_by=[keeper])
    reason = "all are in use; pod new-1 has been Pending"
    waiting = Waiting(Type.ACTOR, "id", "rollout", [GPU], reason=reason, cause="pod-pending")
    allocation = Allocation("GPU", [node], [waiting], notices=["Pod new-1 has been Pending."])
    assert "Why it stays (min-replicas): minReplicas is 1" in printed(allocation, "idle")
    assert "rollout" in printed(allocation, "new-1")
    assert not answer_for(allocation, "new").is_found
    assert "GpuReport, which is 90s old" in printed(replace(allocation, reported_at=-90), "idle")


def test_two_serve_applications_with_a_deployment_of_one_name_get_two_rows():
    waiting = [
        Waiting(Type.ACTOR, app, "replica", [GPU], deployment="Llm", application=app)
        for app in ("chat", "search")
    ]
    assert printed(Allocation("GPU", waiting=waiting)).count("Serve Llm (") == 2


async def test_a_leak_blocks_no_work_that_is_pinned_elsewhere_or_is_starting(world, full):
    world.policy = Policy()
    world.orphan(leaking := world.add_node())
    pin(world, full)
    wait(world, leaking, "blocked")
    wait(world, leaking, "starting", {"GPU": 0.5})
    leaking.live_requests.pop()
    leaking.demands = [Demand(shape({"GPU": 0.5}))]
    [finding] = [x for x in (await world.run(60)).findings if not x.kind.is_advice]
    assert [(x.name, x.since_is_first_seen) for x in finding.blocks] == [("blocked", True)]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["--address", "127.0.0.1:1", "raycluster/a", "trainer"], "each name a cluster"),
        (["--address", "127.0.0.1:1", " "], "NAME is empty"),
        (["--address", "127.0.0.1:1", "trainer"], "127.0.0.1:1"),
    ],
)
def test_bad_arguments_or_an_absent_gcs_get_one_error_and_no_answer(arguments, fault):
    done = product.run("why", *arguments)
    assert (done.returncode, done.stdout, fault in done.stderr) == (2, "", True)


async def test_a_placement_group_that_is_in_the_way_is_called_by_its_name(world):
    sized(world.head)
    raylet = sized(world.add_node(started=10**6, pod="full"), GPU=1, CPU=4)
    world.change_group(world.group(raylet)[0], name="fine-tuning")
    wait(world, raylet, "evaluation")
    [waiting] = (await read(world)).waiting
    assert "(placement group fine-tuning holds 1 GPU)" in waiting.reason
