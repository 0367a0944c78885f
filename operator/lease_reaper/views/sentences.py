"""Turns each event into a sentence, for the terminal, the log and Kubernetes Events."""

from collections.abc import Sequence

from lease_reaper.model.endings import Ending
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.resources import describe, number
from lease_reaper.model.text import counted, duration, printable, short
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import Finding, WrongKill
from lease_reaper.views.documents import Document, finding_document, moment, total

DO_NOT_ENFORCE = "Do not turn on enforce, and please report this as a bug."


def sentence(event: events.Event) -> str:
    return printable(_sentence(event), limit=1000)


def not_inspected(node: Node | None, error: ReadError) -> str:
    return f"Node {place(node)} was not inspected. {error}" if node else str(error)


def place(node: Node) -> str:
    return f"{printable(node.pod or node.address, 100)} ({short(node.id)})"


def not_killed(hold: Hold) -> str:
    return f"Not killed ({hold}): {hold.explanation}"


def explanation(finding: Finding) -> str:
    """Describe the finding's effect on other work and whose it is, followed by its evidence."""
    return _context(finding_document(finding)) + finding.evidence.reason


def _context(finding: Document) -> str:
    blocks, is_over = finding["blocks"], finding["outcome"] == Outcome.REAPED
    said = blocked_work(blocks, len(blocks), clock.wall_time(), is_over=is_over)
    return said + origin(finding)


def blocked_work(blocks: Sequence[Document], count: int, now: float, *, is_over: bool) -> str:
    """Describe the work that a finding blocks. The result is empty or ends in a space.

    `blocks` has the fields of a finding's JSON, and `count` says how many requests it stands for.
    """
    if not blocks:
        return ""
    first, verb = blocks[0], "blocked" if is_over else "blocks"
    said = f"It {verb} {first['type']} {printable(first.get('name') or '', 60)}"
    if whose := _names(job=first.get("submission_id"), user=first.get("user")):
        said += f" ({whose})"
    if since := first.get("since"):
        at_least = "at least " if first.get("since_is_first_seen") else ""
        said += f", waiting for {at_least}{duration(now - moment(since))}"
    return said + (f", and {counted(count - 1, 'other request')}. " if count > 1 else ". ")


def origin(finding: Document) -> str:
    """Say whose a finding is, and which failover caused it. The result is empty or ends in a space.

    `finding` has the fields of a finding's JSON.
    """
    job, user, team = (
        finding["submission_id"] or finding["job_id"],
        finding["user"],
        finding["team"],
    )
    whose = _names(job=job, user=user, team=team)
    where = _names(worker_group=finding["worker_group"], GPU_model=finding["gpu_model"])
    sentences = (
        whose and f"It belongs to {whose}. ",
        where and f"Its node has {where}. ",
        finding["failover"] and f"It was caused by the GCS failover at {finding['failover']}. ",
    )
    return "".join(filter(None, sentences))


def _names(**names: str | None) -> str:
    """List the names that are known, as in `job nightly, user alice`."""
    known = ((label.replace("_", " "), name) for label, name in names.items() if name)
    return ", ".join(f"{label} {printable(name, 63)}" for label, name in known)


def _sentence(event: events.Event) -> str:
    match event:
        case events.FindingChanged(finding):
            return _change(finding)
        case events.FindingCleared(finding):
            return _cleared(finding)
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
                f"({actor.id}). Nothing is killed until a reset. Please report this."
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
    evidence, subject, document = finding.evidence, _subject(finding), finding_document(finding)
    # The next step comes before the evidence, because a long message loses its end.
    step = f"{document['next_step']} " if document["next_step"] else ""
    why = f"{_context(document)}{step}{evidence.reason}"
    match finding.outcome:
        case Outcome.SUSPECT:
            return f"Suspect {subject}: waiting out its grace period of {number(evidence.grace)} s."
        case Outcome.WOULD_REAP:
            return f"Would reap {subject}. {why}"
        case Outcome.REAPED:
            return f"Reaped {subject}. {why}"
        case Outcome.HELD:
            assert finding.hold
            return f"Found {subject}. {not_killed(finding.hold)} {why}"
        case Outcome.FAILED:
            return f"Failed to reap {subject}: it is still there. {why}"
        case Outcome.ADVICE:
            return f"Advice on {subject}. {why}"


def _cleared(finding: Finding) -> str:
    said = f"Cleared {_subject(finding)}"
    if finding.kind.is_advice:
        return f"{said}: the advice no longer applies."
    said += f": {(finding.ending or Ending.UNKNOWN).phrase}."
    if finding.was_wrongly_proven:
        return f"{said} Under enforce it would have been reaped. {DO_NOT_ENFORCE}"
    return said


def _subject(finding: Finding) -> str:
    evidence = finding.evidence
    pid = f" pid {evidence.pid}" if evidence.pid else ""
    is_holder = evidence.resources and not finding.kind.is_advice
    held = f" with {describe(evidence.resources)}" if is_holder else ""
    return f"{finding.kind}{pid}{held} on node {place(finding.node)}"
