"""Rewrites a stream of manifests. A document that needs no change comes out as it went in."""

import io
import json
import re
import warnings
from collections.abc import Callable

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from lease_reaper.core.errors import UsageError
from lease_reaper.sidecar.inject import ManifestError

# A line that begins so always separates documents, even inside a block of text.
_SEPARATOR = re.compile(r"^((?:---|\.\.\.)(?:[ \t]+#.*|[ \t]*)(?:\n|\Z))", re.MULTILINE)
_FIRST_LIST = re.compile(r"^( *)[^\s#-][^\n]*: *(?:[#&].*)?\n(?: *(?:#.*)?\n)*( *)- ", re.MULTILINE)
_FIRST_MAP = re.compile(r"^\w[^\n]*: *\n(?: *(?:#.*)?\n)*( +)[^\s-]", re.MULTILINE)


def rewrite(content: bytes, source: str, change: Callable[[object], int]) -> tuple[str, int]:
    """The new text, and the sum of what `change` returned for each document."""
    text = _decode(content, source)
    line_end = "\r\n" if "\r\n" in text else "\n"
    pieces, changes, first_line = [], 0, 1
    for piece in _SEPARATOR.split(text.replace("\r\n", "\n").replace("\r", "\n")):
        try:
            new, count = _rewrite_one(piece, change)
        except (ManifestError, YAMLError, RecursionError, TypeError, ValueError) as error:
            line, fault = _locate(error, piece)
            raise UsageError(f"{source}, line {first_line + line}: {fault}.") from None
        pieces.append(new)
        changes += count
        first_line += piece.count("\n")
    return "".join(pieces).replace("\n", line_end), changes


def _decode(content: bytes, source: str) -> str:
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def _rewrite_one(text: str, change: Callable[[object], int]) -> tuple[str, int]:
    if _SEPARATOR.fullmatch(text) or text.startswith("%"):
        return text, 0
    yaml = _in_the_style_of(text)
    with warnings.catch_warnings(action="ignore"):
        documents = list(yaml.load_all(text))
    before = _dump(yaml, documents)
    count = sum(map(change, documents))
    after = _dump(yaml, documents)
    if after == before:
        return text, count
    if text.lstrip().startswith("{") and _is_json(text):
        return json.dumps(documents[0], indent=2) + "\n", count
    return ("---\n" if text.startswith("---") else "") + after, count


def _in_the_style_of(text: str) -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1 << 20
    first_list, first_map = _FIRST_LIST.search(text), _FIRST_MAP.search(text)
    offset = max(0, len(first_list[2]) - len(first_list[1])) if first_list else 0
    yaml.indent(mapping=len(first_map[1]) if first_map else 2, sequence=offset + 2, offset=offset)
    return yaml


def _dump(yaml: YAML, documents: list[object]) -> str:
    out = io.StringIO()
    yaml.dump_all(documents, out)
    return out.getvalue()


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _locate(error: Exception, text: str) -> tuple[int, str]:
    if isinstance(error, ManifestError):
        return error.line, str(error)
    if isinstance(error, ReaderError):
        return text.count("\n", 0, error.position), "a character that YAML does not allow"
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        # The rest of this message would quote the values, which may be a Secret's.
        return error.problem_mark.line, str(error.problem).partition(" with value")[0]
    return 0, f"this document cannot be read as YAML ({type(error).__name__})"
