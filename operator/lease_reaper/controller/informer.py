"""Keeps the cache up to date. It waits for KubeRay's CRDs, then watches and periodically lists.

A watch can miss a deletion, or go silent without an error. The lists repair a missed deletion. They
also reveal a silent watch, and the liveness probe then has the operator restarted.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from lease_reaper.controller.cache import Cache, Store
from lease_reaper.kube.api import CLUSTERS, PODS, Api, ApiError
from lease_reaper.runtime import clock, tasks

log = logging.getLogger(__name__)

# A function that feeds the cache from watches of the given namespaces, or of all namespaces if none
# is given. It returns if it has to give up.
Watch = Callable[[Cache, Sequence[str]], Awaitable[None]]

# A watch has stalled once this many lists have found changes that it did not deliver. One is not
# enough, because a list may simply be faster than the watch.
_MISSED_CHANGES_FOR_A_STALL = 3
# With no successful list for this many intervals, the cache may be missing a RayCluster.
_INTERVALS_UNTIL_OUTDATED = 2
_NO_CRD = (
    "The RayCluster CRD (ray.io/v1) is not installed. Install KubeRay; "
    "the operator will notice it without a restart."
)


class Informer:
    """Fills the cache. It runs on every replica, so that a standby can take over at once."""

    def __init__(
        self, api: Api, watch: Watch, cache: Cache, namespaces: Sequence[str], interval: float
    ) -> None:
        self._api = api
        self._watch = watch
        self._cache = cache
        self._namespaces = namespaces
        self._interval = interval
        self._stores: list[Store[Any]] = []
        self._last_error: str | None = None
        self._synced = clock.now()
        # The reason why the cache has not been filled yet, or None once it has been.
        self.unsynced: str | None = "Listing RayClusters."

    def stalled(self) -> str | None:
        """Describe the watch that has gone silent, if there is one.

        An outage of the API server does not count. The lists fail too, and a restart would not
        help.
        """
        for store in self._stores:
            if store.missed >= _MISSED_CHANGES_FOR_A_STALL:
                return f"The watch of {store.resource.plural} has stopped delivering changes."
        return None

    def outdated(self) -> str | None:
        """Say why the cache may be missing a new RayCluster, if it may.

        While the lists fail the watches are not running either.
        """
        if clock.now() - self._synced > _INTERVALS_UNTIL_OUTDATED * self._interval:
            return f"The list of RayClusters is out of date. {self._last_error or ''}".strip()
        return None

    async def run(self) -> None:
        backoff = tasks.Backoff(1, 8)
        while True:
            began = clock.now()
            try:
                await self._list_and_watch()
            except ApiError as error:
                self._report_error(str(error))
            if clock.now() - began > self._interval:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    async def _list_and_watch(self) -> None:
        """Fill the cache and run the watches. Return when the watches must be restarted."""
        self._stores = await self._served()
        if not self._stores:
            self._report_error(_NO_CRD)
            return
        await self._resync()
        self.unsynced = self._last_error = None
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
        """The stores whose CRDs exist. An old or partial KubeRay may lack that of an owner."""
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

    def _report_error(self, message: str) -> None:
        if message != self._last_error:
            log.warning("%s", message)
        self._last_error = message
        self.unsynced = self.unsynced and message
