"""Finds the pod templates of a RayCluster, RayService, RayJob or RayCronJob."""

import copy

from lease_reaper.inject import fields
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.inject.pod import Options, add_sidecar

_KINDS = ("RayCluster", "RayService", "RayJob", "RayCronJob")
_RECREATES = (
    "With upgradeStrategy Recreate, KubeRay deletes every pod of this cluster, the head too, when "
    "the change is applied. Give --allow-recreate if you accept that, or use the webhook"
)


def inject(document: object, options: Options, *, allow_recreate: bool = False) -> int:
    """Change a parsed manifest in place. Returns how many pod templates it has."""
    if not isinstance(document, dict):
        return 0
    kind = str(document.get("kind"))
    if kind.endswith("List"):
        listed = fields.items(document, "items")
        return sum(inject(each, options, allow_recreate=allow_recreate) for each in listed)
    if kind not in _KINDS or not str(document.get("apiVersion")).startswith("ray.io/"):
        return 0
    if not (cluster := _cluster_spec(kind, fields.required(document, "spec"))):
        return 0
    before = copy.deepcopy(cluster)
    groups = [fields.required(cluster, "headGroupSpec"), *fields.items(cluster, "workerGroupSpecs")]
    tokens = bool(fields.optional(cluster, "authOptions").get("enableK8sTokenAuth"))
    for group in groups:
        add_sidecar(fields.required(group, "template"), options, kubernetes_tokens=tokens)
    recreates = fields.optional(cluster, "upgradeStrategy").get("type") == "Recreate"
    if recreates and cluster != before and not allow_recreate:
        raise ManifestError(_RECREATES, cluster, "upgradeStrategy")
    return len(groups)


def _cluster_spec(kind: str, spec: Tree) -> Tree | None:
    if kind == "RayCluster":
        return spec
    if kind == "RayService":
        return fields.required(spec, "rayClusterConfig")
    if kind == "RayCronJob":
        # In KubeRay 1.7 the template is a RayJob's spec. From 1.8 it has metadata and a spec.
        template = fields.required(spec, "jobTemplate")
        spec = fields.optional(template, "spec") or template
    # A job without one runs on a cluster that exists already.
    return fields.required(spec, "rayClusterSpec") if "rayClusterSpec" in spec else None
