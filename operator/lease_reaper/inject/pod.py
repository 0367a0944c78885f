"""Builds the sidecar for one Ray pod, or for the template of one."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from lease_reaper.inject import fields
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_NAME, SIDECAR_PORT

# On a pod that names no user, and whose image does not run Ray as Ray's own images do.
USER_ANNOTATION = "leasereaper.dev/ray-user"
_RAY_UID, _RAY_GID = 1000, 100
# The first release mounted this at /tmp/ray, which hid Ray's logs from KubeRay's own containers.
_TEMP_VOLUME = "lease-reaper-ray-tmp"
_TOKEN_VOLUME = "lease-reaper-ray-token"
_TOKEN_FOLDER = "/var/run/secrets/ray.io/serviceaccount"
# A mount over any of these would hide the sidecar's own program.
_OWN_FOLDERS = (
    "/opt/lease-reaper",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/bin",
    "/usr/lib",
    "/lib",
)
_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")
_SETTINGS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USE_TLS")


@dataclass(frozen=True)
class Options:
    """The flags of `inject`, or the webhook's settings."""

    image: str
    # Without one the sidecar runs alone, in the mode that `enforce` says.
    operator_url: str | None
    cpu: str
    memory: str
    enforce: bool = False
    uid: int | None = None
    gid: int | None = None
    # The platform gives every container of a pod one uid, as OpenShift does.
    assigned_uid: bool = False
    # More of the sidecar's own variables.
    env: Mapping[str, str] = field(default_factory=dict)


def add_sidecar(pod: Tree, options: Options, *, kubernetes_tokens: bool = False) -> None:
    """Change a pod, or a pod template, in place. A sidecar that it has already is replaced."""
    spec = fields.required(pod, "spec")
    if not (containers := fields.items(spec, "containers")):
        raise ManifestError("A pod template has no containers", spec)
    if spec.get("hostPID"):
        message = "The sidecar needs shareProcessNamespace, which hostPID rules out"
        raise ManifestError(message, spec, "hostPID")
    ray = containers[0]
    fields.remove(ray, "volumeMounts", _TEMP_VOLUME)
    if not any(_mounts(container, _TEMP_VOLUME) for container in containers):
        fields.remove(spec, "volumes", _TEMP_VOLUME)

    env = _own_settings(options)
    mounts: dict[str, Tree] = {}
    for variable, mount in _credentials(ray):
        env.append(variable)
        mounts |= {mount["mountPath"]: mount} if mount else {}
    if kubernetes_tokens:
        source = {"serviceAccountToken": {"path": "token"}}
        fields.put(spec, "volumes", {"name": _TOKEN_VOLUME, "projected": {"sources": [source]}})
        mounts[_TOKEN_FOLDER] = {"name": _TOKEN_VOLUME, "mountPath": _TOKEN_FOLDER}
        env.append({"name": "RAY_ENABLE_K8S_TOKEN_AUTH", "value": "true"})

    # Equal, or the pod would no longer be Guaranteed, and Ray would lose its pinned cores.
    amounts = {"cpu": options.cpu, "memory": options.memory}
    port = {"name": SIDECAR_NAME, "containerPort": SIDECAR_PORT}
    # A native sidecar: it restarts whatever the pod's policy, and Ray stays container 0. It has no
    # probes, so it can neither hold up Ray's start nor make the pod unready.
    sidecar = {
        "name": SIDECAR_NAME,
        "image": options.image,
        "args": ["sidecar"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [] if spec.get("hostNetwork") else [port],
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "securityContext": _security(pod, ray, options),
        "volumeMounts": [{**mount, "readOnly": True} for mount in mounts.values()],
    }
    fields.put(spec, "initContainers", copy.deepcopy({k: v for k, v in sidecar.items() if v}))
    spec["shareProcessNamespace"] = True
    fields.ensured(fields.ensured(pod, "metadata"), "labels")[SIDECAR_LABEL] = "true"


def _own_settings(options: Options) -> list[Tree]:
    def from_pod(name: str, path: str) -> Tree:
        return {"name": f"LEASE_REAPER_{name}", "valueFrom": {"fieldRef": {"fieldPath": path}}}

    mode = "enforce" if options.enforce else "audit"
    source = ("OPERATOR_URL", options.operator_url) if options.operator_url else ("MODE", mode)
    return [
        from_pod("NAMESPACE", "metadata.namespace"),
        from_pod("CLUSTER", "metadata.labels['ray.io/cluster']"),
        {"name": "LEASE_REAPER_LISTEN", "value": f":{SIDECAR_PORT}"},
        {"name": f"LEASE_REAPER_{source[0]}", "value": source[1]},
        *({"name": name, "value": value} for name, value in options.env.items()),
    ]


def _credentials(ray: Tree) -> Iterator[tuple[Tree, Tree | None]]:
    """What cannot be copied, the sidecar reads from the raylet's process when it runs."""
    for variable in fields.items(ray, "env"):
        value = str(variable.get("value", ""))
        if "$(" in value:
            continue
        if variable.get("name") in _SETTINGS:
            yield variable, None
        elif variable.get("name") in _FILES and (mount := _mount_of(ray, value)):
            yield variable, mount


def _mount_of(container: Tree, path: str) -> Tree | None:
    """The mount that has a file, if the sidecar can have it too."""
    mounts = {
        PurePosixPath(mount["mountPath"]): mount
        for mount in fields.items(container, "volumeMounts")
        if "name" in mount and isinstance(mount.get("mountPath"), str)
    }
    folder = max(filter(PurePosixPath(path).is_relative_to, mounts), default=None)
    if folder is None or any(PurePosixPath(each).is_relative_to(folder) for each in _OWN_FOLDERS):
        return None
    # These two need variables or privileges that the sidecar lacks.
    return None if mounts[folder].keys() & {"subPathExpr", "mountPropagation"} else mounts[folder]


def _mounts(container: Tree, volume: str) -> bool:
    return any(each.get("name") == volume for each in fields.items(container, "volumeMounts"))


def _security(pod: Tree, ray: Tree, options: Options) -> Tree:
    """To look into a process and signal it takes its uid, its gid and all its capabilities."""
    own = fields.optional(ray, "securityContext")
    given = {**fields.optional(pod["spec"], "securityContext"), **own}
    annotations = fields.optional(fields.optional(pod, "metadata"), "annotations")
    user = _user(annotations, given, options)
    is_root = user.get("runAsUser") == 0
    capabilities = _capabilities_beside_root(own) if is_root else {"drop": ["ALL"]}
    # OpenShift gives a pod a profile wherever its SecurityContextConstraints allow one.
    forbids_seccomp = "openshift.io/scc" in annotations and "seccompProfile" not in given
    return {
        **user,
        "runAsNonRoot": not is_root,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        **({"capabilities": capabilities} if capabilities else {}),
        **({} if forbids_seccomp else {"seccompProfile": {"type": "RuntimeDefault"}}),
    }


def _user(annotations: Tree, given: Tree, options: Options) -> Tree:
    uid, gid = options.uid, options.gid
    if USER_ANNOTATION in annotations:
        if not (
            ids := re.fullmatch(
                r"\s*(\d{1,9})(?::(\d{1,9}))?\s*", str(annotations[USER_ANNOTATION])
            )
        ):
            message = f'{USER_ANNOTATION} must be "UID" or "UID:GID", in numbers'
            raise ManifestError(message, annotations, USER_ANNOTATION)
        uid, gid = int(ids[1]), int(ids[2]) if ids[2] else None
    if uid == 0 and given.get("runAsNonRoot"):
        uid = gid = None
    uid, gid = given.get("runAsUser", uid), given.get("runAsGroup", gid)
    if uid is None and options.assigned_uid:
        return {} if gid is None else {"runAsGroup": gid}
    uid = _RAY_UID if uid is None else uid
    # A runtime gives a uid that the image does not know the group 0.
    usual_gid = _RAY_GID if uid == _RAY_UID else 0
    return {"runAsUser": uid, "runAsGroup": usual_gid if gid is None else gid}


def _capabilities_beside_root(context: Tree) -> Tree:
    """Ray's own, so that any policy that admits Ray admits the sidecar. No other uid has any."""
    capabilities = fields.optional(context, "capabilities")
    if context.get("privileged") or "SYS_ADMIN" in str(capabilities.get("add")):
        # This one stands in for all that Ray has.
        return {"drop": ["ALL"], "add": ["SYS_PTRACE"]}
    return capabilities
