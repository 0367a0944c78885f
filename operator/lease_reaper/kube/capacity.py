"""Reads the worker groups of a RayCluster, and the GPUs and the trouble of a pod.

The operator's cache runs this code on every object. So a value that cannot be understood is left
out, and never raises an error: one team's typing mistake must not stop the scans.
"""

import contextlib
import json
import math
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from lease_reaper.kube.api import Body
from lease_reaper.model.kubernetes import PodState, WorkerGroup
from lease_reaper.model.ray_container import ray_container

# The names that KubeRay counts as GPUs, such as nvidia.com/gpu and nvidia.com/mig-2g.32gb.
_GPU_RESOURCE = re.compile(r".*gpu|nvidia\.com/mig-\d+g\.\d+gb")
# KubeRay's CRD fills in this `maxReplicas` where a group has none.
_NO_LIMIT = 2**31 - 1
_DEFAULT_IDLE_TIMEOUT_SECONDS = 60
_LONGEST_MESSAGE = 400
# The reasons that a kubelet gives for a container that is starting normally.
_STARTING = ("ContainerCreating", "PodInitializing")


def worker_groups(spec: Body) -> tuple[WorkerGroup, ...]:
    """The worker groups in a RayCluster's spec."""
    options = spec.get("autoscalerOptions") or {}
    idle_timeout = options.get("idleTimeoutSeconds", _DEFAULT_IDLE_TIMEOUT_SECONDS)
    return tuple(_worker_group(each, idle_timeout) for each in spec.get("workerGroupSpecs") or ())


def _worker_group(group: Body, idle_timeout: float) -> WorkerGroup:
    least, most = group.get("minReplicas") or 0, group.get("maxReplicas", _NO_LIMIT)
    return WorkerGroup(
        name=group.get("groupName", ""),
        # KubeRay keeps the number of replicas within the limits, whatever `replicas` says.
        replicas=min(max(group.get("replicas") or 0, least), most),
        min_replicas=least,
        max_replicas=most if most < _NO_LIMIT else None,
        pods_per_replica=group.get("numOfHosts") or 1,
        resources=_ray_resources(group),
        labels=group.get("labels") or {},
        idle_timeout_seconds=group.get("idleTimeoutSeconds", idle_timeout),
        suspended=bool(group.get("suspend")),
    )


def _ray_resources(group: Body) -> dict[str, float]:
    """One pod's Ray resources: from `resources`, else `rayStartParams`, else the container."""
    containers = ((group.get("template") or {}).get("spec") or {}).get("containers") or [{}]
    amounts, parameters = _amounts(containers[0]), group.get("rayStartParams") or {}
    declared = group.get("resources") or {}
    given = {
        "CPU": parameters.get("num-cpus", amounts.get("cpu")),
        "GPU": parameters.get("num-gpus", sum(_gpus(amounts).values())),
        "TPU": amounts.get("google.com/tpu"),
        "memory": parameters.get("memory", amounts.get("memory")),
        **(declared or _custom_resources(parameters.get("resources", ""))),
    }
    return {name: _whole_number(text) for name, text in given.items() if text is not None}


def _custom_resources(parameter: str) -> Mapping[str, Any]:
    """Parse `rayStartParams.resources`, which is JSON inside a shell's quotes."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(parameter.strip("'\"").replace("\\", "")), dict):
            return parsed
    return {}


def _amounts(container: Body) -> Mapping[str, Any]:
    given = container.get("resources") or {}
    return {**(given.get("requests") or {}), **(given.get("limits") or {})}


def _gpus(amounts: Mapping[str, Any]) -> dict[str, int]:
    names = filter(_GPU_RESOURCE.fullmatch, amounts)
    return {name: count for name in names if (count := _whole_number(amounts[name]))}


def _whole_number(quantity: object) -> int:
    """A Kubernetes quantity, rounded up as the autoscaler does. 0 if it is not a quantity."""
    try:
        return max(0, math.ceil(float(parse_quantity(str(quantity)))))  # type: ignore[no-untyped-call]
    except (ValueError, ArithmeticError):
        return 0


def pod_state(body: Body) -> PodState | None:
    """A pod's GPUs and its trouble. None if the pod has ended, or is being deleted."""
    metadata, status = body["metadata"], body.get("status") or {}
    if "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed"):
        return None
    gpus = [x for each in body["spec"]["containers"] for x in _gpus(_amounts(each)).items()]
    name = ray_container(body["spec"])["name"]
    ray = [each for each in status.get("containerStatuses") or () if each["name"] == name]
    started = ray[0].get("state", {}).get("running", {}).get("startedAt") if ray else None
    unplaced = condition(status, "PodScheduled", "False")
    starting = [*(status.get("initContainerStatuses") or ()), *ray]
    return PodState(
        name=metadata["name"],
        group=(metadata.get("labels") or {}).get("ray.io/group"),
        gpus=sum(count for _, count in gpus),
        gpu_resource=sys.intern(gpus[0][0]) if gpus else "",
        is_pending=status.get("phase") == "Pending",
        is_unschedulable=bool(unplaced),
        problem="" if started else unplaced or next(filter(None, map(_trouble, starting)), ""),
        since=seconds(started or metadata.get("creationTimestamp")) or 0,
    )


def _trouble(container_status: Body) -> str:
    waiting = container_status.get("state", {}).get("waiting") or {}
    return "" if waiting.get("reason") in _STARTING else _reason_and_message(waiting)


def condition(status: Body, kind: str, value: str) -> str:
    """The reason and the message of a condition, if it has that value. Otherwise empty."""
    for each in status.get("conditions") or ():
        if (each.get("type"), each.get("status")) == (kind, value):
            return _reason_and_message(each) or f"{kind} is {value}"
    return ""


def _reason_and_message(state: Body) -> str:
    # The scheduler goes on to say why preemption would not help, which doubles the length.
    message = re.split(r" (?:no new claims to deallocate|preemption:)", state.get("message", ""))[0]
    text = ": ".join(filter(None, (state.get("reason"), message.rstrip(". "))))
    # Many Pending pods have the same message, so they share one string.
    return sys.intern(text[:_LONGEST_MESSAGE])


def seconds(timestamp: str | None) -> float | None:
    try:
        return datetime.fromisoformat(timestamp or "").timestamp()
    except ValueError:
        return None
