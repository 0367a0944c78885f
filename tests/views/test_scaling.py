"""Tests on the model of how waiting work is followed through the autoscaler into Kubernetes."""

from dataclasses import replace

import pytest

from lease_reaper.model.autoscaler import Autoscaler
from lease_reaper.model.facts import Bundle, PlacementGroup
from lease_reaper.model.kubernetes import PodState, Upgrade, WorkerGroup
from lease_reaper.model.resources import shape
from lease_reaper.model.waiting import WaitCause
from lease_reaper.model.why.cures import CURES
from lease_reaper.runtime import clock
from tests.support.model import GPU
from tests.views.test_gpus import actor, printed, read
from tests.views.test_keepers import WORKERS, cluster, fail

pytestmark = pytest.mark.looptime

NO_GPU = "Unschedulable: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu"


def full(world, want=GPU, **setup):
    """One pod whose 4 GPUs are in use, and an actor that waits."""
    [node] = cluster(world, WORKERS, **setup)
    for _ in range(4):
        actor(world, node)
    if want:
        node.ask(want)
        world.waiting_actor(node, want)
    return node


def wait_for_bundles(world, *bundles):
    unplaced = [Bundle(index, None, each) for index, each in enumerate(bundles)]
    world.groups.append(PlacementGroup("ab" * 18, "llm", 5, unplaced, "PENDING"))


def new_pod(problem="", group="gpu", age=5, **more):
    fields = {"is_pending": True, "is_unschedulable": problem.startswith("Unschedulable"), **more}
    since = clock.wall_time() - age
    return PodState("new-pod", group, 4, "nvidia.com/gpu", problem=problem, since=since, **fields)


def add(world, *, pods=(), groups=(), **changes):
    view = world.kubernetes
    world.kubernetes = replace(
        view, pods=[*view.pods, *pods], groups=[*view.groups, *groups], **changes
    )


def ask_for_replicas(world, replicas):
    groups = [replace(world.kubernetes.groups[0], replicas=replicas)]
    world.kubernetes = replace(world.kubernetes, groups=groups)


async def answer(world):
    [waiting] = (await read(world)).waiting
    return waiting.cause, waiting.reason.rpartition("; ")[2]


async def test_a_group_at_its_limit_is_the_cause(world):
    full(world, max_replicas=1)
    assert await answer(world) == ("max-replicas", "worker group gpu is at maxReplicas: 1")


async def test_a_group_at_its_limit_is_not_the_cause_while_another_group_may_grow(world):
    full(world, max_replicas=1)
    add(world, groups=[WorkerGroup("spot", resources=GPU)])
    clause = "worker group spot may grow, and the autoscaler has not asked for a pod yet"
    assert await answer(world) == ("full", clause)


@pytest.mark.parametrize(
    "other", [{"resources": {"CPU": 8}}, {"resources": GPU, "suspended": True}]
)
async def test_a_group_that_cannot_take_the_work_does_not_hide_the_limit(world, other):
    full(world, max_replicas=1)
    add(world, groups=[WorkerGroup("other", **other)], pods=[new_pod(NO_GPU, "other")])
    assert (await answer(world))[0] == "max-replicas"


async def test_a_placement_group_that_needs_more_pods_than_the_limit_blames_the_limit(world):
    full(world, None, max_replicas=3)
    add(world, pods=[new_pod(NO_GPU)])
    wait_for_bundles(world, *[{"GPU": 4}] * 3)
    assert await answer(world) == (
        "max-replicas",
        "worker group gpu may only grow to maxReplicas: 3",
    )


async def test_a_placement_group_may_need_pods_of_two_groups(world):
    full(world, None)
    add(world, groups=[WorkerGroup("tpu", max_replicas=0, resources={"TPU": 4})])
    wait_for_bundles(world, {"GPU": 4}, {"TPU": 4})
    assert await answer(world) == ("max-replicas", "worker group tpu is at maxReplicas: 0")


async def test_work_that_no_group_fits_is_told_what_the_groups_have(world):
    full(world, {"GPU": 8})
    add(world, pods=[new_pod(NO_GPU)])
    cause, clause = await answer(world)
    assert cause == "no-group-fits"
    assert clause.endswith("no node will be added (a pod of gpu has 4 GPU, 4 CPU)")


async def test_work_that_fits_a_busy_node_is_not_called_hopeless(world):
    """Ray detects a GPU's model on the node, but the autoscaler knows only the group's spec."""
    node = full(world, {"GPU": 1, "accelerator_type:T4": 0.001})
    node.node = replace(node.node, resources={**node.node.resources, "accelerator_type:T4": 1})
    cause, clause = await answer(world)
    assert (cause, clause.startswith("no worker group declares")) == ("full", True)
    add(world, pods=[new_pod(NO_GPU)])
    assert (await answer(world))[0] == "pod-pending"


async def test_without_an_autoscaler_the_cause_stays_and_the_reason_says_so(world):
    full(world, autoscales=False, max_replicas=1)
    assert await answer(world) == ("full", "autoscaling is off, so no node will be added")


@pytest.mark.parametrize(
    ("pod", "cause", "words"),
    [
        ({}, "autoscaler-launching", "the autoscaler is adding 1 pod to worker group gpu"),
        ({"is_pending": False}, "autoscaler-launching", "adding 1 pod"),
        ({"problem": NO_GPU}, "pod-pending", NO_GPU),
        ({"problem": "ImagePullBackOff"}, "pod-pending", "(ImagePullBackOff)"),
        ({"age": 600}, "pod-pending", "Kubernetes reports no fault"),
        ({"age": 600, "is_pending": False}, "pod-not-joined", "has not joined"),
        ({"problem": "CrashLoopBackOff", "is_pending": False}, "pod-not-joined", "CrashLoop"),
    ],
)
async def test_a_pod_on_its_way_is_the_cause_even_at_the_limit(world, pod, cause, words):
    full(world, max_replicas=2)
    add(world, pods=[new_pod(**pod)])
    found, clause = await answer(world)
    assert found == cause
    assert words in clause


async def test_a_pending_pod_is_in_the_table_and_in_the_notices(world):
    full(world)
    add(world, pods=[new_pod(NO_GPU)])
    allocation = await read(world)
    [notice] = allocation.notices
    assert notice.startswith("Pod new-pod has been Pending since 20")
    assert " ".join(printed(allocation).split()).count(NO_GPU) == 2


@pytest.mark.parametrize(
    ("autoscales", "failure", "cause"),
    [
        (True, "", "autoscaler-launching"),
        (False, "", "pod-starting"),
        (True, "exceeded quota", "pod-not-created"),
    ],
)
async def test_a_replica_that_has_no_pod_yet(world, autoscales, failure, cause):
    full(world, autoscales=autoscales)
    ask_for_replicas(world, 2)
    add(world, pod_failure=failure)
    assert (await answer(world))[0] == cause


@pytest.mark.parametrize(
    ("problem", "old_gpus", "is_stuck"),
    [(NO_GPU, 4, True), (NO_GPU, 0, False), ("Unschedulable: 3 Insufficient memory", 4, False)],
)
async def test_an_upgrade_is_stuck_only_for_gpus_that_the_old_cluster_holds(
    world, problem, old_gpus, is_stuck
):
    full(world)
    pod, old = new_pod(problem), PodState("old-pod", "gpu", old_gpus, "nvidia.com/gpu")
    add(world, pods=[pod], upgrade=Upgrade("chat", "old", "ray", [old], [pod]))
    allocation = await read(world)
    assert allocation.waiting[0].cause == ("upgrade-stuck" if is_stuck else "pod-pending")
    assert ("rayservice/chat is stuck" in allocation.notices[0]) == is_stuck


async def test_the_old_cluster_of_a_stuck_upgrade_names_the_new_pods_and_keeps_its_cause(world):
    full(world, max_replicas=1)
    add(world, upgrade=Upgrade("chat", "ray", "new", world.kubernetes.pods, [new_pod(NO_GPU)]))
    allocation = await read(world)
    stuck, pod = allocation.notices
    assert "its old cluster ray holds 4 until the new one serves" in stuck
    assert pod.startswith("The new cluster's pod new-pod has been Pending")
    assert allocation.waiting[0].cause == "max-replicas"


async def test_work_that_is_tied_to_a_node_is_not_sent_to_wait_for_a_pod(world):
    node = full(world, {"GPU": 1, "node:10.0.0.1": 0.001})
    node.node = replace(node.node, resources={**node.node.resources, "node:10.0.0.1": 1})
    add(world, pods=[new_pod(NO_GPU)])
    [waiting] = (await read(world)).waiting
    assert "new-pod" not in waiting.reason
    assert "worker group" not in waiting.reason


@pytest.mark.parametrize(
    ("autoscaler", "want", "is_launching"),
    [
        (Autoscaler(), GPU, False),
        (Autoscaler(True, launching={"gpu": 2}), GPU, True),
        (Autoscaler(True, launching={"gpu": 2}), {"GPU": 8}, False),
        (Autoscaler(True, frozenset([shape(GPU)]), {"other": 2}), GPU, False),
    ],
)
async def test_by_address_only_the_autoscalers_own_report_counts(
    world, autoscaler, want, is_launching
):
    full(world, want)
    world.kubernetes, world.autoscaler = None, autoscaler
    cause, clause = await answer(world)
    assert (cause == "autoscaler-launching") == is_launching
    assert (clause == "the autoscaler is adding 2 nodes to worker group gpu") == is_launching


@pytest.mark.parametrize(
    ("call", "cause"), [("autoscaler", "max-replicas"), ("kubernetes", "full")]
)
async def test_a_failed_read_is_reported_and_the_waiting_work_is_still_listed(world, call, cause):
    full(world, max_replicas=1)
    fail(world, call)
    allocation = await read(world)
    assert (allocation.complete, allocation.waiting[0].cause) == (False, cause)


async def test_by_address_a_group_without_a_node_is_not_said_to_fit(world):
    full(world, {"GPU": 8})
    world.kubernetes, world.autoscaler = None, Autoscaler(True, launching={"cpu": 1})
    [waiting] = (await read(world)).waiting
    assert "it is unknown whether the next node will fit it" in waiting.reason


async def test_a_deadlock_stays_the_cause_while_no_node_may_be_added(world):
    [creator, *_] = full(world, None, max_replicas=1).processes.values()
    wait_for_bundles(world, {"GPU": 4})
    world.groups = [replace(world.groups[0], creator=creator.says.actor_id)]
    assert await answer(world) == ("deadlock", "worker group gpu is at maxReplicas: 1")


async def test_a_suspended_group_that_would_fit_is_named(world):
    full(world, {"GPU": 8})
    add(world, groups=[WorkerGroup("large", resources={"GPU": 8}, suspended=True)])
    assert await answer(world) == ("too-large", "worker group large would fit, but is suspended")


async def test_the_head_of_a_tpu_slice_is_not_said_to_fit_no_group(world):
    full(world, {"GPU": 1, "TPU-v4-16-head": 1})
    assert (await answer(world))[0] == "no-such-resource"


def test_every_known_cause_says_what_to_do():
    assert set(WaitCause) - set(CURES) == {WaitCause.UNKNOWN}
