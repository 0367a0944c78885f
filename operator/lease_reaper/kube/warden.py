"""The policy of one RayCluster: Helm's defaults, its annotations, and whether we lead."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lease_reaper.core.findings import Hold
from lease_reaper.core.policy import Mode, Policy
from lease_reaper.engine.session import SharedRead
from lease_reaper.kube.annotations import Wishes, read_wishes
from lease_reaper.kube.api import Api, ApiError
from lease_reaper.kube.inventory import Inventory, Shelf
from lease_reaper.kube.objects import Cluster
from lease_reaper.settings import Settings

log = logging.getLogger(__name__)


class ClusterWarden:
    def __init__(
        self,
        cluster: Cluster,
        api: Api,
        inventory: Inventory,
        settings: Settings,
        leads: Callable[[], bool],
    ) -> None:
        self._first_seen = cluster
        self._api = api
        self._inventory = inventory
        self._settings = settings
        self._leads = leads
        self._confirmed = True
        self._reads = SharedRead(self._read)

    @property
    def wishes(self) -> Wishes:
        cluster = self._inventory.clusters.items.get(self._first_seen.uid)
        if cluster is None:
            return Wishes(Mode.AUDIT)
        if cluster.owner is None:
            return read_wishes(cluster.annotations)
        # The cluster keeps the copy of its owner's annotations that it was made with.
        owner = self._inventory.owners[cluster.owner.kind].items.get(cluster.owner.uid)
        return read_wishes(owner.annotations) if owner else Wishes(Mode.AUDIT)

    @property
    def policy(self) -> Policy:
        wishes, hold = self.wishes, None
        if not self._leads():
            hold = Hold.NOT_LEADER
        elif not self._confirmed:
            hold = Hold.POLICY_UNKNOWN
        elif time.time() < wishes.paused_until:
            hold = Hold.PAUSED
        return replace(self._settings.policy(wishes.mode), hold=hold)

    async def refresh(self) -> None:
        """A watch can lag or stall unnoticed, so before a kill the objects are read themselves."""
        await self._reads.fresh()

    async def recover(self) -> None:
        """Stop saying that the policy is unknown, once it can be read again."""
        if not self._confirmed:
            await self.refresh()

    async def _read(self) -> None:
        uid, name = self._first_seen.uid, self._first_seen.name
        try:
            await self._reread(self._inventory.clusters, name, uid)
            cluster = self._inventory.clusters.items.get(uid)
            if cluster and (owner := cluster.owner):
                await self._reread(self._inventory.owners[owner.kind], owner.name, owner.uid)
        except ApiError as error:
            log.warning("Kills in %s are held until its mode can be read. %s", name, error)
            self._confirmed = False
        else:
            self._confirmed = True

    async def _reread(self, shelf: Shelf[Any], name: str, uid: str) -> None:
        body = await self._api.get(shelf.resource, self._first_seen.namespace, name)
        if body and body["metadata"]["uid"] == uid:
            shelf.put(body)
        else:
            shelf.drop(uid)
