"""Small, immutable summaries of pods and Ray resources.

The operator caches these instead of the whole objects, which keeps its memory low. A field with
`compare=False` only explains things to people, so a change to it starts no reconcile and no scan.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from lease_reaper.kube.annotations import (
    read_annotations,
    reaper_annotations,
    without_kuberays_copies,
)
from lease_reaper.kube.api import OWNERS, Body
from lease_reaper.kube.capacity import condition, pod_state, seconds, worker_groups
from lease_reaper.model.kubernetes import FinishedJob, PodState, WorkerGroup
from lease_reaper.model.policy import Mode
from lease_reaper.model.ray_container import ray_container, renumbers_gpus
from lease_reaper.raycluster.address import ip_of
from lease_reaper.raycluster.gcs import SHUTDOWN_VARIABLE, shutdown_seconds
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_NAME, SKIPPED_ANNOTATION

# A namespace and a name.
Place = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Reference:
    """Identifies a Ray resource, as an ownerReference or an Event does."""

    kind: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name}"


@dataclass(frozen=True, slots=True)
class Owner:
    """A RayService or RayJob that owns a RayCluster."""

    annotations: Mapping[str, str]
    # The RayCronJob that created this RayJob. KubeRay does not copy its annotations to the job.
    cron_job: str | None
    labels: Mapping[str, str] = field(default_factory=dict)
    # For a RayService that is being upgraded: the names of its old and its new RayCluster.
    upgrade: tuple[str, str] | None = field(default=None, compare=False)
    finished_job: FinishedJob | None = field(default=None, compare=False)

    @classmethod
    def read(cls, body: Body) -> Self:
        maker, status = _controller(body["metadata"]), body.get("status") or {}
        old, new = (
            (status.get(key) or {}).get("rayClusterName")
            for key in ("activeServiceStatus", "pendingServiceStatus")
        )
        return cls(
            reaper_annotations(body["metadata"]),
            maker.name if maker and maker.kind == "RayCronJob" else None,
            body["metadata"].get("labels") or {},
            (old, new) if old and new else None,
            _finished_job(body),
        )


@dataclass(frozen=True, slots=True)
class Cluster:
    """A RayCluster."""

    uid: str
    namespace: str
    name: str
    # The reaper's annotations, without those that KubeRay copied from the owner.
    annotations: Mapping[str, str]
    owner: Reference | None
    gcs_port: str
    suspended: bool
    # Whether KubeRay's copy of its owner's annotations says `audit` or `off`.
    has_copied_stop: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    autoscales: bool = field(default=False, compare=False)
    groups: tuple[WorkerGroup, ...] = field(default=(), compare=False)
    # Why KubeRay cannot create one of the cluster's pods.
    pod_failure: str = field(default="", compare=False)

    @property
    def place(self) -> Place:
        return self.namespace, self.name

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata, spec = body["metadata"], body.get("spec") or {}
        parameters = (spec.get("headGroupSpec") or {}).get("rayStartParams") or {}
        owner = _controller(metadata)
        owner = owner if owner and owner.kind in OWNERS else None
        own = without_kuberays_copies(metadata) if owner else reaper_annotations(metadata)
        copied = read_annotations(
            {k: v for k, v in reaper_annotations(metadata).items() if k not in own}
        )
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            annotations=own,
            has_copied_stop=copied.mode in (Mode.AUDIT, Mode.OFF),
            labels=metadata.get("labels") or {},
            owner=owner,
            gcs_port=str(parameters.get("port", 6379)),
            suspended=bool(spec.get("suspend") or spec.get("idleSuspend")),
            autoscales=bool(spec.get("enableInTreeAutoscaling")),
            groups=worker_groups(spec),
            pod_failure=condition(body.get("status") or {}, "ReplicaFailure", "True"),
        )


@dataclass(frozen=True, slots=True)
class Pod:
    """A head or worker pod."""

    uid: str
    namespace: str
    name: str
    # The uid in the pod's controller reference. Labels are not used, since anyone can set them.
    cluster_uid: str | None
    is_head: bool
    group: str | None
    # Empty unless the pod is running, since a finished pod's address may have been reused.
    ips: tuple[str, ...]
    # The id of Ray's container, which changes when the container restarts within the pod.
    container_id: str | None
    is_pending: bool
    terminating: bool
    has_sidecar: bool
    # True if the kubelet cannot pull the sidecar's image, and so has not started Ray.
    waits_for_sidecar_image: bool
    # The reason why the webhook did not add a sidecar to this pod.
    sidecar_skipped: str | None
    # Ray's graceful shutdown timeout in seconds, or 0 if the spec does not give it literally. Only
    # the head pod's value takes effect.
    graceful_shutdown: float
    # Whether Ray's container sets CUDA_VISIBLE_DEVICES, in its environment or its command.
    renumbers_gpus: bool
    # None if the pod has ended, or is being deleted.
    state: PodState | None = field(default=None, compare=False)

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata, status = body["metadata"], body.get("status") or {}
        labels, owner = metadata.get("labels") or {}, _controller(metadata)
        ray = ray_container(body["spec"])
        env = {each["name"]: each.get("value", "") for each in ray.get("env") or ()}
        containers = {each["name"]: each for each in status.get("containerStatuses") or ()}
        ips = (ip_of(each["ip"]) for each in status.get("podIPs") or ())
        starting = {each["name"]: each for each in status.get("initContainerStatuses") or ()}
        waiting = starting.get(SIDECAR_NAME, {}).get("state", {}).get("waiting", {})
        skipped = (metadata.get("annotations") or {}).get(SKIPPED_ANNOTATION)
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            cluster_uid=owner.uid if owner and owner.kind == "RayCluster" else None,
            is_head=labels.get("ray.io/node-type") == "head",
            group=labels.get("ray.io/group"),
            ips=tuple(str(ip) for ip in ips if ip and status.get("phase") == "Running"),
            container_id=containers.get(ray["name"], {}).get("containerID"),
            is_pending=status.get("phase") == "Pending",
            terminating="deletionTimestamp" in metadata,
            has_sidecar=labels.get(SIDECAR_LABEL) == "true",
            waits_for_sidecar_image="Image" in waiting.get("reason", ""),
            sidecar_skipped=skipped and skipped[:400],
            graceful_shutdown=shutdown_seconds(env.get(SHUTDOWN_VARIABLE, "")),
            renumbers_gpus=renumbers_gpus(ray),
            state=pod_state(body),
        )


def _finished_job(body: Body) -> FinishedJob | None:
    """A RayJob's end, if it has ended for good. A job that will be retried has another status."""
    spec, status = body.get("spec") or {}, body.get("status") or {}
    if status.get("jobDeploymentStatus") not in ("Complete", "Failed"):
        return None
    cleanup = None
    if spec.get("deletionStrategy"):
        cleanup = "deletionStrategy"
    elif spec.get("shutdownAfterJobFinishes"):
        cleanup = f"ttlSecondsAfterFinished of {spec.get('ttlSecondsAfterFinished', 0)}"
    return FinishedJob(body["metadata"]["name"], seconds(status.get("endTime")), cleanup)


def _controller(metadata: Body) -> Reference | None:
    """The Ray resource that controls an object, if there is one."""
    for each in metadata.get("ownerReferences") or ():
        if each.get("controller") and each["apiVersion"].startswith("ray.io/"):
            return Reference(each["kind"], each["name"], each["uid"])
    return None
