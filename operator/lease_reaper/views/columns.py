"""Lays out rows of text from a cluster: in aligned columns, as kubectl does, or as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from lease_reaper.model.text import printable

_LONGEST_CELL = 120


def columns(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """One line for each row, however wide. None is shown as a dash."""
    cells = [
        [printable("-" if each is None else str(each), _LONGEST_CELL) for each in row]
        for row in (headings, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (x + " " * (width - cell_len(x)) for x, width in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()


def csv_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(no_formula, row) for row in (headings, *rows))
    return text.getvalue()


def no_formula(cell: object) -> str:
    """Convert a cell to text that a spreadsheet will not run as a formula."""
    text = printable("" if cell is None else str(cell), 2000)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
