"""Adds the sidecar to the pod templates of a RayCluster, RayService or RayJob."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from lease_reaper.core.errors import UsageError
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_NAME, SIDECAR_PORT

Tree = dict[str, Any]

_CLUSTER_SPEC = {"RayCluster": None, "RayService": "rayClusterConfig", "RayJob": "rayClusterSpec"}
# The user of Ray's own images.
_RAY_UID, _RAY_GID = 1000, 100
_TEMP_VOLUME = "lease-reaper-ray-tmp"
_TOKEN_VOLUME = "lease-reaper-ray-token"
_TOKEN_FOLDER = "/var/run/secrets/ray.io/serviceaccount"
_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")
_SETTINGS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USE_TLS")


@dataclass(frozen=True)
class Options:
    image: str
    # Without one the sidecar runs alone, in the mode that `enforce` says.
    operator_url: str | None
    enforce: bool = False
    uid: int | None = None
    gid: int | None = None


def inject(document: object, options: Options) -> int:
    """Change a parsed manifest in place. Returns how many pod templates it has."""
    if not isinstance(document, dict):
        return 0
    kind = str(document.get("kind"))
    if kind.endswith("List"):
        return sum(inject(item, options) for item in _items(document, "items"))
    if kind not in _CLUSTER_SPEC or not str(document.get("apiVersion")).startswith("ray.io/"):
        return 0
    spec = _need(document, "spec")
    if kind == "RayJob" and "rayClusterSpec" not in spec:
        # It runs on a cluster that exists already.
        return 0
    cluster = _need(spec, key) if (key := _CLUSTER_SPEC[kind]) else spec
    head = _need(cluster, "headGroupSpec")
    groups = [head, *_items(cluster, "workerGroupSpecs")]
    # Every node uses the head's.
    temp_dir = str(_peek(head, "rayStartParams").get("temp-dir") or "/tmp/ray")
    for group in groups:
        _add_to(_need(group, "template"), _peek(cluster, "authOptions"), temp_dir, options)
    return len(groups)


def _add_to(template: Tree, auth: Tree, temp_dir: str, options: Options) -> None:
    pod = _need(template, "spec")
    if not (containers := _items(pod, "containers")):
        raise _fault(pod, "A pod template has no containers")
    if pod.get("hostPID"):
        raise _fault(pod, "The sidecar needs shareProcessNamespace, which hostPID rules out")
    ray = containers[0]
    if not _mount_of(ray, temp_dir):
        _put(ray, "volumeMounts", {"name": _TEMP_VOLUME, "mountPath": temp_dir})
    shared = _mount_of(ray, temp_dir)
    assert shared
    if shared["name"] == _TEMP_VOLUME:
        _put(pod, "volumes", {"name": _TEMP_VOLUME, "emptyDir": {}})

    env, mounts = _own_settings(options), {shared["mountPath"]: shared}
    for variable, mount in _credentials(ray):
        env.append(variable)
        mounts |= {mount["mountPath"]: mount} if mount else {}
    if auth.get("enableK8sTokenAuth"):
        source = {"serviceAccountToken": {"path": "token"}}
        _put(pod, "volumes", {"name": _TOKEN_VOLUME, "projected": {"sources": [source]}})
        mounts[_TOKEN_FOLDER] = {"name": _TOKEN_VOLUME, "mountPath": _TOKEN_FOLDER}
        env.append({"name": "RAY_ENABLE_K8S_TOKEN_AUTH", "value": "true"})

    # A native sidecar: it restarts whatever the pod's policy, and Ray stays container 0. It has no
    # probes, so it can neither hold up Ray's start nor make the pod unready.
    sidecar = {
        "name": SIDECAR_NAME,
        "image": options.image,
        "args": ["sidecar"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [] if pod.get("hostNetwork") else [_PORT],
        "resources": {"requests": {"cpu": "10m", "memory": "80Mi"}, "limits": {"memory": "192Mi"}},
        "securityContext": _security(pod, ray, options),
        "volumeMounts": [{**mount, "readOnly": True} for mount in mounts.values()],
    }
    _put(pod, "initContainers", _plain({key: value for key, value in sidecar.items() if value}))
    pod["shareProcessNamespace"] = True
    _child(_child(template, "metadata"), "labels")[SIDECAR_LABEL] = "true"


_PORT = {"name": "lease-reaper", "containerPort": SIDECAR_PORT}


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
    ]


def _credentials(ray: Tree) -> Iterator[tuple[Tree, Tree | None]]:
    """What cannot be copied, the sidecar reads from the raylet's process when it runs."""
    for variable in _items(ray, "env"):
        value = str(variable.get("value", ""))
        if "$(" in value:
            continue
        if variable.get("name") in _SETTINGS:
            yield variable, None
        elif variable.get("name") in _FILES and (mount := _mount_of(ray, value)):
            yield variable, mount


def _security(pod: Tree, ray: Tree, options: Options) -> Tree:
    """To look into a process and signal it, the same uid and gid are enough."""
    given = {**_peek(pod, "securityContext"), **_peek(ray, "securityContext")}
    uid = given.get("runAsUser", _RAY_UID if options.uid is None else options.uid)
    # A runtime gives a uid that the image does not know the group 0.
    usual_gid = _RAY_GID if uid == _RAY_UID else 0
    return {
        "runAsUser": uid,
        "runAsGroup": given.get("runAsGroup", usual_gid if options.gid is None else options.gid),
        "runAsNonRoot": uid != 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _mount_of(container: Tree, path: str) -> Tree | None:
    mounts = [
        mount
        for mount in _items(container, "volumeMounts")
        if "name" in mount and PurePosixPath(path).is_relative_to(str(mount.get("mountPath")))
    ]
    return max(mounts, key=lambda mount: len(mount["mountPath"]), default=None)


def _put(parent: Tree, key: str, entry: Tree) -> None:
    """Add an entry to a list, or replace the one of its name."""
    entries = _items(parent, key)
    names = [each.get("name") for each in entries]
    if not entries:
        parent[key] = [entry]
    elif entry["name"] not in names:
        entries.append(entry)
    elif _plain(entries[index := names.index(entry["name"])]) != entry:
        entries[index] = entry


def _plain(value: Any) -> Any:
    """A copy without the comments and anchors of the place that it came from."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else copy.copy(value)


def _items(parent: Tree, key: str) -> list[Tree]:
    found = parent.get(key) or []
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise _fault(parent, f"{key} must be a list of mappings", key)
    return found


def _peek(parent: Tree, key: str) -> Tree:
    found = parent.get(key) or {}
    if not isinstance(found, dict):
        raise _fault(parent, f"{key} must be a mapping", key)
    return found


def _need(parent: Tree, key: str) -> Tree:
    if found := _peek(parent, key):
        return found
    raise _fault(parent, f"{key} is missing")


def _child(parent: Tree, key: str) -> Tree:
    if not _peek(parent, key):
        parent[key] = {}
    child: Tree = parent[key]
    return child


class ManifestError(UsageError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        # From 0, within its document.
        self.line = line


def _fault(where: Any, message: str, key: str | None = None) -> ManifestError:
    position = getattr(where, "lc", None)
    if position is None:
        return ManifestError(message, 0)
    return ManifestError(message, (position.data or {}).get(key, [position.line])[0])
