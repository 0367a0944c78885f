"""The little that the operator keeps of each pod and Ray resource."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from lease_reaper.kube.annotations import ours
from lease_reaper.kube.api import OWNERS, Body
from lease_reaper.raycluster.address import ip_of
from lease_reaper.raycluster.gcs import SHUTDOWN_VARIABLE, shutdown_seconds
from lease_reaper.sidecar_contract import SIDECAR_LABEL


@dataclass(frozen=True, slots=True)
class Reference:
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Owner:
    """A RayService or RayJob."""

    annotations: Mapping[str, str]

    @classmethod
    def read(cls, body: Body) -> Self:
        return cls(ours(body["metadata"]))


@dataclass(frozen=True, slots=True)
class Cluster:
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str]
    owner: Reference | None
    gcs_port: str
    suspended: bool

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata, spec = body["metadata"], body.get("spec") or {}
        parameters = (spec.get("headGroupSpec") or {}).get("rayStartParams") or {}
        owner = _controller(metadata)
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            annotations=ours(metadata),
            owner=owner if owner and owner.kind in OWNERS else None,
            gcs_port=str(parameters.get("port", 6379)),
            suspended=bool(spec.get("suspend")),
        )


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    namespace: str
    name: str
    # Labels can be set by anyone. What makes a pod a cluster's is its controller.
    cluster_uid: str | None
    is_head: bool
    # Empty unless it is running: the address of a finished pod may be another's already.
    ips: tuple[str, ...]
    # It changes when the Ray container restarts in place.
    container_id: str | None
    terminating: bool
    has_sidecar: bool
    # Ray's variable for it, where the spec writes it out. The head's is the one that counts.
    graceful_shutdown: float

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata, status = body["metadata"], body.get("status") or {}
        labels, owner = metadata.get("labels") or {}, _controller(metadata)
        ray = body["spec"]["containers"][0]
        env = {each["name"]: each.get("value", "") for each in ray.get("env") or ()}
        containers = {each["name"]: each for each in status.get("containerStatuses") or ()}
        ips = (ip_of(each["ip"]) for each in status.get("podIPs") or ())
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            cluster_uid=owner.uid if owner and owner.kind == "RayCluster" else None,
            is_head=labels.get("ray.io/node-type") == "head",
            ips=tuple(str(ip) for ip in ips if ip and status.get("phase") == "Running"),
            container_id=containers.get(ray["name"], {}).get("containerID"),
            terminating="deletionTimestamp" in metadata,
            has_sidecar=labels.get(SIDECAR_LABEL) == "true",
            graceful_shutdown=shutdown_seconds(env.get(SHUTDOWN_VARIABLE, "")),
        )


def _controller(metadata: Body) -> Reference | None:
    for each in metadata.get("ownerReferences") or ():
        if each.get("controller") and each["apiVersion"].startswith("ray.io/"):
            return Reference(each["kind"], each["name"], each["uid"])
    return None
