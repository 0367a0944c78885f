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

from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration, printable
from lease_reaper.reports.display import Report, items_of
from lease_reaper.reports.models import BlockedRequest
from lease_reaper.views.documents import SCHEMA, timestamp
from lease_reaper.views.table import print_grid

_CLUSTER_HEADINGS = (
    *("Namespace", "Cluster", "Owner", "Mode", "Nodes inspected"),
    *("GPUs leaked", "GPU-hours lost", "GPUs reclaimed", "Reaps", "Last scan"),
)
_FINDING_HEADINGS = ("Cluster", "Kind", "Outcome", "Holds", "Node", "Pid", "First seen")
_CSV_FIELDS = (
    *("kind", "outcome", "heldBecause", "nodeID", "nodeAddress", "workerID", "pid", "className"),
    *("firstSeen", "changed", "seenBy", "reason", "pod", "failover", "blockedRequests"),
)
_SECTIONS = {
    Outcome.WOULD_REAP: "What enforce would reap",
    Outcome.HELD: "Leaks that were not killed",
    Outcome.REAPED: "What was reaped",
    Outcome.FAILED: "Reaps that failed",
    Outcome.ADVICE: "Advice (not leaks, and never killed)",
}
# An owner's name is printed in a shell command. It comes from an ownerReference, which can hold any
# text, so other characters are removed.
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9./-]")
_MARKUP = re.compile(r"([\\`*_\[\]|~#!$@])")


def _caveats(reports: Sequence[Report]) -> Iterator[str]:
    """Yield a sentence for each thing that the reports leave out or may have missed."""
    if start := next((each.start for each in reports if each.start is not None), None):
        yield f"Past findings are those since {timestamp(start)}. The totals are for all time."
    for report in reports:
        if report.blind_spot:
            yield f"{report.namespace}/{report.name}: {report.blind_spot}"
        if omitted := report.status.findings_omitted:
            more = counted(omitted, "more finding")
            yield f"{report.namespace}/{report.name}: the operator's log has {more}."


def print_table(reports: Sequence[Report], out: Console) -> None:
    print_grid(out, [each.upper() for each in _CLUSTER_HEADINGS], map(Report.row, reports))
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
    for each in listed:
        each.pop("countedSidecarReaps", None)
    return json.dumps({"schema": SCHEMA, "reports": listed}, indent=2) + "\n"


def as_csv(reports: Sequence[Report]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(
        [
            "namespace",
            "cluster",
            "owner",
            "state",
            "gpus",
            "cpus",
            *_CSV_FIELDS,
            "blocks",
            "blockedSince",
        ]
    )
    for item in items_of(reports):
        report, finding = item.report, item.finding
        blocked = finding.blocks[0] if finding.blocks else BlockedRequest()
        cells = (
            *(report.namespace, report.name, report.owner, item.state),
            *(finding.gpus, finding.resources.get("CPU", 0)),
            *map(finding.to_json().get, _CSV_FIELDS),
            *(blocked.name, blocked.since),
        )
        writer.writerow(map(_no_formula, cells))
    return out.getvalue()


def _no_formula(cell: object) -> str:
    """Convert a cell to text that a spreadsheet will not run as a formula."""
    text = printable("" if cell is None else str(cell), 2000)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_markdown(reports: Sequence[Report], now: str) -> str:
    """Write an audit that a team can attach to its request to turn on `enforce`."""
    items = items_of(reports)
    reclaimed = number(sum(report.status.reclaimed_gpus for report in reports))
    leaked = f"{number(sum(report.status.leaked_gpus for report in reports))} GPU leaked"
    ages = [report.age or 0 for report in reports if report.is_stale]
    leaked += f" when last scanned, up to {duration(max(ages))} ago" if ages else " now"
    lines = [
        "# Ray lease audit",
        f"As of {now}, across {counted(len(reports), 'Ray cluster')}: **{leaked}**, "
        f"{sum(report.gpu_hours_lost for report in reports):.2f} GPU-hours lost to leaks since "
        f"they were first seen, and {reclaimed} GPU reclaimed.",
        _markdown_table(_CLUSTER_HEADINGS, [report.row() for report in reports]),
    ]
    for outcome, title in _SECTIONS.items():
        if listed := [item for item in items if item.finding.outcome == outcome]:
            rows = [(*item.row(), item.explanation) for item in listed]
            lines += [f"## {title}", _markdown_table((*_FINDING_HEADINGS, "Evidence"), rows)]
    if caveats := list(_caveats(reports)):
        lines += [
            "## What this does not cover",
            "\n".join(f"- {_escape_markdown(c)}" for c in caveats),
        ]
    if audited := [r for r in reports if r.status.mode == "audit"]:
        lines += [
            "## The change",
            _CHANGE_REQUEST,
            "```sh\n" + "\n".join(_commands(audited)) + "\n```",
        ]
    return "\n\n".join(lines) + "\n"


_CHANGE_REQUEST = (
    "Switch these clusters from `audit` to `enforce`. The audit ran the same checks as `enforce`, "
    "and only left out the kill. A worker is killed only if Ray's own records contradict each "
    "other, still do after a grace period, and do so again just before the kill. A worker is never "
    "killed for being idle. A rate limit and a circuit breaker limit the kills, and no pod is "
    "restarted. To undo the change, set the annotation to `audit`."
)


def _commands(reports: Sequence[Report]) -> list[str]:
    """The kubectl commands that switch these clusters to `enforce`."""
    changes = set()
    for each in reports:
        cluster = f"raycluster/{each.name}"
        changes.add((each.namespace, each.owner or cluster, "=enforce"))
        if each.owner and each.status.mode_source == cluster:
            # `audit` on the cluster overrides its owner's mode, so it has to be removed too.
            changes.add((each.namespace, cluster, "-"))
    return [
        f"kubectl annotate --overwrite -n {namespace} {_NOT_IN_A_NAME.sub('', target.lower())} "
        f"leasereaper.dev/mode{change}"
        for namespace, target, change in sorted(changes)
    ]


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
