"""Decides when to check a node. Each node has its own task, so a frozen node delays no other.

A quiet node is checked once per scan. A node that is exposed, has a finding or could not be read is
checked at each of its dumps.
"""

import asyncio

from lease_reaper.model.dump import Dump
from lease_reaper.model.outcomes import Hold
from lease_reaper.reads.ports import RayControl
from lease_reaper.reads.session import Session
from lease_reaper.remedies.remedy import SECONDS_FOR_RAY_TO_KILL
from lease_reaper.runtime import clock
from lease_reaper.scanner.node import NodeScanner
from lease_reaper.scanner.tracker import State

# How long a check waits for its advice. Slower advice goes on in the background.
_ADVICE_WAIT_SECONDS = 1
# The command `scan` gives up on a node's findings after this many failed checks.
_MOST_FAILED_CHECKS = 3
_SECONDS_TO_START_A_WORKER = 10
_SHORTEST_PAUSE_SECONDS = 0.25
# The GCS's counters usually rule out a live grant within a second or two.
_FIRST_RECHECK_SECONDS = 0.5


class NodeLoop:
    """Checks one node again and again, for as long as one GCS lasts."""

    def __init__(self, node: NodeScanner, session: Session, ray: RayControl) -> None:
        # Set once the check that the present scan has asked for is over.
        self.checked = asyncio.Event()
        self._node = node
        self._session = session
        self._ray = ray
        self._wake = asyncio.Event()

    async def run(self, *, once: bool) -> None:
        """Run until cancelled or, with `once`, until the first check's findings are decided."""
        async with asyncio.TaskGroup() as group:
            await self._keep_checking(group, once=once)

    def check_for_a_new_scan(self) -> None:
        """A check that is already under way counts for the new scan."""
        if self.checked.is_set():
            self.checked.clear()
            self._wake.set()

    def wake(self) -> None:
        """Check again, even if a check is under way: that one may have begun before the news."""
        self._wake.set()

    async def _keep_checking(self, group: asyncio.TaskGroup, *, once: bool) -> None:
        node = self._node
        advising: asyncio.Task[None] | None = None
        while True:
            self._wake.clear()
            snapshot = await node.check(self._session, self._ray)
            if snapshot and (advising is None or advising.done()):
                advising = group.create_task(node.advise(snapshot, self._ray))
                await asyncio.wait([advising], timeout=_ADVICE_WAIT_SECONDS)
            if snapshot:
                node.jobs.start(node.findings.open.values(), snapshot, group)
            self.checked.set()
            if once:
                if advising and not self._has_undecided_findings():
                    await advising
                gives_up = node.coverage.failed_checks >= _MOST_FAILED_CHECKS
                if gives_up or not self._has_undecided_findings():
                    node.coverage.keep_for_ever()
                    return
            pause = self._pause_after(snapshot.dump) if snapshot else self._dump_period
            # A snapshot keeps every answer that it got, and thousands of nodes may wait here.
            del snapshot
            await clock.wait(self._wake, pause)

    def _pause_after(self, dump: Dump) -> float | None:
        """Seconds until the next check, or None to wait for the next scan."""
        node, interval = self._node, self._session.tuning.check_interval
        if node.status.judged and not (node.exposed or node.findings.need_every_dump):
            return interval
        now, shortest = clock.now(), _SHORTEST_PAUSE_SECONDS
        until_next_dump = dump.next_due - now
        # The later a dump is, the less often it is asked for.
        while_late = min(max(shortest, -until_next_dump), dump.period / 2)
        pauses = [interval, until_next_dump if until_next_dump > 0 else while_late]
        for finding in node.findings.open.values():
            pauses.append(finding.seconds_left(dump, now))
            pending, since_kill = finding.evidence.pending_actors, now - finding.killed_at
            if finding.needs_last_check and finding.is_due(dump, now):
                # Its grace period has ended since the check, as during the wait for advice.
                pauses.append(shortest)
            elif finding.state is State.KILLED and since_kill < SECONDS_FOR_RAY_TO_KILL:
                # The raylet can confirm a kill long before its next dump.
                pauses.append(max(shortest, since_kill))
            elif pending and pending.may_own_the_lease:
                # The longer the GCS's counters have given no answer, the less often they are read.
                pauses.append(max(_FIRST_RECHECK_SECONDS, (now - finding.first_seen) / 4))
        return min(filter(None, pauses))

    @property
    def _dump_period(self) -> float:
        return self._node.dump_period or self._session.ray.gcs.dump_period

    def _has_undecided_findings(self) -> bool:
        """Whether the command `scan` must go on checking this node.

        A busy node always has some new suspect. So `scan` waits only for suspects that may be old
        leaks, and for those that took over what a reap had freed.
        """
        findings = self._node.findings
        lately = clock.now() - 3 * self._dump_period - _SECONDS_TO_START_A_WORKER
        for finding in findings.of(advice=False):
            hold = finding.reported and finding.reported.hold
            if finding.state is State.KILLED or hold in (Hold.BUDGET_SPENT, Hold.UNCONFIRMED):
                return True
            # A worker that starts on what a reap has freed makes the dump's counts briefly unclear.
            if finding.reported and hold is Hold.UNLISTED and finding.reported.changed > lately:
                return True
        for finding in findings.open.values():
            is_awaited = finding.may_be_overdue or finding.follows_a_reap
            cannot_be_decided = finding.kind.is_advice and self._node.coverage.advice_error
            if finding.state is State.SUSPECT and is_awaited and not cannot_be_decided:
                return True
        return findings.await_another_dump
