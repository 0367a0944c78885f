"""Decides when a failure to inspect a cluster or a node has lasted long enough for a Warning Event.

Reads fail for a while whenever a cluster starts, fails over, scales or is deleted. The log, the
report and the metrics show that at once. An Event is posted only if a person probably has to act.
"""

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.text import and_others
from lease_reaper.scanner.status import Status
from lease_reaper.views.sentences import not_inspected

# These failures usually end by themselves, when a GCS comes up or removes a dead node.
_TRANSIENT_CAUSES = (Cause.UNREACHABLE, Cause.NOT_OWNED, Cause.OUTDATED, Cause.PARTIAL)
# How long a transient failure must last before the warning, and how long any other failure must.
TRANSIENT_WARNING_SECONDS = 120
_OTHER_WARNING_SECONDS = 10


class OutageWarnings:
    """Tracks how long one cluster, and each of its nodes, could not be inspected."""

    def __init__(self) -> None:
        # When each failure began, and the cause that was last warned of. The key is a node id, or
        # None for the whole cluster.
        self._since: dict[str | None, float] = {}
        self._warned: dict[str | None, Cause] = {}

    def due_warning(self, status: Status, now: float, *, head_runs: bool) -> str | None:
        """Return the warning to post now, if there is one.

        Nothing counts as a failure while the head pod is waiting to be scheduled, or terminating.
        """
        errors: list[tuple[Node | None, ReadError]] = []
        if head_runs and status.error:
            errors = [(None, status.error)]
        elif head_runs:
            errors = [(each.node, each.error) for each in status.nodes if each.error]
        keys = [node.id if node else None for node, _ in errors]
        self._since = {key: self._since.get(key, now) for key in keys}
        self._warned = {key: cause for key, cause in self._warned.items() if key in self._since}

        due = []
        for key, (node, error) in zip(keys, errors, strict=True):
            is_transient = error.cause in _TRANSIENT_CAUSES
            delay = TRANSIENT_WARNING_SECONDS if is_transient else _OTHER_WARNING_SECONDS
            if now - self._since[key] >= delay and self._warned.get(key) is not error.cause:
                self._warned[key] = error.cause
                due.append(not_inspected(node, error))
        return due[0] + and_others(len(due), "node") if due else None
