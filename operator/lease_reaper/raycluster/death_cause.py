"""A kill names the reaper in Ray's own `death_cause`, which Ray keeps in the worker's GCS row.

So whoever looks into a dead worker learns who ended it and why. A reaper reads it back too, to
count only its own kills.
"""

import re

_REAPER_IN_DEATH_CAUSE = re.compile(r"Killed by ray-lease-reaper \((?P<reaper>[^\s()]{1,100})\)")


def death_cause(reaper: str, kind: str, reason: str) -> str:
    return f"Killed by ray-lease-reaper ({reaper}) as {kind}. {reason}"


def reaper_named_in(exit_detail: str) -> str | None:
    named = _REAPER_IN_DEATH_CAUSE.search(exit_detail)
    return named["reaper"] if named else None
