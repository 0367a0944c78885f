"""Adds the sidecar container to one Ray pod, or to a pod template."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from lease_reaper.inject import fields, identity
from lease_reaper.inject.amounts import sidecar_amounts
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_NAME, SIDECAR_PORT

NAME_IS_TAKEN = f"The pod has a container named {SIDECAR_NAME} already"
_TOKEN_VOLUME = "lease-reaper-ray-token"
_TOKEN_FOLDER = "/var/run/secrets/ray.io/serviceaccount"
# The folders that hold the sidecar's own program. No volume may be mounted over them.
_OWN_FOLDERS = (
    "/opt/lease-reaper",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/bin",
    "/usr/lib",
    "/lib",
)
# Ray's variables that name a credential file. The sidecar also needs the volume with the file.
_FILE_VARIABLES = (
    "RAY_AUTH_TOKEN_PATH",
    "RAY_TLS_CA_CERT",
    "RAY_TLS_SERVER_CERT",
    "RAY_TLS_SERVER_KEY",
)
# Ray's variables for authentication and TLS that can be copied on their own.
_VALUE_VARIABLES = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USE_TLS")


@dataclass(frozen=True)
class Options:
    """The choices for a sidecar, from the flags of `inject` or the webhook's settings."""

    image: str
    # If this is None, the sidecar runs without an operator, and `enforce` sets its mode.
    operator_url: str | None
    cpu: str
    memory: str
    enforce: bool = False
    uid: int | None = None
    gid: int | None = None
    # True if the platform assigns one uid to all the containers of a pod, as OpenShift does.
    assigned_uid: bool = False
    # Extra environment variables for the sidecar.
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def default_user(self) -> identity.DefaultUser:
        return identity.DefaultUser(self.uid, self.gid, self.assigned_uid)


def add_sidecar(pod: Tree, ray: Tree, options: Options, *, kubernetes_tokens: bool = False) -> None:
    """Add the sidecar to a pod or a pod template, in place. An existing sidecar is replaced.

    `ray` is the pod's container that runs Ray. Set `kubernetes_tokens` if the cluster authenticates
    with ServiceAccount tokens. Raises ManifestError if the pod cannot have a sidecar.
    """
    spec = pod["spec"]
    _refuse_unsuitable_pod(spec)

    env = _sidecar_variables(options)
    mounts: dict[str, Tree] = {}
    for variable, mount in _credentials_to_copy(ray):
        env.append(variable)
        mounts |= {mount["mountPath"]: mount} if mount else {}
    if kubernetes_tokens:
        source = {"serviceAccountToken": {"path": "token"}}
        fields.put(spec, "volumes", {"name": _TOKEN_VOLUME, "projected": {"sources": [source]}})
        mounts[_TOKEN_FOLDER] = {"name": _TOKEN_VOLUME, "mountPath": _TOKEN_FOLDER}
        env.append({"name": "RAY_ENABLE_K8S_TOKEN_AUTH", "value": "true"})

    port = {"name": SIDECAR_NAME, "containerPort": SIDECAR_PORT}
    # This is a native sidecar: an init container with `restartPolicy: Always`. So it restarts
    # whatever the pod's own policy is, and Ray stays the first of `containers`. It has no probes,
    # so it can neither delay Ray's start nor make the pod unready.
    sidecar = {
        "name": SIDECAR_NAME,
        "image": options.image,
        "args": ["sidecar"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [] if spec.get("hostNetwork") else [port],
        "resources": sidecar_amounts(spec, options.cpu, options.memory),
        "securityContext": identity.hardened_context(pod, ray),
        "volumeMounts": [{**mount, "readOnly": True} for mount in mounts.values()],
    }
    identity.match_ray(pod, ray, sidecar, options.default_user)
    fields.put(spec, "initContainers", copy.deepcopy({k: v for k, v in sidecar.items() if v}))
    spec["shareProcessNamespace"] = True
    fields.ensured(fields.ensured(pod, "metadata"), "labels")[SIDECAR_LABEL] = "true"


def sidecar_of(spec: Tree) -> Tree | None:
    """Return the sidecar's container in a pod spec, or None if the pod has no sidecar."""
    containers = fields.items(spec, "initContainers")
    return next((each for each in containers if each.get("name") == SIDECAR_NAME), None)


def _refuse_unsuitable_pod(spec: Tree) -> None:
    if spec.get("hostPID"):
        message = (
            "The sidecar needs shareProcessNamespace, which Kubernetes does not allow together "
            "with hostPID. Remove hostPID, or run this pod without the sidecar"
        )
        raise ManifestError(message, spec, "hostPID")
    if spec.get("shareProcessNamespace") is False:
        message = (
            "The pod sets shareProcessNamespace to false, so a sidecar could not see Ray. "
            "Remove that line if the pod's containers may see each other's processes"
        )
        raise ManifestError(message, spec, "shareProcessNamespace")
    for key, name in (("nodeSelector", "kubernetes.io/os"), ("os", "name")):
        if fields.optional(spec, key).get(name) == "windows":
            raise ManifestError("The sidecar needs Linux, but this pod asks for Windows", spec, key)
    earlier = sidecar_of(spec)
    for container in (*fields.items(spec, "containers"), *fields.items(spec, "initContainers")):
        if container is earlier:
            continue
        if container.get("name") == SIDECAR_NAME:
            raise ManifestError(NAME_IS_TAKEN, container, "name")
        for port in fields.items(container, "ports"):
            if port.get("containerPort") == SIDECAR_PORT or port.get("name") == SIDECAR_NAME:
                message = (
                    f"The pod uses the sidecar's port, {SIDECAR_PORT}, or the port name "
                    f"{SIDECAR_NAME}. Give the pod's own port another number or name"
                )
                raise ManifestError(message, port)


def _sidecar_variables(options: Options) -> list[Tree]:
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


def _credentials_to_copy(ray: Tree) -> Iterator[tuple[Tree, Tree | None]]:
    """Yield each of Ray's credential variables that the sidecar can use, and the mount it needs.

    A variable is left out if it refers to another variable, or to a file that the sidecar cannot
    mount. The running sidecar reads such credentials through the raylet's process instead.
    """
    for variable in fields.items(ray, "env"):
        value = str(variable.get("value", ""))
        if "$(" in value:
            continue
        if variable.get("name") in _VALUE_VARIABLES:
            yield variable, None
        elif variable.get("name") in _FILE_VARIABLES and (mount := _mount_of(ray, value)):
            yield variable, mount


def _mount_of(container: Tree, path: str) -> Tree | None:
    """Return the volume mount that holds a file, or None if the sidecar cannot share that mount."""
    mounts = {
        PurePosixPath(mount["mountPath"]): mount
        for mount in fields.items(container, "volumeMounts")
        if "name" in mount and isinstance(mount.get("mountPath"), str)
    }
    folder = max(filter(PurePosixPath(path).is_relative_to, mounts), default=None)
    if folder is None or any(PurePosixPath(each).is_relative_to(folder) for each in _OWN_FOLDERS):
        return None
    # `subPathExpr` needs variables, and `mountPropagation` privileges, that the sidecar lacks.
    return None if mounts[folder].keys() & {"subPathExpr", "mountPropagation"} else mounts[folder]
