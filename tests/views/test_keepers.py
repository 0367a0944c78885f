"""Tests on the model of what keeps a node that uses no GPU, and of the notices about pods."""

from dataclasses import replace

import pytest
from rich.cells import cell_len

from lease_reaper.model.autoscaler import Activity, NodeActivity, OwnedObjects
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import Bundle, PlacementGroup
from lease_reaper.model.jobs import Job
from lease_reaper.model.kubernetes import FinishedJob, KubernetesView, PodState, WorkerGroup
from lease_reaper.model.resources import shape
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.views.allocation_document import allocation_document
from tests.support.model import GPU, JOB
from tests.views.test_gpus import actor, printed, read
from tests.views.test_odd_names import ODD

pytestmark = pytest.mark.looptime

WORKERS = NodeActivity(None, ["Busy workers on node."])
OBJECTS = NodeActivity(None, ["Resource: object_store_memory currently in use."])
CPU = {"CPU": 1}


def cluster(world, *states, autoscales=True, **group):
    """Add a pod with 4 GPUs for each state, which is a NodeActivity or the seconds of idleness."""
    world.head.node = replace(world.head.node, resources={}, pod="head")
    raylets = [
        world.add_node(pod=f"gpu-{n}", worker_group="gpu", started=2000) for n in range(len(states))
    ]
    for raylet in raylets:
        raylet.node = replace(raylet.node, resources={"GPU": 4, "CPU": 4})
    activities = (x if isinstance(x, NodeActivity) else NodeActivity(x) for x in states)
    world.activity = Activity(dict(zip((x.node.id for x in raylets), activities, strict=True)))
    pods = [PodState(each.node.pod, "gpu", 4, "nvidia.com/gpu") for each in raylets]
    groups = [WorkerGroup("gpu", len(pods), resources={"GPU": 4, "CPU": 4}, **group)]
    world.kubernetes = KubernetesView("ray", autoscales, groups, pods)
    return raylets


def cpu_actor(world, raylet, resources=CPU, **row):
    process = world.healthy_actor(raylet, resources=resources, job_id=JOB)
    key = process.says.actor_id
    world.actors[key] = replace(world.actors[key], resources=resources, **{"name": "cache", **row})
    return process


def request(world, bundle, count):
    world.activity = replace(world.activity, requested={shape(bundle): count})


def fail(world, call, error=GcsError):
    def refuse():
        raise error(Cause.UNREACHABLE, f"{call} failed.")

    world.before[call].append(refuse)


async def causes(world):
    return [[each.cause for each in node.kept_by] for node in (await read(world)).nodes]


async def keepers(world):
    return allocation_document(await read(world))["nodes"][0]["kept_by"]


async def test_an_actor_is_named_with_its_job_its_user_and_its_age(world):
    [node] = cluster(world, WORKERS)
    world.jobs[JOB] = Job(JOB, True, "nightly", "alice")
    process = cpu_actor(world, node, {}, detached=True, started=60)
    assert await keepers(world) == [
        {
            "cause": "actor",
            "reason": "detached actor cache runs here",
            "name": "cache",
            "id": process.says.actor_id,
            "job_id": JOB,
            "submission_id": "nightly",
            "user": "alice",
            "since": "1970-01-01T00:01:00Z",
        }
    ]
    assert "detached actor cache runs here (job nightly, alice, for " in printed(await read(world))


async def test_a_jobs_supervisor_is_shown_as_the_job_that_it_runs(world):
    [node] = cluster(world, WORKERS)
    world.jobs = {JOB: Job(JOB, True), "02000000": Job("02000000", False, "nightly", "alice")}
    cpu_actor(world, node, {}, name="_ray_internal_job_actor_nightly", detached=True)
    [kept] = await keepers(world)
    assert kept["reason"] == "the entrypoint of a submitted job runs here"
    assert (kept["job_id"], kept["submission_id"], kept["user"]) == ("02000000", "nightly", "alice")


async def test_an_actor_that_ray_manages_is_called_rays_own(world):
    [node] = cluster(world, WORKERS)
    cpu_actor(world, node, {}, name="SERVE_PROXY_ACTOR", namespace="serve", detached=True)
    [kept] = await keepers(world)
    assert kept["reason"] == "Ray Serve's own actor SERVE_PROXY_ACTOR runs here"


async def test_a_node_that_uses_a_gpu_has_no_keepers_and_costs_no_read(world):
    [node] = cluster(world, WORKERS, min_replicas=1)
    actor(world, node)
    assert await causes(world) == [[]]
    assert not {"activity", "autoscaler", "owned_objects"} & set(world.calls)


async def test_a_node_that_was_not_read_has_no_keepers(world):
    [node] = cluster(world, 10)
    node.fault = ReadError(Cause.UNREACHABLE, "It is down.")
    assert await causes(world) == [[]]


async def test_a_task_is_found_though_the_dump_omits_it(world):
    [node] = cluster(world, WORKERS)
    world.task(node, world.owner(world.head), CPU).blocked = True
    [task] = await keepers(world)
    assert (task["cause"], task["job_id"]) == ("task", JOB)


async def test_a_task_in_an_old_dump_does_not_keep_a_node_that_ray_calls_idle(world):
    [node] = cluster(world, 3)
    task = world.task(node, world.owner(world.head), CPU)
    [account] = (await read(world, lambda: world.end(task))).nodes
    assert [each.cause for each in account.kept_by] == ["idle-timer"]


@pytest.mark.parametrize(("is_entered", "expected"), [(False, ["bundle"]), (True, [])])
async def test_a_gpu_bundle_is_a_keeper_only_while_nothing_runs_in_it(world, is_entered, expected):
    [node] = cluster(world, WORKERS)
    _, inside = world.group(node)
    if is_entered:
        cpu_actor(world, node, {name: x for name, x in inside.items() if "bundle" in name})
    assert await causes(world) == [expected]


async def test_an_objects_owner_is_named(world):
    [node] = cluster(world, OBJECTS)
    owner = cpu_actor(world, world.head, {}, name="loader")
    world.objects[owner.id] = OwnedObjects(JOB, {node.node.id: 20 << 20, world.head.node.id: 1})
    [kept] = await keepers(world)
    assert kept["reason"] == "actor loader owns 20.0 MiB of objects that are stored here"
    assert (kept["id"], kept["job_id"]) == (owner.says.actor_id, JOB)


async def test_an_owner_that_does_not_answer_leaves_the_object_without_a_name(world):
    [node] = cluster(world, OBJECTS)
    node.in_dumps["primary_object_bytes"] = 20 << 20
    cpu_actor(world, world.head, {})
    fail(world, "owned_objects", ReadError)
    [kept] = await keepers(world)
    assert kept["reason"] == "20.0 MiB of objects are stored here, and their owner was not found"


async def test_a_copy_of_another_nodes_object_keeps_nothing(world):
    [node] = cluster(world, NodeActivity(None, [*WORKERS.reasons, *OBJECTS.reasons]))
    cpu_actor(world, node)
    assert await causes(world) == [["actor"]]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"autoscales": False}, "fixed-replicas"),
        ({"min_replicas": 2}, "min-replicas"),
        ({"min_replicas": 1, "pods_per_replica": 2}, "min-replicas"),
        ({"min_replicas": 1, "idle_timeout_seconds": 600}, "idle-timer"),
        ({"min_replicas": 1}, "unknown"),
    ],
)
async def test_an_idle_node_is_kept_by_the_setting_that_applies(world, setup, cause):
    cluster(world, 300, 300, **setup)
    allocation = await read(world)
    assert [[each.cause for each in node.kept_by] for node in allocation.nodes] == [[cause]] * 2
    assert allocation.nodes[0].kept_by[0].since == pytest.approx(clock.wall_time() - 300, abs=6)
    assert "gpu-0 and 1 other node, with 8 GPU:" in printed(allocation)


async def test_work_and_a_setting_are_both_named_so_that_ending_the_work_is_not_the_cure(world):
    [node] = cluster(world, WORKERS, min_replicas=1)
    cpu_actor(world, node)
    assert await causes(world) == [["actor", "min-replicas"]]


async def test_the_head_is_kept_as_the_head(world):
    cluster(world)
    world.head.node = replace(world.head.node, resources=GPU)
    cpu_actor(world, world.head)
    assert await causes(world) == [["head"]]


async def test_a_draining_node_is_not_blamed_on_a_setting(world):
    [node] = cluster(world, 300, min_replicas=1)
    node.node = replace(node.node, draining=True)
    assert await causes(world) == [["draining"]]


@pytest.mark.parametrize(
    ("bundle", "count", "kept"),
    [
        ({"GPU": 1}, 4, 0),
        ({"GPU": 1}, 5, 1),
        ({"GPU": 4}, 3, 2),
        ({"GPU": 8}, 1, 0),
        ({"TPU": 1}, 1, 0),
    ],
)
async def test_request_resources_keeps_only_the_nodes_that_it_needs(world, bundle, count, kept):
    busy, *_ = cluster(world, WORKERS, 10, 20)
    actor(world, busy)
    request(world, bundle, count)
    expected = [["request-resources"]] * kept + [["idle-timer"]] * (2 - kept)
    assert await causes(world) == [[], *expected]


@pytest.mark.parametrize(("overdue", "cause"), [(1, "request-resources"), (2, "unknown")])
async def test_request_resources_is_blamed_for_no_more_overdue_nodes_than_it_could_fill(
    world, overdue, cause
):
    """The busy node would do for the request, but the autoscaler may have chosen an idle one."""
    busy, *_ = cluster(world, WORKERS, *[300] * overdue)
    actor(world, busy)
    request(world, {"GPU": 1}, 4)
    assert await causes(world) == [[], *[[cause]] * overdue]


async def test_request_resources_keeps_nothing_without_an_autoscaler(world):
    cluster(world, 10, autoscales=False)
    request(world, {"GPU": 4}, 1)
    assert await causes(world) == [["fixed-replicas"]]


async def test_a_waiting_placement_group_keeps_a_node_that_it_would_use(world):
    cluster(world, 300)
    bundles = [Bundle(index, None, {"GPU": 4}) for index in range(2)]
    world.groups.append(PlacementGroup("ab" * 18, "llm", 5, bundles, "PENDING"))
    [kept] = await keepers(world)
    assert (kept["cause"], kept["name"]) == ("waiting-work", "llm")


async def test_work_with_an_affinity_for_another_node_keeps_no_idle_node(world):
    busy, _ = cluster(world, WORKERS, 300)
    for _ in range(4):
        actor(world, busy)
    world.waiting_actor(busy)
    assert await causes(world) == [[], ["unknown"]]


async def test_a_finished_rayjob_comes_first_with_the_time_of_its_end(world):
    cluster(world, 300, autoscales=False)
    world.kubernetes = replace(world.kubernetes, finished_job=FinishedJob("nightly", 120))
    job, replicas = await keepers(world)
    assert (job["cause"], job["since"]) == ("finished-rayjob", "1970-01-01T00:02:00Z")
    assert replicas["cause"] == "fixed-replicas"


async def test_a_finished_rayjob_is_not_blamed_for_a_pod_that_is_about_to_go(world):
    cluster(world, 10)
    world.kubernetes = replace(world.kubernetes, finished_job=FinishedJob("nightly", 120))
    assert await causes(world) == [["idle-timer"]]


@pytest.mark.parametrize(
    ("state", "why"),
    [
        (10, "Only a RayCluster has the scaling limits"),
        (NodeActivity(None, ["Pulling."]), "Pulling."),
    ],
)
async def test_by_address_an_unexplained_node_is_unknown_and_says_why(world, state, why):
    cluster(world, state)
    world.kubernetes = None
    [kept] = await keepers(world)
    assert kept["cause"] == "unknown"
    assert why in kept["reason"]


@pytest.mark.parametrize("call", ["activity", "kubernetes"])
async def test_a_failed_read_is_reported_and_loses_nothing_else(world, call):
    used, kept, _ = cluster(world, WORKERS, WORKERS, 10)
    actor(world, used)
    cpu_actor(world, kept)
    fail(world, call)
    allocation = await read(world)
    assert [str(each) for each in allocation.errors] == [f"{call} failed."]
    assert [len(node.holders) for node in allocation.nodes] == [1, 0, 0]
    assert [[x.cause for x in node.kept_by] for node in allocation.nodes] == [
        [],
        ["actor"],
        ["unknown"],
    ]


async def test_many_actors_with_odd_names_fit_the_table_and_are_counted(world):
    [node] = cluster(world, WORKERS)
    for number in range(50):
        cpu_actor(world, node, {}, name=f"{number} {ODD}")
    allocation = await read(world)
    assert allocation.nodes[0].kept_by[-1].reason == "and 42 more like the one above"
    lines = printed(allocation).splitlines()
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)


async def test_gpus_that_ray_does_not_know_of_are_shown_though_no_node_has_any(world):
    [node] = cluster(world, 10)
    node.node = replace(node.node, resources=CPU)
    allocation = await read(world)
    [notice] = allocation_document(allocation)["notices"]
    assert notice.startswith("Pod gpu-0 has nvidia.com/gpu: 4, and Ray knows of none")
    assert notice in " ".join(printed(allocation).split())


@pytest.mark.parametrize(
    ("age", "is_every_pod_known", "count"), [(10, True, 0), (600, True, 1), (600, False, 0)]
)
async def test_a_gpu_pod_with_no_node_gets_a_notice_once_it_should_have_joined(
    world, age, is_every_pod_known, count
):
    cluster(world, 10)
    absent = PodState("absent", "gpu", 4, "nvidia.com/gpu", since=clock.wall_time() - age)
    world.kubernetes = replace(world.kubernetes, pods=[*world.kubernetes.pods, absent])
    world.head.node = replace(world.head.node, pod="head" if is_every_pod_known else None)
    notices = (await read(world)).notices
    assert ["no live Ray node" in each for each in notices] == [True] * count


@pytest.mark.parametrize("is_old", [False, True])
async def test_the_operator_asks_for_a_nodes_tasks_unless_that_could_spoil_a_kill(world, is_old):
    [node] = cluster(world, WORKERS)
    world.is_old = is_old
    world.orphan(node, resources=CPU)
    await read(world)
    world.calls.clear()
    await AllocationReader(Session(world.connect(), Tuning()), "GPU", 0, leaks={}).read()
    assert ("node_stats" in world.calls) != is_old
