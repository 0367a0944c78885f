"""Guards stdout and stderr against a full disk, a closed pipe and a closed file descriptor.

By default, Python, click and rich each exit with code 1 when a write fails. For `scan`, exit code 1
means that a leak is left. So a write to a guarded stream never raises. A caller that must know
whether its line was written, such as the log of a kill, calls `stderr_fault` afterwards.
"""

import errno
import io
import os
import sys
from typing import Any, TextIO


class Output(io.FileIO):
    """A file whose `write` records an error instead of raising it."""

    first_error: OSError | None = None
    # None if the latest write succeeded.
    latest_error: OSError | None = None
    _is_mid_line = False

    def write(self, data: Any) -> int:
        try:
            if self.latest_error and self._is_mid_line:
                # The last write failed in the middle of a line. End that line before the next.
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
    """Replace stdout and stderr with guarded streams.

    Returns the file under stdout. The caller should check that file for errors before it exits.
    """
    global _stderr
    # If a standard stream is closed, the next socket would get its descriptor, and then the output
    # meant for that stream. So open /dev/null on the descriptor, in the wrong direction so that
    # every use of the stream still fails.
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
    """Return the reason why the latest write to stderr failed, or None if the write succeeded."""
    error = _stderr.latest_error if _stderr else None
    return error.strerror if error else None


def _guarded(descriptor: int, stream: TextIO | None) -> tuple[TextIO, Output]:
    file = Output(descriptor, "w", closefd=False)
    encoding, errors = (stream.encoding, stream.errors) if stream else ("utf-8", "replace")
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=True), file
