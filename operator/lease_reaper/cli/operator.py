"""`lease-reaper operator` runs one replica of the operator, and serves its HTTP routes."""

import asyncio
import logging
import os
from functools import partial
from typing import Any

from aiohttp import web

from lease_reaper.cli import wiring
from lease_reaper.controller import handlers
from lease_reaper.controller.cluster import Connections
from lease_reaper.controller.findings_endpoint import FindingsEndpoint
from lease_reaper.controller.metrics import OperatorMetrics
from lease_reaper.controller.operator import Operator
from lease_reaper.kube.api import Api
from lease_reaper.model.errors import UsageError
from lease_reaper.raycluster.address import Address
from lease_reaper.runtime import tasks
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.settings import PREFIX, Settings
from lease_reaper.sidecar_contract import POLICY_ROUTE
from lease_reaper.views import http, log
from lease_reaper.views.metrics import Metrics


def run(settings: Settings) -> None:
    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    # Without POD_ID, kopf looks up the user's name, and fails under a uid that has none.
    os.environ.setdefault("POD_ID", "ray-lease-reaper")
    asyncio.run(_operate(settings))


async def _operate(settings: Settings) -> None:
    listen = wiring.listen_address(settings, ":8080")
    stopped = StopSignal()
    async with Api() as api:
        watch = partial(handlers.watch, reclaim_signals=stopped.listen)
        operator = Operator(Connections(api, watch), settings)
        async with http.serving(routes(operator), listen.host, listen.port):
            logging.getLogger(__name__).info(
                "Watching the RayClusters of %s. The default mode is %s.",
                ", ".join(settings.watch_namespaces) or "every namespace",
                settings.policy().mode,
            )
            webhook = _start_webhook(api, operator, settings, stopped)
            await operator.run(stopped)
            await tasks.cancel(*webhook)


def _start_webhook(
    api: Api, operator: Operator, settings: Settings, stopped: StopSignal
) -> list[asyncio.Task[Any]]:
    if not settings.webhook_listen:
        return []
    from lease_reaper.webhook import server

    if not (at := Address.parse(settings.webhook_listen, any_host=True)):
        raise UsageError(f"{PREFIX}WEBHOOK_LISTEN={settings.webhook_listen!r} is not [HOST]:PORT.")
    return server.start(api, operator.cache, settings, at, stopped.listen)


def routes(operator: Operator) -> web.Application:
    app = http.application(
        Metrics(operator.statuses),
        live=operator.why_not_live,
        ready=operator.why_not_ready,
        findings=FindingsEndpoint(operator).handle,
        collectors=[OperatorMetrics(operator)],
    )
    app.router.add_get(POLICY_ROUTE, operator.policy_endpoint.handle)
    return app
