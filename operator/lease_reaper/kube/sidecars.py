"""Collects the findings of a cluster's sidecars for its report. Their metrics are their own."""

import json
import logging
import math
from collections.abc import Sequence

import aiohttp

from lease_reaper.core.findings import Kind, Outcome
from lease_reaper.engine.leases import for_each
from lease_reaper.kube.objects import Pod
from lease_reaper.kube.report import entry
from lease_reaper.raycluster.address import Address
from lease_reaper.reporting.documents import Document
from lease_reaper.sidecar_contract import SIDECAR_PORT

log = logging.getLogger(__name__)

_LARGEST_REPLY = 4 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def sidecar_findings(pods: Sequence[Pod]) -> list[Document]:
    hosts = sorted({pod.ips[0] for pod in pods if pod.has_sidecar and pod.ips})
    if not hosts:
        return []
    async with aiohttp.ClientSession(timeout=_TIMEOUT, auto_decompress=False) as http:
        replies = await for_each(hosts, lambda host: _ask(http, host))
    return [finding for reply in replies for finding in reply]


async def _ask(http: aiohttp.ClientSession, host: str) -> list[Document]:
    url = f"http://{Address(host, SIDECAR_PORT)}/findings"
    try:
        async with http.get(url, allow_redirects=False, raise_for_status=True) as reply:
            if (reply.content_length or math.inf) > _LARGEST_REPLY:
                raise ValueError("too large")
            return [_checked(each) for each in json.loads(await reply.read())["findings"]]
    except (aiohttp.ClientError, TimeoutError, ArithmeticError, LookupError, *_MALFORMED) as error:
        log.debug("The sidecar at %s gave no findings: %r", host, error)
        return []


_MALFORMED = (AttributeError, TypeError, ValueError)


def _checked(finding: Document) -> Document:
    """It comes from a user's pod. Whatever would not fit a report is refused here."""
    Kind(finding["kind"])
    Outcome(finding["outcome"])
    entry({**finding, "resources": finding["inherited"]})
    if not isinstance(entry(finding)["evidence"], dict):
        raise TypeError("the evidence is no object")
    return finding
