"""`lease-reaper ui` serves the page from the user's own machine. It only reads."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace

from lease_reaper.cli import wiring
from lease_reaper.kube.api import Api, ApiError, Login
from lease_reaper.page import browser as web_browser
from lease_reaper.page.live_source import LiveSource
from lease_reaper.page.routes import routes_for
from lease_reaper.page.server import serving
from lease_reaper.page.snapshot import Scope, Source
from lease_reaper.page.stored_source import StoredSource
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.reports.fleet import list_reports
from lease_reaper.runtime import tasks
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.settings import Settings


def run(
    settings: Settings,
    where: wiring.Where,
    *,
    by_address: bool,
    everywhere: bool,
    port: int,
    browser: bool,
) -> None:
    async def serve() -> None:
        async with (
            _source(settings, where, by_address, everywhere) as source,
            serving(routes_for(source), port) as server,
        ):
            stopped = asyncio.create_task(StopSignal().wait())
            print(server.link, flush=True)
            print("Open that link, and keep it to yourself. Ctrl-C stops.", file=sys.stderr)
            if browser and web_browser.has_browser():
                web_browser.open_link(server.one_time_link())
            reading = asyncio.create_task(source.run())
            await asyncio.wait([reading, stopped], return_when=asyncio.FIRST_COMPLETED)
            await tasks.cancel(reading, stopped)
            if not reading.cancelled():
                reading.result()

    # The page shows what goes wrong with a read. Only bugs belong in the terminal.
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(serve())


def scope_of(settings: Settings, where: wiring.Where) -> Scope:
    """The scope of one cluster, given by its name or else by its address."""
    if where.name is None:
        return Scope(address=str(gcs_address(settings.address or os.environ.get("RAY_ADDRESS"))))
    return _in_kubernetes(settings, where)


def _in_kubernetes(settings: Settings, where: wiring.Where) -> Scope:
    namespace = settings.namespace or Login(where.context, where.kubeconfig).namespace()
    return Scope(namespace, where.name, context=where.context, kubeconfig=where.kubeconfig)


@contextlib.asynccontextmanager
async def _source(
    settings: Settings, where: wiring.Where, by_address: bool, everywhere: bool
) -> AsyncIterator[Source]:
    """Prefer the operator's reports, which need the fewest rights and cost Ray nothing."""
    if not by_address:
        login = Login(where.context, where.kubeconfig)
        # A kubeconfig that is missing or wrong ends the command at once.
        await login.configuration()
        # The page and its commands stay with this cluster if the user switches the current context.
        where = replace(where, context=login.context_name())
        scope = _in_kubernetes(settings, where)
        if not (where.name and await _has_no_report(login, scope)):
            yield StoredSource(replace(scope, namespace=None) if everywhere else scope, settings)
            return
    async with wiring.way_to(settings, where) as way:
        yield LiveSource(way.connect, way.tuning, scope_of(settings, where))


async def _has_no_report(login: Login, scope: Scope) -> bool:
    assert scope.name
    try:
        async with Api(login) as api:
            return not any(x.is_of(scope.name) for x in await list_reports(api, scope.namespace))
    except ApiError as error:
        return error.status in (403, 404)
