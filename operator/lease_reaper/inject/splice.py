"""Makes a YAML document say something else, with as little of its text changed as can be.

A library that loads and dumps a document indents it anew, and changes every use of an anchor at
once. So the differences are spliced into the text, which is then read again, until none is left.
An alias that a splice has changed along with its anchor is written out in a later round.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from lease_reaper.inject.outline import Span, block, load, outline

# One for the change, and then one for each alias of an alias.
_MAX_ROUNDS = 10


class _Splice(NamedTuple):
    start: int
    end: int
    text: str
    # It undoes sharing, which the round's other splices may make needless.
    ends_sharing: bool = False


def spliced(text: str, wanted: Any) -> str:
    """The text must end with a line break."""
    for _ in range(_MAX_ROUNDS):
        if (present := load(text)) == wanted:
            return text
        root = outline(text)
        splices = list(_Editor(text, root).edit(root, present, wanted))
        chosen = [each for each in splices if not each.ends_sharing] or splices
        # From the end, so that positions hold. At one position, what is nested comes first.
        for each in sorted(chosen, key=lambda each: each.start)[::-1]:
            text = text[: each.start] + each.text + text[each.end :]
    raise RecursionError


class _Editor:
    def __init__(self, text: str, root: Span) -> None:
        self._text = text
        self._list_indent = next(self._list_indents(root), 0)

    def edit(self, span: Span, old: Any, new: Any, column: int | None = None) -> Iterator[_Splice]:
        """`column` is that of its key, if it is a value in a block mapping."""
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
        """A key can be taken out only if it has lines of its own."""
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
        # A key that `<<` merges in is overridden by one that is written out.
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
            # In flow style, a key with no value may lack its colon too.
            before = " " if self._text[span.start - 1] in ":-" else ": "
        # A block of text ends after its line break.
        after = "\n" * (self._text[span.end - 1] == "\n")
        return _Splice(span.start, span.end, before + _flow(new) + after, span.is_alias)

    def _list_indents(self, span: Span) -> Iterator[int]:
        """How far each list's dashes stand in from its key."""
        for key, value in span.entries.values() if span.is_mapping else ():
            if value.is_list and value.is_block:
                yield self._column(self._dash(value.children[0])) - self._column(key.start)
        for child in span.children:
            yield from self._list_indents(child)

    def _dash(self, item: Span) -> int:
        """An item may begin on a later line than its dash, with comments in between."""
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
    """JSON is YAML that every reader takes for the same."""
    return json.dumps(value, ensure_ascii=False)
