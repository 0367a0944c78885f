"""Serves the HTTP routes of the long-running commands. No route changes anything."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from lease_reaper.model.errors import UsageError
from lease_reaper.views.documents import findings_document
from lease_reaper.views.log import why_not_writable
from lease_reaper.views.metrics import Metrics

# A health check. It returns what is wrong, or None if all is well.
Probe = Callable[[], str | None]
Handler = Callable[[web.Request], Awaitable[web.Response]]

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def application(
    cluster_metrics: Metrics,
    *,
    live: Probe = lambda: None,
    ready: Probe = lambda: None,
    findings: Handler | None = None,
    collectors: Iterable[Collector] = (),
) -> web.Application:
    """Build the web application that serves the metrics, the findings and the health probes.

    Without a handler for `findings`, anyone who can connect sees every finding.
    """
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in (cluster_metrics, *collectors):
        registry.register(collector)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _TEXT_FORMAT})

    async def all_findings(_: web.Request) -> web.Response:
        return web.json_response(findings_document(cluster_metrics.statuses()))

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/findings", findings or all_findings)
    app.router.add_get("/healthz", _probe(live))
    app.router.add_get("/readyz", _probe(ready))
    return app


def _probe(probe: Probe) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        fault = why_not_writable() or probe()
        return web.Response(status=503 if fault else 200, text=f"{fault or 'ok'}\n")

    return answer


@contextlib.asynccontextmanager
async def serving(app: web.Application, host: str, port: int) -> AsyncIterator[None]:
    """Serve the application during the block. An empty host means every IPv4 and IPv6 address."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            cure = "Choose another address with --listen."
            raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}. {cure}") from None
        yield
    finally:
        await runner.cleanup()
