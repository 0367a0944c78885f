"""Builds the JSON that `scan`, `/findings` and the log share.

Programs read this JSON, so fields may be added, but never changed.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from lease_reaper.model.errors import ReadError
from lease_reaper.model.resources import Resources, number, plain
from lease_reaper.model.waiting import Waiting
from lease_reaper.scanner.finding import AmountsByKind, Finding
from lease_reaper.scanner.status import Status
from lease_reaper.views.next_steps import next_step

SCHEMA = 1
Document = dict[str, Any]
# Each cluster's status, by namespace and name.
Statuses = Mapping[tuple[str, str], Status]


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def amounts(resources: Resources) -> Document:
    return {name: number(amount) for name, amount in plain(resources).items()}


def total(credit: AmountsByKind) -> Document:
    """Sum the amounts of each resource over all kinds."""
    summed: dict[str, float] = defaultdict(float)
    for (_, name), amount in credit.items():
        summed[name] += amount
    return amounts(summed)


def error_document(error: ReadError | None) -> Document | None:
    return {"reason": error.cause.value, "message": str(error)} if error else None


def waiting_document(waiting: Waiting) -> Document:
    return {
        "type": waiting.type.value,
        "name": waiting.name,
        "id": waiting.id,
        "resources": amounts(waiting.resources),
        "since": timestamp(waiting.since) if waiting.since else None,
        "since_is_first_seen": waiting.since_is_first_seen,
        "cause": waiting.cause,
        "reason": waiting.reason,
        "job_id": waiting.job_id,
        "submission_id": waiting.submission_id,
        "user": waiting.user,
        "deployment": waiting.deployment,
        "application": waiting.application,
    }


def finding_document(finding: Finding) -> Document:
    evidence, job, would_reap = finding.evidence, finding.job, finding.would_reap_since
    return {
        "kind": finding.kind.name,
        "outcome": finding.outcome.value,
        "reason": evidence.reason,
        "held_because": finding.hold.value if finding.hold else None,
        "node_id": finding.node.id,
        "node_address": finding.node.address,
        "pod": finding.node.pod,
        "worker_group": finding.node.worker_group,
        "gpu_model": finding.node.gpu_model,
        "team": finding.cluster.team,
        "job_id": finding.job_id,
        "submission_id": job.submission_id if job else None,
        "user": job.user if job else None,
        "subject": finding.subject,
        "worker_id": evidence.worker_id,
        "pid": evidence.pid,
        "class_name": evidence.class_name,
        "resources": amounts(evidence.resources),
        "inherited": total(finding.inherited),
        "blocks": [waiting_document(each) for each in finding.blocks],
        "failover": timestamp(finding.failover) if finding.failover else None,
        "first_seen": timestamp(finding.first_seen),
        "changed": timestamp(finding.changed),
        "would_reap_since": timestamp(would_reap) if would_reap else None,
        "ending": finding.ending.value if finding.ending else None,
        "next_step": next_step(finding.kind.name, finding.outcome, finding.cluster),
        "evidence": {**evidence.details, "grace_seconds": number(evidence.grace)},
    }


def status_document(status: Status) -> Document:
    error = status.error
    return {
        "complete": status.complete,
        "mode": status.policy.mode.value,
        "error": error_document(error),
        "dormant": status.dormant,
        "audits_because": status.policy.audits_because,
        "advice_missing": str(status.advice_error) if status.advice_error else None,
        "findings": [finding_document(finding) for finding in status.findings],
        "reclaimed": total(status.tally.reclaimed),
        "nodes": {
            "inspected": sum(node.inspected for node in status.nodes),
            "uninspected": [
                {
                    "node_id": each.node.id,
                    "node_address": each.node.address,
                    "pod": each.node.pod,
                    "reason": each.error.cause.value if each.error else None,
                    "message": str(each.error or error or "It has not been read yet."),
                }
                for each in status.nodes
                if not each.inspected
            ],
        },
    }


def findings_document(statuses: Statuses, not_scanning: str | None = None) -> Document:
    """Build the findings of all clusters, as `/findings` serves them.

    `not_scanning` says why this replica scans nothing. The document is then incomplete, so that its
    empty list is not mistaken for "no leaks".
    """
    clusters = [
        {"namespace": namespace, "name": name, **status_document(status)}
        for (namespace, name), status in statuses.items()
    ]
    return {
        "schema": SCHEMA,
        "complete": not not_scanning
        and all(x.complete or x.has_no_nodes for x in statuses.values()),
        "not_scanning": not_scanning,
        "findings": [
            {"namespace": cluster["namespace"], "cluster": cluster["name"], **finding}
            for cluster in clusters
            for finding in cluster.pop("findings")
        ],
        "ended": [
            {"namespace": namespace, "cluster": name, **finding_document(finding)}
            for (namespace, name), status in statuses.items()
            for finding in status.tally.ended
        ],
        "clusters": clusters,
    }
