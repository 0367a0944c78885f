"""Collects what a cluster's sidecars have found, for its report. Their metrics are their own.

A sidecar that does not answer, or says that it cannot see, is a blind spot and is named as one.
What it last reported stays on show meanwhile.
"""

import json
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from lease_reaper.kube.objects import Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.findings import Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.model.text import printable
from lease_reaper.raycluster.address import Address
from lease_reaper.reporting.documents import Document
from lease_reaper.reports.build import MALFORMED, fits_a_report
from lease_reaper.runtime import clock, tasks
from lease_reaper.sidecar_contract import SIDECAR_PORT

# Gets `/findings` from the sidecar at a host. With the key, the answer includes names.
AskSidecar = Callable[[str, str | None], Awaitable[bytes]]

_AT_ONCE = 32
_LARGEST_REPLY = 4 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def ask_sidecar(host: str, key: str | None, port: int = SIDECAR_PORT) -> bytes:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"http://{Address(host, port)}/findings"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, auto_decompress=False) as http,
            http.get(url, headers=headers, allow_redirects=False, raise_for_status=True) as reply,
        ):
            if (reply.content_length or math.inf) > _LARGEST_REPLY:
                raise ReadError(Cause.TOO_LARGE, "its reply is too large")
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ReadError(Cause.UNREACHABLE, str(error) or "no answer in time") from None


@dataclass
class _Sidecar:
    retries: tasks.Backoff
    findings: list[Document] = field(default_factory=list)
    # Why its findings may not be all that there is to find. It follows "The sidecar of POD".
    blind_spot: str | None = "has not been asked yet."
    due: float = 0


class Sidecars:
    """Each is asked once a scan, and sooner while it is a blind spot."""

    def __init__(self, ask: AskSidecar, interval: float) -> None:
        self._ask = ask
        self._interval = interval
        self._by_host: dict[str, _Sidecar] = {}

    @property
    def findings(self) -> list[Document]:
        return [finding for sidecar in self._by_host.values() for finding in sidecar.findings]

    def taken_over(self) -> Iterator[tuple[str, str]]:
        """The node and the subject of each finding that a sidecar has proven."""
        proven = (each for each in self.findings if each["outcome"] != Outcome.SUSPECT)
        return ((str(each["node_id"]), str(each["subject"])) for each in proven)

    def blind_spots(self, pods: Sequence[Pod]) -> dict[str, str | None]:
        """By pod: why its sidecar cannot be relied on, or None if it can."""
        # The sidecar of a terminating pod rightly outlives Ray.
        asked = [pod for pod in pods if pod.has_sidecar and pod.ips and not pod.terminating]
        unasked = _Sidecar(tasks.Backoff())
        return {pod.name: self._by_host.get(pod.ips[0], unasked).blind_spot for pod in asked}

    async def poll(self, pods: Sequence[Pod], key: str | None = None) -> bool:
        """Ask those that are due. Returns whether any was."""
        hosts = sorted({pod.ips[0] for pod in pods if pod.has_sidecar and pod.ips})
        self._by_host = {
            host: self._by_host.get(host) or _Sidecar(tasks.Backoff(5, self._interval))
            for host in hosts
        }
        due = [host for host in hosts if self._by_host[host].due <= clock.now()]
        await tasks.for_each(due, partial(self._poll, key=key), _AT_ONCE)
        return bool(due)

    async def _poll(self, host: str, key: str | None) -> None:
        sidecar = self._by_host[host]
        try:
            sidecar.findings, sidecar.blind_spot = _read(json.loads(await self._ask(host, key)))
        except ReadError as error:
            sidecar.blind_spot = f"does not answer: {error}."
        except MALFORMED:
            sidecar.blind_spot = "gives an answer that cannot be read."
        if not sidecar.blind_spot:
            sidecar.retries.reset()
        sidecar.due = clock.now() + (
            sidecar.retries.next() if sidecar.blind_spot else self._interval
        )


def _read(reply: Document) -> tuple[list[Document], str | None]:
    """It comes from a user's pod, and perhaps from a later release. Only what fits is kept."""
    findings: list[Document] = []
    strange: list[Document] = []
    for finding in reply["findings"]:
        (findings if fits_a_report(finding) else strange).append(finding)
    if strange:
        kind = printable(str(strange[0]["kind"]), 60)
        return findings, f"has a finding ({kind}) that this operator cannot read. Upgrade it."
    if reply["complete"] is True:
        return findings, None
    for cluster in reply.get("clusters", ()):
        if cluster["mode"] == Mode.OFF:
            return findings, "is off."
        for error in filter(None, [cluster["error"], *cluster["nodes"]["uninspected"]]):
            return findings, f"cannot see: {printable(str(error['message']), 400)}"
    return findings, "has not finished looking."
