"""Chooses the sidecar's requests and limits, so that a LimitRange has nothing to fill in.

A LimitRange gives its default amount of a resource to each container that does not name that
resource. If the LimitRange has no default, its `max` is the default. So a sidecar that did not name
GPUs could be given as many GPUs as the LimitRange allows.

The sidecar names only the resources that the pod's other containers name, because even an amount of
zero has effects. GKE and EKS let a pod that names a GPU onto tainted GPU nodes, and a second size
of huge pages breaks a `HugePages` volume. The webhook sees a pod after the LimitRange's defaults
were filled in, so in that pod the other containers name every resource that has a default.
"""

from lease_reaper.inject import fields
from lease_reaper.inject.fields import Tree
from lease_reaper.sidecar_contract import SIDECAR_NAME

BOUNDS = ("requests", "limits")
STORAGE = "ephemeral-storage"
# The sidecar writes nothing but its log. This amount is ten times what a kubelet keeps of a log by
# default, because a container that exceeds its storage limit gets the whole pod evicted.
_STORAGE_FOR_LOGS = "512Mi"


def sidecar_amounts(pod_spec: Tree, cpu: str, memory: str) -> Tree:
    """Return the `resources` field of the sidecar's container."""
    # The requests equal the limits. Otherwise a Guaranteed pod would lose that QoS class, and Ray
    # would lose its pinned cores.
    cpu_and_memory = {"cpu": cpu, "memory": memory}
    return {bound: cpu_and_memory | others for bound, others in other_amounts(pod_spec).items()}


def other_amounts(pod_spec: Tree) -> Tree:
    """Return the sidecar's requests and limits for every resource but CPU and memory."""
    limited = _resources_named_by_other_containers(pod_spec, "limits")
    requested = limited | _resources_named_by_other_containers(pod_spec, "requests")
    # The sidecar gets a storage limit only if another container has one. The kubelet limits the
    # whole pod to the sum of its containers' limits, so a limit on the sidecar alone would get Ray
    # evicted.
    return {
        "requests": {STORAGE: "0"} | _smallest_amounts(requested),
        "limits": _smallest_amounts(limited),
    }


def _smallest_amounts(resources: set[str]) -> dict[str, str]:
    return {name: _STORAGE_FOR_LOGS if name == STORAGE else "0" for name in sorted(resources)}


def _resources_named_by_other_containers(pod_spec: Tree, bound: str) -> set[str]:
    """Return the names under `bound`, "requests" or "limits", apart from CPU and memory."""
    containers = [*fields.items(pod_spec, "containers"), *fields.items(pod_spec, "initContainers")]
    others = (each for each in containers if each.get("name") != SIDECAR_NAME)
    given = (fields.optional(fields.optional(each, "resources"), bound) for each in others)
    return {str(name) for amounts in given for name in amounts} - {"cpu", "memory"}
