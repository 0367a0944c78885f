"""The errors that users see. Each is one line that names the cause and the cure."""

from enum import StrEnum

from lease_reaper.model.text import printable


class ReaperError(Exception):
    """An error that is shown without a traceback. Text that it quotes cannot add a line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, limit=900))


class UsageError(ReaperError):
    """A flag, a setting or a file is wrong."""


class KillRefused(ReaperError):
    """Ray or the kernel has refused a kill, so it has certainly done nothing."""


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
    NOT_SCANNED = "not-scanned"
    INTERNAL = "internal"


class ReadError(ReaperError):
    """A read failed, so it proves nothing (safety rule 2)."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def without_traceback(self) -> "ReadError":
        """A copy to keep. A traceback would keep every table that its frames had read."""
        return ReadError(self.cause, str(self))


class GcsError(ReadError):
    """A read from the GCS failed. This affects the whole cluster, and not one node."""


def internal(bug: Exception) -> ReadError:
    """Treat a bug like a failed read, so that it can cause neither a kill nor a clean result."""
    return ReadError(Cause.INTERNAL, f"{bug!r}. Please report this as a bug.")
