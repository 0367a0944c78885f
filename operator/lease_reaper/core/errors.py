"""The errors that users see. Each message is one line that names the cause and the cure."""

from enum import StrEnum

from lease_reaper.core.text import printable


class ReaperError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(printable(message, limit=900))


class UsageError(ReaperError):
    """A flag, a setting or a file is wrong."""


class Cause(StrEnum):
    """Why something was not inspected: the `reason` of `lease_reaper_scan_errors_total`."""

    UNREACHABLE = "unreachable"
    UNAUTHENTICATED = "unauthenticated"
    NOT_RAY = "not-ray"
    UNSUPPORTED = "unsupported"
    PARTIAL = "partial"
    OUTDATED = "outdated"
    WRONG_NODE = "wrong-node"
    TOO_LARGE = "too-large"
    NOT_OWNED = "not-owned"
    NO_CREDENTIALS = "no-credentials"
    NEEDS_SIDECAR = "needs-sidecar"
    NO_PROCESSES = "no-processes"
    INTERNAL = "internal"


class ReadError(ReaperError):
    """A read failed, so it proves nothing (safety rule 2)."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def bare(self) -> "ReadError":
        """A copy to keep. A traceback would keep every table that its frames had read."""
        return ReadError(self.cause, str(self))


class GcsError(ReadError):
    """A read from the GCS failed. Whatever answers next may be another GCS."""
