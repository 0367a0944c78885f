"""The kopf controller: it watches, and hands each event to the inventory.

Only `on.event` handlers that return nothing are used. Every other kind makes kopf write to the
object, or add a finalizer (safety rule 9).

kopf runs in a thread and a loop of its own. On the main loop it would take over the signals and
cancel the engine's tasks when it exits, and stopping is the engine's job (safety rule 10).
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import kopf

from lease_reaper.kube.api import load_configuration
from lease_reaper.kube.inventory import Shelf

log = logging.getLogger(__name__)

# kopf reads the token only when it logs in.
_LOGIN_LASTS = timedelta(minutes=10)


async def watch(shelves: Sequence[Shelf[Any]], namespaces: Sequence[str]) -> None:
    """Returns when kopf gives up, as it does in a long outage of the API server."""
    loop = asyncio.get_running_loop()
    stop, ended = threading.Event(), asyncio.Event()

    def in_main_loop(action: Callable[[], object]) -> None:
        if not stop.is_set():
            loop.call_soon_threadsafe(action)

    def run() -> None:
        try:
            asyncio.run(_operate(shelves, namespaces, in_main_loop, stop))
        except Exception as error:
            log.warning("The watches have stopped, and will be started again: %r", error)
        finally:
            in_main_loop(ended.set)

    threading.Thread(target=run, name="kopf", daemon=True).start()
    try:
        await ended.wait()
    finally:
        stop.set()


async def _operate(
    shelves: Sequence[Shelf[Any]],
    namespaces: Sequence[str],
    in_main_loop: Callable[[Callable[[], object]], None],
    stop: threading.Event,
) -> None:
    registry, settings = kopf.OperatorRegistry(), _settings()
    kopf.on.login(registry=registry)(_log_in)

    def handler_for(shelf: Shelf[Any]) -> Any:
        async def hand_over(event: kopf.RawEvent, **_: object) -> None:
            body = dict(event["object"])
            in_main_loop(partial(shelf.hear, body, deleted=event["type"] == "DELETED"))

        return hand_over

    for shelf in shelves:
        resource = shelf.resource.api_version, shelf.resource.plural
        kopf.on.event(*resource, id=shelf.resource.plural, registry=registry)(handler_for(shelf))
        if shelf.selector:
            settings.watching.label_selectors[resource] = shelf.selector

    # Stopping is ours, so kopf's note that it ignores signals would only alarm.
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # kopf removes its finalizer wherever it finds it, even where another kopf operator put it.
    settings.persistence.finalizer = "leasereaper.dev/never-set"
    settings.posting.enabled = False
    # So that no right on CRDs or namespaces is needed.
    settings.scanning.disabled = True
    settings.process.ultimate_exiting_timeout = None
    # kopf keeps each listed pod whole until its queue has been idle this long.
    settings.queueing.idle_timeout = 0.01
    settings.watching.chunk_size = 100
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.networking.error_backoffs = (1, 2, 3)
    return settings


async def _log_in(**_: object) -> kopf.ConnectionInfo:
    configuration = await load_configuration()
    header = (await configuration.auth_settings()).get("BearerToken", {}).get("value")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        token=header.split()[-1] if header else None,
        expiration=datetime.now(UTC) + _LOGIN_LASTS,
    )
