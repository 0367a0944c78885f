"""Decides when a failure to inspect is worth a Warning: only once it has lasted.

Reads fail for a while whenever a cluster starts, fails over, scales or goes. The log, the report
and the metrics say so at once. An Event is for what a person has to mend.
"""

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.text import and_others
from lease_reaper.reporting.sentences import not_inspected
from lease_reaper.scanner.status import Status

# These end by themselves, as a GCS comes up or drops a dead node.
_PASSING = (Cause.UNREACHABLE, Cause.NOT_OWNED, Cause.OUTDATED, Cause.PARTIAL)
LASTING, _MOMENT = 120, 10


class BlindSpells:
    """Follows the failures of one cluster and of each of its nodes."""

    def __init__(self) -> None:
        # By node id, and under None for the cluster.
        self._since: dict[str | None, float] = {}
        self._told: dict[str | None, Cause] = {}

    def news(self, status: Status, now: float, *, head_runs: bool) -> str | None:
        """What to warn of now. A head that waits to be scheduled, or is going, is no fault."""
        errors: list[tuple[Node | None, ReadError]] = []
        if head_runs and status.error:
            errors = [(None, status.error)]
        elif head_runs:
            errors = [(each.node, each.error) for each in status.nodes if each.error]
        keys = [node.id if node else None for node, _ in errors]
        self._since = {key: self._since.get(key, now) for key in keys}
        self._told = {key: cause for key, cause in self._told.items() if key in self._since}

        due = []
        for key, (node, error) in zip(keys, errors, strict=True):
            has_lasted = now - self._since[key] >= (LASTING if error.cause in _PASSING else _MOMENT)
            if has_lasted and self._told.get(key) is not error.cause:
                self._told[key] = error.cause
                due.append(not_inspected(node, error))
        return due[0] + and_others(len(due), "node") if due else None
