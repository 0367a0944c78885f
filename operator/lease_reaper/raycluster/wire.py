"""Cuts a long protobuf message into short messages, so that it is never in memory all at once.

On the wire, a message is a sequence of fields, and each row of a table is one field. Any run of
whole fields is itself a valid message of the same type.
"""

import contextlib
from collections.abc import Iterator

from google.protobuf.message import DecodeError

FIELDS_PER_PIECE = 500
# Protobuf's wire types, which say how a field's length is encoded.
_VARINT, _LENGTH_PREFIXED = 0, 2
_BYTES_BY_FIXED_WIRE_TYPE = {1: 8, 5: 4}


class FieldTooLarge(Exception):
    pass


class _NeedsMoreBytes(Exception):
    pass


class Cutter:
    """Takes a message in chunks of any size, and returns it in pieces that hold whole fields."""

    def __init__(self, largest_field_bytes: int) -> None:
        self._largest_field_bytes = largest_field_bytes
        self._buffer = bytearray()

    def pieces(self, chunk: bytes) -> Iterator[bytes]:
        """Add a chunk, and yield the pieces that are now complete."""
        self._buffer += chunk
        while end := self._end_of_piece():
            piece = bytes(self._buffer[:end])
            del self._buffer[:end]
            yield piece

    def finish(self) -> None:
        """Raise DecodeError if the message has ended in the middle of a field."""
        if self._buffer:
            raise DecodeError("the last field does not end")

    def _end_of_piece(self) -> int:
        end = 0
        with contextlib.suppress(_NeedsMoreBytes):
            for _ in range(FIELDS_PER_PIECE):
                after = _skip_field(self._buffer, end)
                if after - end > self._largest_field_bytes:
                    raise FieldTooLarge
                if after > len(self._buffer):
                    break
                end = after
        return end


def _skip_field(message: bytearray, at: int) -> int:
    """Return the position just after the field that begins at `at`."""
    tag, at = _varint(message, at)
    if (wire_type := tag & 7) in _BYTES_BY_FIXED_WIRE_TYPE:
        return at + _BYTES_BY_FIXED_WIRE_TYPE[wire_type]
    if wire_type not in (_VARINT, _LENGTH_PREFIXED):
        raise DecodeError("a field has an unknown wire type")
    value, at = _varint(message, at)
    return at + value if wire_type == _LENGTH_PREFIXED else at


def _varint(message: bytearray, at: int) -> tuple[int, int]:
    """Decode the variable-length integer at `at`. Return its value and the position after it."""
    # A fast path: nearly every number here is a one-byte tag, or a row's two-byte length.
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
    if at + 10 > len(message):
        raise _NeedsMoreBytes
    raise DecodeError("a number does not end")
