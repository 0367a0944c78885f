"""The commands that the page offers to run next. Each is safe to paste into a shell.

None ends anything without asking. A name from Ray is never part of one: Ray's ids stand for them.
"""

import re
import shlex

from lease_reaper.account.states import GpuState
from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.names import RayName
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.waiting import Type, Waiting
from lease_reaper.page.holdings import Holding
from lease_reaper.page.snapshot import Cluster, Scope, Step
from lease_reaper.reports.models import StoredFinding

_RAY_ID = re.compile(r"[0-9a-f]{8,64}")
_RELEASE_FLAGS = {Type.ACTOR: "--actor", Type.PLACEMENT_GROUP: "--group"}


def command_line(scope: Scope, *words: str) -> str:
    """Quote a command, and add the flags that choose the scope's Kubernetes cluster."""
    login = {"--context": scope.context, "--kubeconfig": scope.kubeconfig}
    return shlex.join([*words, *(f"{flag}={value}" for flag, value in login.items() if value)])


class Commands:
    """The next steps for the things in one cluster."""

    def __init__(self, scope: Scope, cluster: Cluster) -> None:
        self._scope = scope
        self._cluster = cluster

    def line(self, command: str, *arguments: str) -> str:
        scope, report = self._scope, self._cluster.report
        by_name = str(RayName(self._cluster.kind, report.name)), "-n", report.namespace
        where = ("--address", scope.address) if scope.address else by_name
        return command_line(scope, "lease-reaper", command, *where, *arguments)

    def for_holding(self, holding: Holding) -> Step | None:
        holder = holding.holder
        match holding.state:
            case GpuState.LEAKED:
                return Step("Check it for yourself. This changes nothing.", self.line("scan"))
            case GpuState.UNINSPECTED:
                return Step("Read the cluster now.", self.line("gpus"))
            case GpuState.BUSY:
                return None
        flag, ray_id = _RELEASE_FLAGS.get(holder.type), holder.id or ""
        if holding.state is not GpuState.IDLE:
            return Step("Measure its use now.", self.line("gpus", "--sample", "30"))
        if holder.managed_by or holder.deployment:
            return Step("Ray starts and ends it. Ask its owner to change what they run.")
        if holder.use.is_in_a_call or not (flag and _RAY_ID.fullmatch(ray_id)):
            return Step("It may be working without its GPUs. Ask its owner about it.")
        return Step(
            "Idle does not mean unwanted, so ask its owner first. This shows what would be lost, "
            "and asks before it ends anything.",
            self.line("release", flag, ray_id),
        )

    def for_waiting(self, waiting: Waiting) -> Step:
        which = [waiting.id] if _RAY_ID.fullmatch(waiting.id) else []
        return Step("Get the long answer, node by node.", self.line("why", *which))

    def for_finding(self, finding: StoredFinding) -> Step:
        if not finding.is_leak:
            command = "why" if finding.blocks else "gpus"
            return Step("See how things stand now. This changes nothing.", self.line(command))
        if finding.kind not in REMOTE_KINDS:
            return Step("Only its sidecar can see this leak. See who waits.", self.line("gpus"))
        leases, cure = self._cluster.leases, ""
        if finding.outcome == Outcome.WOULD_REAP:
            cure = " Add `--enforce` to reap it."
            if leases and leases.status.healthy_would_be_reaps:
                cure = " Do not reap it, because an earlier proof was wrong."
        return Step(f"Check it again. This changes nothing.{cure}", self.line("scan"))
