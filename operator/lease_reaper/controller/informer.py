"""Keeps the cache true: it waits for KubeRay's CRDs, runs the watches, and lists now and then.

A watch can lose a deletion, or go silent without an error. The lists mend the first, and show the
second, so that the liveness probe can have the operator restarted.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from lease_reaper.controller.cache import Cache, Store
from lease_reaper.kube.api import CLUSTERS, PODS, Api, ApiError
from lease_reaper.runtime import clock, tasks

log = logging.getLogger(__name__)

# Feeds the cache from watches of those namespaces, or of all. It returns if it has to give up.
Watch = Callable[[Cache, Sequence[str]], Awaitable[None]]

# One list may simply be quicker than the watch.
_MISSES_OF_A_STALL = 3
# So many lists in a row may fail before the cache is no longer taken to be the whole truth.
_LISTS_OF_A_BLIP = 2
_NO_CRD = (
    "The RayCluster CRD (ray.io/v1) is not installed. Install KubeRay; "
    "the operator picks it up by itself."
)


class Informer:
    """It runs on every replica, so that a standby can take over at once."""

    def __init__(
        self, api: Api, watch: Watch, cache: Cache, namespaces: Sequence[str], interval: float
    ) -> None:
        self._api = api
        self._watch = watch
        self._cache = cache
        self._namespaces = namespaces
        self._interval = interval
        self._stores: list[Store[Any]] = []
        self._last_fault: str | None = None
        self._synced = clock.now()
        # Why the cache has not been filled yet.
        self.unsynced: str | None = "Listing RayClusters."

    def stalled(self) -> str | None:
        """An outage is no stall: a restart would not help, and the lists fail too."""
        for store in self._stores:
            if store.missed >= _MISSES_OF_A_STALL:
                return f"The watch of {store.resource.plural} has stopped delivering changes."
        return None

    def outdated(self) -> str | None:
        """While a list fails no watch runs either, so a new RayCluster would go unseen."""
        if clock.now() - self._synced > _LISTS_OF_A_BLIP * self._interval:
            return f"The list of RayClusters is out of date. {self._last_fault or ''}".strip()
        return None

    async def run(self) -> None:
        backoff = tasks.Backoff(1, 8)
        while True:
            began = clock.now()
            try:
                await self._list_and_watch()
            except ApiError as error:
                self._complain(str(error))
            if clock.now() - began > self._interval:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    async def _list_and_watch(self) -> None:
        """Returns when the watches must be started again."""
        self._stores = await self._served()
        if not self._stores:
            self._complain(_NO_CRD)
            return
        await self._resync()
        self.unsynced = self._last_fault = None
        self._cache.changed.set()
        watching = asyncio.ensure_future(self._watch(self._cache, self._namespaces))
        try:
            while not (await asyncio.wait([watching], timeout=self._interval))[0]:
                if await self._served() != self._stores:
                    return
                await self._resync()
            watching.result()
        finally:
            await tasks.cancel(watching)

    async def _served(self) -> list[Store[Any]]:
        """An old KubeRay, or a part of one, may lack the CRD of an owner."""
        if not await self._api.serves(CLUSTERS):
            return []
        return [
            store
            for store in self._cache.stores
            if store.resource in (PODS, CLUSTERS) or await self._api.serves(store.resource)
        ]

    async def _resync(self) -> None:
        for store in self._stores:
            await store.resync(self._api, self._namespaces or [None])
        self._synced = clock.now()

    def _complain(self, fault: str) -> None:
        if fault != self._last_fault:
            log.warning("%s", fault)
        self._last_fault = fault
        self.unsynced = self.unsynced and fault
