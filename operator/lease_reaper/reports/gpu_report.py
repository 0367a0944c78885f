"""Defines the GpuReport: who holds one cluster's GPUs now, and who waits for them.

This is a stored format, so fields may be added but never renamed, retyped or removed. Codes such as
a type, a state or a cause are plain strings, because a later release may store new ones.
`scripts/generate` writes the CRD from these models, with the comments as its descriptions.
"""

from typing import Self

from pydantic import Field, NonNegativeInt, ValidationError

from lease_reaper.account.states import GpuState
from lease_reaper.model.errors import Cause
from lease_reaper.reports.stored import (
    Amount,
    Stored,
    StoredResource,
    Time,
    read_without_damaged_values,
)
from lease_reaper.views.documents import Document


class GpuCounts(Stored):
    """Numbers of GPUs. Each GPU is in exactly one state, so the states add up to the total."""

    total: Amount = 0
    # Held, and working.
    busy: Amount = 0
    # Held, and measured at 0% through the whole window.
    idle: Amount = 0
    # Held, and its use is unknown.
    unmeasured: Amount = 0
    # Held by a leak, or by a suspect whose grace period is still running.
    leaked: Amount = 0
    free: Amount = 0
    # On a running pod that could not be read in full.
    uninspected: Amount = 0

    def of(self, state: GpuState) -> float:
        return float(getattr(self, state.value))


class ModelCounts(GpuCounts):
    """The numbers of GPUs of one model."""

    # Ray's name for the model, such as H100. Absent if Ray does not know it.
    model: str | None = None


class StoredError(Stored):
    """A read that failed."""

    # A short fixed code, such as unreachable.
    cause: str = ""
    message: str = ""


class StoredUse(Stored):
    """How much a holder uses its cards. A figure that was not measured is absent."""

    # busy, idle or unknown.
    state: str = "unknown"
    # In percent.
    utilization: Amount | None = None
    memory_mib: Amount | None = Field(default=None, alias="memoryMiB")
    # How long it had been idle at observedAt.
    idle_seconds: Amount | None = None
    # Why the state is unknown.
    reason: str | None = None
    # An idle holder can be in the middle of one long call, which does not use the GPU.
    is_in_a_call: bool = False


class _OfAJob(Stored):
    # The name that it was given, or else its class or function.
    name: str | None = None
    # Ray's id for it.
    id: str | None = None
    job_id: str | None = Field(default=None, alias="jobID")
    # The job's id in the Jobs API.
    submission_id: str | None = Field(default=None, alias="submissionID")
    # The user that the job's metadata names.
    user: str | None = None
    since: Time | None = None


class StoredWork(_OfAJob):
    """An actor, a task or a leak that holds GPUs."""

    # actor, task, placement-group or leak.
    type: str = ""
    # The number of GPUs.
    amount: Amount = 0
    # The numbers of its cards on the node, if Ray says which they are.
    devices: list[NonNegativeInt] = Field(default_factory=list)
    pid: int | None = None
    job_finished: bool | None = None
    # The status of a submitted job, such as RUNNING.
    job_status: str | None = None
    # The part of Ray that made it and manages it, such as serve. Absent for a user's own.
    managed_by: str | None = None
    detached: bool = False
    # For a Serve replica, its deployment.
    deployment: str | None = None
    # For a Serve replica, its application.
    application: str | None = None
    use: StoredUse | None = None
    # It has been given the GPUs, and its worker has not started yet.
    starting: bool = False
    # For a leak, the kind of its finding.
    kind: str | None = None


class StoredHolder(StoredWork):
    """An actor, a task, a placement group or a leak that holds GPUs."""

    # For a placement group, the work inside its bundles on this node.
    inside: list[StoredWork] = Field(default_factory=list)


class StoredKeeper(_OfAJob):
    """Something that keeps a node from scaling down, although the node uses no GPU."""

    # A short fixed code for the reason.
    cause: str = ""
    reason: str = ""


class StoredNode(Stored):
    """A Ray node with GPUs, or a running pod with GPUs that Ray does not list."""

    # Ray's id for the node. Absent for a pod that Ray does not list.
    id: str = ""
    address: str = ""
    pod: str | None = None
    worker_group: str | None = None
    gpu_model: str | None = None
    total: Amount = 0
    free: Amount = 0
    # GPUs that are in use, and for which no holder can be named.
    unaccounted: Amount = 0
    # Whether a finding reports the unaccounted GPUs as a leak.
    unaccounted_is_a_leak: bool = False
    # The state of each card. A card that is held in part shows as held.
    cards: list[str] = Field(default_factory=list)
    holders: list[StoredHolder] = Field(default_factory=list)
    # How many holders were left out to keep the report small.
    holders_omitted: NonNegativeInt = 0
    # By card number, the amount in use by holders that do not say which cards they have.
    unclaimed: dict[str, Amount] = Field(default_factory=dict)
    # The cards that are working although no holder has them.
    busy_without_a_holder: list[NonNegativeInt] = Field(default_factory=list)
    kept_by: list[StoredKeeper] = Field(default_factory=list)
    error: StoredError | None = None


class StoredVerdict(Stored):
    """Why a request does not start on some nodes that are alike."""

    count: NonNegativeInt = 0
    # The names of the first few of these nodes.
    nodes: list[str] = Field(default_factory=list)
    # A short fixed code for the reason.
    cause: str = ""
    reason: str = ""


class StoredWaiting(_OfAJob):
    """An actor, a task or a placement group that waits for resources."""

    # actor, task or placement-group.
    type: str = ""
    # The resources that must be free on one node. A placement group may have several such parts.
    parts: list[dict[str, Amount]] = Field(default_factory=list)
    # A short fixed code for the reason.
    cause: str = "unknown"
    reason: str = ""
    deployment: str | None = None
    application: str | None = None
    # Ray has no time for the request, so it has waited at least since the time given.
    since_is_first_seen: bool = False
    # False if free resources would not start it. Absent means true.
    needs_room: bool = True
    verdicts: list[StoredVerdict] = Field(default_factory=list)


class GpuReportStatus(Stored):
    """The account of a cluster's GPUs. Totals are exact. Long lists are cut, and say so."""

    cluster_uid: str | None = Field(default=None, alias="clusterUID")
    # The RayService or RayJob that owns the cluster, such as rayjob/train.
    owner: str | None = None
    # The nearest team label, or else the namespace's name.
    team: str = ""
    # When the cluster was read.
    observed_at: Time | None = None
    # A running operator writes the report again before this time, even if nothing has changed.
    stale_after: Time | None = None
    # Whether every read succeeded.
    complete: bool = False
    # The reads from the GCS that failed. Each node has its own error too.
    errors: list[StoredError] = Field(default_factory=list)
    # Why Ray is not being read, as when the cluster is suspended or its mode is off.
    dormant: str | None = None
    # Sentences about the cluster as a whole.
    notices: list[str] = Field(default_factory=list)
    gpus: GpuCounts = Field(default_factory=GpuCounts)
    models: list[ModelCounts] = Field(default_factory=list)
    # The nodes that need attention come first.
    nodes: list[StoredNode] = Field(default_factory=list)
    # How many nodes were left out to keep the report small.
    nodes_omitted: NonNegativeInt = 0
    # The work that waits for GPUs.
    waiting: list[StoredWaiting] = Field(default_factory=list)
    # How many requests wait for GPUs, including those that are not listed. Absent if unknown.
    waiting_count: NonNegativeInt = 0
    # The work that waits and wants no GPU.
    other_waiting: list[StoredWaiting] = Field(default_factory=list)
    # How many such requests there are, including those that are not listed. Absent if unknown.
    other_waiting_count: NonNegativeInt = 0
    # The names of the resources that the nodes have. Stored only if no node has a GPU.
    other_resources: list[str] = Field(default_factory=list)


class GpuReport(StoredResource):
    """The GPUs of one RayCluster. It has the cluster's namespace, name and labels."""

    status: GpuReportStatus = Field(default_factory=GpuReportStatus)

    @classmethod
    def read(cls, stored: Document) -> Self:
        """Read a stored report of any release. A damaged value is left out, with an error."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            report = read_without_damaged_values(cls, stored)
        fault = "The report has damaged values, which are left out. The operator will rewrite it."
        report.status.complete = False
        report.status.errors = [
            *report.status.errors,
            StoredError(cause=Cause.PARTIAL, message=fault),
        ]
        return report
