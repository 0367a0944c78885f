"""Prints findings for a terminal. It says "No leaks" only after a complete scan."""

import os
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import describe
from lease_reaper.model.text import counted, printable
from lease_reaper.scanner.finding import Finding
from lease_reaper.scanner.status import Status
from lease_reaper.views.documents import total
from lease_reaper.views.next_steps import next_step
from lease_reaper.views.sentences import explanation, not_killed, place

# A cell's style, by the words that it begins with.
_STYLES = {
    "reaped": "green",
    "would-reap": "yellow",
    "not killed": "yellow",
    "failed": "red",
    "HEALTHY": "bold red",
}


def console(*, stderr: bool = False, narrow: bool = False) -> Console:
    """Return a console that treats no text as markup.

    In a pipe the console is wide, unless the caller passes `narrow` or the user sets COLUMNS.
    """
    shown = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (shown.is_terminal or narrow or "COLUMNS" in os.environ):
        shown.width = 160
    return shown


def print_grid(out: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without breaking a word. If it is too wide, print each row as a paragraph."""
    texts = [[_cell(each) for each in row] for row in rows]
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in texts:
        table.add_row(*row)
    if out.measure(table, options=out.options.update_width(10_000)).maximum <= out.width:
        out.print(table)
        return
    for number, row in enumerate(texts):
        lines = [Text("\n" if number else "")]
        for heading, cell in zip(headings, row, strict=True):
            field = Text.assemble((f"{heading} ", "dim"), cell)
            if len(lines[-1]) + 2 + len(field) > out.width:
                lines.append(Text())
            lines[-1].append("  " if lines[-1].plain.strip() or len(lines) > 1 else "").append(
                field
            )
        out.print(Text("\n").join(lines), soft_wrap=True)


def _cell(value: object) -> Text:
    text = printable("-" if value is None else str(value), limit=1000)
    styles = (style for words, style in _STYLES.items() if text.startswith(words))
    return Text(text, style=next(styles, ""))


def outcome_cell(outcome: str, held_because: str | None) -> str:
    """An outcome for a table, which spells out the outcome `held`."""
    return f"not killed ({held_because})" if held_because else outcome


def print_findings(status: Status, out: Console, *, complete: bool) -> None:
    if status.findings:
        rows = (
            (
                number,
                each.kind.name,
                outcome_cell(each.outcome, each.hold),
                describe(each.evidence.resources),
                each.evidence.pid,
                place(each.node),
            )
            for number, each in enumerate(status.findings, 1)
        )
        print_grid(out, ("#", "KIND", "OUTCOME", "HOLDS", "PID", "NODE"), rows)
        out.print()
    for number, each in enumerate(status.findings, 1):
        out.print(printable(f"{number}. {_note(each)}", limit=2000), soft_wrap=True)
    if status.findings:
        out.print()
    out.print(printable(_summary(status, complete), limit=2000), soft_wrap=True)


def _note(finding: Finding) -> str:
    parts = [explanation(finding), finding.hold and not_killed(finding.hold)]
    # The summary gives the next step for all the would-be reaps together.
    if finding.outcome is not Outcome.WOULD_REAP:
        parts.append(next_step(finding.kind.name, finding.outcome, finding.cluster))
    return " ".join(filter(None, parts))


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
