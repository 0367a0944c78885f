"""Serves the sidecar's `/findings`, and leaves out the names unless the caller has the key.

The operator collects these findings over the pod network, so any other pod can ask for them too.
The operator cannot prove who it is with its Kubernetes token, because that token must never reach a
Ray pod. Instead the key is the uid of the cluster's LeaseReport, which is known only to callers who
may read that report. The sidecar gets a digest of the key from the operator's `/policy`.
"""

import hmac
from collections.abc import Callable

from aiohttp import web

from lease_reaper.sidecar.policy import RemotePolicy
from lease_reaper.sidecar_contract import key_digest
from lease_reaper.views.documents import Document, Statuses, findings_document

_REASON_WITHOUT_KEY = "The sidecar's log has the names and the evidence."
_NO_JOB = dict.fromkeys(("job_id", "submission_id", "user"))
_BLANKED_FIELDS = {"name": "", "deployment": None, "application": None, "reason": None, **_NO_JOB}


class FindingsEndpoint:
    """The HTTP handler for the sidecar's `/findings`.

    `is_private` means that the sidecar listens only on loopback. Callers then need no key.
    """

    def __init__(
        self, statuses: Callable[[], Statuses], source: RemotePolicy, *, is_private: bool
    ) -> None:
        self._statuses = statuses
        self._source = source
        self._is_private = is_private

    async def handle(self, request: web.Request) -> web.Response:
        document = findings_document(self._statuses())
        if not (self._is_private or self._has_the_key(request)):
            for key in ("findings", "ended"):
                document[key] = [_without_names(each) for each in document[key]]
        return web.json_response(document)

    def _has_the_key(self, request: web.Request) -> bool:
        given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        wanted = self._source.findings_key_digest
        return wanted is not None and hmac.compare_digest(key_digest(given), wanted)


def _without_names(finding: Document) -> Document:
    """Return a finding without its reason, its evidence and the names of users' work.

    The operator can still count such a finding, so a missing key never hides a leak.
    """
    blocks = [each | _BLANKED_FIELDS for each in finding["blocks"]]
    return finding | {
        "reason": _REASON_WITHOUT_KEY,
        "class_name": None,
        "evidence": {},
        "blocks": blocks,
        **_NO_JOB,
    }
