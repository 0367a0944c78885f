"""Keeps the part of a LeaseReport that accumulates across leaders: totals and past findings.

The history is loaded from the stored report. It is written back whole, in the same request as the
list of pending kills. So whenever the operator dies, each kill is either counted or still pending,
and never both.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterable
from typing import TypeVar

from lease_reaper.model.endings import Ending
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import Resources
from lease_reaper.reports.build import stored_finding, summed
from lease_reaper.reports.ending_counts import EndingCounts
from lease_reaper.reports.manual_reap import Posted
from lease_reaper.reports.models import ReportStatus, StoredFinding, Totals
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.views.documents import Document, finding_document, timestamp, total

# The length of `recentReaps`, and that of `pastFindings`.
_MAX_PAST_FINDINGS = 20
# How many reaps are remembered one by one, so that none is counted twice.
_MAX_REMEMBERED_REAPS = 1000
# In `countedSidecarReaps`, this takes the place of a digest and covers all the older reaps.
_EARLIER = "and-earlier"
# The value of `seenBy` for a manual reap.
_PERSON = "person"
# The controller says every few seconds whether it inspects the cluster. Nothing is known of a
# longer gap than this, so that does not count as watched.
_LONGEST_GAP_SECONDS = 60

T = TypeVar("T")


class History:
    """One cluster's totals, recent reaps and past findings, continued from a stored report."""

    def __init__(self, stored: ReportStatus) -> None:
        self._totals = stored.totals.model_copy()
        self._reaps = stored.recent_reaps
        self._past = stored.past_findings
        self._counted = stored.counted_sidecar_reaps
        # The key of each leak that was reaped recently, and who reaped it.
        self._reaped = deque(((x.key, x.seen_by) for x in self._reaps), _MAX_REMEMBERED_REAPS)
        # The resources that the second reaper of one leak is about to report as reclaimed.
        self._claimed_twice: Resources = {}
        self._endings = EndingCounts(self._totals.would_be_reaps or {}, self._past + self._reaps)
        self._watched_seconds: float = self._totals.watched_seconds or 0
        self._last_watched: float | None = None

    @property
    def is_empty(self) -> bool:
        totals = self._totals
        return not (self._reaps or self._past or totals.failed_reaps or totals.unverified_reaps)

    @property
    def a_proof_was_wrong(self) -> bool:
        """Whether a would-be reap has turned out to be healthy work."""
        return Ending.HEALTHY in self._endings.counts

    def record(self, event: events.Event) -> None:
        """Count an event of the operator's own scanner."""
        match event:
            case events.FindingChanged(finding):
                self._count(finding_document(finding))
            case events.FindingCleared(finding):
                self.remember([stored_finding(finding_document(finding))])
            case events.FindingUnwatched(finding, handed_over=False):
                stored = stored_finding(finding_document(finding))
                stored.unwatched = True
                self.remember([stored])
            case events.KillUnverified(still_pending=False):
                self.count_unverified(1)
            case events.Reclaimed(resources):
                self._add_reclaimed(total(resources))
            case events.GcsRestarted():
                self._totals.gcs_restarts += 1

    def record_watching(self, *, is_inspected: bool) -> None:
        """Count the time since the last call, if every node was inspected both then and now."""
        before, now = self._last_watched, clock.now()
        if is_inspected and before is not None and now - before <= _LONGEST_GAP_SECONDS:
            self._watched_seconds += now - before
        self._last_watched = now if is_inspected else None

    def record_sidecar_endings(self, findings: Iterable[Document]) -> None:
        """Record the would-be reaps that have ended at a sidecar, each only once."""
        new = self._take_new((_digest(x), str(x["changed"]), x) for x in findings)
        self.remember(stored_finding(each, "sidecar") for each in new)

    def record_sidecars(self, findings: Iterable[Document]) -> None:
        """Count the sidecars' reaps. A sidecar lists a reap for an hour, but it counts once."""
        results = (x for x in findings if x["outcome"] in (Outcome.REAPED, Outcome.FAILED))
        for finding in self._take_new((_digest(x), str(x["changed"]), x) for x in results):
            self._count(finding, by="sidecar")
            if finding["outcome"] == Outcome.REAPED:
                self._add_reclaimed(_freed_by(finding))

    def record_manual_reaps(self, posted: Iterable[Posted]) -> list[Posted]:
        """Count the results of manual reaps, and return those that were not counted before.

        Kubernetes keeps an Event for an hour, so the same results are passed in many times.
        """
        new = self._take_new((_hash(each.event_uid), each.created, each) for each in posted)
        for result in (each.result for each in new):
            if finding := result.finding:
                reason = f"Manual reap by {result.user}. {finding['reason']}"
                self._count({**finding, "reason": reason}, by=_PERSON)
            self._add_reclaimed(result.reclaimed)
            self.count_unverified(result.unverified)
        return new

    def _take_new(self, items: Iterable[tuple[str, str, T]]) -> list[T]:
        """Return the items that have not been counted yet, and mark them as counted.

        Each item comes with its digest and its time. The newest items are remembered one by one,
        as `DIGEST TIME`. For the rest, one entry gives the time up to which all have been counted.
        """
        counted = {digest: time for digest, _, time in (x.partition(" ") for x in self._counted)}
        known, until, new = dict(counted), counted.pop(_EARLIER, ""), []
        for digest, time, item in items:
            if time[:20] > until:
                new += [] if digest in counted else [item]
                counted[digest] = time[:20]
        if not counted.items() <= known.items():
            newest_first = sorted(counted.items(), key=lambda item: item[1], reverse=True)
            kept, rest = newest_first[:_MAX_REMEMBERED_REAPS], newest_first[_MAX_REMEMBERED_REAPS:]
            if until := max([until, *(time for _, time in rest)]):
                kept.append((_EARLIER, until))
            self._counted = [f"{digest} {time}".strip() for digest, time in kept]
        return new

    def remember(self, ended: Iterable[StoredFinding], ending: Ending = Ending.UNKNOWN) -> None:
        """Record leaks that ended without a reap, so that a week of audit does not forget them.

        `ending` applies to those that have no ending of their own.
        """
        now, past = timestamp(clock.wall_time()), []
        for leak in (each.model_copy(update={"ended": now}) for each in ended if each.is_leak):
            leak.ending = leak.ending or ending.value
            if (leak.key, _PERSON) in self._reaped and not leak.was_wrongly_proven:
                leak.ending = Ending.REAPED_BY_A_PERSON.value
                self._join_to_its_reap(leak)
            else:
                past.append(leak)
            self._endings.add(leak)
        self._past = _latest([*past, *self._past])

    def _join_to_its_reap(self, leak: StoredFinding) -> None:
        """A person's command cannot know that the leak was a would-be reap, so add that."""
        for reap in self._reaps:
            if reap.key == leak.key:
                reap.would_reap_since = leak.would_reap_since

    def count_unverified(self, kills: int) -> None:
        """Count kills whose result nobody saw."""
        if kills:
            self._totals.unverified_reaps = (self._totals.unverified_reaps or 0) + kills

    def write_to(self, report: ReportStatus, leaked_seconds: Resources) -> None:
        """Set a report's history. `leaked_seconds` is what the running scanner has measured."""
        totals = self._totals
        lost = summed(totals.leaked_seconds, leaked_seconds)
        back = self._endings.take_back(report.findings)
        self._past = [each for each in self._past if each.key not in back]
        report.totals = Totals(
            reaps=totals.reaps,
            failed_reaps=totals.failed_reaps,
            unverified_reaps=totals.unverified_reaps or None,
            gcs_restarts=totals.gcs_restarts,
            reclaimed=totals.reclaimed,
            leaked_seconds={name: round(seconds) for name, seconds in lost.items()},
            watched_seconds=int(self._watched_seconds) or None,
            would_be_reaps=self._endings.counts or None,
        )
        report.reclaimed_gpus = totals.reclaimed.get("GPU", 0)
        report.recent_reaps = self._reaps
        report.past_findings = self._past
        report.counted_sidecar_reaps = self._counted

    def _count(self, finding: Document, by: str = "operator") -> None:
        """Count a finding if its outcome is `reaped` or `failed`."""
        if finding["outcome"] == Outcome.FAILED:
            self._totals.failed_reaps += 1
        if finding["outcome"] != Outcome.REAPED:
            return
        stored = stored_finding(finding, by)
        if not stored.was_wrongly_proven:
            stored.ending = (Ending.REAPED_BY_A_PERSON if by == _PERSON else Ending.REAPED).value
        first = next((who for key, who in self._reaped if key == stored.key), None)
        if first and _PERSON in (first, by):
            # A person and another reaper both sent the remedy, and Ray's record of the death names
            # neither. Both report success, but the reap and its resources must count once.
            self._claimed_twice = summed(self._claimed_twice, _freed_by(finding))
            return
        self._totals.reaps += 1
        self._endings.add(stored)
        self._reaps = _latest([stored, *self._reaps])
        self._reaped.append((stored.key, by))
        if by == _PERSON:
            # The operator may have seen the leak end before it learned who had ended it.
            for leak in [x for x in self._past if x.key == stored.key and not x.was_wrongly_proven]:
                self._past = [each for each in self._past if each is not leak]
                self._join_to_its_reap(leak)

    def _add_reclaimed(self, resources: Resources) -> None:
        new = summed(resources, _negated(self._claimed_twice))
        self._claimed_twice = summed(self._claimed_twice, _negated(resources))
        self._totals.reclaimed = summed(self._totals.reclaimed, new)


def _latest(newest_first: list[StoredFinding]) -> list[StoredFinding]:
    """The findings that a report has room for. Those that were wrongly proven are dropped last."""
    return sorted(newest_first, key=lambda each: not each.was_wrongly_proven)[:_MAX_PAST_FINDINGS]


def _negated(resources: Resources) -> Resources:
    return {name: -amount for name, amount in resources.items()}


def _freed_by(finding: Document) -> Resources:
    """The resources that a reap freed, less those that came from an earlier reaped leak."""
    return summed(finding["resources"], _negated(finding["inherited"]))


def _digest(finding: Document) -> str:
    """Identify a sidecar's reap. Reports store the digest, so its inputs must never change."""
    values = [finding[key] for key in ("node_id", "worker_id", "pid", "outcome", "changed")]
    if not finding["worker_id"]:
        values.append(finding["subject"])
    return _hash(values)


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()
