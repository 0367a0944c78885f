"""What Kubernetes knows about a Ray cluster: its worker groups, its pods and its owner's state.

These values explain why work waits and why a pod stays. No kill depends on them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lease_reaper.model.resources import Resources


@dataclass(frozen=True, slots=True)
class WorkerGroup:
    """A worker group of a RayCluster."""

    name: str
    replicas: int = 0
    min_replicas: int = 0
    # None if there is no limit.
    max_replicas: int | None = None
    # The group's `numOfHosts`.
    pods_per_replica: int = 1
    # The Ray resources and labels of one pod, as Ray's autoscaler works them out from the spec.
    resources: Resources = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    idle_timeout_seconds: float = 60
    suspended: bool = False


@dataclass(frozen=True, slots=True)
class PodState:
    """A head or worker pod that has not ended, and is not being deleted."""

    name: str
    group: str | None = None
    # The pod's limit of GPUs, and Kubernetes' name for them.
    gpus: int = 0
    gpu_resource: str = ""
    is_pending: bool = False
    # Whether the scheduler has found no machine for the pod.
    is_unschedulable: bool = False
    # Why Ray's container is not running, in Kubernetes' own words. Empty if it gives no reason.
    problem: str = ""
    # When Ray's container started, or else when the pod was created.
    since: float = 0


@dataclass(frozen=True, slots=True)
class Upgrade:
    """A RayService's upgrade, during which its old and its new RayCluster both exist."""

    service: str
    old_cluster: str
    new_cluster: str
    old_pods: Sequence[PodState] = ()
    new_pods: Sequence[PodState] = ()

    @property
    def blocked_pods(self) -> list[PodState]:
        """The new cluster's pods that lack a type of GPU which the old cluster's pods hold."""
        held = {pod.gpu_resource for pod in self.old_pods if pod.gpus and not pod.is_unschedulable}
        unplaced = (x for x in self.new_pods if x.is_unschedulable and x.gpu_resource in held)
        return [pod for pod in unplaced if f"Insufficient {pod.gpu_resource}" in pod.problem]


@dataclass(frozen=True, slots=True)
class FinishedJob:
    """A RayJob that has ended, and still has its RayCluster."""

    name: str
    ended: float | None = None
    # The field of the RayJob that says when KubeRay deletes the cluster. None if it never does.
    cleanup: str | None = None


@dataclass(frozen=True, slots=True)
class KubernetesView:
    """One RayCluster as Kubernetes sees it."""

    cluster: str
    autoscales: bool = False
    groups: Sequence[WorkerGroup] = ()
    pods: Sequence[PodState] = ()
    # Why KubeRay cannot create a pod, such as a ResourceQuota that is used up.
    pod_failure: str = ""
    upgrade: Upgrade | None = None
    finished_job: FinishedJob | None = None
