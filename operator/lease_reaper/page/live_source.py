"""Reads one Ray cluster directly for the page, with no operator.

It runs the operator's own scanner and accountant, and shapes their results like stored reports.
"""

import asyncio
from dataclasses import replace

from lease_reaper.account.holders import Allocation
from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.policy import Mode, Policy, StaticPolicy
from lease_reaper.model.tuning import Tuning
from lease_reaper.page import problems
from lease_reaper.page.snapshot import Cluster, History, Scope, Snapshot
from lease_reaper.reads.ports import Connect
from lease_reaper.reports.build import current_status
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.conditions import inspected_condition
from lease_reaper.reports.display import Report
from lease_reaper.reports.models import Condition, ReportStatus
from lease_reaper.runtime import clock
from lease_reaper.scanner.accountant import Accountant
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.views.documents import timestamp

# The accountant reads sooner if GPUs change hands.
_READ_SECONDS = 15
# A read that hangs is given up long before this, and its error then replaces the account.
_STALE_AFTER_SECONDS = 300
NO_HISTORY = History(problem=problems.NO_HISTORY_WITHOUT_AN_OPERATOR)


def live_cluster(allocation: Allocation, scope: Scope, read_at: float) -> Cluster:
    """A cluster whose account has been read from Ray, and in which nothing has proven leaks."""
    namespace, name = scope.namespace or "", scope.name.name if scope.name else str(scope.address)
    report = ClusterReport.of_live(allocation, namespace, name, read_at)
    report.status.stale_after = timestamp(read_at + _STALE_AFTER_SECONDS)
    report.status.observed_at = timestamp(allocation.reported_at or read_at)
    message = "This is a single read of the cluster. To prove leaks, run lease-reaper scan."
    status = ReportStatus(conditions=[Condition(type="Inspected", message=message)])
    cluster = Cluster.of(report, Report(namespace, name, status))
    return replace(cluster, kind=scope.name.kind) if scope.name else cluster


class LiveSource:
    """The page's source for a cluster that has no operator."""

    def __init__(self, connect: Connect, tuning: Tuning, scope: Scope) -> None:
        self._scope = scope
        # No variable, flag or annotation reaches this policy, so the scanner can never kill.
        audit = StaticPolicy(Policy(Mode.AUDIT))
        self._scanner = ClusterScanner(connect, remote_kinds(), audit, tuning)
        interval = min(_READ_SECONDS, tuning.scan_interval)
        self._accountant = Accountant(connect, tuning, interval, self._scanner.status)
        reading = ReadError(Cause.NOT_SCANNED, "The first read is still running.")
        self._allocation = Allocation("GPU", errors=[reading])
        self._cluster = live_cluster(self._allocation, scope, clock.wall_time())

    async def run(self) -> None:
        self._scanner.start()
        try:
            await self._accountant.run()
        finally:
            await self._scanner.stop()

    async def snapshot(self) -> Snapshot:
        latest, read_at = self._accountant.latest, self._accountant.read_at
        if latest and latest is not self._allocation:
            self._cluster = await asyncio.to_thread(live_cluster, latest, self._scope, read_at)
            self._allocation = latest
        status = self._scanner.status()
        findings = current_status(status, ())
        findings.conditions, findings.mode = [inspected_condition(status)], None
        leases = Report(self._cluster.report.namespace, self._cluster.report.name, findings)
        return Snapshot(self._scope, read_at or None, [replace(self._cluster, leases=leases)])

    async def history(self) -> History:
        return NO_HISTORY
