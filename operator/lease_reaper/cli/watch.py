"""`lease-reaper watch`."""

import asyncio
import logging

from lease_reaper.cli import wiring
from lease_reaper.reporting import http, log
from lease_reaper.reporting.metrics import Metrics
from lease_reaper.settings import Settings


def run(settings: Settings) -> None:
    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    asyncio.run(_watch(settings))


async def _watch(settings: Settings) -> None:
    address = wiring.address_of(settings)
    place = settings.namespace, settings.cluster or str(address)
    listen = wiring.listen_address(settings, "127.0.0.1:8090")
    trail = log.audit_trail({"namespace": place[0], "cluster": place[1]})
    cluster = wiring.one_cluster(settings, trail)
    stopped = wiring.stop_signal()

    def ready() -> str | None:
        status = cluster.status()
        return str(status.error) if status.error else None if status.nodes else "Connecting."

    app = http.application(Metrics(lambda: {place: cluster.status()}), ready=ready)
    async with http.serving(app, *listen):
        message = "Watching %s in %s mode. Metrics are at http://%s/metrics."
        logging.getLogger(__name__).info(message, address, settings.policy().mode, listen)
        cluster.start()
        await stopped.wait()
        await cluster.stop()
