"""Keeps the part of a LeaseReport that adds up across leaders: its totals and past findings.

It is loaded from the stored report, and is written back whole together with the kills that are
still pending. So each kill is in exactly one of the two, whenever the operator dies.
"""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterable
from typing import TypeVar

from lease_reaper.kube.api import Body
from lease_reaper.model.findings import Outcome
from lease_reaper.model.resources import Resources
from lease_reaper.reporting.documents import Document, finding_document, timestamp, total
from lease_reaper.reports.build import entry, identity, is_leak, summed
from lease_reaper.reports.manual_reap import Posted
from lease_reaper.runtime import clock
from lease_reaper.scanner import events

MOST_PAST = 20
_MOST_COUNTED = 1000
_EARLIER = "and-earlier"
# In `seenBy`, for a manual reap.
_PERSON = "person"

T = TypeVar("T")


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
        # Which leaks were reaped lately, and by whom.
        self._reaped = deque(((identity(x), x.get("seenBy")) for x in self._reaps), _MOST_COUNTED)
        # What a second reaper of the same leak is about to report as reclaimed.
        self._claimed_twice: Resources = {}

    @property
    def is_empty(self) -> bool:
        return not (self._reaps or self._past or self._counts["failedReaps"] or self._unverified)

    def record(self, event: events.Event) -> None:
        match event:
            case events.FindingChanged(finding):
                self._count(finding_document(finding))
            case events.FindingCleared(finding):
                self.remember([entry(finding_document(finding))])
            case events.FindingUnwatched(finding, handed_over=False):
                self.remember([{**entry(finding_document(finding)), "unwatched": True}])
            case events.KillUnverified(still_pending=False):
                self.count_unverified(1)
            case events.Reclaimed(resources):
                self._add_reclaimed(total(resources))
            case events.GcsRestarted():
                self._counts["gcsRestarts"] += 1

    def record_sidecars(self, findings: Iterable[Document]) -> None:
        """A sidecar shows a reap for an hour, so each is counted the first time only."""
        results = (x for x in findings if x["outcome"] in (Outcome.REAPED, Outcome.FAILED))
        for finding in self._uncounted((_digest(x), str(x["changed"]), x) for x in results):
            self._count(finding, by="sidecar")
            if finding["outcome"] == Outcome.REAPED:
                self._add_reclaimed(_freed_by(finding))

    def record_manual_reaps(self, posted: Iterable[Posted]) -> list[Posted]:
        """Kubernetes keeps an Event for an hour. Returns those that were not counted before."""
        news = self._uncounted((_hash(each.event_uid), each.created, each) for each in posted)
        for result in (each.result for each in news):
            if finding := result.finding:
                reason = f"Manual reap by {result.user}. {finding['reason']}"
                self._count({**finding, "reason": reason}, by=_PERSON)
            self._add_reclaimed(result.reclaimed)
            self.count_unverified(result.unverified)
        return news

    def _uncounted(self, items: Iterable[tuple[str, str, T]]) -> list[T]:
        """Of items with their digests and times, those that are new. They now count as seen.

        The newest are remembered one by one, as `DIGEST TIME`. For the rest, one entry says up to
        what time all have been counted.
        """
        counted = {digest: time for digest, _, time in (x.partition(" ") for x in self._counted)}
        known, until, news = dict(counted), counted.pop(_EARLIER, ""), []
        for digest, time, item in items:
            if time[:20] > until:
                news += [] if digest in counted else [item]
                counted[digest] = time[:20]
        if not counted.items() <= known.items():
            newest_first = sorted(counted.items(), key=lambda item: item[1], reverse=True)
            kept, rest = newest_first[:_MOST_COUNTED], newest_first[_MOST_COUNTED:]
            if until := max([until, *(time for _, time in rest)]):
                kept.append((_EARLIER, until))
            self._counted = [f"{digest} {time}".strip() for digest, time in kept]
        return news

    def remember(self, ended: Iterable[Body]) -> None:
        """Leaks that ended without a reap. A week of audit should not forget them."""
        now = {"ended": timestamp(clock.wall_time())}
        leaks = (x for x in ended if is_leak(x) and (identity(x), _PERSON) not in self._reaped)
        self._past = [*(each | now for each in leaks), *self._past][:MOST_PAST]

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

    def _count(self, finding: Document, by: str = "operator") -> None:
        stored = entry(finding, by)
        if finding["outcome"] == Outcome.FAILED:
            self._counts["failedReaps"] += 1
        if finding["outcome"] != Outcome.REAPED:
            return
        first = next((who for key, who in self._reaped if key == identity(stored)), None)
        if first and _PERSON in (first, by):
            # Two reapers sent the remedy, and Ray's record of the death names neither.
            self._claimed_twice = summed(self._claimed_twice, _freed_by(finding))
            return
        self._counts["reaps"] += 1
        self._reaps = [stored, *self._reaps][:MOST_PAST]
        self._reaped.append((identity(stored), by))
        if by == _PERSON:
            # The operator may have seen the leak end before it heard who had ended it.
            self._past = [each for each in self._past if identity(each) != identity(stored)]

    def _add_reclaimed(self, resources: Resources) -> None:
        new = summed(resources, _negated(self._claimed_twice))
        self._claimed_twice = summed(self._claimed_twice, _negated(resources))
        self._reclaimed = summed(self._reclaimed, new)


def _negated(resources: Resources) -> Resources:
    return {name: -amount for name, amount in resources.items()}


def _freed_by(finding: Document) -> Resources:
    return summed(finding["resources"], _negated(finding["inherited"]))


def _digest(finding: Document) -> str:
    named = [finding[key] for key in ("node_id", "worker_id", "pid", "outcome", "changed")]
    if not finding["worker_id"]:
        named.append(finding.get("subject"))
    return _hash(named)


def _hash(named: object) -> str:
    return hashlib.blake2b(json.dumps(named).encode(), digest_size=6).hexdigest()
