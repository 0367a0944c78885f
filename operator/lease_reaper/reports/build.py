"""Writes findings in the form that a LeaseReport has them, and reads them back for a new leader.

It is a stored format: fields may be added, and never changed.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lease_reaper.checks.lists import REMOTE_KINDS
from lease_reaper.kube.api import Body
from lease_reaper.kube.objects import Pod
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Evidence, Finding, Kind, Outcome, PendingKill
from lease_reaper.model.resources import Resources, added, number
from lease_reaper.model.text import printable
from lease_reaper.reporting.documents import Document, finding_document, moment, timestamp
from lease_reaper.scanner.status import Status

# With these bounds a report stays under 768 KiB, half of etcd's limit, whatever the cluster does.
MOST_FINDINGS = 50
MOST_PENDING = 100
MOST_NODES = 5000
NODE_DIGITS = 10
_MOST_RESOURCES = 16
_MOST_BLOCKED = 3
_MOST_REASONS = 5
_NO_IMAGE = "The sidecar's image cannot be pulled, so Ray does not start. Delete the pod."
_LONGEST_EVIDENCE = 700
# What reading JSON of the wrong shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_LEAKING = tuple(outcome.value for outcome in Outcome if outcome.is_leaking)


def entry(finding: Document, by: str = "operator") -> Body:
    """A finding's JSON, in Kubernetes' spelling and of bounded size."""
    evidence = finding["evidence"]
    fields = {
        "kind": finding["kind"],
        "outcome": finding["outcome"],
        "heldBecause": finding["held_because"],
        "nodeID": finding["node_id"],
        "nodeAddress": finding["node_address"],
        "pod": finding.get("pod"),
        "failover": finding.get("failover"),
        "subject": finding.get("subject"),
        "workerID": finding["worker_id"],
        "className": finding["class_name"],
        "firstSeen": finding["first_seen"],
        "changed": finding["changed"],
        "seenBy": by,
    }
    blocks = [_blocked(each) for each in finding.get("blocks", ())[:_MOST_BLOCKED]]
    return {
        **{name: cut(value, 100) for name, value in fields.items() if value},
        **({"pid": int(finding["pid"])} if finding["pid"] else {}),
        **({"blocks": blocks, "blockedRequests": len(finding["blocks"])} if blocks else {}),
        "reason": cut(finding["reason"], 600),
        "resources": summed(finding["resources"]),
        "evidence": evidence if len(json.dumps(evidence)) <= _LONGEST_EVIDENCE else {},
    }


def fits_a_report(finding: Document) -> bool:
    """For a finding that another process has sent: a sidecar, or a person's command."""
    try:
        Kind(finding["kind"])
        Outcome(finding["outcome"])
        entry({**finding, "resources": finding["inherited"]})
        stored = entry(finding)
        # The API server would refuse the whole report for a number that JSON does not have.
        json.dumps(stored, allow_nan=False)
        return isinstance(stored["evidence"], dict)
    except MALFORMED:
        return False


def _blocked(waiting: Document) -> Body:
    named = {key: cut(waiting[key], 60) for key in ("type", "name", "since") if waiting[key]}
    return {**named, "resources": dict(list(summed(waiting["resources"]).items())[:2])}


def state_of(status: Body) -> str:
    """The one word that `kubectl get` shows."""
    if any(map(is_leak, status["findings"])):
        return "Leaking"
    return next(str(x["reason"]) for x in status["conditions"] if x["type"] == "Inspected")


def identity(finding: Body) -> tuple[str | None, str | None]:
    """The first release wrote no subject. That of a lease was its worker's id."""
    return finding.get("nodeID"), finding.get("subject") or finding.get("workerID")


def is_leak(finding: Body) -> bool:
    return finding["outcome"] in _LEAKING


def present_fields(status: Status, from_sidecars: Sequence[Document]) -> Body:
    """The part of a report that says how things stand now."""
    own = [entry(finding_document(finding)) for finding in status.findings]
    own = [each for each in own if _is_current(each)]
    # A sidecar that cannot reach the operator audits the same leases.
    known = set(map(identity, own))
    theirs = (entry(finding, by="sidecar") for finding in from_sidecars)
    current = own + [x for x in theirs if _is_current(x) and identity(x) not in known]
    current.sort(key=lambda each: (not is_leak(each), -each["resources"].get("GPU", 0)))
    leaked = sum(each["resources"].get("GPU", 0) for each in current if is_leak(each))
    unread = (x.node.id[:NODE_DIGITS] for x in status.nodes if x.error and not x.judged)
    fields = {
        "mode": status.policy.mode.value,
        "leakedGPUs": number(leaked),
        "nodes": len(status.nodes),
        "nodesInspected": 0 if status.error else sum(node.inspected for node in status.nodes),
        "uninspectedNodes": sorted(unread)[:MOST_NODES],
        "findings": current[:MOST_FINDINGS],
        "findingsOmitted": max(0, len(current) - MOST_FINDINGS),
    }
    if status.pending_kills:
        # Those that were sent keep their place. One that finds none waits for the next look.
        kills = sorted(status.pending_kills, key=lambda kill: not kill.sent)[:MOST_PENDING]
        fields["pendingKills"] = [_pending_entry(kill) for kill in kills]
    if status.tally.last_scan:
        fields["lastScanTime"] = timestamp(status.tally.last_scan)
    return fields


def sidecar_fields(pods: Sequence[Pod], blind_spots: Mapping[str, str | None]) -> Body:
    """Nothing for a cluster in which no pod has a sidecar, or has asked for one."""
    pods = [pod for pod in pods if not pod.terminating]
    whys = (_NO_IMAGE if pod.waits_for_sidecar_image else pod.sidecar_skipped for pod in pods)
    skipped = Counter(cut(why, 400) for why in whys if why)
    if not (skipped or any(pod.has_sidecar for pod in pods)):
        return {}
    reasons = sorted(skipped.items(), key=lambda each: (-each[1], each[0]))[:_MOST_REASONS]
    counts = {
        "pods": len(pods),
        "injected": sum(pod.has_sidecar for pod in pods),
        "inspecting": list(blind_spots.values()).count(None),
        "skipped": [{"reason": reason, "pods": count} for reason, count in reasons],
    }
    return {"sidecars": counts}


def _is_current(finding: Body) -> bool:
    """A suspect is no finding yet, and would make a busy cluster's report change all the time."""
    return finding["outcome"] not in (Outcome.SUSPECT, Outcome.REAPED)


def _pending_entry(kill: PendingKill) -> Body:
    return {"reaper": kill.reaper, "finding": entry(finding_document(kill.finding))}


def has_pending(status: Body, kill: PendingKill) -> bool:
    pending = (each["finding"] for each in status.get("pendingKills", ()))
    return (kill.finding.node.id, kill.finding.evidence.subject) in map(identity, pending)


def stored_leaks(status: Body) -> Iterator[tuple[Finding, str | None]]:
    """The operator's own leaks in a stored report, each with the reaper that may have killed it."""
    listed = [
        (each, None) for each in status.get("findings", ()) if each.get("outcome") in _LEAKING
    ]
    listed += [
        (each.get("finding", {}), each.get("reaper")) for each in status.get("pendingKills", ())
    ]
    by_subject = {identity(each): (each, reaper) for each, reaper in listed}
    for each, reaper in by_subject.values():
        if each.get("seenBy") == "operator" and (finding := _read_entry(each)):
            yield finding, reaper


def _read_entry(stored: Body) -> Finding | None:
    """None for one that another release, or a person, has written. A scan will find it anew."""
    try:
        worker_id = stored.get("workerID")
        bytes.fromhex(worker_id or "")
        details = dict(stored.get("evidence", {}))
        evidence = Evidence(
            kind=Kind(stored["kind"]),
            subject=stored.get("subject") or stored["workerID"],
            reason=stored["reason"],
            grace=float(details.pop("grace_seconds", 0)),
            details=details,
            resources=stored["resources"],
            worker_id=worker_id,
            pid=stored.get("pid"),
            class_name=stored.get("className"),
        )
        node = Node(stored["nodeID"], stored["nodeAddress"], pod=stored.get("pod"))
        outcome, first_seen = Outcome(stored["outcome"]), moment(stored["firstSeen"])
        failover = moment(stored["failover"]) if "failover" in stored else None
    except (KeyError, TypeError, ValueError):
        return None
    finding = Finding(evidence, node, outcome, None, first_seen, first_seen, failover=failover)
    return finding if evidence.kind in REMOTE_KINDS and not evidence.kind.is_advice else None


def summed(*parts: Resources) -> dict[str, float]:
    """Added up, with GPUs and CPUs and as many of the other resources as there is room for."""
    sums = added({cut(name, 63): amount} for part in parts for name, amount in part.items())
    names = sorted(sums, key=lambda name: (name not in ("GPU", "CPU"), name))[:_MOST_RESOURCES]
    return {name: number(sums[name]) for name in names if sums[name] > 0}


def cut(text: Any, size: int) -> str:
    """To that many bytes, since it is bytes that etcd limits."""
    return printable(str(text), size).encode()[: size + 2].decode(errors="ignore")
