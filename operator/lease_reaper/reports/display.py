"""Prepares stored LeaseReports for `lease-reaper report`, and says how far each can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lease_reaper.kube.api import Body
from lease_reaper.model.names import RayName
from lease_reaper.model.resources import describe
from lease_reaper.model.text import duration, short
from lease_reaper.reports.models import ReportStatus, StoredFinding, upgrade
from lease_reaper.runtime import clock
from lease_reaper.views.documents import moment
from lease_reaper.views.sentences import consequences

# The operator scans every minute, and writes a report at least every five minutes.
_STALE_AFTER_SECONDS = 420


@dataclass(frozen=True)
class Report:
    """One cluster's report, as the command shows it."""

    namespace: str
    name: str
    status: ReportStatus
    # The time given with `--since`. Past findings from before it have been left out.
    start: float | None = None

    @classmethod
    def read(cls, body: Body) -> "Report":
        report = upgrade(body)
        return cls(*report.place, report.status)

    def is_of(self, name: RayName) -> bool:
        """Whether the report is about the named RayCluster, or about a cluster of the named owner.

        A cluster's name also matches its owner, since few people know the names KubeRay generates.
        """
        owner = self.status.owner
        if name.kind == "RayCluster":
            return name.name in (self.name, owner and owner.name)
        return owner is not None and (owner.kind, owner.name) == (name.kind, name.name)

    def since(self, start: float) -> "Report | None":
        """Leave out the findings that ended before `start`. Return None if the cluster did."""
        status = self.status
        if status.gone_since and moment(status.gone_since) < start:
            return None

        def recent(findings: Sequence[StoredFinding]) -> list[StoredFinding]:
            ends = ((each, each.ended or each.changed) for each in findings)
            return [each for each, end in ends if end is None or moment(end) >= start]

        status = status.model_copy()
        status.recent_reaps = recent(status.recent_reaps)
        status.past_findings = recent(status.past_findings)
        return replace(self, status=status, start=start)

    @property
    def age(self) -> float | None:
        """Seconds since the last scan."""
        scanned = self.status.last_scan_time
        return clock.wall_time() - moment(scanned) if scanned else None

    @property
    def is_stale(self) -> bool:
        """Whether no operator updates the report, so that its current findings may be long over."""
        is_stopped = any(each.reason == "NotScanned" for each in self.status.conditions)
        is_old = is_stopped or (self.age or 0) > _STALE_AFTER_SECONDS
        return is_old and not self.status.gone_since

    @property
    def owner(self) -> str | None:
        owner = self.status.owner
        return f"{owner.kind}/{owner.name}" if owner else None

    @property
    def gpu_hours_lost(self) -> float:
        return self.status.totals.leaked_seconds.get("GPU", 0) / 3600

    @property
    def blind_spot(self) -> str | None:
        """Why the report may be missing leaks, or None if it is complete and up to date."""
        inspected = self.status.condition("Inspected")
        reasons = []
        if inspected is None or inspected.status != "True":
            reasons.append((inspected and inspected.message) or "It has not been inspected yet.")
        if self.is_stale and self.age is not None:
            when = f"{duration(self.age)} ago, at {self.status.last_scan_time}"
            reasons.append(
                f"The last scan was {when}, so this report is out of date. Is the operator running?"
            )
        return " ".join(reasons) or None

    def row(self) -> Sequence[object]:
        """The cells of the report's row in the table of clusters."""
        status = self.status
        return (
            *(self.namespace, self.name, self.owner, status.mode),
            f"{status.nodes_inspected}/{status.nodes}",
            *(status.leaked_gpus, f"{self.gpu_hours_lost:.2f}"),
            *(status.reclaimed_gpus, status.totals.reaps),
            None if self.age is None else f"{duration(self.age)} ago{' (stale)' * self.is_stale}",
        )


@dataclass(frozen=True)
class Item:
    """One finding of a report, as the command shows it."""

    report: Report
    # "current", "reaped", "ended" or "unwatched".
    state: str
    finding: StoredFinding

    @property
    def outcome(self) -> str:
        outcome, held = self.finding.outcome, self.finding.held_because
        suffixes = {"ended": ", since ended", "unwatched": ", no longer watched"}
        return (f"{outcome} ({held})" if held else outcome) + suffixes.get(self.state, "")

    @property
    def explanation(self) -> str:
        """The work that the finding blocks, followed by its evidence.

        Waiting times are as of the last scan or, for a past finding, as of its end.
        """
        finding, is_over = self.finding, self.state != "current"
        then = finding.ended or finding.changed
        if not is_over:
            then = self.report.status.last_scan_time or then
        now = moment(then) if then else clock.wall_time()
        blocks = [{"type": x.type, **x.to_json()} for x in finding.blocks or ()]
        count = finding.blocked_requests or 0
        return consequences(blocks, count, finding.failover, now, is_over=is_over) + finding.reason

    def row(self) -> Sequence[object]:
        """The cells of the finding's row in the table of findings."""
        finding = self.finding
        return (
            *(f"{self.report.namespace}/{self.report.name}", finding.kind, self.outcome),
            describe(finding.resources),
            f"{finding.pod or finding.node_address} ({short(finding.node_id or '')})",
            *(finding.pid, finding.first_seen),
        )


def items_of(reports: Sequence[Report]) -> list[Item]:
    """List each report's current findings, then its reaps, then its leaks that ended otherwise."""
    return [
        Item(report, "unwatched" if finding.unwatched else state, finding)
        for report in reports
        for state, findings in (
            ("current", report.status.findings),
            ("reaped", report.status.recent_reaps),
            ("ended", report.status.past_findings),
        )
        for finding in findings
    ]
