"""What goes into a LeaseReport. It is a stored format: fields may be added, and never changed."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lease_reaper.core.errors import Cause
from lease_reaper.core.findings import Hold, Outcome
from lease_reaper.core.policy import Mode
from lease_reaper.core.resources import Resources, number
from lease_reaper.core.text import counted, printable
from lease_reaper.engine import events
from lease_reaper.engine.status import Status
from lease_reaper.kube.annotations import PREFIX, Wishes
from lease_reaper.kube.api import Body
from lease_reaper.reporting.documents import Document, finding_document, timestamp, total
from lease_reaper.reporting.sentences import not_inspected

# With these bounds a report stays under 384 KiB, whatever the cluster does.
MOST_FINDINGS = 50
MOST_PAST = 20
MOST_NODES = 5000
NODE_DIGITS = 10
_MOST_RESOURCES = 16
_MOST_COUNTED = 1000
_LONGEST_EVIDENCE = 700
_NO_WAY_IN = (Cause.NEEDS_SIDECAR, Cause.NO_CREDENTIALS, Cause.UNAUTHENTICATED)
_LEAKING = tuple(outcome.value for outcome in Outcome if outcome.is_leaking)


class History:
    """The part of a report that adds up across restarts and leaders."""

    def __init__(self, stored: Body) -> None:
        totals = stored.get("totals", {})
        names = ("reaps", "failedReaps", "gcsRestarts")
        self._counts = Counter({name: totals.get(name, 0) for name in names})
        self._reclaimed: dict[str, float] = totals.get("reclaimed", {})
        self._leaked_seconds: dict[str, float] = totals.get("leakedSeconds", {})
        self._reaps: list[Body] = stored.get("recentReaps", [])
        self._past: list[Body] = stored.get("pastFindings", [])
        self._counted: list[str] = stored.get("countedSidecarReaps", [])

    def record(self, event: events.Event) -> None:
        match event:
            case events.FindingChanged(finding):
                self._count(entry(finding_document(finding)))
            case events.FindingCleared(finding) if finding.outcome.is_leaking:
                self.remember([entry(finding_document(finding))])
            case events.Reclaimed(resources):
                self._reclaimed = _sum(self._reclaimed, total(resources))
            case events.GcsRestarted():
                self._counts["gcsRestarts"] += 1

    def record_sidecar(self, finding: Document) -> None:
        """A sidecar shows a reap for an hour, so each is counted the first time only."""
        if finding["outcome"] not in (Outcome.REAPED, Outcome.FAILED):
            return
        named = [finding[key] for key in ("node_id", "worker_id", "pid", "outcome", "changed")]
        key = hashlib.blake2b(json.dumps(named).encode(), digest_size=6).hexdigest()
        if key not in self._counted:
            self._counted = [key, *self._counted][:_MOST_COUNTED]
            self._count(entry(finding, by="sidecar"))
            if finding["outcome"] == Outcome.REAPED:
                inherited = {name: -amount for name, amount in finding["inherited"].items()}
                self._reclaimed = _sum(self._reclaimed, finding["resources"], inherited)

    def remember(self, ended: Iterable[Body]) -> None:
        """Leaks that ended without a reap. A week of audit should not forget them."""
        self._past = [*filter(is_leak, ended), *self._past][:MOST_PAST]

    def fields(self, leaked_seconds: Resources) -> Body:
        lost = {name: round(x) for name, x in _sum(self._leaked_seconds, leaked_seconds).items()}
        return {
            "reclaimedGPUs": self._reclaimed.get("GPU", 0),
            "totals": {**self._counts, "reclaimed": self._reclaimed, "leakedSeconds": lost},
            "recentReaps": self._reaps,
            "pastFindings": self._past,
            "countedSidecarReaps": self._counted,
        }

    def _count(self, finding: Body) -> None:
        if finding["outcome"] == Outcome.REAPED:
            self._counts["reaps"] += 1
            self._reaps = [finding, *self._reaps][:MOST_PAST]
        elif finding["outcome"] == Outcome.FAILED:
            self._counts["failedReaps"] += 1


def entry(finding: Document, by: str = "operator") -> Body:
    """A finding's JSON, in Kubernetes' spelling and of bounded size."""
    evidence = finding["evidence"]
    fields = {
        "kind": finding["kind"],
        "outcome": finding["outcome"],
        "heldBecause": finding["held_because"],
        "nodeID": finding["node_id"],
        "nodeAddress": finding["node_address"],
        "workerID": finding["worker_id"],
        "className": finding["class_name"],
        "firstSeen": finding["first_seen"],
        "changed": finding["changed"],
        "seenBy": by,
    }
    return {
        **{name: _cut(value, 100) for name, value in fields.items() if value},
        **({"pid": int(finding["pid"])} if finding["pid"] else {}),
        "reason": _cut(finding["reason"], 600),
        "resources": _sum(finding["resources"]),
        "evidence": evidence if len(json.dumps(evidence)) <= _LONGEST_EVIDENCE else {},
    }


def is_leak(finding: Body) -> bool:
    return finding["outcome"] in _LEAKING


def present_fields(status: Status, from_sidecars: Sequence[Document]) -> Body:
    findings = [entry(finding_document(finding)) for finding in status.findings]
    findings += [entry(finding, by="sidecar") for finding in from_sidecars]
    # A suspect is no finding yet, and would make a busy cluster's report change all the time.
    current = [each for each in findings if each["outcome"] not in ("suspect", "reaped")]
    current.sort(key=lambda each: (not is_leak(each), -each["resources"].get("GPU", 0)))
    leaked = sum(each["resources"].get("GPU", 0) for each in current if is_leak(each))
    unread = (x.node.id[:NODE_DIGITS] for x in status.nodes if x.error and not x.judged)
    fields = {
        "mode": status.policy.mode.value,
        "leakedGPUs": number(leaked),
        "nodes": len(status.nodes),
        "nodesInspected": sum(node.inspected for node in status.nodes),
        "uninspectedNodes": sorted(unread)[:MOST_NODES],
        "findings": current[:MOST_FINDINGS],
        "findingsOmitted": max(0, len(current) - MOST_FINDINGS),
    }
    if status.tally.last_scan:
        fields["lastScanTime"] = timestamp(status.tally.last_scan)
    return fields


def conditions(status: Status, wishes: Wishes, before: Sequence[Body], now: float) -> list[Body]:
    error = status.error
    locked_out = (True, _camel(error.cause), str(error)) if error else None
    states = {
        "Inspected": _inspected(status),
        "KillsHeld": _kills_held(status, wishes),
        "NeedsSidecar": locked_out
        if locked_out and error and error.cause in _NO_WAY_IN
        else (False, "NotNeeded", "The operator is not known to lack any credential."),
    }
    since = {(each["type"], each["status"]): each["lastTransitionTime"] for each in before}
    return [
        {
            "type": name,
            "status": str(is_so),
            "reason": reason,
            "message": _cut(message, 1000),
            "lastTransitionTime": since.get((name, str(is_so)), timestamp(now)),
        }
        for name, (is_so, reason, message) in states.items()
    ]


def _inspected(status: Status) -> tuple[bool, str, str]:
    if status.dormant:
        return False, "Dormant", status.dormant
    if status.error:
        return False, _camel(status.error.cause), str(status.error)
    failed = [(each.node, each.error) for each in status.nodes if each.error]
    if failed:
        more = f" And {counted(len(failed) - 1, 'other node')}." if len(failed) > 1 else ""
        return False, _camel(failed[0][1].cause), not_inspected(*failed[0]) + more
    if not status.complete:
        return False, "Starting", "The first look is under way."
    return True, "AllNodesInspected", "Every node's leases were compared with the GCS's actors."


def _kills_held(status: Status, wishes: Wishes) -> tuple[bool, str, str]:
    if wishes.faults:
        return True, "InvalidAnnotation", f"{'; '.join(wishes.faults)}."
    if status.breaker_open:
        reset = f"To reset it, give the annotation {PREFIX}reset-breaker a new value."
        return True, "BreakerOpen", f"{Hold.BREAKER_OPEN.explanation} {reset}"
    if status.policy.mode is not Mode.ENFORCE:
        how = f"annotate the RayCluster, or its RayService or RayJob, with {PREFIX}mode=enforce"
        if wishes.mode is Mode.ENFORCE:
            return True, "DryRun", "The Helm value dryRun overrides the annotation."
        return True, _camel(status.policy.mode), f"Nothing is killed. To reap, {how}."
    holds = (finding.hold for finding in status.findings if finding.hold)
    if hold := status.policy.hold or next(holds, None):
        return True, _camel(hold), hold.explanation
    return False, "Enforcing", "Proven leaks are reaped."


def _sum(*parts: Resources) -> dict[str, float]:
    summed: dict[str, float] = {}
    for part in parts:
        for name, amount in part.items():
            summed[_cut(name, 63)] = summed.get(_cut(name, 63), 0) + amount
    names = sorted(summed, key=lambda name: (name not in ("GPU", "CPU"), name))[:_MOST_RESOURCES]
    return {name: number(summed[name]) for name in names if summed[name] > 0}


def _cut(text: Any, size: int) -> str:
    """To that many bytes, since it is bytes that etcd limits."""
    return printable(str(text), size).encode()[: size + 2].decode(errors="ignore")


def _camel(word: str) -> str:
    return word.title().replace("-", "")
