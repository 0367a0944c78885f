"""Keeps what people are told of one finding: its outcome, its names, and how it has ended.

`tracker.py` extends the class here with the states and the grace period, which decide about a kill.
"""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.kinds.kind import Kind, Scope
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy
from lease_reaper.model.endings import Ending
from lease_reaper.model.facts import Node
from lease_reaper.model.jobs import Job
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.waiting import Waiting
from lease_reaper.scanner.finding import AmountsByKind, Finding


class ReportableFinding:
    """Collects the fields of a `Finding`, which describes them, and makes one at each change."""

    def __init__(
        self, kind: Kind, subject: str, evidence: Evidence, node: Node, now: float
    ) -> None:
        self.subject = subject
        # What the latest check found. A leak can change its kind, as when a worker falls silent.
        self.kind, self.evidence = kind, evidence
        # What people are told. Advice and tentative evidence are not reported at first sight.
        self.reported: Finding | None = None
        self.first_seen = now
        self.inherited: AmountsByKind = {}
        self.blocks: Sequence[Waiting] = ()
        self.failover: float | None = None
        self.cluster = ClusterNames()
        self.job: Job | None = None
        self.would_reap_since: float | None = None
        self.ending: Ending | None = None
        self._node = node

    @property
    def is_reported_as_a_leak(self) -> bool:
        return bool(self.reported and self.reported.outcome.is_leaking)

    def block(self, waiting: Sequence[Waiting]) -> None:
        self.blocks = waiting
        self.reported = self.reported and replace(self.reported, blocks=waiting)

    def name(self, cluster: ClusterNames, job: Job | None) -> None:
        self.cluster, self.job = cluster, job
        self.reported = self.reported and replace(self.reported, cluster=cluster, job=job)

    def _take_context_from(self, stored: Finding) -> None:
        self.blocks, self.failover = stored.blocks, stored.failover
        self.cluster, self.job = stored.cluster, stored.job
        self.would_reap_since, self.ending = stored.would_reap_since, stored.ending

    def _note_ending(self, verdict: Healthy | Gone) -> None:
        """The first ending stays, so a finding that has turned out to be healthy is never lost."""
        self.ending = self.ending or _ending_of(self.kind, self.evidence, verdict)

    def _report_spared(self, outcome: Outcome, hold: Hold | None, now: float) -> None:
        if outcome is Outcome.WOULD_REAP:
            self.would_reap_since = self.would_reap_since or now
        elif hold is Hold.WORKER_IN_USE and self.would_reap_since:
            # Work has reached the worker since, so the earlier kill would have been wrong.
            self.ending = Ending.HEALTHY
        self._report(outcome, hold, now)

    def _report_reaped(self, now: float) -> None:
        self.ending = self.ending if self.ending is Ending.HEALTHY else Ending.REAPED
        self._report(Outcome.REAPED, None, now, like=self.reported)

    def _report(
        self, outcome: Outcome, hold: Hold | None, now: float, like: Finding | None = None
    ) -> None:
        """Update what people are told. The kind and evidence are the latest, or those of `like`."""
        source = like or self
        kind, evidence, before = source.kind, source.evidence, self.reported
        history = self.first_seen, now, self.inherited, self.blocks, self.failover
        context = self.cluster, self.job, self.would_reap_since, self.ending
        new = Finding(kind, self.subject, evidence, self._node, outcome, hold, *history, *context)
        if not before or before.summary != new.summary:
            self.reported = new
        elif outcome is Outcome.SUSPECT or evidence.resources != before.evidence.resources:
            # This is no news, but whoever asks is told the grace and the amounts that apply now.
            self.reported = replace(before, evidence=evidence)


def _ending_of(kind: Kind, evidence: Evidence, verdict: Healthy | Gone) -> Ending:
    if isinstance(verdict, Healthy):
        # The kinds that judge a lease all say `Healthy` only if its worker is at work. Other kinds
        # say it for weaker reasons too, as when a process has closed its device.
        is_a_lease = kind.scope is Scope.NODE and evidence.worker_id and not kind.is_advice
        return Ending.HEALTHY if is_a_lease else Ending.WENT_AWAY
    if verdict.reaped_by:
        return Ending.REAPED
    return Ending.WORKER_GONE if verdict.has_exited else Ending.WENT_AWAY
