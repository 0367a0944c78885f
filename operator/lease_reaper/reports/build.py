"""Converts a scanner's findings to their stored form, and back again for a new leader."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lease_reaper.kinds.registry import REMOTE_KINDS, kind_named
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.kube.objects import Pod
from lease_reaper.model.endings import Ending
from lease_reaper.model.facts import Node
from lease_reaper.model.jobs import Job
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import ACCELERATOR_TYPE, Resources, added, number
from lease_reaper.model.text import printable
from lease_reaper.reports.models import (
    BlockedRequest,
    ReportStatus,
    SidecarCounts,
    SkippedSidecars,
    StoredFinding,
    StoredKill,
)
from lease_reaper.runtime import clock
from lease_reaper.scanner.finding import Finding
from lease_reaper.scanner.status import Status
from lease_reaper.views.documents import Document, finding_document, moment, timestamp

# With these limits a report stays under 768 KiB, half of etcd's limit, whatever the cluster does.
MAX_FINDINGS = 50
MAX_PENDING_KILLS = 100
MAX_UNINSPECTED_NODES = 5000
NODE_ID_DIGITS = 10
_MAX_RESOURCES = 16
_MAX_BLOCKED_REQUESTS = 3
_MAX_SKIP_REASONS = 5
_MAX_EVIDENCE_BYTES = 700
_NAMES = ("worker_group", "gpu_model", "team", "job_id", "submission_id", "user")
_NOT_CURRENT = (Outcome.SUSPECT, Outcome.REAPED)

_NO_IMAGE = "The sidecar's image cannot be pulled, so Ray does not start. Delete the pod."
# The exceptions that reading JSON of the wrong shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def stored_finding(finding: Document, seen_by: str = "operator") -> StoredFinding:
    """Convert a finding's JSON, as `scan` prints it, to a report's entry of limited size."""

    def text(key: str) -> str | None:
        return truncate(finding[key], 100) if finding[key] else None

    evidence, blocks = finding["evidence"], finding["blocks"]
    return StoredFinding(
        kind=text("kind"),
        outcome=text("outcome"),
        held_because=text("held_because"),
        reason=truncate(finding["reason"], 600),
        node_id=text("node_id"),
        node_address=text("node_address"),
        pod=text("pod"),
        subject=text("subject"),
        worker_id=text("worker_id"),
        pid=int(finding["pid"]) if finding["pid"] else None,
        class_name=text("class_name"),
        resources=summed(finding["resources"]),
        evidence=evidence if len(json.dumps(evidence)) <= _MAX_EVIDENCE_BYTES else {},
        blocks=[_blocked_request(each) for each in blocks[:_MAX_BLOCKED_REQUESTS]] or None,
        blocked_requests=len(blocks) or None,
        failover=text("failover"),
        first_seen=text("first_seen"),
        changed=text("changed"),
        seen_by=seen_by,
        **_texts(finding, *_NAMES, "would_reap_since", "ending"),
    )


def _blocked_request(waiting: Document) -> BlockedRequest:
    return BlockedRequest(
        **_texts(waiting, "type", "name", "since", "submission_id", "user"),
        since_is_first_seen=bool(waiting.get("since_is_first_seen")) or None,
        resources=dict(list(summed(waiting["resources"]).items())[:2]),
    )


def _texts(document: Document, *keys: str) -> dict[str, Any]:
    """The short texts under these keys, leaving out those that are empty or missing."""
    return {key: truncate(document[key], 63) for key in keys if document.get(key)}


def fits_a_report(finding: Document) -> bool:
    """Whether a finding that a sidecar or a person's command has sent can safely be stored."""
    try:
        kind_named(finding["kind"])
        Outcome(finding["outcome"])
        # The history subtracts these amounts when it counts a reap.
        summed(finding["inherited"])
        _blocked_requests([finding])
        # The API server would refuse the whole report for a NaN or an infinity.
        json.dumps(stored_finding(finding).to_json(), allow_nan=False)
    except MALFORMED:
        return False
    return True


def current_status(status: Status, from_sidecars: Sequence[Document]) -> ReportStatus:
    """Start a report with the current findings, node counts and pending kills."""
    documents = [finding_document(finding) for finding in status.findings]
    own = [each for each in map(stored_finding, documents) if _is_current(each)]
    # A sidecar that cannot reach the operator audits the same leases, so drop its duplicates.
    known = {each.key for each in own}
    team = status.names.team
    theirs = (stored_finding({**each, "team": team}, seen_by="sidecar") for each in from_sidecars)
    current = own + [each for each in theirs if _is_current(each) and each.key not in known]
    current.sort(key=_worst_first)

    unread = (x.node.id[:NODE_ID_DIGITS] for x in status.nodes if x.error and not x.judged)
    # Kills that were already sent come first. A kill that does not fit is not sent, and is tried
    # again at the next check of its node.
    kills = sorted(status.pending_kills, key=lambda kill: not kill.sent)[:MAX_PENDING_KILLS]
    pending = [StoredKill(reaper=kill.reaper, finding=_to_verify(kill.finding)) for kill in kills]
    return ReportStatus(
        mode=status.policy.mode.value,
        leaked_gpus=number(sum(each.gpus for each in current if each.is_leak)),
        blocked_requests=_blocked_requests([*documents, *from_sidecars]),
        team=team and truncate(team, 63),
        nodes=len(status.nodes),
        nodes_inspected=0 if status.error else sum(node.inspected for node in status.nodes),
        uninspected_nodes=sorted(unread)[:MAX_UNINSPECTED_NODES],
        findings=current[:MAX_FINDINGS],
        findings_omitted=max(0, len(current) - MAX_FINDINGS),
        pending_kills=pending or None,
        last_scan_time=timestamp(status.tally.last_scan) if status.tally.last_scan else None,
    )


def _to_verify(killed: Finding) -> StoredFinding:
    """A pending kill's finding. The next leader has no use for its blocked work, which is large."""
    return stored_finding(finding_document(replace(killed, blocks=())))


def _worst_first(finding: StoredFinding) -> tuple[bool, bool, bool, float]:
    is_right = not finding.was_wrongly_proven
    return is_right, not finding.is_leak, not finding.blocked_requests, -finding.gpus


def _blocked_requests(findings: Sequence[Document]) -> int:
    """Count the requests that proven leaks and advice block. Several may block the same one."""
    blocking = (each for each in findings if each["outcome"] not in _NOT_CURRENT)
    return len({str(request.get("id")) for each in blocking for request in each["blocks"]})


def _is_current(finding: StoredFinding) -> bool:
    """Whether a finding belongs in `status.findings`.

    Reaps have their own list. A suspect is not proven yet, and storing suspects would make the
    report of a busy cluster change all the time.
    """
    return finding.outcome not in _NOT_CURRENT


def state_of(report: ReportStatus) -> str | None:
    """The one word that `kubectl get` shows in the column State."""
    if any(finding.is_leak for finding in report.findings):
        return "Leaking"
    inspected = report.condition("Inspected")
    if report.blocked_requests and inspected and inspected.status == "True":
        return "WorkBlocked"
    return inspected.reason if inspected else None


def sidecar_counts(pods: Sequence[Pod], problems: Mapping[str, str | None]) -> SidecarCounts | None:
    """Count a cluster's sidecars, or return None if no pod has one or has asked for one.

    `problems` maps the name of each pod with a sidecar to that sidecar's problem, or to None.
    """
    pods = [pod for pod in pods if not pod.terminating]
    reasons = (_NO_IMAGE if pod.waits_for_sidecar_image else pod.sidecar_skipped for pod in pods)
    skipped = Counter(truncate(reason, 400) for reason in reasons if reason)
    if not (skipped or any(pod.has_sidecar for pod in pods)):
        return None
    commonest = sorted(skipped.items(), key=lambda each: (-each[1], each[0]))[:_MAX_SKIP_REASONS]
    return SidecarCounts(
        pods=len(pods),
        injected=sum(pod.has_sidecar for pod in pods),
        inspecting=list(problems.values()).count(None),
        skipped=[SkippedSidecars(reason=reason, pods=count) for reason, count in commonest],
    )


def stored_leaks(report: ReportStatus) -> Iterator[tuple[Finding, str | None]]:
    """Yield the leaks that an earlier leader had found, so that the next one can take them over.

    A leak with a pending kill comes with the name of the reaper that may have sent that kill.
    """
    leaks: list[tuple[StoredFinding, str | None]]
    leaks = [(finding, None) for finding in report.findings if finding.is_leak]
    leaks += [(kill.finding, kill.reaper) for kill in report.pending_kills or ()]
    by_key = {stored.key: (stored, reaper) for stored, reaper in leaks}
    for stored, reaper in by_key.values():
        if stored.seen_by == "operator" and (finding := _restore(stored)):
            yield finding, reaper


def _restore(stored: StoredFinding) -> Finding | None:
    """Convert a stored leak back to a finding.

    Returns None if this release does not know the entry's kind, or cannot tell what the entry is
    about. If the leak still exists, a scan finds it again.
    """
    if not (stored.node_id and stored.node_address and stored.subject):
        return None
    details = dict(stored.evidence)
    try:
        kind, outcome = kind_named(stored.kind), Outcome(stored.outcome)
        grace = float(details.pop("grace_seconds", 0))
        bytes.fromhex(stored.worker_id or "")
    except (TypeError, ValueError):
        return None
    if kind.name not in REMOTE_KINDS or kind.is_advice:
        return None
    evidence = Evidence(
        reason=stored.reason,
        grace=grace,
        details=details,
        resources=stored.resources,
        worker_id=stored.worker_id,
        pid=stored.pid,
        class_name=stored.class_name,
    )
    model = {ACCELERATOR_TYPE + stored.gpu_model: 1} if stored.gpu_model else {}
    place = stored.node_id, stored.node_address
    node = Node(*place, resources=model, pod=stored.pod, worker_group=stored.worker_group)
    job = None
    if stored.job_id and (stored.submission_id or stored.user):
        job = Job(stored.job_id, submission_id=stored.submission_id, user=stored.user)
    first_seen = moment(stored.first_seen) if stored.first_seen else clock.wall_time()
    failover = moment(stored.failover) if stored.failover else None
    would_reap_since = moment(stored.would_reap_since) if stored.would_reap_since else first_seen
    return Finding(
        *(kind, stored.subject, evidence, node, outcome, None, first_seen, first_seen),
        failover=failover,
        job=job,
        would_reap_since=would_reap_since if stored.is_a_would_be_reap else None,
        ending=Ending.HEALTHY if stored.was_wrongly_proven else None,
    )


def summed(*parts: Resources) -> dict[str, float]:
    """Add up resources, and keep the positive sums of GPU, CPU and a limited number of others."""
    sums = added({truncate(name, 63): amount} for part in parts for name, amount in part.items())
    names = sorted(sums, key=lambda name: (name not in ("GPU", "CPU"), name))[:_MAX_RESOURCES]
    return {name: number(sums[name]) for name in names if sums[name] > 0}


def truncate(text: object, size: int) -> str:
    """Make a text printable and cut it to about `size` bytes, since etcd's limit is in bytes."""
    # The ellipsis that `printable` appends is one character, but three bytes.
    return printable(str(text), size).encode()[: size + 2].decode(errors="ignore")
