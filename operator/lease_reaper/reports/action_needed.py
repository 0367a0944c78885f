"""Sums up a LeaseReport's trouble in a few sentences, which `kubectl describe` shows first.

kubectl sorts the fields of a status by name, which is why this one is called `actionNeeded`. The
sentences have no ages, because a report is written again whenever its content changes.
"""

from collections.abc import Iterator

from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import describe
from lease_reaper.model.text import counted
from lease_reaper.reports.build import truncate
from lease_reaper.reports.conditions import BETWEEN_SCANS
from lease_reaper.reports.models import ReportStatus, StoredFinding
from lease_reaper.views.next_steps import next_step
from lease_reaper.views.sentences import DO_NOT_ENFORCE, not_killed

_MAX_FINDINGS = 5
_NO_TROUBLE = (*BETWEEN_SCANS, "AllNodesInspected", "Dormant", "Undecided")


def action_needed(report: ReportStatus, arguments: str | None) -> list[str] | None:
    """The report's trouble with the worst first, or None if there is none."""
    return [truncate(each, 1000) for each in _sentences(report, arguments)] or None


def _sentences(report: ReportStatus, arguments: str | None) -> Iterator[str]:
    details = f" For details, run `lease-reaper report {arguments}`." if arguments else ""
    if healthy := report.healthy_would_be_reaps:
        found = counted(healthy, "would-be reap")
        yield f"{found} turned out to be healthy. {DO_NOT_ENFORCE}{details}"
    if (kills := report.condition("KillsHeld")) and kills.reason == "BreakerOpen":
        yield kills.message
    troubles = [each for each in report.findings if each.is_leak or each.blocked_requests]
    cluster = ClusterNames(arguments=arguments, a_proof_was_wrong=bool(healthy))
    for finding in troubles[:_MAX_FINDINGS]:
        step = next_step(finding.kind, finding.outcome, cluster)
        yield _summary(finding) + (f" {step}" if step else details)
    if more := troubles[_MAX_FINDINGS:]:
        yield f"And {counted(len(more), 'more finding')}.{details}"
    if (inspected := report.condition("Inspected")) and inspected.reason not in _NO_TROUBLE:
        yield f"Leaks may go unseen. {inspected.message}"


def _summary(finding: StoredFinding) -> str:
    where = finding.pod or finding.node_address
    said = f"Advice: {finding.kind}."
    if finding.is_leak:
        said = f"Leak: {finding.kind} holds {describe(finding.resources)} on {where}."
    if finding.blocks:
        first, others = finding.blocks[0], (finding.blocked_requests or 1) - 1
        more = f" and {counted(others, 'other request')}" if others else ""
        said += f" It blocks {first.type} {first.name}{more}."
    if hold := next((each for each in Hold if each == finding.held_because), None):
        said += f" {not_killed(hold)}"
    return said
