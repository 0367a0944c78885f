"""The kopf handlers. Each one passes a watch event to the cache, and reconciling does the rest.

They are all `on.event` handlers that return nothing. Any other type of handler makes kopf write to
the object or add a finalizer, and the operator never writes to a pod or a Ray resource (safety rule
9).
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from lease_reaper.controller.cache import RAY_PODS, Cache, Store
from lease_reaper.kube.api import Login
from lease_reaper.runtime import tasks

log = logging.getLogger(__name__)

registry = kopf.OperatorRegistry()

# kopf reads the token only when it logs in, so the login must expire for a new token to be used.
_LOGIN_LIFETIME = timedelta(minutes=10)


@kopf.on.event("ray.io/v1", "rayclusters", registry=registry)
async def raycluster_changed(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    _apply(event, memo.cache.clusters)


@kopf.on.event("ray.io/v1", "rayservices", registry=registry)
async def rayservice_changed(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    _apply(event, memo.cache.owners["RayService"])


@kopf.on.event("ray.io/v1", "rayjobs", registry=registry)
async def rayjob_changed(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    _apply(event, memo.cache.owners["RayJob"])


@kopf.on.event("v1", "pods", registry=registry)
async def pod_changed(event: kopf.RawEvent, memo: Any, **_: Any) -> None:
    _apply(event, memo.cache.pods)


def _apply(event: kopf.RawEvent, store: Store[Any]) -> None:
    store.apply(dict(event["object"]), deleted=event["type"] == "DELETED")


@kopf.on.startup(registry=registry)
async def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    # kopf removes its finalizer wherever it finds one, even if another kopf operator added it. So
    # give it a name that nobody uses.
    settings.persistence.finalizer = "leasereaper.dev/never-set"
    settings.posting.enabled = False
    # Without scanning, kopf needs no permission to watch CRDs or namespaces.
    settings.scanning.disabled = True
    # Otherwise kopf would SIGKILL the process a few minutes after the watches are restarted.
    settings.process.ultimate_exiting_timeout = None
    # kopf keeps each listed pod in memory until its queue has been idle for this long.
    settings.queueing.idle_timeout = 0.01
    # Filter on the server. A filter in the decorator would still download every pod.
    settings.watching.label_selectors["v1", "pods"] = RAY_PODS
    settings.watching.chunk_size = 100
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    # After these retries kopf gives up, and the informer restarts it with its own back-off.
    settings.networking.error_backoffs = (1, 2, 3)


@kopf.on.login(registry=registry)
async def log_in(**_: Any) -> kopf.ConnectionInfo:
    configuration = await Login().configuration()
    header = (await configuration.auth_settings()).get("BearerToken", {}).get("value")
    return kopf.ConnectionInfo(
        server=configuration.host,
        proxy_url=configuration.proxy,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        token=header.split()[-1] if header else None,
        expiration=datetime.now(UTC) + _LOGIN_LIFETIME,
    )


async def watch(
    cache: Cache, namespaces: Sequence[str], reclaim_signals: Callable[[], None]
) -> None:
    """Feed the cache from kopf's watches, until kopf gives up."""
    await run_kopf("The watcher", registry, kopf.Memo(cache=cache), namespaces, reclaim_signals)


async def run_kopf(
    what: str,
    handlers: kopf.OperatorRegistry,
    memo: kopf.Memo,
    namespaces: Sequence[str],
    reclaim_signals: Callable[[], None],
) -> None:
    """Run kopf until it gives up, as it does in a long outage of the API server.

    At that point, and on SIGTERM, `kopf.operator` would cancel every task on the event loop,
    including the scanners. But a shutdown has to wait for the kills in progress (safety rule 10).
    So this function runs only kopf's own tasks, and calls `reclaim_signals` to replace kopf's
    signal handlers with ours.
    """
    running = await kopf.spawn_tasks(
        registry=handlers,
        memo=memo,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )
    reclaim_signals()
    try:
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await tasks.cancel(*running)
        errors = [error for task in running if not task.cancelled() and (error := task.exception())]
    log.warning("%s has stopped, and will be started again: %r", what, errors[:1])
