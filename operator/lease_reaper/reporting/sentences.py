"""Each event in words, for the terminal, the log and Kubernetes Events alike."""

from lease_reaper.core.errors import ReadError
from lease_reaper.core.facts import Node
from lease_reaper.core.findings import Finding, Outcome
from lease_reaper.core.resources import describe, number
from lease_reaper.core.text import printable, short
from lease_reaper.engine import events
from lease_reaper.reporting.documents import total


def sentence(event: events.Event) -> str:
    return printable(_sentence(event), limit=1000)


def not_inspected(node: Node | None, error: ReadError) -> str:
    return f"Node {_place(node)} was not inspected. {error}" if node else str(error)


def _sentence(event: events.Event) -> str:
    match event:
        case events.FindingChanged(finding):
            return _change(finding)
        case events.FindingCleared(finding):
            return f"Cleared {_subject(finding)}: the ledgers agree again."
        case events.KillSent(finding):
            return f"Killing {_subject(finding)}."
        case events.KillUnverified(finding):
            return f"A kill was sent to {_subject(finding)}, but its result was not seen."
        case events.Reclaimed(resources):
            return f"Reclaimed {describe(total(resources))}."
        case events.GcsRestarted():
            return "The GCS has restarted. The nodes that outlived it are being followed closely."
        case events.BreakerOpened():
            return (
                "The breaker is open: reaps in a row freed nothing. Kills are held until a reset."
            )
        case events.NotInspected(node, error):
            return not_inspected(node, error)


def _change(finding: Finding) -> str:
    claim, subject = finding.claim, _subject(finding)
    match finding.outcome:
        case Outcome.SUSPECT:
            return f"Suspect {subject}: waiting out its grace of {number(claim.grace)} s."
        case Outcome.WOULD_REAP:
            return f"Would reap {subject}. {claim.reason}"
        case Outcome.REAPED:
            return f"Reaped {subject}. {claim.reason}"
        case Outcome.HELD:
            assert finding.hold
            return f"Held {subject} ({finding.hold}). {finding.hold.explanation} {claim.reason}"
        case Outcome.FAILED:
            return f"Failed to reap {subject}: it is still there after the kill. {claim.reason}"
        case Outcome.ADVICE:
            return f"Advice on {subject}. {claim.reason}"


def _subject(finding: Finding) -> str:
    claim = finding.claim
    pid = f" pid {claim.pid}" if claim.pid else ""
    held = f" with {describe(claim.resources)}" if claim.resources and claim.pid else ""
    return f"{claim.kind}{pid}{held} on node {_place(finding.node)}"


def _place(node: Node) -> str:
    return f"{node.address} ({short(node.id)})"
