"""Collects what `account/use.py` needs to say whether the holders of GPUs really use them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from lease_reaper.account.holders import Allocation, NodeAllocation
from lease_reaper.account.use import MEASURED_RESOURCE, with_use
from lease_reaper.account.use_history import LONGEST_GAP_SECONDS, History, NodeHistory
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import NodeStats
from lease_reaper.reads.ports import Ray
from lease_reaper.runtime import clock, tasks

log = logging.getLogger(__name__)

# A pause between two polls lets one reply carry several samples, which costs less. It is shorter on
# a large cluster, so that a reply stays near 2 MB.
_LONGEST_PAUSE_SECONDS = 2
_NODES_FOR_A_PAUSE_OF_A_SECOND = 200
_RAYLETS_AT_ONCE = 8


class Sampler:
    """Measures the use of one cluster's GPUs. Its history outlasts a connection to the GCS.

    Keep `follow` running on each connection, and pass each new account through `measure`. Neither
    raises ReadError: after a failed read the use is unknown, and says why.
    """

    def __init__(self, window: float) -> None:
        self.history = History(window)
        self._has_nodes = asyncio.Event()

    async def follow(self, ray: Ray) -> NoReturn:
        """Collect the samples of the nodes in the latest account, until cancelled.

        Every node is followed all the time. If nodes took turns, work could fall between them.
        """
        backoff = tasks.Backoff()
        while True:
            await self._has_nodes.wait()
            try:
                await self._collect(ray, backoff)
            except ReadError as error:
                log.debug("Cannot read the samples of GPU use: %s", error)
                self.history.failure = f"the samples cannot be read ({error.cause})"
                await asyncio.sleep(backoff.next())

    async def _collect(self, ray: Ray, backoff: tasks.Backoff) -> None:
        history = self.history
        async with ray.samples() as subscription:
            while history.nodes:
                for sample in await subscription.next(history.nodes.keys()):
                    if node := history.nodes.get(sample.node_id):
                        node.add_sample(sample.cards, clock.now(), history.window)
                history.failure = None
                backoff.reset()
                pause = _NODES_FOR_A_PAUSE_OF_A_SECOND / (len(history.nodes) or 1)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))

    async def measure(self, ray: Ray, allocation: Allocation) -> Allocation:
        """Return the account with the use of each holder, and follow its nodes from now on."""
        if allocation.resource != MEASURED_RESOURCE:
            return allocation
        known = self.history.nodes
        ids = (each.node.id for each in allocation.nodes)
        self.history.nodes = {key: known.get(key) or NodeHistory() for key in ids}
        (self._has_nodes.set if allocation.nodes else self._has_nodes.clear)()
        await tasks.for_each(allocation.nodes, lambda x: self._update(ray, x), _RAYLETS_AT_ONCE)
        return with_use(allocation, self.history, clock.now())

    async def _update(self, ray: Ray, account: NodeAllocation) -> None:
        """Note a node's holders. Its raylet is asked for their calls only if some may be idle."""
        history = self.history.nodes[account.node.id]
        history.note_free_cards(account, clock.now())
        at_zero = [each for each in account.holders if history.reads_zero(each)]
        history.has_current_calls = False
        if not account.error:
            with contextlib.suppress(ReadError):
                stats = await ray.node_stats(account.node) if at_zero else NodeStats()
                history.note_calls(at_zero, stats, clock.now())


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
