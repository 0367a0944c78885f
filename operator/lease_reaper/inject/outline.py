"""Parses one YAML document as kubectl does, and finds the position of each value in the text.

The "outline" of a document is the tree of these positions. `splice.py` uses the outline to edit the
text in place.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import CollectionNode, MappingNode
from ruamel.yaml.representer import SafeRepresenter


class _KubectlReader(SafeConstructor):
    """A YAML constructor that, like kubectl, reads a date or `1:30` as a string."""

    def construct_number(self, node: Any) -> Any:
        if ":" in node.value:
            return node.value
        is_whole = node.tag.endswith("int")
        return self.construct_yaml_int(node) if is_whole else self.construct_yaml_float(node)


_KubectlReader.add_constructor("tag:yaml.org,2002:timestamp", _KubectlReader.construct_scalar)
_KubectlReader.add_constructor("tag:yaml.org,2002:value", _KubectlReader.construct_scalar)
_KubectlReader.add_constructor("tag:yaml.org,2002:int", _KubectlReader.construct_number)
_KubectlReader.add_constructor("tag:yaml.org,2002:float", _KubectlReader.construct_number)


class _KubectlWriter(SafeRepresenter):
    """A YAML representer that quotes every string that begins like a number.

    kubectl reads more strings as numbers than YAML 1.1 does, such as `0123456789` and `0o17`.
    """

    def represent_text(self, text: str) -> Any:
        style = '"' if re.match(r"[-+.]*\d", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_KubectlWriter.add_representer(str, _KubectlWriter.represent_text)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    # kubectl reads YAML 1.1, in which `on` is true and `0644` is octal.
    yaml.version = (1, 1)
    yaml.Constructor = _KubectlReader
    return yaml


def load(text: str) -> Any:
    """Parse a document. Each alias becomes a copy, so an edit changes only one place."""

    def unshared(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unshared(each) for key, each in value.items()}
        return list(map(unshared, value)) if isinstance(value, list) else value

    return unshared(_yaml().load(text))


def find_overriding_merge(text: str) -> int | None:
    """Return the position of the first `<<` that merges in a key already written above it.

    YAML says that the written key wins, but kubectl would use the merged key. Returns None if the
    document has no such `<<`.
    """

    def keys(node: Any) -> Iterator[str]:
        for each in [node] if isinstance(node, MappingNode) else node.value:
            for key, value in each.value:
                yield from keys(value) if key.value == "<<" else [key.value]

    def find(node: Any) -> Iterator[int]:
        above: list[str] = []
        if isinstance(node, MappingNode):
            for key, value in node.value:
                if key.value == "<<" and any(each in above for each in keys(value)):
                    yield key.start_mark.index
                above.append(key.value)
                yield from find(value)
        elif isinstance(node, CollectionNode):
            for each in node.value:
                yield from find(each)

    return next(find(_yaml().compose(text)), None)


def block(value: Any, column: int, list_indent: int) -> str:
    """Format a value as whole lines of block-style YAML, indented to `column`."""
    yaml, out = _yaml(), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 1 << 20
    yaml.Representer = _KubectlWriter
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(mapping=2, sequence=list_indent + 2, offset=list_indent)
    yaml.dump(value, out)
    lines = out.getvalue().partition("---\n")[2].splitlines(keepends=True)
    margin = list_indent if isinstance(value, list) else 0
    return "".join(" " * column + line[margin:] for line in lines)


@dataclass
class Span:
    """The range of the text that one YAML value takes, with the spans of its children.

    The children of a mapping alternate: a key, its value, the next key, and so on.
    """

    start: int
    end: int
    event: Any
    children: list["Span"] = field(default_factory=list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, events.MappingStartEvent)

    @property
    def is_list(self) -> bool:
        return isinstance(self.event, events.SequenceStartEvent)

    @property
    def is_alias(self) -> bool:
        return isinstance(self.event, events.AliasEvent)

    @property
    def is_block(self) -> bool:
        return (self.is_mapping or self.is_list) and not self.event.flow_style

    @property
    def entries(self) -> dict[Any, tuple["Span", "Span"]]:
        """The spans of each key and its value in a mapping, by the key's text."""
        pairs = zip(self.children[::2], self.children[1::2], strict=True)
        return {getattr(key.event, "value", None): (key, value) for key, value in pairs}

    def nearest(self, path: Sequence[object]) -> int:
        """Return the position of the key or list item at `path`.

        If the text does not have the whole path, return the position of the last value on the way.
        """
        key = value = None
        if path and self.is_mapping:
            key, value = self.entries.get(path[0], (None, None))
        elif path and self.is_list and isinstance(path[0], int):
            key = value = self.children[path[0]]
        if key is None or value is None:
            return self.start
        return value.nearest(path[1:]) if path[1:] else key.start


def outline(text: str) -> Span:
    """Return the span of a document's top-level value."""
    stream = iter(_yaml().parse(text))
    return _span(next(each for each in stream if isinstance(each, events.NodeEvent)), stream, text)


def _span(event: Any, stream: Iterator[Any], text: str) -> Span:
    span = Span(event.start_mark.index, event.end_mark.index, event)
    if not isinstance(event, events.CollectionStartEvent):
        return span
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        child = _span(event, stream, text)
        if child.start == child.end and span.is_mapping and len(span.children) % 2:
            # The parser places an empty value at the next token. Move it to just after its colon.
            key = span.children[-1]
            child.start = child.end = text.find(":", key.end, child.end) + 1 or key.end
        span.children.append(child)
    # The parser also ends a block at the next token, which would include the comments above that
    # token. So end a block with its last child.
    span.end = span.children[-1].end if span.is_block else event.end_mark.index
    return span
