"""Turns each event into a sentence, for the terminal, the log and Kubernetes Events."""

from collections.abc import Sequence

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import describe, number
from lease_reaper.model.text import counted, duration, printable, short
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import Finding, WrongKill
from lease_reaper.views.documents import Document, finding_document, moment, total


def sentence(event: events.Event) -> str:
    return printable(_sentence(event), limit=1000)


def not_inspected(node: Node | None, error: ReadError) -> str:
    return f"Node {place(node)} was not inspected. {error}" if node else str(error)


def place(node: Node) -> str:
    return f"{printable(node.pod or node.address, 100)} ({short(node.id)})"


def explanation(finding: Finding) -> str:
    """Describe the finding's effect on other work, followed by its evidence."""
    document = finding_document(finding)
    blocks, failover = document["blocks"], document["failover"]
    is_over = finding.outcome is Outcome.REAPED
    said = consequences(blocks, len(blocks), failover, clock.wall_time(), is_over=is_over)
    return f"{said}{finding.evidence.reason}"


def consequences(
    blocks: Sequence[Document], count: int, failover: str | None, now: float, *, is_over: bool
) -> str:
    """Describe the work that a finding blocks, and the failover that caused the finding.

    The arguments come from a finding's JSON, or from its entry in a report. The result is empty or
    ends in a space.
    """
    said = ""
    if blocks:
        first, verb = blocks[0], "blocked" if is_over else "blocks"
        since = first.get("since")
        waited = f", waiting for {duration(now - moment(since))}" if since else ""
        others = f", and {counted(count - 1, 'other request')}" if count > 1 else ""
        said = f"It {verb} {first['type']} {printable(first.get('name', ''), 60)}{waited}{others}. "
    return said + (f"The failover of {failover} left it. " if failover else "")


def _sentence(event: events.Event) -> str:
    match event:
        case events.FindingChanged(finding):
            return _change(finding)
        case events.FindingCleared(finding):
            return f"Cleared {_subject(finding)}: it has ended, or was no leak."
        case events.FindingUnwatched(finding, handed_over):
            why = "Another reaper has taken it over." if handed_over else "It may still be there."
            return f"No longer watching {_subject(finding)}. {why}"
        case events.KillPending(finding):
            return f"Checking {_subject(finding)} one last time, to reap it."
        case events.KillSent(finding):
            return f"{finding.evidence.remedy.action} {_subject(finding)}."
        case events.KillRefused(finding, why):
            return f"The kill of {_subject(finding)} was refused. {why}"
        case events.KillUnverified(finding):
            return f"A kill was sent to {_subject(finding)}, but its result was not seen."
        case events.Reclaimed(resources):
            return f"Reclaimed {describe(total(resources))}."
        case events.GcsRestarted():
            return "The GCS has restarted. The nodes that outlived it are being followed closely."
        case events.BreakerOpened(WrongKill(finding, actor)):
            name = printable(actor.name or actor.class_name, 60)
            return (
                f"The breaker is open: the kill of {_subject(finding)} hit the live actor {name} "
                f"({actor.id}). Kills are held until a reset. Please report this."
            )
        case events.BreakerOpened():
            return (
                "The breaker is open: reaps in a row freed nothing. Nothing more is killed "
                "until a person resets the breaker."
            )
        case events.NotInspected(node, error):
            return not_inspected(node, error)
        case events.AdviceMissing(error):
            return f"Some advice cannot be given. Leaks are still looked for. {error}"


def _change(finding: Finding) -> str:
    evidence, subject, why = finding.evidence, _subject(finding), explanation(finding)
    match finding.outcome:
        case Outcome.SUSPECT:
            return f"Suspect {subject}: waiting out its grace period of {number(evidence.grace)} s."
        case Outcome.WOULD_REAP:
            return f"Would reap {subject}. {why}"
        case Outcome.REAPED:
            return f"Reaped {subject}. {why}"
        case Outcome.HELD:
            assert finding.hold
            return f"Held {subject} ({finding.hold}). {finding.hold.explanation} {why}"
        case Outcome.FAILED:
            return f"Failed to reap {subject}: it is still there. {why}"
        case Outcome.ADVICE:
            return f"Advice on {subject}. {why}"


def _subject(finding: Finding) -> str:
    evidence = finding.evidence
    pid = f" pid {evidence.pid}" if evidence.pid else ""
    is_holder = evidence.resources and not finding.kind.is_advice
    held = f" with {describe(evidence.resources)}" if is_holder else ""
    return f"{finding.kind}{pid}{held} on node {place(finding.node)}"
