"""Serves the webhook with kopf, on every replica.

This is a second instance of kopf, separate from the one that runs the watches. That one is
restarted in an outage, and does not run until KubeRay is installed.

Helm owns the MutatingWebhookConfiguration, because the one that kopf would write has a timeout of
30 s and no namespace selector.
"""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kopf

from lease_reaper.controller import handlers
from lease_reaper.controller.cache import Cache
from lease_reaper.kube.api import Api
from lease_reaper.raycluster.address import Address
from lease_reaper.runtime import tasks
from lease_reaper.settings import Settings
from lease_reaper.webhook.admission import Admission
from lease_reaper.webhook.certificates import Certificates

log = logging.getLogger(__name__)

registry = kopf.OperatorRegistry()
kopf.on.startup(registry=registry)(handlers.configure)
kopf.on.login(registry=registry)(handlers.log_in)

# How often kopf checks the certificate's file, and so how soon it serves a renewed certificate.
_CERTIFICATE_CHECK_SECONDS = 5


@kopf.on.startup(registry=registry)
async def listen(settings: kopf.OperatorSettings, memo: Any, **_: Any) -> None:
    settings.admission.server = memo.server


@kopf.on.mutate("v1", "pods", id="sidecar", operations=["CREATE"], registry=registry)
async def pod_created(body: kopf.Body, patch: kopf.Patch, memo: Any, **_: Any) -> None:
    try:
        pod = await memo.admission.admit(dict(body))
    except Exception:
        # kopf would turn the exception into a denial, which `failurePolicy: Ignore` does not cover.
        log.exception("The webhook failed, and has left a pod as it was.")
    else:
        patch.update(metadata=pod["metadata"], spec=pod["spec"])


def start(
    api: Api, cache: Cache, settings: Settings, at: Address, reclaim_signals: Callable[[], None]
) -> list[asyncio.Task[Any]]:
    """Start the webhook, and return its tasks for the caller to cancel."""
    admission, folder = Admission(api, cache, settings), Path(settings.webhook_certificates)
    certificate, key = folder / "tls.crt", folder / "tls.key"
    jobs = {"image pulls": admission.follow_image_pulls}
    if settings.webhook_makes_certificates:
        # The certificate and its key share one file, so that both are replaced atomically.
        certificate = key = folder / "tls.pem"
        jobs["certificates"] = Certificates(api, settings.webhook_name, certificate).run

    async def serve() -> None:
        if not certificate.exists():
            log.info("The webhook waits for its certificate in %s.", folder)
        while not certificate.exists():  # noqa: ASYNC110
            await asyncio.sleep(1)
        server = kopf.WebhookServer(
            addr=at.host or None,
            port=at.port,
            certfile=certificate,
            pkeyfile=key,
            file_check_interval=_CERTIFICATE_CHECK_SECONDS,
        )
        log.info("The webhook listens on %s.", at)
        memo = kopf.Memo(admission=admission, server=server)
        await handlers.run_kopf("The webhook", registry, memo, (), reclaim_signals)

    return [tasks.supervise(name, job) for name, job in {**jobs, "webhook": serve}.items()]
