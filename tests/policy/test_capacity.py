"""Tests of what the cache keeps of worker groups and pods, and of when a change starts a scan."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_reaper.controller.cache import Cache
from lease_reaper.kube.capacity import worker_groups
from lease_reaper.kube.objects import Owner, Pod
from lease_reaper.model.kubernetes import FinishedJob

LIMITS = {"cpu": "1500m", "memory": "2Gi", "nvidia.com/gpu": 4}
FROM_LIMITS = {"CPU": 2, "GPU": 4, "memory": 2 << 30}


def group(limits=LIMITS, **fields):
    template = {"spec": {"containers": [{"name": "ray", "resources": {"limits": limits}}]}}
    [read] = worker_groups(
        {"workerGroupSpecs": [{"groupName": "gpu", "template": template, **fields}]}
    )
    return read


def pod(version=1, **status):
    metadata = {"uid": "u", "name": "p", "namespace": "team", "resourceVersion": str(version)}
    spec = {"containers": [{"name": "ray", "resources": {"limits": LIMITS}}]}
    return {"metadata": metadata, "spec": spec, "status": {"phase": "Pending", **status}}


def unschedulable(message):
    return [
        {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    ]


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({}, {}),
        ({"rayStartParams": {"num-cpus": "0", "num-gpus": "1"}}, {"CPU": 0, "GPU": 1}),
        ({"rayStartParams": {"resources": r'"{\"fast\": 2}"'}}, {"fast": 2}),
        ({"rayStartParams": {"resources": """'{"fast": 2}'"""}}, {"fast": 2}),
        ({"rayStartParams": {"num-gpus": "1"}, "resources": {"GPU": "2"}}, {"GPU": 2}),
        ({"limits": LIMITS | {"nvidia.com/gpu": 0, "nvidia.com/mig-1g.5gb": "3"}}, {"GPU": 3}),
    ],
)
def test_a_groups_resources_come_from_the_same_fields_as_the_autoscalers(fields, changes):
    assert group(**fields).resources == FROM_LIMITS | changes


@given(st.text() | st.sampled_from(["NaN", "1e999", "Infinity", "-1", '{"a": [1]}', "$GPUS"]))
def test_a_start_parameter_that_makes_no_sense_never_stops_the_cache(text):
    read = group(rayStartParams={"num-gpus": text, "resources": text})
    assert (read.resources["CPU"], read.resources["GPU"] >= 0) == (2, True)


def test_replicas_stay_within_the_limits_and_a_group_may_have_its_own_idle_timeout():
    read = group(replicas=9, minReplicas=1, maxReplicas=2, idleTimeoutSeconds=5)
    assert (read.replicas, read.idle_timeout_seconds) == (2, 5)
    assert (group(minReplicas=3).replicas, group().max_replicas) == (3, None)


@pytest.mark.parametrize(
    ("status", "problem"),
    [
        (
            {"conditions": unschedulable("0/1 nodes: no GPU. preemption: no.")},
            "Unschedulable: 0/1 nodes: no GPU",
        ),
        (
            {
                "containerStatuses": [
                    {"name": "ray", "state": {"waiting": {"reason": "ErrImagePull"}}}
                ]
            },
            "ErrImagePull",
        ),
        (
            {
                "initContainerStatuses": [
                    {"name": "a", "state": {"waiting": {"reason": "ErrImagePull"}}}
                ]
            },
            "ErrImagePull",
        ),
        (
            {
                "containerStatuses": [
                    {"name": "ray", "state": {"waiting": {"reason": "PodInitializing"}}}
                ]
            },
            "",
        ),
    ],
)
def test_a_pods_problem_is_in_kubernetes_own_words(status, problem):
    assert Pod.read(pod(**status)).state.problem == problem


def test_a_pod_that_has_ended_has_no_state():
    assert Pod.read(pod(phase="Failed")).state is None


def test_a_new_message_from_the_scheduler_is_stored_and_starts_no_scan():
    cache = Cache()
    cache.pods.put(pod(1, conditions=unschedulable("0/1 nodes")))
    before = cache.pods.items["u"]
    cache.changed.clear()
    cache.pods.put(pod(2, conditions=unschedulable("0/2 nodes")))
    after = cache.pods.items["u"]
    assert after.state.problem == "Unschedulable: 0/2 nodes"
    assert (after == before, cache.changed.is_set()) == (True, False)


@pytest.mark.parametrize(
    ("state", "spec", "expected"),
    [
        ("Running", {}, None),
        ("Retrying", {}, None),
        ("Failed", {}, FinishedJob("job", 60)),
        (
            "Complete",
            {"shutdownAfterJobFinishes": True},
            FinishedJob("job", 60, "ttlSecondsAfterFinished of 0"),
        ),
    ],
)
def test_a_rayjob_has_finished_only_when_it_will_not_run_again(state, spec, expected):
    status = {"jobDeploymentStatus": state, "endTime": "1970-01-01T00:01:00Z"}
    assert (
        Owner.read({"metadata": {"name": "job"}, "spec": spec, "status": status}).finished_job
        == expected
    )
