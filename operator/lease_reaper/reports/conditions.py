"""Works out a LeaseReport's conditions. Each says how things stand and, if badly, what to do.

`Inspected` is the one that lets "no findings" be read as "no leaks". It is true only if the
operator has seen every node, and every sidecar has said that it sees its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lease_reaper.kube.annotations import PREFIX, Annotations
from lease_reaper.kube.precedence import Decision
from lease_reaper.model.errors import Cause
from lease_reaper.model.findings import Hold
from lease_reaper.model.policy import Mode
from lease_reaper.model.text import and_others
from lease_reaper.reporting.documents import timestamp
from lease_reaper.reporting.sentences import not_inspected
from lease_reaper.reports.build import truncate
from lease_reaper.reports.models import Condition
from lease_reaper.runtime import clock
from lease_reaper.scanner.status import Status

# The reasons of `Inspected` that say nothing yet of which nodes the operator can see.
BETWEEN_SCANS = ("Starting", "NotScanned")
# The condition that `scan --enforce` and `watch --enforce` obey, and the hold for each reason.
MANUAL_REAPS_HELD = "ManualReapsHeld"
MANUAL_HOLDS = {
    "DryRun": Hold.DRY_RUN,
    "BreakerOpen": Hold.BREAKER_OPEN,
    "Paused": Hold.PAUSED,
    "InvalidAnnotation": Hold.POLICY_UNKNOWN,
    "Off": Hold.MODE_OFF,
}
_NO_WAY_IN = (Cause.NEEDS_SIDECAR, Cause.NO_CREDENTIALS, Cause.UNAUTHENTICATED)


class _State(NamedTuple):
    is_so: bool
    reason: str
    message: str


def conditions(
    status: Status,
    decision: Decision,
    blind_sidecars: Mapping[str, str | None],
    before: Sequence[Condition],
    *,
    dry_run: bool,
) -> list[Condition]:
    """`blind_sidecars` has each pod with a sidecar, and what keeps it from seeing, if anything."""
    states = {
        "Inspected": _inspected(status),
        "KillsHeld": _kills_held(status, decision),
        "NeedsSidecar": _needs_sidecar(status),
        MANUAL_REAPS_HELD: _manual_reaps_held(status, decision, dry_run=dry_run),
    }
    if blind_sidecars:
        sidecars = states["SidecarsInspecting"] = _sidecars_inspecting(blind_sidecars)
        if states["Inspected"].is_so and not sidecars.is_so:
            states["Inspected"] = sidecars
    since = {(each.type, each.status): each.last_transition_time for each in before}
    return [
        Condition(
            type=name,
            status=str(is_so),
            reason=reason,
            message=truncate(message, 1000),
            last_transition_time=since.get((name, str(is_so))) or timestamp(clock.wall_time()),
        )
        for name, (is_so, reason, message) in states.items()
    ]


def _inspected(status: Status) -> _State:
    if status.dormant:
        return _State(False, "Dormant", status.dormant)
    if status.error:
        return _State(False, _camel(status.error.cause), str(status.error))
    failed = [(each.node, each.error) for each in status.nodes if each.error]
    if failed:
        message = not_inspected(*failed[0]) + and_others(len(failed), "node")
        return _State(False, _camel(failed[0][1].cause), message)
    if not status.inspected:
        return _State(False, "Starting", "The first look is under way.")
    if not status.complete:
        message = "A suspect that may be older than this scan is waiting out its grace."
        return _State(False, "Undecided", message)
    message = "The balance of every node was drawn up. What did not close is among the findings."
    return _State(True, "AllNodesInspected", message)


def _kills_held(status: Status, decision: Decision) -> _State:
    annotations, main, source = decision.annotations, decision.main, decision.mode_source
    if annotations.faults:
        return _State(True, "InvalidAnnotation", f"{'; '.join(annotations.faults)}.")
    if status.breaker_open:
        reset = f"To reset it, give the annotation {PREFIX}reset-breaker of {main} a new value."
        return _State(True, "BreakerOpen", f"{Hold.BREAKER_OPEN.explanation} {reset}")
    if status.policy.mode is not Mode.ENFORCE:
        if annotations.mode is Mode.ENFORCE:
            return _State(True, "DryRun", "The Helm value dryRun overrides the annotation.")
        how = f"annotate {main} with {PREFIX}mode=enforce"
        if decision.is_stopped:
            how = f"remove {PREFIX}mode from {source}"
        return _State(True, _camel(status.policy.mode), f"Nothing is killed. To reap, {how}.")
    if status.policy.hold is Hold.PAUSED:
        until = timestamp(annotations.paused_until)
        message = f"{PREFIX}paused-until of {decision.paused_by} holds kills until {until}."
        return _State(True, "Paused", message)
    holds = [status.policy.hold, *(finding.hold for finding in status.findings)]
    if hold := next(filter(None, holds), None):
        return _State(True, _camel(hold), hold.explanation)
    return _State(False, "Enforcing", "Proven leaks are reaped.")


def _manual_reaps_held(status: Status, decision: Decision, *, dry_run: bool) -> _State:
    hold = stop_in(decision.annotations)
    if dry_run or status.breaker_open:
        hold = Hold.DRY_RUN if dry_run else Hold.BREAKER_OPEN
    for reason, each in MANUAL_HOLDS.items():
        if each is hold:
            return _State(True, reason, each.explanation)
    return _State(False, "Allowed", "A person may reap with scan --enforce.")


def stop_in(annotations: Annotations) -> Hold | None:
    """What holds a manual reap. The mode `audit` does not: that is what --enforce overrides."""
    if clock.wall_time() < annotations.paused_until:
        return Hold.PAUSED
    if annotations.faults:
        # An annotation that cannot be read may have been meant as a pause.
        return Hold.POLICY_UNKNOWN
    return Hold.MODE_OFF if annotations.mode is Mode.OFF else None


def _needs_sidecar(status: Status) -> _State:
    if status.error and status.error.cause in _NO_WAY_IN:
        return _State(True, _camel(status.error.cause), str(status.error))
    return _State(False, "NotNeeded", "The operator is not known to lack any credential.")


def _sidecars_inspecting(spots: Mapping[str, str | None]) -> _State:
    if blind := [f"The sidecar of {pod} {spot}" for pod, spot in spots.items() if spot]:
        message = blind[0] + and_others(len(blind), "sidecar")
        return _State(False, "SidecarNotInspecting", message)
    return _State(True, "AllSidecarsInspecting", "Every sidecar says that it sees its node.")


def _camel(word: str) -> str:
    return word.title().replace("-", "")
