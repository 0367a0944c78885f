"""Finds the container of a pod that runs Ray, and reads its spec."""

import re
from collections.abc import Mapping
from typing import Any

# KubeRay gives these variables to Ray's container, and to no other. Old versions set only the last.
_KUBERAY_VARIABLES = frozenset({"KUBERAY_GEN_RAY_START_CMD", "RAY_PORT"})
# The word boundaries leave out RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES.
_VISIBLE_DEVICES = re.compile(r"\b(CUDA|HIP|ROCR)_VISIBLE_DEVICES\b")


def ray_container(pod_spec: Mapping[str, Any]) -> dict[str, Any]:
    """The container that has KubeRay's variables, or else the first one.

    KubeRay runs Ray in the first container of the template, but a service mesh may put its proxy
    in front of that one when the pod is created.
    """
    containers: list[dict[str, Any]] = pod_spec["containers"]
    return max(containers, key=_kuberay_variables_in)


def _kuberay_variables_in(container: Mapping[str, Any]) -> int:
    return len(_KUBERAY_VARIABLES & {each["name"] for each in container.get("env") or ()})


def renumbers_gpus(container: Mapping[str, Any]) -> bool:
    """Whether a container sets CUDA_VISIBLE_DEVICES, or AMD's form of it, in its env or command.

    Ray then numbers its slots in the order of that variable, and its agent does not.
    """
    names = (each["name"] for each in container.get("env") or ())
    words = (*names, *(container.get("command") or ()), *(container.get("args") or ()))
    return any(_VISIBLE_DEVICES.search(word) for word in words)
