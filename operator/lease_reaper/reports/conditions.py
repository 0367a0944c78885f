"""Works out the conditions of a LeaseReport. If something is wrong, the message says what to do.

"No findings" means "no leaks" only while the condition `Inspected` is true. That requires that the
operator has inspected every node, and that every sidecar has confirmed inspecting its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lease_reaper.kube.annotations import PREFIX, Annotations
from lease_reaper.kube.precedence import Decision
from lease_reaper.model.errors import Cause
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode
from lease_reaper.model.text import and_others
from lease_reaper.reports.build import truncate
from lease_reaper.reports.models import Condition
from lease_reaper.runtime import clock
from lease_reaper.scanner.status import Status
from lease_reaper.views.documents import timestamp
from lease_reaper.views.sentences import not_inspected

# With these reasons, `Inspected` says nothing yet about which nodes the operator can reach.
BETWEEN_SCANS = ("Starting", "NotScanned")
# The condition that `scan --enforce` and `watch --enforce` obey. `MANUAL_HOLDS` maps each of its
# reasons to the hold that the command then reports.
MANUAL_REAPS_HELD = "ManualReapsHeld"
MANUAL_HOLDS = {
    "DryRun": Hold.DRY_RUN,
    "BreakerOpen": Hold.BREAKER_OPEN,
    "Paused": Hold.PAUSED,
    "InvalidAnnotation": Hold.POLICY_UNKNOWN,
    "Off": Hold.MODE_OFF,
}
_CREDENTIAL_CAUSES = (Cause.NEEDS_SIDECAR, Cause.NO_CREDENTIALS, Cause.UNAUTHENTICATED)


class _State(NamedTuple):
    is_true: bool
    reason: str
    message: str


def conditions(
    status: Status,
    decision: Decision,
    sidecar_problems: Mapping[str, str | None],
    before: Sequence[Condition],
    *,
    dry_run: bool,
) -> list[Condition]:
    """Build all the conditions. One whose status is unchanged keeps its time from `before`.

    `sidecar_problems` maps the name of each pod with a sidecar to that sidecar's problem, or to
    None.
    """
    states = {
        "Inspected": _inspected(status),
        "KillsHeld": _kills_held(status, decision),
        "NeedsSidecar": _needs_sidecar(status),
        MANUAL_REAPS_HELD: _manual_reaps_held(status, decision, dry_run=dry_run),
    }
    if sidecar_problems:
        sidecars = states["SidecarsInspecting"] = _sidecars_inspecting(sidecar_problems)
        if states["Inspected"].is_true and not sidecars.is_true:
            states["Inspected"] = sidecars
    since = {(each.type, each.status): each.last_transition_time for each in before}
    return [
        Condition(
            type=name,
            status=str(is_true),
            reason=reason,
            message=truncate(message, 1000),
            last_transition_time=since.get((name, str(is_true))) or timestamp(clock.wall_time()),
        )
        for name, (is_true, reason, message) in states.items()
    ]


def inspected_condition(status: Status) -> Condition:
    """The condition `Inspected` alone, for a scanner that has no operator around it."""
    is_true, reason, message = _inspected(status)
    return Condition(type="Inspected", status=str(is_true), reason=reason, message=message)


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
        return _State(False, "Starting", "The first scan is still running.")
    if not status.complete:
        message = (
            "A possible leak was found. It is confirmed or cleared when its grace period ends."
        )
        return _State(False, "Undecided", message)
    message = "All nodes were checked. Any leaks are in status.findings."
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
        message = f"{PREFIX}paused-until of {decision.paused_by} stops all kills until {until}."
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
    """The hold, if any, that the annotations put on a manual reap.

    The mode `audit` is not a hold here, because overriding it is the purpose of --enforce.
    """
    if clock.wall_time() < annotations.paused_until:
        return Hold.PAUSED
    if annotations.faults:
        # An invalid annotation may have been meant as a pause.
        return Hold.POLICY_UNKNOWN
    return Hold.MODE_OFF if annotations.mode is Mode.OFF else None


def _needs_sidecar(status: Status) -> _State:
    if status.error and status.error.cause in _CREDENTIAL_CAUSES:
        return _State(True, _camel(status.error.cause), str(status.error))
    return _State(False, "NotNeeded", "The operator has had no problem with credentials.")


def _sidecars_inspecting(problems: Mapping[str, str | None]) -> _State:
    if blind := [f"The sidecar of {pod} {problem}" for pod, problem in problems.items() if problem]:
        message = blind[0] + and_others(len(blind), "sidecar")
        return _State(False, "SidecarNotInspecting", message)
    return _State(True, "AllSidecarsInspecting", "Every sidecar is inspecting its node.")


def _camel(word: str) -> str:
    return word.title().replace("-", "")
