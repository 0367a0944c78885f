"""These are the kopf handlers. Each hands an event to the cache, and reconciling does the rest.

They are all `on.event` handlers that return nothing. Every other kind makes kopf write to the
object or add a finalizer, and the operator writes to no pod or Ray resource (safety rule 9).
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

# kopf reads the token only when it logs in.
_LOGIN_LASTS = timedelta(minutes=10)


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
    # kopf removes its finalizer wherever it finds it, even where another kopf operator put it.
    settings.persistence.finalizer = "leasereaper.dev/never-set"
    settings.posting.enabled = False
    # So that no right on CRDs or namespaces is needed.
    settings.scanning.disabled = True
    # Or kopf would SIGKILL the process some minutes after the watches were restarted.
    settings.process.ultimate_exiting_timeout = None
    # kopf keeps each listed pod whole until its queue has been idle this long.
    settings.queueing.idle_timeout = 0.01
    # A filter in the decorator would still download every pod.
    settings.watching.label_selectors["v1", "pods"] = RAY_PODS
    settings.watching.chunk_size = 100
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    # Then it gives up, and the informer tries again with a back-off of its own.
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
        expiration=datetime.now(UTC) + _LOGIN_LASTS,
    )


async def watch(
    cache: Cache, namespaces: Sequence[str], reclaim_signals: Callable[[], None]
) -> None:
    await run_kopf("The watcher", registry, kopf.Memo(cache=cache), namespaces, reclaim_signals)


async def run_kopf(
    what: str,
    handlers: kopf.OperatorRegistry,
    memo: kopf.Memo,
    namespaces: Sequence[str],
    reclaim_signals: Callable[[], None],
) -> None:
    """Run kopf until it gives up, as it does in a long outage of the API server.

    `kopf.operator` would then cancel every task on the loop, the scanners' too, and it answers
    SIGTERM in the same way. But stopping has to wait for the kills under way (safety rule 10). So
    we run only kopf's own tasks, and take the signals back.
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
