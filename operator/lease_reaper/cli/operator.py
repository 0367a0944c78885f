"""`lease-reaper operator`."""

import asyncio
import logging
import os

from lease_reaper.cli import wiring
from lease_reaper.kube.api import Api
from lease_reaper.kube.operator import Operator
from lease_reaper.reporting import http, log
from lease_reaper.settings import Settings


def run(settings: Settings) -> None:
    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    # Without it kopf looks up its user's name, and fails under a uid that has none.
    os.environ.setdefault("POD_ID", "ray-lease-reaper")
    asyncio.run(_operate(settings))


async def _operate(settings: Settings) -> None:
    listen = wiring.listen_address(settings, ":8080")
    stopped = wiring.stop_signal()
    async with Api() as api:
        operator = Operator(api, settings)
        async with http.serving(operator.application(), *listen):
            logging.getLogger(__name__).info(
                "Watching the RayClusters of %s. The default mode is %s.",
                ", ".join(settings.watch_namespaces) or "every namespace",
                settings.policy().mode,
            )
            await operator.run(stopped)
