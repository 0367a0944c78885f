"""Gets the sidecar's policy, which says what it may kill, from the operator.

Whenever the operator does not answer, the sidecar falls back to `audit` and kills nothing. A
sidecar that has no operator takes its policy from its own flags.

The answer also says whether the operator inspects this node. If so, the sidecar leaves to the
operator the kinds of finding that both can see, so that only one of the two reaps each leak.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

import aiohttp
from pydantic import BaseModel, ValidationError

from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.reads.ports import Dormant
from lease_reaper.settings import Settings
from lease_reaper.sidecar_contract import POLICY_ROUTE

log = logging.getLogger(__name__)

# Makes an HTTP GET request with a URL and a query, and returns the body of the reply.
Get = Callable[[str, Mapping[str, str]], Awaitable[bytes]]

_TIMEOUT = aiohttp.ClientTimeout(total=5)
# After this many unanswered requests in a row, the operator may no longer be inspecting this node.
# The sidecar then audits the operator's kinds too.
_MISSED_ANSWERS_BEFORE_TAKEOVER = 3


class _OperatorAnswer(BaseModel, strict=True):
    """The JSON that the operator's `/policy` returns."""

    mode: Mode
    hold: Hold | None
    reap_unresponsive_workers: bool
    reap_orphan_children: bool
    # How long a dead actor may take to shut down. None means that there is no limit.
    graceful_shutdown_seconds: float | None
    operator_inspects_node: bool
    # None while the cluster has no LeaseReport.
    findings_key_digest: str | None = None
    # The kinds of finding that the operator looks for.
    kinds: list[str]


async def _get(url: str, query: Mapping[str, str]) -> bytes:
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as http,
            http.get(url, params=query, allow_redirects=False) as reply,
        ):
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ReadError(Cause.UNREACHABLE, str(error) or "no answer in time") from None


class RemotePolicy:
    """The sidecar's source of policy, which polls the operator's `/policy`.

    Until the operator first answers, the sidecar audits every kind of finding.
    """

    def __init__(self, settings: Settings, get: Get = _get) -> None:
        self._settings = settings
        self._get = get
        self._url = settings.operator_url and settings.operator_url.rstrip("/") + POLICY_ROUTE
        self._request_lock = asyncio.Lock()
        self._missed_answers = 0
        self._node_id = ""
        self.graceful_shutdown = 0.0
        self.findings_key_digest: str | None = None
        before_first_answer = Policy(audits_because="The operator has not answered yet.")
        self.policy = before_first_answer if self._url else settings.policy()

    async def refresh(self) -> None:
        """Ask the operator for an uncached policy. The scanner does this before each kill."""
        await self._ask({"fresh": "true"})

    async def introduce(self, node_id: str) -> None:
        """Record the raylet's node id. If the id is new, get its policy before the first scan."""
        if node_id != self._node_id:
            self._node_id = node_id
            await self._ask({})
            self.raise_if_off()

    def raise_if_off(self) -> None:
        if self.policy.mode is Mode.OFF:
            raise Dormant("The mode is off.", nodes_remain=True)

    async def follow(self, switched: Callable[[], None]) -> None:
        """Poll the operator for ever. Call `switched` when the mode changes to or from `off`."""
        was_off = False
        while True:
            await self._ask({})
            if was_off != (self.policy.mode is Mode.OFF):
                was_off = not was_off
                switched()
            # The sidecars of a cluster start together, so a random delay spreads out their
            # requests.
            await asyncio.sleep(self._settings.sweep_interval_seconds * random.uniform(0.2, 0.25))

    async def _ask(self, query: Mapping[str, str]) -> None:
        if not self._url:
            return
        # Send one request at a time. Otherwise a slow, older answer could overwrite the answer that
        # a kill relies on.
        async with self._request_lock:
            place = {"namespace": self._settings.namespace, "cluster": self._settings.cluster}
            try:
                reply = await self._get(self._url, {**query, **place, "node": self._node_id})
                self._accept(_OperatorAnswer.model_validate_json(reply))
            except ReadError as error:
                self._fall_back_to_audit(str(error))
            except ValidationError:
                self._fall_back_to_audit(
                    "this sidecar cannot read the operator's reply. "
                    "Give the sidecar and the operator the same release."
                )

    def _accept(self, answer: _OperatorAnswer) -> None:
        settings, shutdown = self._settings, answer.graceful_shutdown_seconds
        self._missed_answers = 0
        self.findings_key_digest = answer.findings_key_digest
        self.graceful_shutdown = math.inf if shutdown is None else shutdown
        # A mode that is set on the sidecar can turn the operator's `enforce` off, but never on.
        own_mode_applies = "mode" in settings.model_fields_set and answer.mode is Mode.ENFORCE
        operator_kinds = answer.kinds if answer.operator_inspects_node else ()
        self.policy = Policy(
            mode=settings.policy(None if own_mode_applies else answer.mode).mode,
            reap_unresponsive_workers=answer.reap_unresponsive_workers,
            reap_orphan_children=answer.reap_orphan_children,
            hold=answer.hold,
            delegated=frozenset(kind for kind in REMOTE_KINDS if kind in operator_kinds),
        )

    def _fall_back_to_audit(self, cause: str) -> None:
        because = f"The operator does not answer, so nothing is killed: {cause}"
        self._missed_answers += 1
        if self._missed_answers == 1:
            log.warning("%s", because)
        delegated = (
            self.policy.delegated
            if self._missed_answers < _MISSED_ANSWERS_BEFORE_TAKEOVER
            else frozenset()
        )
        self.policy = replace(
            self.policy, mode=Mode.AUDIT, delegated=delegated, audits_because=because
        )
