"""Edits the text of a YAML document to match new data, and changes as little text as possible.

Loading and dumping the document with a YAML library would indent it anew, and would change every
use of an anchor at once. So this module replaces only the ranges of text that differ. Each
replacement is a "splice". It then parses the result and repeats, until the text matches the data.

A splice inside an anchored value also changes every alias of that value. A later round corrects
such an alias by writing out its own value.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from lease_reaper.inject.outline import Span, block, load, outline

# One round makes the change, and each level of aliases takes one more round.
_MAX_ROUNDS = 10


class _Splice(NamedTuple):
    """An edit that replaces the text from `start` to `end`."""

    start: int
    end: int
    text: str
    # True if the edit writes out a value that an alias or a `<<` supplies. Such edits wait until no
    # other edit is left, because an edit of the anchor may make them needless.
    ends_sharing: bool = False


def spliced(text: str, wanted: Any) -> str:
    """Return the text, edited to parse as `wanted`. The text must end with a line break."""
    for _ in range(_MAX_ROUNDS):
        if (present := load(text)) == wanted:
            return text
        root = outline(text)
        splices = list(_Editor(text, root).edit(root, present, wanted))
        chosen = [each for each in splices if not each.ends_sharing] or splices
        # Apply the splices from the end of the text, so that the earlier positions stay valid. Of
        # two insertions at one position, the more deeply nested must end up first.
        for each in sorted(chosen, key=lambda each: each.start)[::-1]:
            text = text[: each.start] + each.text + text[each.end :]
    raise RecursionError


class _Editor:
    """Works out the splices for one round, in the indentation style that the document uses."""

    def __init__(self, text: str, root: Span) -> None:
        self._text = text
        self._list_indent = next(self._list_indents(root), 0)

    def edit(self, span: Span, old: Any, new: Any, column: int | None = None) -> Iterator[_Splice]:
        """Yield the splices that turn the value at `span` from `old` into `new`.

        If the value belongs to a block mapping, `column` is the column of its key.
        """
        if old == new:
            return
        if span.is_mapping and isinstance(new, dict) and self._can_edit(span, old, new):
            yield from self._edit_mapping(span, old, new)
        elif span.is_list and isinstance(new, list) and (span.is_block or len(new) >= len(old)):
            yield from self._edit_list(span, old, new)
        elif span.start == span.end and column is not None and isinstance(new, dict | list):
            indent = self._list_indent if isinstance(new, list) else 2
            yield self._lines_after(span, new, column + indent)
        else:
            yield self._replace(span, new)

    def _can_edit(self, span: Span, old: Any, new: Any) -> bool:
        """Return whether a mapping can be edited key by key, instead of being replaced whole.

        A key can be removed only if it has lines of its own.
        """
        keys = (span.entries.get(name) for name in old if name not in new)
        return all(each and span.is_block and self._begins_a_line(each[0]) for each in keys)

    def _edit_mapping(self, span: Span, old: Any, new: Any) -> Iterator[_Splice]:
        entries = span.entries
        column = self._column(span.children[0].start) if span.is_block else None
        for name, (key, value) in entries.items():
            if name in old and name in new:
                yield from self.edit(value, old[name], new[name], column)
            elif name in old:
                yield _Splice(self._line_start(key.start), self._next_line(value.end), "")
        # To change a key that `<<` merges in, write the key out. The written key wins.
        added = {k: v for k, v in new.items() if k not in entries and old.get(k, ...) != v}
        if added:
            yield self._append(span, added, column)._replace(ends_sharing="<<" in entries)

    def _edit_list(self, span: Span, old: Any, new: Any) -> Iterator[_Splice]:
        items, column = list(zip(span.children, old, strict=True)), None
        if span.is_block:
            column = self._column(self._dash(span.children[0]))
        while len(items) > len(new):
            gone = next((i for i, x in enumerate(new) if items[i][1] != x), len(new))
            child = items.pop(gone)[0]
            yield _Splice(self._line_start(self._dash(child)), self._next_line(child.end), "")
        for (child, was), wanted in zip(items, new, strict=False):
            yield from self.edit(child, was, wanted)
        if added := new[len(old) :]:
            yield self._append(span, added, column)

    def _append(self, span: Span, added: Any, column: int | None) -> _Splice:
        if column is not None:
            return self._lines_after(span, added, column)
        at, comma = (span.children[-1].end, ", ") if span.children else (span.end - 1, "")
        return _Splice(at, at, comma + _flow(added)[1:-1])

    def _lines_after(self, span: Span, added: Any, column: int) -> _Splice:
        at = self._next_line(span.end)
        return _Splice(at, at, block(added, column, self._list_indent))

    def _replace(self, span: Span, new: Any) -> _Splice:
        has_anchor = span.event.anchor and not span.is_alias
        before = f"&{span.event.anchor} " if has_anchor else ""
        if span.start == span.end:
            # In flow style, a key with no value may have no colon either.
            before = " " if self._text[span.start - 1] in ":-" else ": "
        # The span of a block scalar includes its last line break, which must be kept.
        after = "\n" * (self._text[span.end - 1] == "\n")
        return _Splice(span.start, span.end, before + _flow(new) + after, span.is_alias)

    def _list_indents(self, span: Span) -> Iterator[int]:
        """Yield, for each block list, how many columns its dashes are indented from its key."""
        for key, value in span.entries.values() if span.is_mapping else ():
            if value.is_list and value.is_block:
                yield self._column(self._dash(value.children[0])) - self._column(key.start)
        for child in span.children:
            yield from self._list_indents(child)

    def _dash(self, item: Span) -> int:
        """Return the position of a list item's dash.

        The item may begin on a later line than its dash, with comments in between.
        """
        line = self._line_start(item.start)
        while not (front := self._text[line : item.start]).lstrip(" ").startswith("-"):
            line = self._line_start(line - 1)
        return line + front.index("-")

    def _begins_a_line(self, span: Span) -> bool:
        return not self._text[self._line_start(span.start) : span.start].strip()

    def _column(self, position: int) -> int:
        return position - self._line_start(position)

    def _line_start(self, position: int) -> int:
        return self._text.rfind("\n", 0, position) + 1

    def _next_line(self, end: int) -> int:
        return self._text.index("\n", end - 1) + 1


def _flow(value: Any) -> str:
    """Format a value as JSON, which is flow-style YAML that all parsers read in the same way."""
    return json.dumps(value, ensure_ascii=False)
