"""Decides when to look at a node. Each node has a task of its own, so a frozen one delays no other.

A quiet node is looked at once a scan. One that is exposed, has a finding or could not be seen is
followed dump by dump.
"""

import asyncio

from lease_reaper.model.findings import Hold
from lease_reaper.model.remedies import RAYS_KILL_TAKES
from lease_reaper.model.tracked_finding import State
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner.node import NodeScanner

# How long a look waits for its advice, which then goes on in the background.
_PATIENCE_WITH_ADVICE = 1
# The command `scan` gives up on a node's findings after this many failed looks.
_MOST_SETBACKS = 3
_TO_START_A_WORKER = 10
_MOMENT = 0.25
# The GCS's counters usually rule out a live grant within a second or two.
_FIRST_RECHECK_SECONDS = 0.5


class Pace:
    """The loop of one node, for as long as one GCS lasts."""

    def __init__(self, node: NodeScanner, session: Session) -> None:
        # Set once the look that the present scan has asked for is over.
        self.looked = asyncio.Event()
        self._node = node
        self._session = session
        self._wake = asyncio.Event()

    async def run(self, *, once: bool) -> None:
        """Look until cancelled or, if `once`, until what the first look found is decided."""
        async with asyncio.TaskGroup() as tasks:
            await self._keep_looking(tasks, once=once)

    def look_again(self) -> None:
        """For a new scan. A look that is under way will do."""
        if self.looked.is_set():
            self.looked.clear()
            self._wake.set()

    def wake(self) -> None:
        """Look again, even if a look is under way: it may have begun before the news."""
        self._wake.set()

    async def _keep_looking(self, tasks: asyncio.TaskGroup, *, once: bool) -> None:
        node = self._node
        advising: asyncio.Task[None] | None = None
        while True:
            self._wake.clear()
            look = await node.look(self._session)
            if look and (advising is None or advising.done()):
                advising = tasks.create_task(node.advise(look))
                await asyncio.wait([advising], timeout=_PATIENCE_WITH_ADVICE)
            self.looked.set()
            if once:
                if advising and not self._awaits_more():
                    await advising
                if node.sight.setbacks >= _MOST_SETBACKS or not self._awaits_more():
                    node.sight.keep()
                    return
            pause = self._pause(look)
            # It remembers every answer that it got, and thousands of nodes may be waiting here.
            del look
            await clock.wait(self._wake, pause)

    def _pause(self, look: Look | None) -> float | None:
        """How long until the next look, or None to wait for the next scan."""
        node, interval = self._node, self._session.tuning.look_interval
        if look is None:
            return self._period
        if node.status.judged and not (node.exposed or node.findings.need_following):
            return interval
        now, dump = clock.now(), look.dump
        early = dump.next_due - now
        # The later a dump is, the less often it is asked for.
        pauses = [interval, early if early > 0 else min(max(_MOMENT, -early), dump.period / 2)]
        for finding in node.findings.open.values():
            pauses.append(finding.remaining(dump, now))
            if finding.needs_proof and finding.is_due(dump, now):
                # Its grace has ended since the look, as during the wait for advice.
                pauses.append(_MOMENT)
            elif finding.state is State.KILLED and now - finding.killed_at < RAYS_KILL_TAKES:
                # The raylet can confirm a kill long before its next dump.
                pauses.append(max(_MOMENT, now - finding.killed_at))
            elif finding.evidence.grantees and finding.evidence.grantees.may_own_the_lease:
                # The longer the counters have not told, the less often they are read.
                pauses.append(max(_FIRST_RECHECK_SECONDS, (now - finding.first_seen) / 4))
        return min(filter(None, pauses))

    @property
    def _period(self) -> float:
        return self._node.dump_period or self._session.ray.gcs.dump_period

    def _awaits_more(self) -> bool:
        """A busy node always has a new suspect. `scan` waits only for those that may be old, and
        for those that took over what a reap had freed.
        """
        findings = self._node.findings
        lately = clock.now() - 3 * self._period - _TO_START_A_WORKER
        for _, finding in findings.of(advice=False):
            hold = finding.shown and finding.shown.hold
            if finding.state is State.KILLED or hold in (Hold.BUDGET_SPENT, Hold.UNCONFIRMED):
                return True
            # A worker that starts on what a reap has freed puts the counts in doubt for a moment.
            if finding.shown and hold is Hold.UNLISTED and finding.shown.changed > lately:
                return True
        for finding in findings.open.values():
            awaited = finding.may_be_overdue or finding.follows_a_reap
            hopeless = finding.evidence.kind.is_advice and self._node.sight.advice_error
            if finding.state is State.SUSPECT and awaited and not hopeless:
                return True
        return findings.awaits_a_dump
