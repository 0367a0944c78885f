"""Gives the reasons, in a pod or its RayCluster, why a sidecar might keep Ray from starting."""

from collections.abc import Iterator, Sequence

from lease_reaper.kube.api import Body
from lease_reaper.sidecar_contract import SIDECAR_NAME, SIDECAR_PORT


def in_pod(spec: Body, pull_secrets: Sequence[str]) -> Iterator[str]:
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    ports = [port for each in containers for port in each.get("ports") or ()]
    selected = (spec.get("nodeSelector") or {}).get("kubernetes.io/os")
    if "windows" in (selected, (spec.get("os") or {}).get("name")):
        yield "The sidecar needs Linux."
    if spec.get("shareProcessNamespace") is False:
        yield "The pod sets shareProcessNamespace to false."
    if any(each["name"] == SIDECAR_NAME for each in containers):
        yield f"The pod has a container named {SIDECAR_NAME} already."
    if any(x["containerPort"] == SIDECAR_PORT or x.get("name") == SIDECAR_NAME for x in ports):
        yield f"The pod uses the sidecar's port, {SIDECAR_PORT}, or its name."
    if spec.get("resources"):
        yield "The pod's own resources may leave no room. Add the sidecar with lease-reaper inject."
    has = {each.get("name") for each in spec.get("imagePullSecrets") or ()}
    if pull_secrets and has.isdisjoint(pull_secrets):
        yield (
            f"The sidecar's image needs the pull secret {' or '.join(pull_secrets)}. "
            "Give it to the pod or its ServiceAccount."
        )


def in_cluster(cluster: Body) -> Iterator[str]:
    """Any admission policy may refuse the sidecar. KubeRay then says so, and tries again."""
    for condition in (cluster.get("status") or {}).get("conditions") or ():
        has_failed = (condition["type"], condition["status"]) == ("ReplicaFailure", "True")
        if has_failed and condition.get("reason", "").startswith("FailedCreate"):
            said = condition.get("message", "")[:300]
            yield f"KubeRay's last pod was refused, perhaps for its sidecar: {said}"
