"""Finds reasons, in a pod or its RayCluster, why a sidecar might keep Ray from starting."""

from collections.abc import Iterator, Sequence

from lease_reaper.inject.pod import NAME_IS_TAKEN, sidecar_of
from lease_reaper.kube.api import Body


def in_pod(spec: Body, pull_secrets: Sequence[str]) -> Iterator[str]:
    """Yield the reasons in a pod's spec that only the webhook checks. `add_sidecar` has others."""
    if sidecar_of(spec):
        yield f"{NAME_IS_TAKEN}."
    if spec.get("resources"):
        yield "The pod's own resources may leave no room. Add the sidecar with lease-reaper inject."
    has = {each.get("name") for each in spec.get("imagePullSecrets") or ()}
    if pull_secrets and has.isdisjoint(pull_secrets):
        yield (
            f"The sidecar's image needs the pull secret {' or '.join(pull_secrets)}. "
            "Give it to the pod or its ServiceAccount."
        )


def in_cluster(cluster: Body) -> Iterator[str]:
    """Yield a reason if KubeRay reports that its last pod was refused.

    Any admission policy might refuse the sidecar. KubeRay then creates the pod again, and this time
    it gets no sidecar.
    """
    for condition in (cluster.get("status") or {}).get("conditions") or ():
        has_failed = (condition["type"], condition["status"]) == ("ReplicaFailure", "True")
        if has_failed and condition.get("reason", "").startswith("FailedCreate"):
            said = condition.get("message", "")[:300]
            yield f"KubeRay's last pod was refused, perhaps for its sidecar: {said}"
