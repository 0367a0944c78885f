"""Findings for a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lease_reaper.core.findings import Outcome
from lease_reaper.core.resources import describe
from lease_reaper.core.text import counted, printable, short
from lease_reaper.engine.status import Status
from lease_reaper.reporting.documents import total

_COLOURS = {"reaped": "green", "would-reap": "yellow", "held": "yellow", "failed": "red"}


def console(*, stderr: bool = False) -> Console:
    """Nothing that is printed is taken for markup. In a pipe, nothing is squeezed."""
    shown = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not shown.is_terminal:
        shown.width = 160
    return shown


def grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        cells = [printable("-" if cell is None else str(cell), limit=1000) for cell in row]
        table.add_row(*(Text(cell, style=_COLOURS.get(cell, "")) for cell in cells))
    return table


def print_findings(status: Status, out: Console, *, complete: bool) -> None:
    if status.findings:
        rows = (
            (
                number,
                each.claim.kind,
                each.outcome,
                describe(each.claim.resources),
                each.claim.pid,
                f"{each.node.address} ({short(each.node.id)})",
            )
            for number, each in enumerate(status.findings, 1)
        )
        out.print(grid(("#", "KIND", "OUTCOME", "HOLDS", "PID", "NODE"), rows))
        out.print()
    for number, each in enumerate(status.findings, 1):
        hold = f" Held ({each.hold}): {each.hold.explanation}" if each.hold else ""
        out.print(printable(f"{number}. {each.claim.reason}{hold}", limit=2000), soft_wrap=True)
    if status.findings:
        out.print()
    out.print(printable(_summary(status, complete), limit=2000), soft_wrap=True)


def _summary(status: Status, complete: bool) -> str:
    outcomes = [finding.outcome for finding in status.findings]
    inspected = sum(node.inspected for node in status.nodes)
    parts = [f"Inspected {inspected} of {counted(len(status.nodes), 'node')}."]
    if reaped := outcomes.count(Outcome.REAPED):
        reclaimed = describe(total(status.tally.reclaimed))
        parts.append(f"Reaped {counted(reaped, 'leak')} and reclaimed {reclaimed}.")
    if leaks := sum(outcome.is_leaking for outcome in outcomes):
        parts.append(f"{counted(leaks, 'leak')} left, holding {describe(total(status.leaked))}.")
    elif complete:
        parts.append("No leak is left." if reaped else "No leaks.")
    if Outcome.WOULD_REAP in outcomes:
        parts.append("This was an audit: nothing was changed. Add --enforce to reap.")
    return " ".join(parts)
