"""Works out whether a namespace's LimitRanges and ResourceQuotas have room for a sidecar."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product

from kubernetes.utils.quantity import parse_quantity

from lease_reaper.kube.api import Body
from lease_reaper.sidecar_contract import SIDECAR_NAME

_RESOURCES = ("cpu", "memory")
_BOUNDS = ("requests", "limits")

# A pod's spec, and how many such pods there are.
Pods = tuple[Body, int]


def in_limit_ranges(ranges: Sequence[Body], spec: Body) -> Iterator[str]:
    """`spec` has the sidecar."""
    sidecar = next(each for each in spec["initContainers"] if each["name"] == SIDECAR_NAME)
    for each in ranges:
        name = each["metadata"]["name"]
        for rule, resource in product(each["spec"].get("limits") or (), _RESOURCES):
            amounts = {
                "Container": _amount(sidecar, "limits", resource),
                "Pod": _usage(spec, "limits", resource),
            }
            if (amount := amounts.get(rule["type"])) is None:
                continue
            least = _quantity((rule.get("min") or {}).get(resource, 0))
            if not least <= amount <= _quantity((rule.get("max") or {}).get(resource, amount)):
                yield f"The LimitRange {name} rules out the sidecar's {resource}."


def in_quotas(
    quotas: Sequence[Body], before: Body, after: Body, to_come: Sequence[Pods]
) -> Iterator[str]:
    """The sidecar must not take the room of this pod, nor of one that its cluster still lacks."""
    is_best_effort = not any(_usage(before, "requests", resource) for resource in _RESOURCES)
    for quota in quotas:
        name, status = quota["metadata"]["name"], quota.get("status") or {}
        hard, used = quota["spec"].get("hard") or {}, status.get("used") or {}
        if is_best_effort and "NotBestEffort" in str(quota["spec"]):
            yield f"A sidecar would bring the pod under the ResourceQuota {name}."
        for bound, resource in product(_BOUNDS, _RESOURCES):
            spellings = {f"{bound}.{resource}", *([resource] if bound == "requests" else [])}
            for key in sorted(spellings & hard.keys()):
                room = _quantity(hard[key]) - _quantity(used.get(key, 0))
                others = sum(count * _usage(spec, bound, resource) for spec, count in to_come)
                # One that the pod exceeds by itself refuses it anyway, or is not meant for it.
                if (
                    _usage(before, bound, resource)
                    <= room
                    < _usage(after, bound, resource) + others
                ):
                    yield f"The ResourceQuota {name} has too little {key} to spare."


def pods_to_come(cluster: Body, present: Mapping[str | None, int]) -> list[Pods]:
    """The workers that KubeRay has yet to create."""
    pods = []
    for group in cluster["spec"].get("workerGroupSpecs") or ():
        replicas = max(group.get("replicas") or 0, group.get("minReplicas") or 0)
        missing = replicas * (group.get("numOfHosts") or 1) - present.get(group["groupName"], 0)
        if missing > 0 and not group.get("suspend"):
            pods.append((group["template"]["spec"], missing))
    return pods


def _usage(spec: Body, bound: str, resource: str) -> Decimal:
    """As Kubernetes counts it: what runs together, or an init container if that takes more."""
    beside = peak = Decimal(0)
    for each in spec.get("initContainers") or ():
        amount = _amount(each, bound, resource)
        peak = max(peak, beside + amount)
        beside += amount if each.get("restartPolicy") == "Always" else 0
    running = beside + sum(_amount(each, bound, resource) for each in spec["containers"])
    return max(peak, running) + _quantity((spec.get("overhead") or {}).get(resource, 0))


def _amount(container: Body, bound: str, resource: str) -> Decimal:
    """A request that is not given equals the limit."""
    given = container.get("resources") or {}
    return _quantity({**(given.get("limits") or {}), **(given.get(bound) or {})}.get(resource, 0))


def _quantity(text: object) -> Decimal:
    return Decimal(parse_quantity(text))  # type: ignore[no-untyped-call]
