"""Cuts a long protobuf message into short ones, so that it is never in memory parsed whole.

A message is a run of fields, and any part of that run is a message of the same type.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

FIELDS_A_PIECE = 500
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def pieces(message: bytes) -> Iterator[bytes]:
    """At least one, though it may be empty."""
    start = end = fields = 0
    while end < len(message):
        if fields == FIELDS_A_PIECE:
            yield message[start:end]
            start, fields = end, 0
        end, fields = _skip_field(message, end), fields + 1
    yield message[start:]


def _skip_field(message: bytes, at: int) -> int:
    tag, at = _varint(message, at)
    if (wire_type := tag & 7) in _FIXED_WIDTHS:
        return at + _FIXED_WIDTHS[wire_type]
    if wire_type not in (_VARINT, _LENGTH_PREFIXED):
        raise DecodeError("a field has an unknown wire type")
    value, at = _varint(message, at)
    return at + value if wire_type == _LENGTH_PREFIXED else at


def _varint(message: bytes, at: int) -> tuple[int, int]:
    # Nearly every number here is a tag of one byte, or a row's length of two.
    if at + 1 < len(message):
        if (low := message[at]) < 0x80:
            return low, at + 1
        if (high := message[at + 1]) < 0x80:
            return low & 0x7F | high << 7, at + 2
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number does not end")
