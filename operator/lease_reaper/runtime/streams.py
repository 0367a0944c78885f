"""Guards stdout and stderr against a full disk, a closed pipe and a closed descriptor.

Left alone, Python, click and rich each answer a failed write with exit 1, which for `scan` means
"a leak is left". So a write never raises here. A caller that depends on its line having been
written, as the record of a kill does, asks `stderr_fault` afterwards.
"""

import errno
import io
import os
import sys
from typing import Any, TextIO


class Output(io.FileIO):
    """A file that never raises on a write, and remembers the error instead."""

    first_error: OSError | None = None
    # None if the latest write succeeded.
    latest_error: OSError | None = None
    _is_mid_line = False

    def write(self, data: Any) -> int:
        try:
            if self.latest_error and self._is_mid_line:
                # The disk filled up in the middle of a line. The next line must not join it.
                self._write(b"\n")
            written = self._write(data)
        except OSError as error:
            self.first_error, self.latest_error = self.first_error or error, error
            return len(data)
        self.latest_error = None
        return written

    def _write(self, data: Any) -> int:
        written: int | None = super().write(data)
        if written is None:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        self._is_mid_line = bytes(data[written - 1 : written]) != b"\n"
        return written


_stderr: Output | None = None


def guard() -> Output:
    """Replace stdout and stderr. Returns what is under stdout, to be checked before the exit."""
    global _stderr
    # The next socket would get the number of a closed stream, and then that stream's output. So
    # /dev/null takes the number, opened in the wrong direction so that every use still fails.
    for descriptor, direction in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_RDONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, direction), True)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, stdout = _guarded(1, sys.stdout)
    sys.stderr, _stderr = _guarded(2, sys.stderr)
    return stdout


def stderr_fault() -> str | None:
    """Why the latest line on stderr was not written, or None if it was."""
    error = _stderr.latest_error if _stderr else None
    return error.strerror if error else None


def _guarded(descriptor: int, stream: TextIO | None) -> tuple[TextIO, Output]:
    file = Output(descriptor, "w", closefd=False)
    encoding, errors = (stream.encoding, stream.errors) if stream else ("utf-8", "replace")
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=True), file
