"""Keeps the open findings of one node, tells listeners of each change, and counts the results.

Nothing here decides anything. It follows what the checks and the reaper have done to a finding.
"""

from collections.abc import Callable

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Evidence, Finding
from lease_reaper.model.freed import FreedResources
from lease_reaper.model.tracked_finding import State, TrackedFinding
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.scanner.predecessors import Predecessors
from lease_reaper.scanner.status import Tally

# A node tells its time in whole seconds.
_STAMP_ERROR = 1


class NodeFindings:
    """Whoever changes a finding calls `publish` afterwards."""

    def __init__(self, tally: Tally) -> None:
        self.open: dict[str, TrackedFinding] = {}
        self.freed = FreedResources()
        self.predecessors = Predecessors()
        self._tally = tally
        # By subject: what listeners were last told, and up to when the lost time has been counted.
        self._told: dict[str, Finding] = {}
        self._charged: dict[str, float] = {}
        # A reap is confirmed live, so the dump may still list its subject. Each is kept, with the
        # time of its kill, until a dump from after that has been judged.
        self.just_reaped: dict[str, float] = {}

    def of(self, *, advice: bool) -> list[tuple[str, TrackedFinding]]:
        return [item for item in self.open.items() if item[1].evidence.kind.is_advice == advice]

    def subjects(self, wanted: Callable[[TrackedFinding], bool]) -> frozenset[str]:
        return frozenset(subject for subject, finding in self.open.items() if wanted(finding))

    @property
    def awaits_a_dump(self) -> bool:
        """Whether a finding that has closed may yet be followed by another."""
        follows_a_reap = bool(self.just_reaped or self.freed.in_doubt)
        return follows_a_reap or self.predecessors.may_come_back_overdue

    @property
    def need_following(self) -> bool:
        """Whether the node is worth a look at each dump. Advice that has been given is not."""
        return self.awaits_a_dump or any(
            finding.state is State.SUSPECT or not finding.evidence.kind.is_advice
            for finding in self.open.values()
        )

    @property
    def has_an_unlisted_leak(self) -> bool:
        return self.predecessors.has_an_unlisted_one or any(
            x.evidence.unlisted for x in self.open.values()
        )

    @property
    def may_hide_an_overdue_leak(self) -> bool:
        """One that has been killed still reads as a suspect, until the result of that shows."""
        return self.predecessors.may_come_back_overdue or any(
            finding.may_be_overdue and not finding.is_shown_as_a_leak
            for _, finding in self.of(advice=False)
        )

    def add(self, evidence: Evidence, node: Node) -> TrackedFinding:
        finding = TrackedFinding(evidence, node, clock.now())
        if not evidence.kind.is_advice:
            finding.inherited = self.freed.inherit(evidence.resources)
            self.predecessors.pass_on_to(finding)
            finding.follows_a_reap = bool(self.just_reaped or finding.inherited)
        self.open[evidence.subject], self._charged[evidence.subject] = finding, clock.now()
        return finding

    def restore(self, stored: Finding, killed_by: str | None) -> None:
        """The earlier leader has told of it already, and has counted the time lost until now."""
        subject = stored.evidence.subject
        finding = TrackedFinding.restored(stored, killed_by, clock.now())
        assert finding.shown
        self.open[subject], self._told[subject] = finding, finding.shown
        self._charged[subject] = clock.now()

    def restart_clocks(self) -> None:
        for finding in list(self.open.values()):
            finding.restart_clock(clock.now())
            self.publish(finding)

    def hand_over(self, finding: TrackedFinding) -> None:
        """From a sidecar to the operator, or the other way."""
        finding.abandon(still_there=True)
        self.publish(finding, handed_over=True)

    def close(self, *, node_remains: bool) -> None:
        for finding in list(self.open.values()):
            finding.abandon(still_there=node_remains)
            self.publish(finding)
        self.count_all_freed()

    def count_reclaimed(self, dump: Dump, *, blind: bool) -> None:
        """After a look. A raylet grants what is freed at once, to a worker listed or starting."""
        kills = self.just_reaped.items()
        self.just_reaped = {key: sent for key, sent in kills if dump.written < sent + _STAMP_ERROR}
        in_doubt = blind or bool(dump.starting or self.just_reaped)
        if reclaimed := self.freed.reclaim(clock.now(), suspects_may_follow=in_doubt):
            self._tally.emit(events.Reclaimed(reclaimed))

    def count_all_freed(self) -> None:
        """There will be no other look."""
        if reclaimed := self.freed.reclaim(clock.now(), suspects_may_follow=False):
            self._tally.emit(events.Reclaimed(reclaimed))

    def publish(self, finding: TrackedFinding, *, handed_over: bool = False) -> None:
        subject, shown = finding.evidence.subject, finding.shown
        if self.open.get(subject) is not finding:
            return
        if finding.is_leaking and finding.is_open:
            self._charge(finding)
        told = self._told.get(subject)
        if not finding.is_open:
            self._forget(finding)
        elif shown:
            self._told[subject] = shown
        if not shown:
            return
        if not told or told.gist != shown.gist:
            self._tally.emit(events.FindingChanged(shown, told.outcome if told else None))
        match finding.state:
            case State.CLEARED:
                self._tally.emit(events.FindingCleared(shown))
            case State.UNWATCHED:
                self._tally.emit(events.FindingUnwatched(shown, handed_over))
            case State.UNVERIFIED:
                self._tally.emit(events.KillUnverified(shown))

    def _forget(self, finding: TrackedFinding) -> None:
        subject = finding.evidence.subject
        del self.open[subject], self._charged[subject]
        self._told.pop(subject, None)
        if finding.state is State.REAPED and finding.shown:
            evidence = finding.shown.evidence
            credit = {(evidence.kind, name): each for name, each in evidence.resources.items()}
            self.freed.add(credit, clock.now())
            self._tally.time_to_reclaim.observe(finding.killed_at - finding.first_seen)
            self.just_reaped[subject] = finding.killed_at
        elif finding.state is State.CLEARED:
            # It was no leak after all, so what it inherited is in use again.
            self.freed.add(finding.inherited, clock.now())
            if not finding.evidence.kind.is_advice:
                self.predecessors.add(finding, (x for _, x in self.of(advice=False)))

    def _charge(self, finding: TrackedFinding) -> None:
        """Add a leak to the lost time, from when it was first seen until its kill."""
        evidence = finding.evidence
        until = finding.killed_at if finding.state is State.KILLED else clock.now()
        seconds = max(0, until - self._charged[evidence.subject])
        for name, amount in evidence.resources.items():
            self._tally.leaked_seconds[evidence.kind, name] += amount * seconds
        self._charged[evidence.subject] += seconds
