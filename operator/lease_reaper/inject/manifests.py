"""Applies a change to each document in a file of YAML or JSON manifests.

A document that needs no change keeps its text, comments included.
"""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from lease_reaper.inject.fields import ManifestError
from lease_reaper.inject.outline import find_overriding_merge, load, outline
from lease_reaper.inject.splice import spliced
from lease_reaper.model.errors import UsageError

# In YAML, a line of `---` or `...` always ends a document, even inside a block scalar.
_DOCUMENT_SEPARATOR = re.compile(r"^((?:---|\.\.\.)(?:[ \t]+#.*|[ \t]*)(?:\n|\Z))", re.MULTILINE)


class _LineError(Exception):
    """An error in one document. The arguments are the line, counted from 0, and the message."""


def rewrite(content: bytes, source: str, change: Callable[[object], int]) -> tuple[str, int]:
    """Return the file's new text, and the sum of what `change` returned for each document.

    `change` edits one parsed document in place, and returns 0 if the document is to be left alone.
    `source` is the file's name, for error messages.
    """
    text = _decode(content, source)
    line_end = "\r\n" if "\r\n" in text else "\n"
    pieces, changes, first_line = [], 0, 1
    for piece in _DOCUMENT_SEPARATOR.split(text.replace("\r\n", "\n").replace("\r", "\n")):
        try:
            with warnings.catch_warnings(action="ignore"):
                new, count = _rewrite_document(piece, change)
        except (_LineError, YAMLError, RecursionError, TypeError, ValueError) as error:
            line, fault = _line_and_message(error, piece)
            raise UsageError(f"{source}, line {first_line + line}: {fault}.") from None
        pieces.append(new)
        changes += count
        first_line += piece.count("\n")
    return "".join(pieces).replace("\n", line_end), changes


def _decode(content: bytes, source: str) -> str:
    try:
        # YAML allows the same encodings as JSON, and tells them apart by the same first bytes.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        message = f"{source}, line {line}: the file is not valid UTF-8. Save it as UTF-8."
        raise UsageError(message) from None


def _rewrite_document(text: str, change: Callable[[object], int]) -> tuple[str, int]:
    if _DOCUMENT_SEPARATOR.fullmatch(text) or text.startswith("%"):
        return text, 0
    # kubectl ends the last line with a line break. That changes the value of a block scalar at the
    # end of the document, so do the same.
    whole = text.removesuffix("\n") + "\n"
    document = load(whole)
    before = copy.deepcopy(document)
    try:
        count = change(document)
    except ManifestError as error:
        path = next(_paths_to(error.where, document), [])
        position = outline(text).nearest([*path, error.key] if error.key else path)
        raise _LineError(text.count("\n", 0, position), str(error)) from None
    if not count or document == before:
        return text, count
    if text.lstrip().startswith("{") and _is_json(text):
        return json.dumps(document, indent=2) + "\n", count
    new = spliced(whole, document)
    if (merge := find_overriding_merge(new)) is not None:
        # The error must name a line of the original text. Splicing adds lines but never a `<<`, so
        # count the `<<` to find the same one there.
        before_merge = text.split("<<")[: new.count("<<", 0, merge) + 1]
        fault = (
            "kubectl would let this << override a key above it. "
            "Move the << line to the top of its mapping"
        )
        raise _LineError("".join(before_merge).count("\n"), fault)
    return new, count


def _paths_to(target: object, value: Any) -> Iterator[list[object]]:
    """Yield each path of keys and indexes that leads from `value` to the very object `target`."""
    if value is target:
        yield []
    elif isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from ([step, *rest] for rest in _paths_to(target, child))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _line_and_message(error: Exception, text: str) -> tuple[int, str]:
    """Return the line of an error in its document, counted from 0, and a message for the user."""
    if isinstance(error, _LineError):
        return error.args
    if isinstance(error, ReaderError):
        return text.count("\n", 0, error.position), "remove the character that YAML does not allow"
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        # The rest of the library's message would quote values, which may come from a Secret.
        return error.problem_mark.line, str(error.problem).partition(" with value")[0]
    return 0, f"this document cannot be read as YAML ({type(error).__name__})"
