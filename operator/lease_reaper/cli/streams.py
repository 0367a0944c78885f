"""Keeps a full disk or a closed pipe from changing what a command's exit code means.

Left alone, Python, click and rich each answer a failed write with exit 1, which for `scan` means
"a leak is left". A line of progress that cannot be printed could even interrupt a reap.
"""

import io
import sys
from typing import Any, TextIO


class Output(io.FileIO):
    """A file that never raises on a write, and remembers the first error instead."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            return len(data)


def guard() -> Output:
    """Replace stdout and stderr. Returns what is under stdout, to be checked before the exit."""
    (sys.stdout, out), (sys.stderr, _) = _guarded(sys.stdout), _guarded(sys.stderr)
    return out


def _guarded(stream: TextIO) -> tuple[TextIO, Output]:
    file = Output(stream.fileno(), "w", closefd=False)
    text = io.TextIOWrapper(
        io.BufferedWriter(file), stream.encoding, stream.errors, line_buffering=True
    )
    return text, file
