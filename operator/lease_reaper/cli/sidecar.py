"""`lease-reaper sidecar` scans the raylet in its own pod, and that raylet's processes.

It shares the pod with Ray, so a problem with Ray or the operator never makes it exit or fail a
probe.
"""

import asyncio
import contextlib
import logging
from functools import partial

from lease_reaper.cli import wiring
from lease_reaper.model.errors import UsageError
from lease_reaper.raycluster.address import gcs_address, ip_of
from lease_reaper.runtime import clock, tasks
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.settings import Settings
from lease_reaper.sidecar.findings_endpoint import FindingsEndpoint
from lease_reaper.sidecar.policy import RemotePolicy
from lease_reaper.sidecar.scanner import sidecar_scanner
from lease_reaper.sidecar_contract import SIDECAR_PORT
from lease_reaper.views import http, log, sentences
from lease_reaper.views.metrics import SidecarMetrics

_log = logging.getLogger(__name__)

# For this long, or until the first successful scan, Ray counts as still starting. A native sidecar
# starts before Ray, and a worker pod may wait a long time for its head.
_RAY_STARTUP_SECONDS = 600


def run(settings: Settings) -> None:
    if settings.operator_url and not (settings.namespace and settings.cluster):
        needed = "LEASE_REAPER_NAMESPACE and LEASE_REAPER_CLUSTER"
        raise UsageError(f"With LEASE_REAPER_OPERATOR_URL, set {needed} too.")
    log.configure(settings.log_level)
    wiring.keep_the_heap_small()
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    stopped = StopSignal()
    listen = wiring.listen_address(settings, f"127.0.0.1:{SIDECAR_PORT}")
    gcs = gcs_address(settings.address) if settings.address else None
    place = settings.namespace, settings.cluster or "local"
    source = RemotePolicy(settings)
    worked, startup_ends = asyncio.Event(), clock.now() + _RAY_STARTUP_SECONDS
    trail = log.audit_trail(
        {"namespace": place[0], "cluster": place[1]},
        is_starting=lambda: not worked.is_set() and clock.now() < startup_ends,
    )
    scanner = sidecar_scanner(settings, gcs, source, trail)
    metrics = SidecarMetrics(lambda: {place: scanner.status()}, alone=not settings.operator_url)
    ip = ip_of(listen.host)
    is_private = ip.is_loopback if ip else listen.host == "localhost"
    findings = FindingsEndpoint(metrics.statuses, source, is_private=is_private)
    app = http.application(metrics, findings=findings.handle)
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(http.serving(app, listen.host, listen.port))
        except UsageError as error:
            # Two pods on the host's network may want the same port. Exiting would harm Ray's pod.
            _log.error("%s Going on without /metrics.", error)
        mode = "The operator sets the mode." if settings.operator_url else ""
        _log.info("Watching the raylet here. %s", mode or f"The mode is {source.policy.mode}.")
        reconnect = partial(scanner.prompt, reconnect=True)
        following = tasks.supervise("policy", partial(source.follow, reconnect))
        telling = tasks.supervise("health", partial(_say_when_it_works, scanner, worked))
        scanner.start()
        await stopped.wait()
        await scanner.stop()
        await tasks.cancel(following, telling)


async def _say_when_it_works(scanner: ClusterScanner, worked: asyncio.Event) -> None:
    """Log when the sidecar starts to work or recovers, so a healthy log ends with no warning."""
    works = False
    while True:
        await asyncio.sleep(1)
        status = scanner.status()
        did, works = works, status.inspected and not status.policy.audits_because
        if works and not did:
            worked.set()
            node, mode = status.nodes[0].node, status.policy.mode
            _log.info(
                "The sidecar works: it inspects node %s in %s mode.", sentences.place(node), mode
            )
