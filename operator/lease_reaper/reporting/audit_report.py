"""`LeaseReport`s as a table, JSON, CSV or Markdown. Whatever a cluster named stays text in each."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console

from lease_reaper.core.findings import Outcome
from lease_reaper.core.resources import describe, number
from lease_reaper.core.text import counted, printable, short
from lease_reaper.reporting.documents import SCHEMA, Document
from lease_reaper.reporting.table import grid

_LISTS = {"findings": "current", "recentReaps": "reaped", "pastFindings": "ended"}
_CLUSTER_HEADINGS = (
    *("Namespace", "Cluster", "Owner", "Mode", "Nodes inspected"),
    *("GPUs leaked", "GPU-hours lost", "GPUs reclaimed", "Reaps", "Last scan"),
)
_FINDING_HEADINGS = ("Cluster", "Kind", "Outcome", "Holds", "Node", "Pid", "First seen")
_CSV_FIELDS = (
    *("kind", "outcome", "heldBecause", "nodeID", "nodeAddress", "workerID", "pid", "className"),
    *("firstSeen", "changed", "seenBy", "reason"),
)
_SECTIONS = {
    Outcome.WOULD_REAP: "What enforce would reap",
    Outcome.HELD: "What is held",
    Outcome.REAPED: "What was reaped",
    Outcome.FAILED: "Reaps that failed",
    Outcome.ADVICE: "Idle GPUs that are not leaks",
}
# An owner's name comes from an ownerReference, which may hold anything, and goes into a shell.
_NO_NAME = re.compile(r"[^a-z0-9./-]")
_MARKUP = re.compile(r"([\\`*_\[\]|~#!$@])")


@dataclass(frozen=True)
class Report:
    namespace: str
    name: str
    status: Document

    @classmethod
    def read(cls, body: Document) -> "Report":
        return cls(
            body["metadata"]["namespace"], body["metadata"]["name"], body.get("status") or {}
        )

    @property
    def owner(self) -> str | None:
        owner = self.status.get("owner")
        return f"{owner['kind']}/{owner['name']}" if owner else None

    @property
    def gpu_hours_lost(self) -> float:
        return float(self.totals.get("leakedSeconds", {}).get("GPU", 0)) / 3600

    @property
    def blind_spot(self) -> str | None:
        conditions = {each["type"]: each for each in self.status.get("conditions", ())}
        inspected = conditions.get("Inspected", {"message": "It has not been inspected yet."})
        return None if inspected.get("status") == "True" else str(inspected["message"])

    @property
    def totals(self) -> Document:
        return dict(self.status.get("totals", {}))

    def row(self) -> Sequence[object]:
        status = self.status
        return (
            *(self.namespace, self.name, self.owner),
            "gone" if "goneSince" in status else status.get("mode"),
            f"{status.get('nodesInspected', 0)}/{status.get('nodes', 0)}",
            *(status.get("leakedGPUs", 0), f"{self.gpu_hours_lost:.2f}"),
            *(
                status.get("reclaimedGPUs", 0),
                self.totals.get("reaps", 0),
                status.get("lastScanTime"),
            ),
        )


@dataclass(frozen=True)
class Item:
    report: Report
    state: str
    finding: Document

    @property
    def outcome(self) -> str:
        held = self.finding.get("heldBecause")
        words = f"{self.finding['outcome']} ({held})" if held else str(self.finding["outcome"])
        return f"{words}, since ended" if self.state == "ended" else words

    def row(self) -> Sequence[object]:
        finding = self.finding
        return (
            *(f"{self.report.namespace}/{self.report.name}", finding["kind"], self.outcome),
            describe(finding.get("resources", {})),
            f"{finding.get('nodeAddress')} ({short(finding.get('nodeID', ''))})",
            *(finding.get("pid"), finding.get("firstSeen")),
        )


def _items(reports: Sequence[Report]) -> list[Item]:
    return [
        Item(report, state, finding)
        for report in reports
        for key, state in _LISTS.items()
        for finding in report.status.get(key, ())
    ]


def _caveats(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        if report.blind_spot:
            yield f"{report.namespace}/{report.name}: {report.blind_spot}"
        if omitted := report.status.get("findingsOmitted"):
            more = counted(omitted, "more finding")
            yield f"{report.namespace}/{report.name}: the operator's log has {more}."


def print_table(reports: Sequence[Report], out: Console) -> None:
    out.print(grid([each.upper() for each in _CLUSTER_HEADINGS], map(Report.row, reports)))
    if items := _items(reports):
        rows = ((number, *item.row()) for number, item in enumerate(items, 1))
        out.print()
        out.print(grid(["#", *(each.upper() for each in _FINDING_HEADINGS)], rows))
    reasons = [f"{number}. {item.finding['reason']}" for number, item in enumerate(items, 1)]
    if notes := [*reasons, *_caveats(reports)]:
        out.print()
        out.print("\n".join(printable(note, 2000) for note in notes), soft_wrap=True)


def as_json(reports: Sequence[Report]) -> str:
    listed = [{"namespace": each.namespace, "name": each.name, **each.status} for each in reports]
    for each in listed:
        each.pop("countedSidecarReaps", None)
    return json.dumps({"schema": SCHEMA, "reports": listed}, indent=2) + "\n"


def as_csv(reports: Sequence[Report]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["namespace", "cluster", "owner", "state", "gpus", "cpus", *_CSV_FIELDS])
    for item in _items(reports):
        report, held = item.report, item.finding.get("resources", {})
        cells = [report.namespace, report.name, report.owner, item.state]
        cells += [held.get("GPU", 0), held.get("CPU", 0), *map(item.finding.get, _CSV_FIELDS)]
        writer.writerow(map(_no_formula, cells))
    return out.getvalue()


def _no_formula(cell: object) -> str:
    text = printable("" if cell is None else str(cell), 2000)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_markdown(reports: Sequence[Report], now: str) -> str:
    items = _items(reports)
    leaked, reclaimed = (
        number(sum(report.status.get(field, 0) for report in reports))
        for field in ("leakedGPUs", "reclaimedGPUs")
    )
    lines = [
        "# Ray lease audit",
        f"As of {now}, across {counted(len(reports), 'Ray cluster')}: **{leaked} GPU leaked now**, "
        f"{sum(report.gpu_hours_lost for report in reports):.2f} GPU-hours lost to leaks since "
        f"they were first seen, and {reclaimed} GPU reclaimed.",
        _markdown_table(_CLUSTER_HEADINGS, [report.row() for report in reports]),
    ]
    for outcome, title in _SECTIONS.items():
        if listed := [item for item in items if item.finding["outcome"] == outcome]:
            rows = [(*item.row(), item.finding["reason"]) for item in listed]
            lines += [f"## {title}", _markdown_table((*_FINDING_HEADINGS, "Evidence"), rows)]
    if caveats := list(_caveats(reports)):
        lines += ["## What this does not cover", "\n".join(f"- {_text(c)}" for c in caveats)]
    if audited := [r for r in reports if r.status.get("mode") == "audit" and _is_live(r)]:
        lines += ["## The change", _REQUEST, "```sh\n" + "\n".join(_commands(audited)) + "\n```"]
    return "\n\n".join(lines) + "\n"


_REQUEST = (
    "Switch these clusters from `audit` to `enforce`. The audit ran the same checks, up to the "
    "kill. A worker is ended only if the raylet, the GCS and the worker itself contradict each "
    "other on two dumps and again just before the kill; idleness is never a reason. A budget and a "
    "breaker bound the kills, and no pod is restarted. To undo it, set the annotation to `audit`."
)


def _is_live(report: Report) -> bool:
    return "goneSince" not in report.status


def _commands(reports: Sequence[Report]) -> list[str]:
    targets = {(each.namespace, each.owner or f"raycluster/{each.name}") for each in reports}
    return [
        f"kubectl annotate --overwrite -n {namespace} {_NO_NAME.sub('', target.lower())} "
        "leasereaper.dev/mode=enforce"
        for namespace, target in sorted(targets)
    ]


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(cell: object) -> str:
    text = printable("-" if cell is None else str(cell), 2000)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\1", text).replace("://", "\\://")
