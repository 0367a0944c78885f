"""Reads a stored LeaseReport for `lease-reaper report`, and says how far it can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lease_reaper.model.names import RayName
from lease_reaper.model.resources import describe
from lease_reaper.model.text import duration, short
from lease_reaper.reporting.documents import Document, moment
from lease_reaper.reporting.sentences import consequences
from lease_reaper.runtime import clock

# The operator writes a report at least every five minutes, and scans every minute.
_TOO_OLD = 420
_PAST = {"recentReaps": "reaped", "pastFindings": "ended"}
_LISTS = {"findings": "current", **_PAST}


@dataclass(frozen=True)
class Report:
    """One stored LeaseReport, of this release or an earlier one."""

    namespace: str
    name: str
    status: Document
    # With `--since`: when its lists begin.
    start: float | None = None

    @classmethod
    def read(cls, body: Document) -> "Report":
        return cls(
            body["metadata"]["namespace"], body["metadata"]["name"], body.get("status") or {}
        )

    def is_of(self, name: RayName) -> bool:
        """A bare name may be that of the owner too: few people know what KubeRay has made of it."""
        owner: Document = self.status.get("owner", {})
        if name.kind == "RayCluster":
            return name.name in (self.name, owner.get("name"))
        return owner == {"kind": name.kind, "name": name.name}

    def since(self, start: float) -> "Report | None":
        """Without what had ended by then. None if the cluster itself had."""
        if "goneSince" in self.status and moment(self.status["goneSince"]) < start:
            return None

        def is_recent(finding: Document) -> bool:
            return moment(finding.get("ended") or finding["changed"]) >= start

        lists = {key: list(filter(is_recent, self.status.get(key, ()))) for key in _PAST}
        return replace(self, status=self.status | lists, start=start)

    @property
    def age(self) -> float | None:
        scanned = self.status.get("lastScanTime")
        return clock.wall_time() - moment(scanned) if scanned else None

    @property
    def is_stale(self) -> bool:
        """Nobody keeps it up to date, so what it calls current may be long over."""
        reasons = (each.get("reason") for each in self.status.get("conditions", ()))
        is_old = "NotScanned" in reasons or (self.age or 0) > _TOO_OLD
        return is_old and "goneSince" not in self.status

    @property
    def owner(self) -> str | None:
        owner = self.status.get("owner")
        return f"{owner['kind']}/{owner['name']}" if owner else None

    @property
    def gpu_hours_lost(self) -> float:
        return float(self.totals.get("leakedSeconds", {}).get("GPU", 0)) / 3600

    @property
    def blind_spot(self) -> str | None:
        """Why a report with no findings does not mean "no leaks", if it does not."""
        conditions = {each["type"]: each for each in self.status.get("conditions", ())}
        inspected = conditions.get("Inspected", {"message": "It has not been inspected yet."})
        said = [str(inspected["message"])] if inspected.get("status") != "True" else []
        if self.is_stale and self.age is not None:
            when = f"{duration(self.age)} ago, at {self.status['lastScanTime']}"
            said.append(f"Its last scan was {when}, so this is old. Is the operator running?")
        return " ".join(said) or None

    @property
    def totals(self) -> Document:
        return dict(self.status.get("totals", {}))

    def row(self) -> Sequence[object]:
        status = self.status
        return (
            *(self.namespace, self.name, self.owner),
            "gone" if "goneSince" in status else status.get("mode"),
            f"{status.get('nodesInspected', 0)}/{status.get('nodes', 0)}",
            *(status.get("leakedGPUs", 0), f"{self.gpu_hours_lost:.2f}"),
            *(status.get("reclaimedGPUs", 0), self.totals.get("reaps", 0)),
            None if self.age is None else f"{duration(self.age)} ago{' (stale)' * self.is_stale}",
        )


@dataclass(frozen=True)
class Item:
    """One finding of a report, present or past."""

    report: Report
    state: str
    finding: Document

    @property
    def outcome(self) -> str:
        held = self.finding.get("heldBecause")
        words = f"{self.finding['outcome']} ({held})" if held else str(self.finding["outcome"])
        since = {"ended": ", since ended", "unwatched": ", no longer watched"}
        return words + since.get(self.state, "")

    @property
    def consequences(self) -> str:
        """As of its last scan, or of when it ended."""
        finding = self.finding
        then = finding.get("ended") or finding.get("changed")
        if self.state == "current":
            then = self.report.status.get("lastScanTime") or then
        blocked = finding.get("blocks", ()), finding.get("blockedRequests", 0)
        now = moment(then) if then else clock.wall_time()
        return consequences(*blocked, finding.get("failover"), now, is_over=self.state != "current")

    @property
    def explanation(self) -> str:
        return f"{self.consequences}{self.finding['reason']}"

    def row(self) -> Sequence[object]:
        finding = self.finding
        where = finding.get("pod") or finding.get("nodeAddress")
        return (
            *(f"{self.report.namespace}/{self.report.name}", finding["kind"], self.outcome),
            describe(finding.get("resources", {})),
            f"{where} ({short(finding.get('nodeID', ''))})",
            *(finding.get("pid"), finding.get("firstSeen")),
        )


def items_of(reports: Sequence[Report]) -> list[Item]:
    return [
        Item(report, "unwatched" if finding.get("unwatched") else state, finding)
        for report in reports
        for key, state in _LISTS.items()
        for finding in report.status.get(key, ())
    ]
