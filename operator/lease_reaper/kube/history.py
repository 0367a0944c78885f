"""Keeps the part of a LeaseReport that adds up across leaders: its totals and past findings.

It is loaded from the stored report, and is written back whole together with the kills that are
still pending. So each kill is in exactly one of the two, whenever the operator dies.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable

from lease_reaper.kube.api import Body
from lease_reaper.kube.report import entry, is_leak, summed
from lease_reaper.model.findings import Outcome
from lease_reaper.model.resources import Resources
from lease_reaper.reporting.documents import Document, finding_document, timestamp, total
from lease_reaper.runtime import clock
from lease_reaper.scanner import events

MOST_PAST = 20
_MOST_COUNTED = 1000
_EARLIER = "and-earlier"


class History:
    """Made from a report's status, or from nothing."""

    def __init__(self, stored: Body) -> None:
        totals = stored.get("totals", {})
        names = ("reaps", "failedReaps", "gcsRestarts")
        self._counts = Counter({name: totals.get(name, 0) for name in names})
        self._unverified: int = totals.get("unverifiedReaps", 0)
        self._reclaimed: dict[str, float] = totals.get("reclaimed", {})
        self._leaked_seconds: dict[str, float] = totals.get("leakedSeconds", {})
        self._reaps: list[Body] = stored.get("recentReaps", [])
        self._past: list[Body] = stored.get("pastFindings", [])
        self._counted: list[str] = stored.get("countedSidecarReaps", [])

    @property
    def is_empty(self) -> bool:
        return not (self._reaps or self._past or self._counts["failedReaps"] or self._unverified)

    def record(self, event: events.Event) -> None:
        match event:
            case events.FindingChanged(finding):
                self._count(entry(finding_document(finding)))
            case events.FindingCleared(finding):
                self.remember([entry(finding_document(finding))])
            case events.FindingUnwatched(finding, handed_over=False):
                self.remember([{**entry(finding_document(finding)), "unwatched": True}])
            case events.KillUnverified(still_pending=False):
                self.count_unverified(1)
            case events.Reclaimed(resources):
                self._reclaimed = summed(self._reclaimed, total(resources))
            case events.GcsRestarted():
                self._counts["gcsRestarts"] += 1

    def record_sidecars(self, findings: Iterable[Document]) -> None:
        """A sidecar shows a reap for an hour, so each is counted the first time only.

        The newest are remembered one by one, as `DIGEST TIME`. For the rest, one entry says up to
        what time all have been counted.
        """
        counted = {digest: time for digest, _, time in (x.partition(" ") for x in self._counted)}
        known, until = dict(counted), counted.pop(_EARLIER, "")
        for finding in findings:
            digest, time = _digest(finding), str(finding["changed"])[:20]
            if finding["outcome"] not in (Outcome.REAPED, Outcome.FAILED) or time <= until:
                continue
            if digest not in counted:
                self._count(entry(finding, by="sidecar"))
                if finding["outcome"] == Outcome.REAPED:
                    inherited = {name: -amount for name, amount in finding["inherited"].items()}
                    self._reclaimed = summed(self._reclaimed, finding["resources"], inherited)
            counted[digest] = time
        if counted.items() <= known.items():
            return
        newest_first = sorted(counted.items(), key=lambda item: item[1], reverse=True)
        kept, rest = newest_first[:_MOST_COUNTED], newest_first[_MOST_COUNTED:]
        if until := max([until, *(time for _, time in rest)]):
            kept.append((_EARLIER, until))
        self._counted = [f"{digest} {time}".strip() for digest, time in kept]

    def remember(self, ended: Iterable[Body]) -> None:
        """Leaks that ended without a reap. A week of audit should not forget them."""
        now = {"ended": timestamp(clock.wall_time())}
        self._past = [*(each | now for each in ended if is_leak(each)), *self._past][:MOST_PAST]

    def count_unverified(self, kills: int) -> None:
        self._unverified += kills

    def fields(self, leaked_seconds: Resources) -> Body:
        lost = {name: round(x) for name, x in summed(self._leaked_seconds, leaked_seconds).items()}
        totals = {**self._counts, "reclaimed": self._reclaimed, "leakedSeconds": lost}
        return {
            "reclaimedGPUs": self._reclaimed.get("GPU", 0),
            "totals": totals | ({"unverifiedReaps": self._unverified} if self._unverified else {}),
            "recentReaps": self._reaps,
            "pastFindings": self._past,
            "countedSidecarReaps": self._counted,
        }

    def _count(self, finding: Body) -> None:
        if finding["outcome"] == Outcome.REAPED:
            self._counts["reaps"] += 1
            self._reaps = [finding, *self._reaps][:MOST_PAST]
        elif finding["outcome"] == Outcome.FAILED:
            self._counts["failedReaps"] += 1


def _digest(finding: Document) -> str:
    named = [finding[key] for key in ("node_id", "worker_id", "pid", "outcome", "changed")]
    if not finding["worker_id"]:
        named.append(finding.get("subject"))
    return hashlib.blake2b(json.dumps(named).encode(), digest_size=6).hexdigest()
