"""Looks at one node: fetches its dump, has the checks judge it, and acts on their verdicts.

A stale lease passes through `look` like this. `raycluster/dump.py` has parsed it from the dump.
`checks/stale_lease.py` gives it the verdict `Leak`. That opens a finding, which waits out its grace
over several looks in `model/tracked_finding.py`. Then `scanner/reap.py` takes over.

Advice is any kind of finding that is never killed. It takes the same steps in `advise`, apart from
the leaks, so that it cannot hold up a reap. `scanner/pace.py` decides when to call the two.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.allocation.shares import Shares
from lease_reaper.checks.check import Check
from lease_reaper.model.census import Censuses
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import GcsError, ReadError, internal
from lease_reaper.model.facts import Node
from lease_reaper.model.tracked_finding import State, TrackedFinding
from lease_reaper.model.verdicts import Leak, Unknown, Verdict, combined
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import context, events
from lease_reaper.scanner.aftermath import Aftermath
from lease_reaper.scanner.findings import NodeFindings
from lease_reaper.scanner.reap import Reaper
from lease_reaper.scanner.sight import BlindSpots, Sight
from lease_reaper.scanner.status import NodeStatus, Tally

log = logging.getLogger(__name__)


class NodeScanner:
    """It outlives a GCS, so that a leak stays on show, and a kill is verified, after a failover."""

    def __init__(self, node: Node, checks: Sequence[Check], reaper: Reaper, tally: Tally) -> None:
        self.node = node
        # These two only keep the books: of the open findings, and of what could not be seen.
        self.findings = NodeFindings(tally)
        self.sight = Sight(tally, self.findings, reaper.source)
        self._checks = {check.kind: check for check in checks}
        self._reaper = reaper
        self._tally = tally
        self._aftermath = Aftermath()
        # The time from one of its dumps to the next, once one has been read.
        self.dump_period: float | None = None
        # The GCS under which the raylet's queue was last seen empty.
        self._queue_emptied_under: object = None
        # The raylet's count of failovers then.
        self._restarts_when_clear: int | None = None
        self.exposed = False
        self._shares: Shares | None = None
        # The GCS under which its running tasks were put to the test of having an owner, if that
        # was since the last blind spell.
        self._owners_checked_under: object = None
        self._censuses = Censuses()
        # How many leaks a sidecar has taken over, and how many had been before the last whole look.
        self._handed_over = self._looked_for_again = 0

    async def look(self, session: Session) -> Look | None:
        """None if the node could not be read. Every grace on it then begins anew."""
        blind, handed_over = BlindSpots(), self._handed_over
        try:
            # A lane bounds how many nodes are read at once. A dump that is old is refused.
            async with session.lanes.take():
                look = self._begin(session, await session.current_dump(self.node))
                verdicts = await self._judge(look, blind, advice=False)
            self.sight.leave_to_operator(look.delegated)
            self._observe(verdicts, look, advice=False)
            self.findings.predecessors.forget_after(look.dump)
            await self._check_for_harm(look, blind)
            self.findings.count_reclaimed(look.dump, blind=bool(blind.errors))
            await self._act(look, blind, advice=False)
        except GcsError:
            # Finding the dump took the GCS, which is lost. That is the cluster's to mend.
            raise
        except ReadError as error:
            self.sight.record_failure(self.node, error.without_traceback())
            return None
        except Exception as bug:
            log.exception("Could not inspect node %s", self.node.id)
            self.sight.record_failure(self.node, internal(bug))
            return None
        found_a_leak = any(isinstance(verdict, Leak) for verdict in verdicts.values())
        self.sight.record(look, blind, found_a_leak=found_a_leak)
        self._notice_an_empty_queue(look)
        leaks = [each.evidence for each in self.findings.open.values() if each.is_leaking]
        self._shares = Shares(look.balance, look.census_if_taken, leaks)
        if not blind.errors:
            self._owners_checked_under = _which_gcs(session, look.dump)
            self._looked_for_again = handed_over
        return look

    def hand_over(self, finding: TrackedFinding) -> None:
        """The leak may outlast that, so the node is not clean until it has been looked at anew."""
        self.findings.hand_over(finding)
        self._handed_over += 1

    @property
    def _has_lost_track(self) -> bool:
        return self._handed_over != self._looked_for_again

    async def advise(self, look: Look) -> None:
        blind = BlindSpots()
        try:
            self._observe(await self._judge(look, blind, advice=True), look, advice=True)
            await self._find_blocked_work(look, blind)
            await self._act(look, blind, advice=True)
        except Exception as bug:
            log.exception("Could not give advice on node %s", self.node.id)
            blind.add(internal(bug))
        self.sight.advice_error = next(iter(blind.errors), None)

    async def _find_blocked_work(self, look: Look, blind: BlindSpots) -> None:
        try:
            for finding in list(self.findings.open.values()):
                await context.find_blocked_work(finding, self._checks, look)
        except ReadError as error:
            blind.add(error)

    def _begin(self, session: Session, dump: Dump) -> Look:
        now, self.dump_period = clock.now(), dump.period
        # An exposed node may still have a dead GCS's requests in its queue. Only there is a leak
        # likely enough to be given the short grace.
        outlived = session.outlived_a_gcs(self.node) or dump.gcs_restarts > 0
        gcs = _which_gcs(session, dump)
        self.exposed = outlived and self._queue_emptied_under != gcs
        longest = session.tuning.graces.longest_for_a_lease
        delegated = self._reaper.source.policy.delegated
        was_blind = self.sight.was_blind(delegated) or self._has_lost_track
        if was_blind:
            self._owners_checked_under = None
        if was_blind or not dump.unlisted_workers:
            self._censuses = Censuses()
        return Look(
            session,
            self.node,
            dump,
            exposed=self.exposed,
            owners_in_doubt=outlived and self._owners_checked_under != gcs,
            follows_an_unlisted_leak=self.findings.has_an_unlisted_leak,
            censuses=self._censuses,
            delegated=delegated,
            after_blind_spell=was_blind,
            thorough=self.sight.is_thorough_look_due(session, was_blind=was_blind),
            findings={subject: each.evidence for subject, each in self.findings.open.items()},
            suspects=self.findings.subjects(lambda each: each.state is State.SUSPECT),
            killed=self.findings.subjects(lambda each: each.state is State.KILLED),
            shown=self.findings.subjects(lambda each: each.shown is not None),
            past_every_grace=self.findings.subjects(
                lambda each: each.state is State.FAILED or each.has_lasted(longest, dump, now)
            ),
        )

    async def _judge(self, look: Look, blind: BlindSpots, *, advice: bool) -> dict[str, Verdict]:
        """Run the checks. A read that fails makes only that check's verdict `Unknown`."""
        judges: dict[str, list[Check]] = defaultdict(list)
        for check in (each for kind, each in self._checks.items() if kind.is_advice == advice):
            subjects = [key for key, each in look.findings.items() if each.kind is check.kind]
            try:
                subjects += await check.subjects(look)
            except ReadError as error:
                blind.add(error)
            for subject in dict.fromkeys(subjects):
                if subject not in self.findings.just_reaped:
                    judges[subject].append(check)

        async def verdicts_on(subject: str) -> list[Verdict]:
            given: list[Verdict] = []
            for check in judges[subject]:
                try:
                    # A sidecar leaves some kinds to the operator, but sees its own kills through.
                    if subject in look.killed or not await check.is_delegated(look, subject):
                        given.append(await check.judge(look, subject))
                except ReadError as error:
                    given.append(Unknown(error.without_traceback()))
            return given

        each = await tasks.for_each(judges, verdicts_on, look.session.tuning.workers_at_once)
        # A Leak wins, then Unknown. So a subject is clear only if every check says that it is.
        verdicts = {key: combined(given) for key, given in zip(judges, each, strict=True) if given}
        for subject, verdict in verdicts.items():
            if isinstance(verdict, Unknown):
                blind.add(verdict.why, of_a_finding=subject in look.findings)
        return verdicts

    def _observe(self, verdicts: dict[str, Verdict], look: Look, *, advice: bool) -> None:
        """Give each open finding its verdict, and open a finding for each new leak."""
        now, new = clock.now(), dict(verdicts)
        for subject, finding in self.findings.of(advice=advice):
            if subject in new:
                finding.observe(new.pop(subject), look.dump, now)
                self.findings.publish(finding)
            elif subject in look.findings:
                # No check has judged it, since this sidecar now leaves it to the operator.
                self.findings.hand_over(finding)
        for verdict in new.values():
            if isinstance(verdict, Leak):
                finding = self.findings.add(verdict.evidence, self.node)
                was_clear = self._restarts_when_clear == look.dump.gcs_restarts - 1
                kind = verdict.evidence.kind
                finding.failover = context.failover_behind(kind, look, was_clear_before=was_clear)
                finding.may_be_overdue |= look.after_blind_spell
                finding.observe(verdict, look.dump, now)
                self.findings.publish(finding)

    async def _act(self, look: Look, blind: BlindSpots, *, advice: bool) -> None:
        """Take each finding whose grace is over to the reaper."""
        # Last checks of silent workers are slow. Those that do not fit wait for a newer dump.
        deadline = clock.now() + look.dump.period
        for _, finding in self.findings.of(advice=advice):
            is_due = finding.is_due(look.dump, clock.now())
            if is_due and clock.now() > deadline:
                finding.may_be_overdue = True
            elif is_due:
                try:
                    await self._reaper.reap(finding, self._checks[finding.evidence.kind], look)
                except ReadError as error:
                    finding.restart_clock(clock.now())
                    blind.add(error, of_a_finding=True)
                if finding.state is State.KILLED and finding.shown:
                    self._aftermath.watch(finding.shown)
            self.findings.publish(finding)

    async def _check_for_harm(self, look: Look, blind: BlindSpots) -> None:
        """Safety rule 8. It comes before this look's own kills."""
        try:
            async for harm in self._aftermath.harms(look):
                self._reaper.breaker.is_open = True
                self._tally.emit(events.BreakerOpened(harm))
        except ReadError as error:
            blind.add(error)

    def _notice_an_empty_queue(self, look: Look) -> None:
        """With no request queued and no suspect, nothing of a dead GCS is left on the node."""
        dump, suspects = look.dump, self.findings.of(advice=False)
        if dump.written > look.session.started and not (
            self.sight.error or dump.queued or suspects
        ):
            self._queue_emptied_under, self.exposed = _which_gcs(look.session, dump), False
            self._restarts_when_clear = dump.gcs_restarts

    @property
    def status(self) -> NodeStatus:
        status = self.sight.status(self.node, self._shares, exposed=self.exposed)
        return replace(status, undecided=True) if self._has_lost_track else status


def _which_gcs(session: Session, dump: Dump) -> object:
    """It changes with each failover, whichever of these shows that first."""
    gcs = session.ray.gcs
    return gcs.cluster_id, gcs.pid, session.head and session.head.id, dump.gcs_restarts
