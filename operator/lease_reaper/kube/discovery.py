"""Keeps the inventory true: waits for KubeRay's CRDs, runs the watches, and checks on them."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from lease_reaper.kube import watches
from lease_reaper.kube.api import CLUSTERS, Api, ApiError
from lease_reaper.kube.inventory import Inventory, Shelf

log = logging.getLogger(__name__)

_RETRY = 2
# One list may simply be quicker than the watch.
_MISSES_OF_A_STALL = 3
_NO_CRD = (
    "The RayCluster CRD (ray.io/v1) is not installed. Install KubeRay; "
    "the operator picks it up by itself."
)


class Discovery:
    def __init__(
        self, api: Api, inventory: Inventory, namespaces: Sequence[str], interval: float
    ) -> None:
        self._api = api
        self._inventory = inventory
        self._namespaces = namespaces
        self._interval = interval
        self._shelves: list[Shelf[Any]] = []
        self._last_fault: str | None = None
        # Why the inventory has not been filled yet.
        self.unready: str | None = "Listing RayClusters."

    def stalled(self) -> str | None:
        """An outage is no stall: a restart would not help, and the lists fail too."""
        for shelf in self._shelves:
            if shelf.missed >= _MISSES_OF_A_STALL:
                return f"The watch of {shelf.resource.plural} has stopped delivering changes."
        return None

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except ApiError as error:
                self._complain(str(error))
            await asyncio.sleep(_RETRY)

    async def _follow(self) -> None:
        """Returns when the watches must be started again."""
        shelves = await self._served()
        if not shelves:
            self._complain(_NO_CRD)
            return
        self._shelves = shelves
        await self._relist()
        self.unready = self._last_fault = None
        self._inventory.changed.set()
        watching = asyncio.create_task(watches.watch(shelves, self._namespaces))
        try:
            while not (await asyncio.wait([watching], timeout=self._interval))[0]:
                if await self._served() != shelves:
                    return
                await self._relist()
        finally:
            watching.cancel()

    async def _served(self) -> list[Shelf[Any]]:
        if not await self._api.serves(CLUSTERS):
            return []
        owners = [s for s in self._inventory.owners.values() if await self._api.serves(s.resource)]
        return [*owners, self._inventory.pods, self._inventory.clusters]

    async def _relist(self) -> None:
        for shelf in self._shelves:
            await shelf.relist(self._api, self._namespaces or [None])

    def _complain(self, fault: str) -> None:
        if fault != self._last_fault:
            log.warning("%s", fault)
        self._last_fault = fault
        self.unready = self.unready and fault
