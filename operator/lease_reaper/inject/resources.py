"""Adds the sidecar to each pod template of a RayCluster, RayService, RayJob or RayCronJob."""

import copy
import re
from collections.abc import Callable, Iterator

from lease_reaper.inject import fields, identity
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.inject.pod import Options, add_sidecar
from lease_reaper.model.text import printable

_RAY_KINDS = ("RayCluster", "RayService", "RayJob", "RayCronJob")
# Finds a Ray manifest inside a string, such as a value of a ConfigMap or an Argo Workflow.
_KIND_IN_TEXT = re.compile(rf"""\bkind["']?\s*:\s*["']?({"|".join(_RAY_KINDS)})\b""")
_RECREATE_REFUSAL = (
    "With upgradeStrategy Recreate, KubeRay deletes every pod of this cluster, the head too, when "
    "the change is applied. Give --allow-recreate if you accept that, or use the webhook"
)


def inject(
    document: object,
    options: Options,
    *,
    allow_recreate: bool = False,
    notify: Callable[[str], None] = lambda _: None,
) -> int:
    """Add the sidecar to a parsed manifest, in place. Return the number of Ray pod templates.

    `notify` is called with a message for the user whenever a nested Ray resource gets no sidecar,
    or Ray's uid has to be guessed.
    """
    if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
        return sum(
            inject(each, options, allow_recreate=allow_recreate, notify=notify)
            for each in fields.items(document, "items")
        )
    if not (isinstance(document, dict) and _is_a_ray_resource(document)):
        for name in _ray_resources_in(document):
            notify(
                f"{name} inside {_name(document)} got no sidecar. "
                "Inject it as a document of its own, or use the webhook."
            )
        return 0
    kind = document["kind"]
    if not (cluster := _cluster_spec(kind, fields.required(document, "spec"))):
        return 0
    before = copy.deepcopy(cluster)
    groups = [fields.required(cluster, "headGroupSpec"), *fields.items(cluster, "workerGroupSpecs")]
    tokens = bool(fields.optional(cluster, "authOptions").get("enableK8sTokenAuth"))
    for group in groups:
        template = fields.required(group, "template")
        ray = _ray_container(template)
        add_sidecar(template, ray, options, kubernetes_tokens=tokens)
        if identity.is_user_guessed(template, ray, options.default_user):
            image = printable(str(ray.get("image")))
            notify(
                f"{_name(document)} names no runAsUser for the image {image}, so the sidecar "
                f"assumes uid {identity.RAY_UID}, as in Ray's own images. If Ray runs as another "
                "user, the sidecar will see nothing. Give --uid and --gid."
            )
    recreates = fields.optional(cluster, "upgradeStrategy").get("type") == "Recreate"
    if recreates and cluster != before and not allow_recreate:
        raise ManifestError(_RECREATE_REFUSAL, cluster, "upgradeStrategy")
    return len(groups)


def _is_a_ray_resource(value: Tree) -> bool:
    return value.get("kind") in _RAY_KINDS and str(value.get("apiVersion")).startswith("ray.io/")


def _ray_resources_in(value: object) -> Iterator[str]:
    """Yield the name of each Ray resource that is nested, at any depth, in another object."""
    if isinstance(value, str):
        if "headGroupSpec" in value:
            yield from (f"a {kind}" for kind in _KIND_IN_TEXT.findall(value))
    elif isinstance(value, dict) and _is_a_ray_resource(value):
        # Skip an ownerReference, and a RayJob for an existing cluster. Neither defines pods.
        if "headGroupSpec" in str(value):
            yield _name(value)
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _ray_resources_in(child)


def _name(resource: object) -> str:
    if not isinstance(resource, dict) or "kind" not in resource:
        return "a document with no kind"
    metadata = resource.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    return printable(f"{resource['kind']}/{name}" if name else f"a {resource['kind']}")


def _ray_container(template: Tree) -> Tree:
    """Return the first container of a pod template, which is where KubeRay runs Ray."""
    spec = fields.required(template, "spec")
    if not (containers := fields.items(spec, "containers")):
        raise ManifestError("A pod template has no containers", spec)
    return containers[0]


def _cluster_spec(kind: str, spec: Tree) -> Tree | None:
    """Return the RayCluster spec inside a resource's spec, or None if it defines no cluster."""
    if kind == "RayCluster":
        return spec
    if kind == "RayService":
        return fields.required(spec, "rayClusterConfig")
    if kind == "RayCronJob":
        # In KubeRay 1.7, `jobTemplate` is a RayJob's spec. From 1.8 it has `metadata` and `spec`.
        template = fields.required(spec, "jobTemplate")
        spec = fields.optional(template, "spec") or template
    # A RayJob without `rayClusterSpec` runs on a cluster that already exists.
    return fields.required(spec, "rayClusterSpec") if "rayClusterSpec" in spec else None
