"""The JSON that `scan`, `/findings` and the log share. Fields may be added, never changed."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from lease_reaper.core.findings import Credit, Finding
from lease_reaper.core.resources import Resources, number, plain
from lease_reaper.engine.status import Status

SCHEMA = 1
Document = dict[str, Any]
# Each cluster's status, by namespace and name.
Statuses = Mapping[tuple[str, str], Status]


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def amounts(resources: Resources) -> Document:
    return {name: number(amount) for name, amount in plain(resources).items()}


def total(credit: Credit) -> Document:
    """By resource, over all kinds."""
    summed: dict[str, float] = defaultdict(float)
    for (_, name), amount in credit.items():
        summed[name] += amount
    return amounts(summed)


def finding_document(finding: Finding) -> Document:
    claim = finding.claim
    return {
        "kind": claim.kind.value,
        "outcome": finding.outcome.value,
        "reason": claim.reason,
        "held_because": finding.hold.value if finding.hold else None,
        "node_id": finding.node.id,
        "node_address": finding.node.address,
        "worker_id": claim.worker_id,
        "pid": claim.pid,
        "class_name": claim.class_name,
        "resources": amounts(claim.resources),
        "inherited": total(finding.inherited),
        "first_seen": timestamp(finding.first_seen),
        "changed": timestamp(finding.changed),
        "evidence": {**claim.evidence, "grace_seconds": number(claim.grace)},
    }


def status_document(status: Status) -> Document:
    error = status.error
    return {
        "complete": status.complete,
        "mode": status.policy.mode.value,
        "error": {"reason": error.cause.value, "message": str(error)} if error else None,
        "findings": [finding_document(finding) for finding in status.findings],
        "reclaimed": total(status.tally.reclaimed),
        "nodes": {
            "inspected": sum(node.inspected for node in status.nodes),
            "uninspected": [
                {
                    "node_id": each.node.id,
                    "node_address": each.node.address,
                    "reason": each.error.cause.value if each.error else None,
                    "message": str(each.error or error or "It has not been read yet."),
                }
                for each in status.nodes
                if not each.inspected
            ],
        },
    }


def findings_document(statuses: Statuses) -> Document:
    clusters = [
        {"namespace": namespace, "name": name, **status_document(status)}
        for (namespace, name), status in statuses.items()
    ]
    return {
        "schema": SCHEMA,
        "complete": all(status.complete or status.dormant for status in statuses.values()),
        "findings": [
            {"namespace": cluster["namespace"], "cluster": cluster["name"], **finding}
            for cluster in clusters
            for finding in cluster.pop("findings")
        ],
        "clusters": clusters,
    }
