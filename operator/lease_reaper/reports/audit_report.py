"""Prints LeaseReports as a table, JSON, CSV or Markdown, for `lease-reaper report`.

Names come from users' code. Each format escapes them, so that a name cannot act as a terminal
control sequence, a spreadsheet formula or markup.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from rich.console import Console

from lease_reaper.model.endings import Ending
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration, printable
from lease_reaper.reports import change_request
from lease_reaper.reports.display import Item, Report, items_of
from lease_reaper.reports.models import BlockedRequest
from lease_reaper.views.columns import no_formula
from lease_reaper.views.documents import SCHEMA, timestamp
from lease_reaper.views.sentences import DO_NOT_ENFORCE
from lease_reaper.views.table import print_grid

_CLUSTER_HEADINGS = (
    *("Namespace", "Cluster", "Owner", "Mode", "Nodes inspected"),
    *("GPUs leaked", "GPU-hours lost", "GPUs reclaimed", "Reaps", "Last scan"),
)
_AUDIT_HEADINGS = ("Cluster", "Days watched", "Failovers seen", "Would-be reaps", "How they ended")
_FINDING_HEADINGS = ("Cluster", "Kind", "Outcome", "Holds", "Node", "Pid", "First seen")
_CSV_FIELDS = (
    *("kind", "outcome", "heldBecause", "nodeID", "nodeAddress", "workerID", "pid", "className"),
    *("firstSeen", "changed", "seenBy", "reason", "pod", "failover", "blockedRequests"),
)
_CSV_NAMES = ("jobID", "submissionID", "user", "team", "workerGroup", "gpuModel", "wouldReapSince")
_SECTIONS: dict[str, str] = {
    Ending.HEALTHY: "Would-be reaps that turned out to be healthy",
    Outcome.WOULD_REAP: "What enforce would reap",
    Outcome.HELD: "Leaks that were not killed",
    Outcome.REAPED: "What was reaped",
    Outcome.FAILED: "Reaps that failed",
    Outcome.ADVICE: "Advice (not leaks, and never killed)",
}
_NO_WATCHED_TIME = (
    "No watched time is stored yet. If that lasts, upgrade the operator and the LeaseReport CRD, "
    "without which a would-be reap that turns out to be healthy is not recorded."
)
_MARKUP = re.compile(r"([\\`*_\[\]|~#!$@])")


def _caveats(reports: Sequence[Report]) -> Iterator[str]:
    """Yield a sentence for each thing that the reports leave out or may have missed."""
    if start := next((each.start for each in reports if each.start is not None), None):
        yield f"Past findings are those since {timestamp(start)}. The totals are for all time."
    for report in reports:
        if report.blind_spot:
            yield f"{report.namespace}/{report.name}: {report.blind_spot}"
        elif report.days_watched is None and report.status.mode == Mode.AUDIT:
            yield f"{report.namespace}/{report.name}: {_NO_WATCHED_TIME}"
        if omitted := report.status.findings_omitted:
            more = counted(omitted, "more finding")
            yield f"{report.namespace}/{report.name}: the operator's log has {more}."


def _warnings(reports: Sequence[Report]) -> Iterator[str]:
    """Yield the warning that comes before all else, if a proof has been wrong."""
    if healthy := sum(each.status.healthy_would_be_reaps for each in reports):
        found = counted(healthy, "would-be reap")
        yield f"{found} turned out to be healthy work. {DO_NOT_ENFORCE}"


def _staying_in_audit(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        if why := change_request.why_it_stays_in_audit(report):
            yield f"{report.namespace}/{report.name} stays in audit, because {why}"


def print_table(reports: Sequence[Report], out: Console) -> None:
    for warning in _warnings(reports):
        out.print(f"{warning}\n", style="bold red", soft_wrap=True)
    print_grid(out, [each.upper() for each in _CLUSTER_HEADINGS], map(Report.row, reports))
    out.print()
    print_grid(out, [each.upper() for each in _AUDIT_HEADINGS], map(Report.audit_row, reports))
    if items := items_of(reports):
        rows = ((number, *item.row()) for number, item in enumerate(items, 1))
        out.print()
        print_grid(out, ["#", *(each.upper() for each in _FINDING_HEADINGS)], rows)
    reasons = [f"{number}. {item.explanation}" for number, item in enumerate(items, 1)]
    if notes := [*reasons, *_caveats(reports)]:
        out.print()
        out.print("\n".join(printable(note, 2000) for note in notes), soft_wrap=True)


def as_json(reports: Sequence[Report]) -> str:
    listed = [{"namespace": x.namespace, "name": x.name, **x.status.to_json()} for x in reports]
    proposed = {(each.namespace, each.name) for each in change_request.proposed(reports)}
    for each, report in zip(listed, reports, strict=True):
        each.pop("countedSidecarReaps", None)
        days = report.days_watched
        each["audit"] = {
            "daysWatched": None if days is None else round(days, 5),
            "failoversSeen": report.status.totals.gcs_restarts,
            "wouldBeReaps": report.status.would_be_reaps,
            "turnedOutHealthy": report.status.healthy_would_be_reaps,
            "proposesEnforce": (report.namespace, report.name) in proposed,
        }
    healthy = sum(each.status.healthy_would_be_reaps for each in reports)
    document = {"schema": SCHEMA, "turnedOutHealthy": healthy, "reports": listed}
    return json.dumps(document, indent=2) + "\n"


def as_csv(reports: Sequence[Report]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    first = ("namespace", "cluster", "owner", "state", "gpus", "cpus")
    writer.writerow([*first, *_CSV_FIELDS, "blocks", "blockedSince", *_CSV_NAMES, "ending"])
    for item in items_of(reports):
        report, finding = item.report, item.finding
        blocked = finding.blocks[0] if finding.blocks else BlockedRequest()
        cells = (
            *(report.namespace, report.name, report.owner, item.state),
            *(finding.gpus, finding.resources.get("CPU", 0)),
            *map(finding.to_json().get, _CSV_FIELDS),
            *(blocked.name, blocked.since),
            *map(finding.to_json().get, _CSV_NAMES),
            item.ending,
        )
        writer.writerow(map(no_formula, cells))
    return out.getvalue()


def as_markdown(reports: Sequence[Report], now: str) -> str:
    """Write an audit that a team can attach to its request to turn on `enforce`."""
    items = items_of(reports)
    reclaimed = number(sum(report.status.reclaimed_gpus for report in reports))
    leaked = f"{number(sum(report.status.leaked_gpus for report in reports))} GPU leaked"
    ages = [report.age or 0 for report in reports if report.is_stale]
    leaked += f" when last scanned, up to {duration(max(ages))} ago" if ages else " now"
    lines = [
        "# Ray lease audit",
        *(f"> **{warning}**" for warning in _warnings(reports)),
        f"As of {now}, across {counted(len(reports), 'Ray cluster')}: **{leaked}**, "
        f"{sum(report.gpu_hours_lost for report in reports):.2f} GPU-hours lost to leaks since "
        f"they were first seen, and {reclaimed} GPU reclaimed.",
        _markdown_table(_CLUSTER_HEADINGS, [report.row() for report in reports]),
        "## What the audit has seen",
        _markdown_table(_AUDIT_HEADINGS, [report.audit_row() for report in reports]),
    ]
    sections: dict[str, list[Sequence[object]]] = {title: [] for title in _SECTIONS.values()}
    for item in items:
        if title := _SECTIONS.get(_section_of(item)):
            sections[title].append((*item.row(), item.explanation))
    for title, rows in sections.items():
        if rows:
            lines += [f"## {title}", _markdown_table((*_FINDING_HEADINGS, "Evidence"), rows)]
    if caveats := list(_caveats(reports)):
        lines += ["## What this does not cover", _markdown_list(caveats)]
    lines += _the_change(reports)
    return "\n\n".join(lines) + "\n"


def _section_of(item: Item) -> str:
    if item.finding.was_wrongly_proven:
        return Ending.HEALTHY
    was_only_audited = item.state in ("ended", "unwatched") and item.finding.is_a_would_be_reap
    return Outcome.WOULD_REAP if was_only_audited else item.finding.outcome


def _the_change(reports: Sequence[Report]) -> Iterator[str]:
    """Yield the paragraphs that propose `enforce`, or that say why the audit does not."""
    if chosen := change_request.proposed(reports):
        yield "## The change"
        yield change_request.WHAT_ENFORCE_DOES
        if untried := [each for each in chosen if not each.status.totals.gcs_restarts]:
            names = _escape_markdown(", ".join(f"{x.namespace}/{x.name}" for x in untried))
            yield f"Most leaks follow a failover, and the audit has seen none yet in: {names}."
        yield "```sh\n" + "\n".join(change_request.commands(chosen)) + "\n```"
    if staying := list(_staying_in_audit(reports)):
        yield "## Clusters that stay in audit"
        yield _markdown_list(staying)


def _markdown_list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_escape_markdown(line)}" for line in lines)


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [
        headings,
        ["---"] * len(headings),
        *([_escape_markdown(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(cell: object) -> str:
    text = printable("-" if cell is None else str(cell), 2000)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\1", text).replace("://", "\\://")
