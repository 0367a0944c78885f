"""Collects what `account/use.py` needs to say whether the holders of GPUs really use them."""

import asyncio
import contextlib
import logging
import math
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from lease_reaper.account.holders import Allocation, NodeAllocation
from lease_reaper.account.use import MEASURED_RESOURCE, with_use
from lease_reaper.account.use_history import LONGEST_GAP_SECONDS, History, NodeHistory
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import NodeStats
from lease_reaper.model.resources import number
from lease_reaper.model.use import Sample
from lease_reaper.reads.ports import Ray
from lease_reaper.runtime import clock, tasks

log = logging.getLogger(__name__)

# A pause between two polls lets one reply carry several samples, which costs less.
_PAUSE_SECONDS = 1
# A reply has all that is queued, and may not exceed 16 MiB. This many nodes send 1 MB a second.
_NODES_PER_SUBSCRIPTION = 100
_RAYLETS_AT_ONCE = 8
# Raylets that hang must not hold up the account. No holder is idle on a node that is left unasked.
_LONGEST_MEASURE_SECONDS = 45


class Sampler:
    """Measures the use of one cluster's GPUs. Its history outlasts a connection to the GCS.

    Keep `follow` running on each connection, and pass each new account through `measure`. Neither
    raises ReadError: after a failed read the use is unknown, and says why.
    """

    def __init__(self, window: float) -> None:
        self.history = History(window)
        # The ids of the nodes of each subscription.
        self._shares: list[set[str]] = []
        self._share_count_changed = asyncio.Event()

    async def follow(self, ray: Ray) -> NoReturn:
        """Collect the samples of the nodes in the latest account, until cancelled.

        Every node is followed all the time. If nodes took turns, work could fall between them.
        """
        while True:
            self._share_count_changed.clear()
            collectors = [asyncio.create_task(self._keep_collecting(ray, x)) for x in self._shares]
            try:
                await self._share_count_changed.wait()
            finally:
                await tasks.cancel(*collectors)

    async def _keep_collecting(self, ray: Ray, node_ids: set[str]) -> NoReturn:
        backoff = tasks.Backoff()
        while True:
            try:
                async with ray.samples() as subscription:
                    while True:
                        self._add(await subscription.next(node_ids))
                        backoff.reset()
                        await asyncio.sleep(_PAUSE_SECONDS)
            except ReadError as error:
                log.debug("Cannot read the samples of GPU use: %s", error)
                cause = error.cause
            except Exception:
                # The account must not depend on the samples.
                log.exception("Could not read the samples of GPU use")
                cause = Cause.INTERNAL
            self.history.failure = f"the samples cannot be read ({cause})"
            await asyncio.sleep(backoff.next())

    def _add(self, samples: Sequence[Sample]) -> None:
        self.history.failure = None
        for each in samples:
            if node := self.history.nodes.get(each.node_id):
                node.add_sample(each.cards, clock.now(), self.history.window)

    def _follow_only(self, node_ids: Sequence[str]) -> None:
        """Forget other nodes, and share these out. A node stays in its subscription if it can."""
        known = self.history.nodes
        self.history.nodes = {key: known.get(key) or NodeHistory() for key in node_ids}
        count = math.ceil(len(node_ids) / _NODES_PER_SUBSCRIPTION)
        if count != len(self._shares):
            self._shares = [set() for _ in range(count)]
            self._share_count_changed.set()
        for share in self._shares:
            share.clear()
        for key in node_ids:
            self._shares[zlib.crc32(key.encode()) % count].add(key)

    async def measure(self, ray: Ray, allocation: Allocation) -> Allocation:
        """Return the account with the use of each holder, and follow its nodes from now on."""
        if allocation.resource != MEASURED_RESOURCE:
            return allocation
        self._follow_only([each.node.id for each in allocation.nodes])
        accounts = {each.node.id: each for each in allocation.nodes}
        for history in self.history.nodes.values():
            history.has_current_calls = False

        async def note(account: NodeAllocation) -> None:
            accounts[account.node.id] = await self._note(ray, account)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_MEASURE_SECONDS):
                await tasks.for_each(allocation.nodes, note, _RAYLETS_AT_ONCE)
        allocation = replace(allocation, nodes=list(accounts.values()))
        return with_use(allocation, self.history, clock.now())

    async def _note(self, ray: Ray, account: NodeAllocation) -> NodeAllocation:
        """Note a node's holders and their calls, and return the account with their devices.

        The raylet is asked only if a holder may be idle, or if its devices are not known yet.
        """
        history = self.history.nodes[account.node.id]
        if history.cards and account.may_ask_raylet and not account.error:
            with contextlib.suppress(ReadError):
                asks = any(
                    history.reads_zero(x) or (x.id and not x.devices) for x in account.holders
                )
                stats = await ray.node_stats(account.node) if asks else NodeStats()
                account = _with_devices(account, stats)
                history.note_calls(account.holders, stats, clock.now())
        history.note_free_cards(account, clock.now())
        return account


def _with_devices(account: NodeAllocation, stats: NodeStats) -> NodeAllocation:
    """Give each task its devices, which only its worker knows."""
    holders, unclaimed = [], dict(account.unclaimed)
    for holder in account.holders:
        worker = None if holder.devices else stats.workers.get(holder.id or "")
        devices = worker.devices.get(MEASURED_RESOURCE, ()) if worker else ()
        holders.append(replace(holder, devices=devices) if devices else holder)
        for index in unclaimed.keys() & devices:
            unclaimed[index] -= holder.amount / len(devices)
    unclaimed = {index: amount for index, amount in unclaimed.items() if number(amount) > 0}
    return replace(account, holders=holders, unclaimed=unclaimed)


async def sample(ray: Ray, read: Callable[[], Awaitable[Allocation]], seconds: float) -> Allocation:
    """Measure for some seconds, and return the account that `read` gives at the end, with use."""
    first, sampler = await read(), Sampler(seconds)
    if not (first.nodes and first.resource == MEASURED_RESOURCE):
        return first
    await sampler.measure(ray, first)
    nodes = list(sampler.history.nodes.values())
    following = asyncio.create_task(sampler.follow(ray))
    try:
        await _until_sampled(nodes, clock.now())
        await sampler.measure(ray, first)
        if heard := [each for each in nodes if each.sampled_at]:
            await asyncio.sleep(seconds)
            await _until_sampled(heard, clock.now())
        return await sampler.measure(ray, await read())
    finally:
        await tasks.cancel(following)


async def _until_sampled(nodes: list[NodeHistory], since: float) -> None:
    """Wait until each node has sent a sample after a time, or has been silent for too long."""
    while clock.now() < since + LONGEST_GAP_SECONDS:
        if all((each.sampled_at or 0) >= since for each in nodes):
            return
        await asyncio.sleep(0.1)
