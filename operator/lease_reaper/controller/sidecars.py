"""Collects the findings of a cluster's sidecars for its report. Sidecars export their own metrics.

If a sidecar does not answer, or says that it cannot inspect its node, the report names it. The last
findings of a sidecar that does not answer stay in the report.
"""

import json
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from lease_reaper.kube.objects import Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.model.text import printable
from lease_reaper.raycluster.address import Address
from lease_reaper.reports.build import MALFORMED, fits_a_report, stored_finding
from lease_reaper.runtime import clock, tasks
from lease_reaper.sidecar_contract import SIDECAR_PORT
from lease_reaper.views.documents import Document

# A function that gets `/findings` from the sidecar at a host. With the key, the answer includes
# names.
AskSidecar = Callable[[str, str | None], Awaitable[bytes]]

_CONCURRENT_REQUESTS = 32
_MAX_REPLY_BYTES = 4 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def ask_sidecar(host: str, key: str | None, port: int = SIDECAR_PORT) -> bytes:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"http://{Address(host, port)}/findings"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, auto_decompress=False) as http,
            http.get(url, headers=headers, allow_redirects=False, raise_for_status=True) as reply,
        ):
            if (reply.content_length or math.inf) > _MAX_REPLY_BYTES:
                raise ReadError(Cause.TOO_LARGE, "its reply is too large")
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ReadError(Cause.UNREACHABLE, str(error) or "no answer in time") from None


@dataclass
class _Sidecar:
    retries: tasks.Backoff
    findings: list[Document] = field(default_factory=list)
    # Why the sidecar's findings may be incomplete. It continues the sentence "The sidecar of POD".
    problem: str | None = "has not been asked yet."
    due: float = 0


class Sidecars:
    """Polls one cluster's sidecars: each once per scan, and sooner while it has a problem."""

    def __init__(self, ask: AskSidecar, interval: float) -> None:
        self._ask = ask
        self._interval = interval
        self._by_host: dict[str, _Sidecar] = {}
        self._ended: list[Document] = []

    @property
    def findings(self) -> list[Document]:
        return [finding for sidecar in self._by_host.values() for finding in sidecar.findings]

    def take_ended(self) -> list[Document]:
        """Return the would-be reaps that were seen to have ended since the last call.

        A sidecar lists each of them in many answers.
        """
        ended, self._ended = self._ended, []
        return ended

    def taken_over(self) -> Iterator[tuple[str, str]]:
        """Yield the node id and the subject of each finding that a sidecar has proven."""
        proven = (each for each in self.findings if each["outcome"] != Outcome.SUSPECT)
        return ((str(each["node_id"]), str(each["subject"])) for each in proven)

    def problems(self, pods: Sequence[Pod]) -> dict[str, str | None]:
        """Map the name of each pod with a sidecar to that sidecar's problem, or to None."""
        # In a terminating pod the sidecar outlives Ray, so losing the raylet is not a problem.
        asked = [pod for pod in pods if pod.has_sidecar and pod.ips and not pod.terminating]
        unasked = _Sidecar(tasks.Backoff())
        return {pod.name: self._by_host.get(pod.ips[0], unasked).problem for pod in asked}

    async def poll(self, pods: Sequence[Pod], key: str | None = None) -> bool:
        """Ask the sidecars that are due, and return whether there may be any news."""
        hosts = sorted({pod.ips[0] for pod in pods if pod.has_sidecar and pod.ips})
        for host in self._by_host.keys() - set(hosts):
            self._ended += _lost_from_sight(self._by_host[host].findings, ())
        self._by_host = {
            host: self._by_host.get(host) or _Sidecar(tasks.Backoff(5, self._interval))
            for host in hosts
        }
        due = [host for host in hosts if self._by_host[host].due <= clock.now()]
        await tasks.for_each(due, partial(self._poll, key=key), _CONCURRENT_REQUESTS)
        return bool(due or self._ended)

    async def _poll(self, host: str, key: str | None) -> None:
        sidecar = self._by_host[host]
        try:
            reply = json.loads(await self._ask(host, key))
            findings, sidecar.problem = _read(reply)
            ended = list(filter(fits_a_report, reply.get("ended", ())))
            self._ended += [*ended, *_lost_from_sight(sidecar.findings, [*findings, *ended])]
            sidecar.findings = findings
        except ReadError as error:
            sidecar.problem = f"does not answer: {error}."
        except MALFORMED:
            sidecar.problem = "gives an answer that cannot be read."
        if not sidecar.problem:
            sidecar.retries.reset()
        sidecar.due = clock.now() + (sidecar.retries.next() if sidecar.problem else self._interval)


def _lost_from_sight(before: Sequence[Document], now: Sequence[Document]) -> list[Document]:
    """The would-be reaps that a sidecar no longer lists, as after its restart or its pod's end."""
    listed = [(each["node_id"], each["subject"]) for each in now]
    return [
        each
        for each in before
        if (each["node_id"], each["subject"]) not in listed
        and stored_finding(each).is_a_would_be_reap
    ]


def _read(reply: Document) -> tuple[list[Document], str | None]:
    """Return the findings in a sidecar's reply, and the sidecar's problem if it has one.

    The reply comes from a user's pod, and perhaps from a later release, so only findings that can
    safely be stored are kept.
    """
    findings: list[Document] = []
    unreadable: list[Document] = []
    for finding in reply["findings"]:
        (findings if fits_a_report(finding) else unreadable).append(finding)
    if unreadable:
        kind = printable(str(unreadable[0]["kind"]), 60)
        return findings, f"has a finding ({kind}) that cannot be read. Upgrade the operator."
    if reply["complete"] is True:
        return findings, None
    for cluster in reply.get("clusters", ()):
        if cluster["mode"] == Mode.OFF:
            return findings, "is off."
        for error in filter(None, [cluster["error"], *cluster["nodes"]["uninspected"]]):
            return findings, f"cannot inspect its node: {printable(str(error['message']), 400)}"
    return findings, "has not finished its scan."
