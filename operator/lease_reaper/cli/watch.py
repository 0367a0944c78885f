"""`lease-reaper watch` scans one cluster continuously, for clusters that have no operator."""

import asyncio
import logging

from lease_reaper.cli import wiring
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.settings import Settings
from lease_reaper.views import http, log
from lease_reaper.views.metrics import Metrics


def run(settings: Settings, where: wiring.Where) -> None:
    async def watch() -> None:
        async with wiring.way_to(settings, where) as way:
            await _watch(settings, way)

    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    asyncio.run(watch())


async def _watch(settings: Settings, way: wiring.Way) -> None:
    place = way.place
    listen = wiring.listen_address(settings, "127.0.0.1:8090")
    cluster = wiring.scanner(way, log.audit_trail({"namespace": place[0], "cluster": place[1]}))
    stopped = StopSignal()

    def ready() -> str | None:
        status = cluster.status()
        return str(status.error) if status.error else None if status.nodes else "Connecting."

    app = http.application(Metrics(lambda: {place: cluster.status()}), ready=ready)
    async with http.serving(app, listen.host, listen.port):
        message = "Watching %s in %s mode. Metrics are at http://%s/metrics."
        logging.getLogger(__name__).info(message, place[1], settings.policy().mode, listen)
        if notice := way.held_notice:
            logging.getLogger(__name__).warning("%s", notice)
        cluster.start()
        await stopped.wait()
        await cluster.stop()
