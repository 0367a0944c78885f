"""Writes and parses the text that a kill leaves in Ray's `death_cause`.

Ray keeps the text in the worker's row in the GCS, so anyone who investigates a dead worker can see
who killed it and why. A reaper also reads the text back, so that it counts only its own kills.
"""

import re

_REAPER_IN_DEATH_CAUSE = re.compile(r"Killed by ray-lease-reaper \((?P<reaper>[^\s()]{1,100})\)")


def death_cause(reaper: str, kind: str, reason: str) -> str:
    return f"Killed by ray-lease-reaper ({reaper}) as {kind}. {reason}"


def reaper_named_in(exit_detail: str) -> str | None:
    """Return the name of the reaper in a worker's `exit_detail`, or None if no reaper is named."""
    named = _REAPER_IN_DEATH_CAUSE.search(exit_detail)
    return named["reaper"] if named else None
