"""Cuts a long list into pages, so that a view stays small however large the fleet is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lease_reaper.page.view import View

Row = TypeVar("Row")


@dataclass(frozen=True)
class Page(Generic[Row]):
    """Some consecutive rows of a list. Pages and rows are numbered from 1."""

    # The list's name, such as holders.
    name: str
    rows: Sequence[Row]
    number: int
    first_row: int
    total_rows: int

    @property
    def last_row(self) -> int:
        return self.first_row + len(self.rows) - 1


@dataclass(frozen=True)
class Pager:
    """Chooses the page of each list of a view. A file has no pages, and shows every row."""

    view: View
    is_file: bool

    def page(
        self,
        name: str,
        rows: Sequence[Row],
        size: int,
        anchor_of: Callable[[Row], str] | None = None,
    ) -> Page[Row]:
        """The page with the row that the view opens, or else the nearest to the one asked for."""
        if self.is_file:
            return Page(name, rows, 1, 1, len(rows))
        asked = self.view.page.get(name, "")
        number = int(asked) if asked.isascii() and asked.isdigit() else 1
        if anchor_of and self.view.open in (anchors := [anchor_of(row) for row in rows]):
            number = anchors.index(self.view.open) // size + 1
        number = max(1, min(number, math.ceil(len(rows) / size)))
        start = (number - 1) * size
        return Page(name, rows[start : start + size], number, start + 1, len(rows))
