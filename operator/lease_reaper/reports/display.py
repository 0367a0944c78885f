"""Prepares stored LeaseReports for `lease-reaper report`, and says how far each can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lease_reaper.kube.api import Body, Login
from lease_reaper.model.endings import Ending
from lease_reaper.model.names import ClusterNames, RayName, arguments_for
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.resources import describe
from lease_reaper.model.text import duration, short
from lease_reaper.reports.models import ReportStatus, StoredFinding, upgrade
from lease_reaper.runtime import clock
from lease_reaper.views.documents import Document, moment
from lease_reaper.views.next_steps import next_step
from lease_reaper.views.sentences import blocked_work, not_killed, origin
from lease_reaper.views.table import outcome_cell

# The operator scans every minute, and writes a report at least every five minutes.
_STALE_AFTER_SECONDS = 420
# A later release may store an ending that this one does not know.
_PHRASES: dict[str, str] = {ending: ending.phrase for ending in Ending}


@dataclass(frozen=True)
class Report:
    """One cluster's report, as the command shows it."""

    namespace: str
    name: str
    status: ReportStatus
    # The time given with `--since`. Past findings from before it have been left out.
    start: float | None = None
    # The commands that are printed must reach the Kubernetes cluster that the report came from.
    login: Login = field(default_factory=Login)

    @classmethod
    def read(cls, body: Body, login: Login | None = None) -> "Report":
        report = upgrade(body)
        return cls(*report.place, report.status, login=login or Login())

    def is_of(self, name: RayName) -> bool:
        """Whether the report is about the named RayCluster, or about a cluster of the named owner.

        A cluster's name also matches its owner, since few people know the names KubeRay generates.
        """
        owner = self.status.owner
        if name.kind == "RayCluster":
            return name.name in (self.name, owner and owner.name)
        return owner is not None and (owner.kind, owner.name) == (name.kind, name.name)

    def since(self, start: float) -> "Report | None":
        """Leave out the findings that ended before `start`. Return None if the cluster did.

        A would-be reap that turned out to be healthy is never left out.
        """
        status = self.status
        is_long_gone = status.gone_since and moment(status.gone_since) < start
        if is_long_gone and not status.healthy_would_be_reaps:
            return None

        def is_kept(finding: StoredFinding) -> bool:
            end = finding.ended or finding.changed
            return end is None or moment(end) >= start or finding.was_wrongly_proven

        status = status.model_copy()
        status.recent_reaps = list(filter(is_kept, status.recent_reaps))
        status.past_findings = list(filter(is_kept, status.past_findings))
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
    def arguments(self) -> str:
        """The arguments that choose this cluster on a command line."""
        name = RayName("RayCluster", self.name)
        return arguments_for(self.namespace, name, self.login.context, self.login.kubeconfig)

    @property
    def days_watched(self) -> float | None:
        """The time in which the operator inspected every node. None if it has counted none."""
        seconds = self.status.totals.watched_seconds
        return None if seconds is None else seconds / 86400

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

    def audit_row(self) -> Sequence[object]:
        """The cells of the report's row in the table of what the audit has seen."""
        days, counts = self.days_watched, self.status.would_be_reaps
        watched = None if days is None else f"{days:.1f}"
        if days is not None and days < 1:
            watched = f"{watched} ({duration(days * 86400)})"
        endings = [f"{counts[x]} {x.phrase}" for x in Ending if counts[x]]
        endings += [f"{count} {x}" for x, count in counts.items() if x not in _PHRASES]
        warning = "HEALTHY WORK: " if self.status.healthy_would_be_reaps else ""
        return (
            *(f"{self.namespace}/{self.name}", watched, self.status.totals.gcs_restarts),
            *(counts.total(), warning + "; ".join(endings) or None),
        )


@dataclass(frozen=True)
class Item:
    """One finding of a report, as the command shows it."""

    report: Report
    # "current", "reaped", "ended" or "unwatched".
    state: str
    finding: StoredFinding
    # Whether a would-be reap in any of the printed reports has turned out to be healthy.
    a_proof_was_wrong: bool

    @property
    def ending(self) -> str:
        """How the finding ended, as a value of `Ending`. Empty for a current one, as a rule."""
        finding = self.finding
        if finding.ending or self.state == "current":
            return finding.ending or ""
        if self.state == "reaped":
            return Ending.REAPED_BY_A_PERSON if finding.seen_by == "person" else Ending.REAPED
        return Ending.UNWATCHED if finding.unwatched else Ending.UNKNOWN

    @property
    def outcome(self) -> str:
        finding, ending = self.finding, _PHRASES.get(self.ending, self.ending)
        if finding.was_wrongly_proven:
            return "HEALTHY, was would-reap"
        if self.state == "reaped":
            return ending
        outcome = outcome_cell(finding.outcome, finding.held_because)
        if ending and finding.is_a_would_be_reap:
            # A leak often has another outcome for the last moments of its life.
            outcome = Outcome.WOULD_REAP
        return f"{outcome}: {ending}" if ending else outcome

    @property
    def explanation(self) -> str:
        """The work that the finding blocks, whose it is, its evidence, and what to do next."""
        finding, fields = self.finding, self.finding.model_dump()
        fields["team"] = finding.team or self.report.status.team
        said = [self._blocked_work(fields["blocks"] or []) + origin(fields) + finding.reason]
        if finding.was_wrongly_proven:
            said.insert(0, "Real work started on this worker after the audit had proven a leak.")
        if self.state == "current":
            said += [not_killed(hold) for hold in Hold if hold == finding.held_because]
            cluster = ClusterNames(None, self.report.arguments, self.a_proof_was_wrong)
            said.append(next_step(finding.kind, finding.outcome, cluster) or "")
        return " ".join(filter(None, said))

    def _blocked_work(self, blocks: Sequence[Document]) -> str:
        """Count a wait until now. Stop at a past finding's end, or a stale report's last scan."""
        finding, report, is_over = self.finding, self.report, self.state != "current"
        then = (finding.ended or finding.changed) if is_over else None
        if report.is_stale and not is_over:
            then = report.status.last_scan_time
            blocks = [each | {"since_is_first_seen": True} for each in blocks]
        now = moment(then) if then else clock.wall_time()
        return blocked_work(blocks, finding.blocked_requests or 0, now, is_over=is_over)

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
    """List each report's current findings, then its reaps, then its leaks that ended otherwise.

    The would-be reaps that turned out to be healthy come before all of those.
    """
    was_wrong = any(each.status.healthy_would_be_reaps for each in reports)
    items = [
        Item(report, "unwatched" if finding.unwatched else state, finding, was_wrong)
        for report in reports
        for state, findings in (
            ("current", report.status.findings),
            ("reaped", report.status.recent_reaps),
            ("ended", report.status.past_findings),
        )
        for finding in findings
    ]
    return sorted(items, key=lambda each: not each.finding.was_wrongly_proven)
