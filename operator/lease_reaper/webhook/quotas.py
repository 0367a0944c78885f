"""Works out whether a namespace's LimitRanges and ResourceQuotas have room for a sidecar."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product

from kubernetes.utils.quantity import parse_quantity

from lease_reaper.inject.amounts import BOUNDS, STORAGE
from lease_reaper.inject.pod import sidecar_of
from lease_reaper.kube.api import Body

# The resources that decide a pod's quality-of-service class.
_QOS_RESOURCES = ("cpu", "memory")

# A pod's spec, and how many such pods there are.
Pods = tuple[Body, int]


def in_limit_ranges(ranges: Sequence[Body], spec: Body) -> Iterator[str]:
    """Yield a reason for each LimitRange rule that refuses `spec`, which includes the sidecar."""
    for each in ranges:
        name = each["metadata"]["name"]
        for rule in each["spec"].get("limits") or ():
            for resource in _ruled_out(rule, spec):
                yield f"The LimitRange {name} rules out the sidecar's {resource}."


def _ruled_out(rule: Body, spec: Body) -> Iterator[str]:
    """The resources for which the sidecar, or the pod with it, breaks one rule of a LimitRange."""
    if rule["type"] not in ("Container", "Pod"):
        return
    counted = spec if rule["type"] == "Pod" else {"containers": [sidecar_of(spec)]}
    least, most, ratios = (rule.get(key) or {} for key in ("min", "max", "maxLimitRequestRatio"))
    for resource in sorted({*least, *most, *ratios}):
        request, limit = (_usage(counted, bound, resource) for bound in BOUNDS)
        if (
            request < _quantity(least.get(resource, 0))
            or limit > _quantity(most.get(resource, limit))
            # Kubernetes refuses an amount of zero wherever a ratio is set.
            or (resource in ratios and not 0 < limit <= request * _quantity(ratios[resource]))
        ):
            yield resource


def in_quotas(
    quotas: Sequence[Body], before: Body, after: Body, to_come: Sequence[Pods]
) -> Iterator[str]:
    """Yield a reason for each ResourceQuota that has no room for the sidecar.

    `before` and `after` are the pod's spec without and with the sidecar. The sidecar must leave
    room for this pod, and for the pods in `to_come`, which its cluster still lacks.
    """
    is_best_effort = not any(_usage(before, "requests", resource) for resource in _QOS_RESOURCES)
    for quota in quotas:
        name, status = quota["metadata"]["name"], quota.get("status") or {}
        hard, used = quota["spec"].get("hard") or {}, status.get("used") or {}
        if is_best_effort and "NotBestEffort" in str(quota["spec"]):
            yield f"A sidecar would bring the pod under the ResourceQuota {name}."
        for bound, resource in product(BOUNDS, (*_QOS_RESOURCES, STORAGE)):
            alone, with_sidecar = _usage(before, bound, resource), _usage(after, bound, resource)
            spellings = {f"{bound}.{resource}", *([resource] if bound == "requests" else [])}
            for key in sorted(spellings & hard.keys()):
                room = _quantity(hard[key]) - _quantity(used.get(key, 0))
                others = sum(count * _usage(spec, bound, resource) for spec, count in to_come)
                # Ignore a quota that the pod exceeds by itself. It either refuses the pod anyway,
                # or has a scope that excludes the pod.
                if alone < with_sidecar and alone <= room < with_sidecar + others:
                    yield f"The ResourceQuota {name} has too little {key} to spare."


def pods_to_come(cluster: Body, present: Mapping[str | None, int]) -> list[Pods]:
    """List the worker pods that KubeRay has yet to create."""
    pods = []
    for group in cluster["spec"].get("workerGroupSpecs") or ():
        replicas = max(group.get("replicas") or 0, group.get("minReplicas") or 0)
        missing = replicas * (group.get("numOfHosts") or 1) - present.get(group["groupName"], 0)
        if missing > 0 and not group.get("suspend"):
            pods.append((group["template"]["spec"], missing))
    return pods


def _usage(spec: Body, bound: str, resource: str) -> Decimal:
    """A pod's total request or limit for a resource, as Kubernetes counts it.

    That is the sum over the containers that run together, or the peak during the init containers if
    that is higher, plus the pod's overhead.
    """
    beside = peak = Decimal(0)
    for each in spec.get("initContainers") or ():
        amount = _amount(each, bound, resource)
        peak = max(peak, beside + amount)
        beside += amount if each.get("restartPolicy") == "Always" else 0
    running = beside + sum(_amount(each, bound, resource) for each in spec["containers"])
    return max(peak, running) + _quantity((spec.get("overhead") or {}).get(resource, 0))


def _amount(container: Body, bound: str, resource: str) -> Decimal:
    """A container's request or limit for a resource. A missing request equals the limit."""
    given = container.get("resources") or {}
    return _quantity({**(given.get("limits") or {}), **(given.get(bound) or {})}.get(resource, 0))


def _quantity(text: object) -> Decimal:
    return Decimal(parse_quantity(text))  # type: ignore[no-untyped-call]
