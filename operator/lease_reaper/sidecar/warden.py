"""A sidecar's policy. With an operator it is the operator's, and no answer means `audit`."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import replace

import aiohttp
from pydantic import BaseModel, ValidationError

from lease_reaper.core.findings import Hold
from lease_reaper.core.policy import Mode, Policy
from lease_reaper.settings import Settings
from lease_reaper.sidecar_contract import POLICY_ROUTE

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=5)


class _Answer(BaseModel, strict=True):
    mode: Mode
    hold: Hold | None
    reap_unresponsive_workers: bool
    reap_orphan_children: bool
    # None for no limit.
    graceful_shutdown_seconds: float | None
    operator_inspects_node: bool


class SidecarWarden:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._url = settings.operator_url and settings.operator_url.rstrip("/") + POLICY_ROUTE
        self._asking = asyncio.Lock()
        self._answered = True
        self.node_id = ""
        self.graceful_shutdown = 0.0
        self.policy = Policy() if self._url else settings.policy()
        # Whether the kinds that the operator can see too are this sidecar's to handle.
        self.stands_in = not self._url

    async def refresh(self) -> None:
        await self._ask({"fresh": "true"})

    async def follow(self, switched: Callable[[], None]) -> None:
        """Keep the policy current, and say when the mode goes to `off` or comes back."""
        was_off = False
        while self._url:
            await self._ask({})
            if was_off != (self.policy.mode is Mode.OFF):
                was_off = not was_off
                switched()
            await asyncio.sleep(self._settings.sweep_interval_seconds / 4)

    async def _ask(self, query: dict[str, str]) -> None:
        # One at a time, or a slow old answer could overwrite the one that a kill relies on.
        async with self._asking:
            if not self._url:
                return
            settings = self._settings
            query |= {"namespace": settings.namespace, "cluster": settings.cluster}
            try:
                answer = await _fetch(self._url, query | {"node": self.node_id})
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                if self._answered:
                    cause = str(error) or "no answer in time"
                    log.warning("The operator does not answer, so nothing is killed: %s", cause)
                self._answered, self.policy = False, replace(self.policy, mode=Mode.AUDIT)
                return
            self._answered, self.stands_in = True, not answer.operator_inspects_node
            shutdown = answer.graceful_shutdown_seconds
            self.graceful_shutdown = math.inf if shutdown is None else shutdown
            # A mode that is set here can only hold the operator's back.
            restrained = "mode" in settings.model_fields_set and answer.mode is Mode.ENFORCE
            self.policy = Policy(
                mode=settings.policy(None if restrained else answer.mode).mode,
                reap_unresponsive_workers=answer.reap_unresponsive_workers,
                reap_orphan_children=answer.reap_orphan_children,
                hold=answer.hold,
            )


async def _fetch(url: str, query: dict[str, str]) -> _Answer:
    async with (
        aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as http,
        http.get(url, params=query, allow_redirects=False) as reply,
    ):
        return _Answer.model_validate_json(await reply.read())
