"""Keeps the latest account of one cluster's GPUs, with the holders' names, for the operator.

The accountant has its own connection to Ray and its own task, so a slow or failed read here cannot
delay a reap. It judges nothing: the leaks in its account are the scanner's findings.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from lease_reaper.account.holders import Allocation, NodeAllocation
from lease_reaper.model.errors import Cause, ReadError, internal
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.ports import Connect, Dormant
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.runtime.pace import Pace
from lease_reaper.scanner.allocation import AllocationReader, LeaksByNode
from lease_reaper.scanner.sampler import Sampler
from lease_reaper.scanner.status import Status

log = logging.getLogger(__name__)

_RESOURCE = "GPU"
# Between full reads, one call to the GCS shows whether GPUs were taken or freed. It is made this
# often, and less often in a cluster of more than ten GPU nodes.
_POLL_SECONDS = 5
_POLL_SECONDS_PER_NODE = 0.5
# The reads that changes cause, in all clusters together, cover at most ten nodes a second.
_EARLY_READ_SECONDS_PER_NODE = 0.1
# A read that takes longer is given up, so that an old account never passes for the present one.
_LONGEST_READ_SECONDS = 120


class Accountant:
    """Reads a cluster's account every `interval` seconds, and sooner when it has changed."""

    def __init__(
        self,
        connect: Connect,
        tuning: Tuning,
        interval: float,
        scanner_status: Callable[[], Status],
        sidecar_leaks: Callable[[], LeaksByNode] = dict,
        early_reads: Pace | None = None,
    ) -> None:
        # None until the first read has ended. A failed read gives an account with only its error.
        self.latest: Allocation | None = None
        # The wall time at which `latest` was read.
        self.read_at = 0.0
        # Why nothing is being read, as under the mode `off`.
        self.dormant: Dormant | None = None
        self._connect = connect
        self._tuning = tuning
        self._interval = interval
        self._scanner_status = scanner_status
        self._sidecar_leaks = sidecar_leaks
        # The accountants of all clusters share this limit on the reads that changes cause.
        self._early_reads = early_reads or Pace()
        self._sampler = Sampler(tuning.use_window)
        self._reconnect = asyncio.Event()
        self._first_seen: dict[str, float] = {}

    def reconnect(self) -> None:
        """Say that the way to the GCS has changed, or that the mode is now `off`."""
        self._reconnect.set()

    async def run(self) -> None:
        """Keep `latest` up to date until cancelled."""
        backoff = tasks.Backoff(min(_POLL_SECONDS, self._interval), self._interval)
        while True:
            self._reconnect.clear()
            began, pause = clock.now(), self._interval
            serving = asyncio.create_task(self._serve())
            told = asyncio.create_task(self._reconnect.wait())
            try:
                await asyncio.wait([serving, told], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await tasks.cancel(serving, told)
            if clock.now() - began > self._interval:
                backoff.reset()
            if not serving.cancelled() and (error := serving.exception()):
                self._record_failure(error)
                pause = pause if self.dormant else backoff.next()
            await clock.wait(self._reconnect, pause)

    def _record_failure(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Dormant):
            errors = [ReadError(Cause.NOT_SCANNED, str(error))] if error.nodes_remain else []
            self._publish(Allocation(_RESOURCE, errors=errors), error.with_traceback(None))
            return
        if not isinstance(error, ReadError):
            log.error("Could not read who holds the GPUs", exc_info=error)
            error = internal(Exception(repr(error)))
        self._publish(Allocation(_RESOURCE, errors=[error.without_traceback()]))

    def _publish(self, allocation: Allocation, dormant: Dormant | None = None) -> None:
        self.latest, self.dormant, self.read_at = allocation, dormant, clock.wall_time()

    async def _serve(self) -> None:
        """Read the account for as long as one GCS lasts."""
        async with self._connect() as ray, asyncio.TaskGroup() as group:
            with contextlib.closing(Session(ray, self._tuning)) as session:
                group.create_task(ray.until_broken())
                group.create_task(self._sampler.follow(ray))
                while True:
                    due, before = clock.now() + self._interval, await self._summary(session)
                    allocation = await self._read(session)
                    self._publish(allocation)
                    await self._wait_for_a_change(session, before, len(allocation.nodes), due)

    async def _read(self, session: Session) -> Allocation:
        status = self._scanner_status()
        try:
            async with asyncio.timeout(_LONGEST_READ_SECONDS):
                reader = AllocationReader(session, _RESOURCE, 0, self._leaks(status))
                allocation = await reader.read()
        except TimeoutError:
            fault = f"The cluster could not be read in {_LONGEST_READ_SECONDS} s."
            raise ReadError(Cause.OUTDATED, fault) from None
        finally:
            # The tables are large, and the next read takes new ones.
            session.close()
        allocation = await self._sampler.measure(session.ray, allocation)
        return self._with_first_seen(_with_coverage(allocation, status))

    def _leaks(self, status: Status) -> LeaksByNode:
        leaks = {key: dict(each) for key, each in self._sidecar_leaks().items()}
        for each in status.nodes:
            if each.account and each.account.leaks:
                leaks.setdefault(each.node.id, {}).update(each.account.leaks)
        return leaks

    async def _summary(self, session: Session) -> object:
        """A value that is cheap to read, and that changes whenever the account has changed much."""
        loads, status = await session.ray.loads(), self._scanner_status()
        free = {k: x.available.get(_RESOURCE) for k, x in loads.items() if _RESOURCE in x.total}
        inspected = {each.node.id for each in status.nodes if each.inspected}
        history = self._sampler.history
        since = clock.now() - history.window
        working = {
            key: [any(node.percents(card, since)) for card in range(len(node.cards))]
            for key, node in history.nodes.items()
        }
        return free, self._leaks(status), inspected, working

    async def _wait_for_a_change(
        self, session: Session, before: object, nodes: int, due: float
    ) -> None:
        pause = max(_POLL_SECONDS, nodes * _POLL_SECONDS_PER_NODE)
        while clock.now() + pause < due:
            await asyncio.sleep(pause)
            if self._early_reads.is_open and await self._summary(session) != before:
                # The GCS's tables cost about as much as a few nodes.
                self._early_reads.spend((nodes + 3) * _EARLY_READ_SECONDS_PER_NODE)
                return
        await asyncio.sleep(max(due - clock.now(), min(_POLL_SECONDS, self._interval) / 2))

    def _with_first_seen(self, allocation: Allocation) -> Allocation:
        """If Ray has no time for a request, it has waited at least since it was first read."""
        untimed = (x.id for x in allocation.waiting if not x.since or x.since_is_first_seen)
        seen = {key: self._first_seen.get(key) or clock.wall_time() for key in untimed}
        self._first_seen = seen
        waiting = [
            replace(x, since=min(seen[x.id], x.since or seen[x.id]), since_is_first_seen=True)
            if x.id in seen
            else x
            for x in allocation.waiting
        ]
        return replace(allocation, waiting=waiting)


def _with_coverage(allocation: Allocation, status: Status) -> Allocation:
    """Give an error to each node that the scanner has not inspected, since it may hide a leak."""
    checks = {each.node.id: each for each in status.nodes}
    unchecked = status.error or ReadError(Cause.NOT_SCANNED, "It is not checked for leaks yet.")

    def covered(account: NodeAllocation) -> NodeAllocation:
        check = checks.get(account.node.id)
        if account.error or (check and check.inspected and not status.error):
            return account
        return replace(account, error=(check and check.error) or unchecked)

    return replace(allocation, nodes=[covered(each) for each in allocation.nodes])
