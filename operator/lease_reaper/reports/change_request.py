"""Decides for which clusters an audit proposes `enforce`, and writes that part of the audit."""

import re
import shlex
from collections.abc import Sequence

from lease_reaper.kube.precedence import DRY_RUN, HELM
from lease_reaper.model.policy import Mode
from lease_reaper.reports.display import Report

WHAT_ENFORCE_DOES = (
    "Switch these clusters from `audit` to `enforce`. The audit ran the same checks as `enforce`, "
    "and only left out the kill. A leak is reaped only if Ray's own records contradict each other, "
    "still do after a grace period, and do so again just before the kill. Nothing is ever killed "
    "for being idle. A rate limit and a circuit breaker limit the kills, and no pod is restarted. "
    "To undo the change, set the annotation to `audit`."
)
# An owner's name is printed in a shell command. It comes from an ownerReference, which can hold any
# text, so other characters are removed.
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9./-]")


def proposed(reports: Sequence[Report]) -> list[Report]:
    """The clusters to switch to `enforce`.

    All clusters share the same proofs, so one that was wrong in any cluster rules out all of them.
    """
    if any(each.status.healthy_would_be_reaps for each in reports):
        return []
    return [x for x in reports if x.status.mode == Mode.AUDIT and not why_it_stays_in_audit(x)]


def why_it_stays_in_audit(report: Report) -> str | None:
    """Who has chosen `audit` for a cluster, unless that mode is only the default."""
    source = report.status.mode_source
    if report.status.mode != Mode.AUDIT or source in (None, HELM):
        return None
    if source == DRY_RUN:
        return "the Helm value dryRun forbids every kill. Ask the operator's administrator."
    return f"an annotation on {source} keeps it there. Ask whoever set that annotation."


def commands(reports: Sequence[Report]) -> list[str]:
    """The commands that switch these clusters. Each fails if someone has set a mode meanwhile."""
    return sorted({_command(each) for each in reports})


def _command(report: Report) -> str:
    # Another Kubernetes cluster, which nobody has audited, can have a Ray cluster of the same name.
    login = {"--context": report.login.context, "--kubeconfig": report.login.kubeconfig}
    flags = [word for flag, value in login.items() if value for word in (flag, value)]
    target = _NOT_IN_A_NAME.sub("", (report.owner or f"raycluster/{report.name}").lower())
    annotate = ["kubectl", "annotate", *flags, "-n", report.namespace, target]
    return shlex.join([*annotate, "leasereaper.dev/mode=enforce"])
