"""Answers a sidecar's `/findings`, and leaves out the names unless the caller has the key.

The operator collects these findings over the pod network, so any pod can ask too. The operator's
own token must not go to a Ray pod. So the key is the uid of the cluster's LeaseReport, which only
those who may read that report know. The sidecar has a digest of it, from the operator's `/policy`.
"""

import hmac
from collections.abc import Callable

from aiohttp import web

from lease_reaper.reporting.documents import Document, Statuses, findings_document
from lease_reaper.sidecar.policy import RemotePolicy
from lease_reaper.sidecar_contract import key_digest

_REASON_WITHOUT_KEY = "The sidecar's log has the names and the evidence."
_BLANKED_FIELDS = {"name": "", "deployment": None, "job_id": None, "reason": None}


class FindingsEndpoint:
    """With `is_private` the sidecar listens only on loopback, and needs no key."""

    def __init__(
        self, statuses: Callable[[], Statuses], source: RemotePolicy, *, is_private: bool
    ) -> None:
        self._statuses = statuses
        self._source = source
        self._is_private = is_private

    async def handle(self, request: web.Request) -> web.Response:
        document = findings_document(self._statuses())
        if not (self._is_private or self._has_the_key(request)):
            document["findings"] = [_without_names(each) for each in document["findings"]]
        return web.json_response(document)

    def _has_the_key(self, request: web.Request) -> bool:
        given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        wanted = self._source.findings_key_digest
        return wanted is not None and hmac.compare_digest(key_digest(given), wanted)


def _without_names(finding: Document) -> Document:
    """The operator can still count what is left, so a missing key hides no leak."""
    blocks = [each | _BLANKED_FIELDS for each in finding["blocks"]]
    return finding | {
        "reason": _REASON_WITHOUT_KEY,
        "class_name": None,
        "evidence": {},
        "blocks": blocks,
    }
