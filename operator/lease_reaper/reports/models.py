"""Defines the LeaseReport as pydantic models, and upgrades the reports that are already stored.

This is a stored format, so fields may be added but never renamed, retyped or removed. The CRD in
the Helm chart declares and describes the same fields.

Every field has a default, so that a report can be read when the field is missing or damaged. A
default is never written: the JSON has only the fields that were read or explicitly set.
"""

import copy
from collections import Counter
from typing import Any

from pydantic import Field, NonNegativeInt, StrictBool

from lease_reaper.kube.api import Body
from lease_reaper.model.endings import Ending
from lease_reaper.model.outcomes import Outcome
from lease_reaper.reports.stored import Amount, StoredResource, Time, read_without_damaged_values
from lease_reaper.reports.stored import Stored as _Stored

_LEAKING_OUTCOMES = frozenset(outcome.value for outcome in Outcome if outcome.is_leaking)

# Amounts by the name of the resource, such as {"GPU": 1}.
Amounts = dict[str, Amount]
# A finding's node id and subject. Together they identify it within a cluster.
FindingKey = tuple[str | None, str | None]


class BlockedRequest(_Stored):
    """An actor, task or placement group that waits for the resources of a finding."""

    type: str = ""
    name: str | None = None
    since: Time | None = None
    # Ray has lost the time of the request, so `since` is only when it was first seen to wait.
    since_is_first_seen: bool | None = None
    submission_id: str | None = Field(default=None, alias="submissionID")
    user: str | None = None
    resources: Amounts = Field(default_factory=dict)


class StoredFinding(_Stored):
    """A leak or a piece of advice, either current or past."""

    # These two are plain strings, because a later release may store values that this one lacks.
    kind: str = ""
    outcome: str = ""
    held_because: str | None = None
    reason: str = ""
    node_id: str | None = Field(default=None, alias="nodeID")
    node_address: str | None = None
    pod: str | None = None
    worker_group: str | None = None
    gpu_model: str | None = None
    team: str | None = None
    job_id: str | None = Field(default=None, alias="jobID")
    submission_id: str | None = Field(default=None, alias="submissionID")
    user: str | None = None
    # What the finding is about, unique on its node. For a lease it is the worker's id.
    subject: str | None = None
    worker_id: str | None = Field(default=None, alias="workerID")
    pid: int | None = None
    class_name: str | None = None
    resources: Amounts = Field(default_factory=dict)
    evidence: dict[str, Any] = Field(default_factory=dict)
    # The first few of the requests that it blocks, and how many it blocks in all.
    blocks: list[BlockedRequest] | None = None
    blocked_requests: NonNegativeInt | None = None
    failover: Time | None = None
    first_seen: Time | None = None
    changed: Time | None = None
    # "operator", "sidecar", or "person" for a manual reap.
    seen_by: str | None = None
    # When an audit first found that `enforce` would reap it.
    would_reap_since: Time | None = None
    # A value of `Ending`. A current finding has one only if it has turned out to be healthy.
    ending: str | None = None
    # These two are set only in `past_findings`.
    ended: Time | None = None
    unwatched: bool | None = None

    @property
    def key(self) -> FindingKey:
        return self.node_id, self.subject

    @property
    def is_leak(self) -> bool:
        """Whether the finding is a proven leak that has not been freed."""
        return self.outcome in _LEAKING_OUTCOMES

    @property
    def is_a_would_be_reap(self) -> bool:
        """Whether an audit has found, now or earlier, that `enforce` would reap it."""
        return bool(self.would_reap_since) or self.outcome == Outcome.WOULD_REAP

    @property
    def was_wrongly_proven(self) -> bool:
        return self.is_a_would_be_reap and self.ending == Ending.HEALTHY

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)


class StoredKill(_Stored):
    """A kill that is about to be sent, or whose result has not been seen yet."""

    # The name that Ray's record of the worker's death will contain.
    reaper: str | None = None
    finding: StoredFinding = Field(default_factory=StoredFinding)


class Condition(_Stored):
    """A standard Kubernetes status condition."""

    type: str = ""
    status: str = "Unknown"
    reason: str = ""
    message: str = ""
    last_transition_time: Time | None = None


class Totals(_Stored):
    """Counters for the whole life of a report, across all leaders."""

    reaps: NonNegativeInt = 0
    failed_reaps: NonNegativeInt = 0
    # Absent until the first kill whose result nobody saw.
    unverified_reaps: NonNegativeInt | None = None
    gcs_restarts: NonNegativeInt = 0
    reclaimed: Amounts = Field(default_factory=dict)
    leaked_seconds: Amounts = Field(default_factory=dict)
    # The time in which the operator inspected every node. Absent until it has counted a second.
    watched_seconds: NonNegativeInt | None = None
    # How many would-be reaps have ended in each way, by the value of `Ending`.
    would_be_reaps: dict[str, NonNegativeInt] | None = None


class StoredBreaker(_Stored):
    """The state of the circuit breaker, which stops all kills in the cluster while it is open."""

    # The operator always writes this field. If it is missing or damaged, the breaker may have been
    # open, and only a person may close it.
    open: StrictBool = True
    failures: NonNegativeInt = 0
    # The value of the reset-breaker annotation that the operator last acted on.
    last_reset: str | None = None


class ClusterOwner(_Stored):
    """The RayService or RayJob that owns the cluster."""

    kind: str = ""
    name: str = ""


class SkippedSidecars(_Stored):
    """One reason why pods have no running sidecar, and the number of those pods."""

    reason: str = ""
    pods: NonNegativeInt = 0


class SidecarCounts(_Stored):
    """How many of the cluster's pods have a sidecar, and how many of those sidecars work."""

    pods: NonNegativeInt = 0
    injected: NonNegativeInt = 0
    inspecting: NonNegativeInt = 0
    skipped: list[SkippedSidecars] = Field(default_factory=list)


class ReportStatus(_Stored):
    """The `status` of a LeaseReport, which holds all of its content."""

    cluster_uid: str | None = Field(default=None, alias="clusterUID")
    owner: ClusterOwner | None = None
    gone_since: Time | None = None

    # The current state, which the leader works out again for each write.
    action_needed: list[str] | None = None
    state: str | None = None
    team: str | None = None
    mode: str | None = None
    mode_source: str | None = None
    annotated_ancestors: list[str] = Field(default_factory=list)
    conditions: list[Condition] = Field(default_factory=list)
    last_scan_time: Time | None = None
    nodes: NonNegativeInt = 0
    nodes_inspected: NonNegativeInt = 0
    uninspected_nodes: list[str] = Field(default_factory=list)
    sidecars: SidecarCounts | None = None
    leaked_gpus: Amount = Field(default=0, alias="leakedGPUs")
    blocked_requests: NonNegativeInt = 0
    findings: list[StoredFinding] = Field(default_factory=list)
    findings_omitted: NonNegativeInt = 0
    pending_kills: list[StoredKill] | None = None
    breaker: StoredBreaker | None = None

    # The history, which each leader continues.
    reclaimed_gpus: Amount = Field(default=0, alias="reclaimedGPUs")
    totals: Totals = Field(default_factory=Totals)
    recent_reaps: list[StoredFinding] = Field(default_factory=list)
    past_findings: list[StoredFinding] = Field(default_factory=list)
    counted_sidecar_reaps: list[str] = Field(default_factory=list)

    def condition(self, name: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == name), None)

    @property
    def would_be_reaps(self) -> Counter[str]:
        """How many would-be reaps have each ending, including those that are still leaking."""
        counts = Counter(self.totals.would_be_reaps)
        current = (each for each in self.findings if each.is_a_would_be_reap)
        counts.update(each.ending or Ending.STILL_LEAKING for each in current)
        # An entry with no ending was stored before endings were counted.
        past = (each for each in self.past_findings if each.is_a_would_be_reap and not each.ending)
        counts.update(Ending.UNWATCHED if each.unwatched else Ending.UNKNOWN for each in past)
        return counts

    @property
    def healthy_would_be_reaps(self) -> int:
        """How many have turned out to be healthy. Damage to the totals cannot hide a listed one."""
        listed = (*self.findings, *self.recent_reaps, *self.past_findings)
        return max(self.would_be_reaps[Ending.HEALTHY], sum(x.was_wrongly_proven for x in listed))

    def has_pending_kill(self, key: FindingKey) -> bool:
        return any(kill.finding.key == key for kill in self.pending_kills or ())

    def mark_as_gone(self) -> None:
        """Set the two fields that tell `kubectl get` that the RayCluster no longer exists."""
        self.mode, self.state = "gone", "Gone"


class LeaseReport(StoredResource):
    """The operator's report on one RayCluster. It has the cluster's namespace and name."""

    status: ReportStatus = Field(default_factory=ReportStatus)


def upgrade(stored: Body) -> LeaseReport:
    """Read a stored report of any release, and return it in today's form.

    Every reader of a report calls this function, and no other code knows the older formats. A
    damaged value is left out, and everything around it is kept.
    """
    body = copy.deepcopy(stored)
    match body:
        case {"status": {"breaker": breaker}} if not isinstance(breaker, dict):
            # Leaving it out would close it. An empty breaker reads as open.
            body["status"]["breaker"] = {}
    report = read_without_damaged_values(LeaseReport, body)
    status = report.status

    # 0.1.0 gave a report an owner, so Kubernetes deleted the history together with that owner.
    report.metadata.pop("ownerReferences", None)
    # 0.1.0 left the last mode in the report of a deleted cluster, and wrote no state.
    if status.gone_since:
        status.mark_as_gone()
    # 0.1.0 wrote no subject, because it identified a finding by its worker.
    killed = (kill.finding for kill in status.pending_kills or ())
    for finding in (*status.findings, *killed, *status.recent_reaps, *status.past_findings):
        if finding.subject is None:
            finding.subject = finding.worker_id
            # Like a default, the subject is not written back, so the stored entry stays as it is.
            finding.model_fields_set.discard("subject")
    return report
