"""`lease-reaper sidecar`. No trouble with Ray or the operator makes it exit or fail a probe."""

import asyncio
import contextlib
import logging

from lease_reaper.cli import wiring
from lease_reaper.core.errors import UsageError
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.reporting import http, log
from lease_reaper.reporting.metrics import SidecarMetrics
from lease_reaper.settings import Settings
from lease_reaper.sidecar.engine import sidecar_engine
from lease_reaper.sidecar.warden import SidecarWarden
from lease_reaper.sidecar_contract import SIDECAR_PORT

_log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    if settings.operator_url and not (settings.namespace and settings.cluster):
        needed = "LEASE_REAPER_NAMESPACE and LEASE_REAPER_CLUSTER"
        raise UsageError(f"With LEASE_REAPER_OPERATOR_URL, set {needed} too.")
    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    stopped = wiring.stop_signal()
    listen = wiring.listen_address(settings, f"127.0.0.1:{SIDECAR_PORT}")
    gcs = gcs_address(settings.address) if settings.address else None
    place = settings.namespace, settings.cluster or "local"
    warden = SidecarWarden(settings)
    trail = log.audit_trail({"namespace": place[0], "cluster": place[1]})
    engine = sidecar_engine(settings, gcs, warden, trail)
    metrics = SidecarMetrics(lambda: {place: engine.status()}, alone=not settings.operator_url)
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(http.serving(http.application(metrics), *listen))
        except UsageError as error:
            # Two pods on the host's network want the same port. Ray's pod must not suffer for it.
            _log.error("%s Going on without /metrics.", error)
        source = "The operator sets the mode." if settings.operator_url else ""
        _log.info("Watching the raylet here. %s", source or f"The mode is {warden.policy.mode}.")
        following = asyncio.create_task(warden.follow(lambda: engine.prompt(reconnect=True)))
        engine.start()
        await stopped.wait()
        await engine.stop()
        following.cancel()
