"""Keeps the open findings of one node, tells the listeners of each change, and counts the results.

Nothing here decides anything. It only follows what the kinds and the reaper have done to a finding.
"""

from dataclasses import replace

from lease_reaper.account.snapshot import KnownLeak
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Node
from lease_reaper.model.resources import beyond
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.ended_findings import EndedFindings
from lease_reaper.scanner.finding import Finding
from lease_reaper.scanner.freed import FreedResources
from lease_reaper.scanner.status import Tally
from lease_reaper.scanner.tracker import State, TrackedFinding

# A node reports its time in whole seconds, so a dump's time can be this far off.
_DUMP_TIME_ERROR_SECONDS = 1


class OpenFindings:
    """The findings of one node, by subject. Code that changes a finding calls `publish` after."""

    def __init__(self, tally: Tally) -> None:
        self.open: dict[str, TrackedFinding] = {}
        self.freed = FreedResources()
        self.ended = EndedFindings()
        # The raylet can confirm a reap while its dump still lists the lease. Each such subject is
        # kept here, with the time of its kill, until a later dump has been checked.
        self.just_reaped: dict[str, float] = {}
        self._tally = tally
        # By subject: what the listeners were last told, and how far the lost time has been counted.
        self._published: dict[str, Finding] = {}
        self._counted_until: dict[str, float] = {}

    def of(self, *, advice: bool) -> list[TrackedFinding]:
        return [each for each in self.open.values() if each.kind.is_advice == advice]

    def known_leaks(self) -> dict[str, KnownLeak]:
        return {
            finding.subject: KnownLeak(
                finding.kind.name,
                finding.evidence.resources,
                is_a_task=finding.kind.leaks_a_tasks_lease,
                is_unlisted=finding.evidence.unlisted,
                is_reported=finding.reported is not None,
            )
            for finding in self.of(advice=False)
        }

    @property
    def killed_subjects(self) -> list[str]:
        """The subjects of the kills that are unverified, or are too new to show in the dump."""
        unverified = (key for key, each in self.open.items() if each.state is State.KILLED)
        return [*unverified, *self.just_reaped]

    @property
    def await_another_dump(self) -> bool:
        """Whether a finding that has closed may still be followed by another one."""
        follows_a_reap = bool(self.just_reaped or self.freed.in_doubt)
        return follows_a_reap or self.ended.may_come_back_overdue

    @property
    def need_every_dump(self) -> bool:
        """Whether the node should be checked at each dump. Advice that was given does not count."""
        return self.await_another_dump or any(
            each.state is State.SUSPECT or not each.kind.is_advice for each in self.open.values()
        )

    @property
    def has_an_unlisted_leak(self) -> bool:
        return self.ended.has_an_unlisted_leak or any(
            each.evidence.unlisted for each in self.open.values()
        )

    @property
    def may_hide_an_overdue_leak(self) -> bool:
        """A suspect that has been killed counts too, until the result of the kill shows."""
        return self.ended.may_come_back_overdue or any(
            each.may_be_overdue and not each.is_reported_as_a_leak for each in self.of(advice=False)
        )

    def add(self, kind: Kind, subject: str, evidence: Evidence, node: Node) -> TrackedFinding:
        finding = TrackedFinding(kind, subject, evidence, node, clock.now())
        if not kind.is_advice:
            finding.inherited = self.freed.inherit(evidence.resources)
            self.ended.pass_age_on_to(finding)
            finding.follows_a_reap = bool(self.just_reaped or finding.inherited)
        self.open[subject], self._counted_until[subject] = finding, clock.now()
        return finding

    def restore(self, stored: Finding, killed_by: str | None) -> None:
        """Take over a finding that an earlier leader has announced, and counted until now."""
        finding = TrackedFinding.restored(stored, killed_by, clock.now())
        assert finding.reported
        self.open[stored.subject], self._published[stored.subject] = finding, finding.reported
        self._counted_until[stored.subject] = clock.now()

    def restart_graces(self) -> None:
        for finding in list(self.open.values()):
            finding.restart_grace(clock.now())
            self.publish(finding)

    def hand_over(self, finding: TrackedFinding) -> None:
        """Leave a finding to another reaper: a sidecar to the operator, or the other way round."""
        finding.abandon(still_there=True)
        self.publish(finding, handed_over=True)

    def close(self, *, node_remains: bool) -> None:
        for finding in list(self.open.values()):
            finding.abandon(still_there=node_remains)
            self.publish(finding)
        self.count_all_freed()

    def count_reclaimed(self, dump: Dump, *, has_failed_reads: bool) -> None:
        """After a check, count what reaps have freed, unless a new stale lease may have taken it.

        A raylet grants freed resources at once, so the next lease is either listed or starting.
        """
        self.just_reaped = {
            subject: killed_at
            for subject, killed_at in self.just_reaped.items()
            if dump.written < killed_at + _DUMP_TIME_ERROR_SECONDS
        }
        in_doubt = has_failed_reads or bool(dump.starting or self.just_reaped)
        if reclaimed := self.freed.reclaim(clock.now(), suspects_may_follow=in_doubt):
            self._tally.emit(events.Reclaimed(reclaimed))

    def count_all_freed(self) -> None:
        """Count all that reaps have freed, because there will be no further check."""
        if reclaimed := self.freed.reclaim(clock.now(), suspects_may_follow=False):
            self._tally.emit(events.Reclaimed(reclaimed))

    def publish(self, finding: TrackedFinding, *, handed_over: bool = False) -> None:
        subject, reported = finding.subject, finding.reported
        if self.open.get(subject) is not finding:
            return
        if finding.is_leaking and finding.is_open:
            self._count_lost_time(finding)
        before = self._published.get(subject)
        if not finding.is_open:
            self._forget(finding)
        elif reported:
            self._published[subject] = reported
        if not reported:
            return
        if finding.is_open and before and _has_shrunk(before.evidence, reported.evidence):
            # The part that has left an unexplained amount may come back as a finding of its own.
            self.ended.add(finding, (x for x in self.of(advice=False) if x is not finding))
        if not before or before.summary != reported.summary:
            self._tally.emit(events.FindingChanged(reported, before.outcome if before else None))
        ended = replace(reported, ending=finding.ending)
        match finding.state:
            case State.CLEARED:
                self._tally.emit(events.FindingCleared(ended))
            case State.UNWATCHED:
                self._tally.emit(events.FindingUnwatched(ended, handed_over))
            case State.UNVERIFIED:
                self._tally.emit(events.KillUnverified(reported))

    def _forget(self, finding: TrackedFinding) -> None:
        subject = finding.subject
        del self.open[subject], self._counted_until[subject]
        self._published.pop(subject, None)
        if finding.state is State.REAPED and finding.reported:
            self.freed.add(finding.reported.amounts, clock.now())
            self._tally.time_to_reclaim.observe(finding.killed_at - finding.first_seen)
            self.just_reaped[subject] = finding.killed_at
        elif finding.state is State.CLEARED:
            # It was no leak after all, so the resources that it inherited are in real use again.
            self.freed.add(finding.inherited, clock.now())
            if not finding.kind.is_advice:
                self.ended.add(finding, self.of(advice=False))

    def _count_lost_time(self, finding: TrackedFinding) -> None:
        """A leak's resources count as lost from when it was first seen until its kill."""
        until = finding.killed_at if finding.state is State.KILLED else clock.now()
        seconds = max(0, until - self._counted_until[finding.subject])
        for name, amount in finding.evidence.resources.items():
            self._tally.leaked_seconds[finding.kind.name, name] += amount * seconds
        self._counted_until[finding.subject] += seconds


def _has_shrunk(before: Evidence, now: Evidence) -> bool:
    return now.unlisted and bool(beyond(before.resources, now.resources))
