"""Gives each RayCluster a steward, for as long as it exists and this replica leads."""

import asyncio
import logging
from collections.abc import Iterator

from aiohttp import web
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lease_reaper.engine import clock
from lease_reaper.kube import archive
from lease_reaper.kube.api import Api, ApiError, default_namespace
from lease_reaper.kube.desk import Desk
from lease_reaper.kube.discovery import Discovery
from lease_reaper.kube.election import Election
from lease_reaper.kube.events import Herald
from lease_reaper.kube.inventory import Inventory
from lease_reaper.kube.steward import Steward
from lease_reaper.reporting import http
from lease_reaper.reporting.documents import Statuses
from lease_reaper.reporting.metrics import Metrics
from lease_reaper.settings import Settings
from lease_reaper.sidecar_contract import POLICY_ROUTE

log = logging.getLogger(__name__)

# Pods change in bursts.
_DEBOUNCE = 0.2


class Operator(Collector):
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._inventory = Inventory()
        self._herald = Herald(api)
        # The lists only back up the watches, and are the larger cost in a large cluster.
        self._relist_interval = 2 * settings.sweep_interval_seconds
        self._discovery = Discovery(
            api, self._inventory, settings.watch_namespaces, self._relist_interval
        )
        self._election = None
        if settings.leader_election:
            self._election = Election(
                api,
                settings.leader_election_namespace or default_namespace(),
                settings.leader_election_name,
                settings.leader_election_lease_seconds,
                self._inventory.changed.set,
            )
        self._stewards: dict[str, Steward] = {}
        self._leaving: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._untidy = asyncio.Event()

    def application(self) -> web.Application:
        app = http.application(
            Metrics(self._statuses),
            live=self._discovery.stalled,
            ready=lambda: self._discovery.unready,
            collectors=[self],
        )
        app.router.add_get(POLICY_ROUTE, Desk(self._api, self._inventory, self._settings).answer)
        return app

    def collect(self) -> Iterator[Metric]:
        meaning = "1 on the replica that inspects and reaps."
        yield GaugeMetricFamily("lease_reaper_leader", meaning, value=self._leads())

    async def run(self, stopped: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            managing = [group.create_task(job) for job in (self._assign(), self._tidy())]
            jobs = [self._discovery.run(), self._herald.run()]
            jobs += [self._election.run()] if self._election else []
            serving = [group.create_task(job) for job in jobs]
            await stopped.wait()
            log.info("Stopping.")
            for task in managing:
                task.cancel()
            for uid in list(self._stewards):
                self._dismiss(uid)
            # The Lease is still being renewed, so nobody else starts on the kills under way.
            await asyncio.gather(*self._leaving.values())
            await self._herald.flush(2)
            for task in serving:
                task.cancel()
        if self._election:
            await self._election.resign()

    def _leads(self) -> bool:
        return self._election is None or self._election.leads()

    def _statuses(self) -> Statuses:
        stewards = self._stewards.values()
        return {(s.cluster.namespace, s.cluster.name): s.engine.status() for s in stewards}

    async def _assign(self) -> None:
        inventory = self._inventory
        while True:
            await inventory.changed.wait()
            await asyncio.sleep(_DEBOUNCE)
            inventory.changed.clear()
            # A standby runs no engine, so two replicas never count one leak.
            active = self._leads() and not self._discovery.unready
            wanted = inventory.current_clusters() if active else {}
            for uid in self._stewards.keys() - wanted.keys():
                self._dismiss(uid)
            pods = inventory.pods_by_cluster()
            for uid, cluster in wanted.items():
                # Two stewards must never share a report.
                if (cluster.namespace, cluster.name) in self._leaving:
                    continue
                if uid not in self._stewards:
                    self._stewards[uid] = Steward(
                        cluster, self._api, inventory, self._herald, self._settings, self._leads
                    )
                self._stewards[uid].update(cluster, pods.get(uid, []))

    def _dismiss(self, uid: str) -> None:
        steward = self._stewards.pop(uid)
        place = steward.cluster.namespace, steward.cluster.name

        def left(_: object) -> None:
            del self._leaving[place]
            self._inventory.changed.set()
            self._untidy.set()

        self._leaving[place] = steward.stop()
        self._leaving[place].add_done_callback(left)

    async def _tidy(self) -> None:
        def in_use(*place: str) -> bool:
            return place in self._leaving or self._inventory.named(*place) is not None

        while True:
            await clock.wait(self._untidy, self._relist_interval)
            self._untidy.clear()
            if self._leads() and not self._discovery.unready:
                try:
                    await archive.tidy(self._api, self._settings.watch_namespaces or [None], in_use)
                except ApiError as error:
                    log.warning("The reports of gone clusters were not tidied. %s", error)
