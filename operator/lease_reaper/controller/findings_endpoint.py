"""Serves the operator's `/findings`, showing only the namespaces whose reports the caller may list.

The caller sends a Kubernetes token. The operator uses that token to ask the API server what its
holder may do. This needs no permission of the operator's own, and so works without a ClusterRole.
The caller's address is not trusted, since a service mesh's proxy may connect from loopback.
"""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from kubernetes.aio import client

from lease_reaper.controller.operator import Operator
from lease_reaper.kube.api import REPORTS, Api, ApiError, Login, Resource
from lease_reaper.model.errors import UsageError
from lease_reaper.views.documents import findings_document

_ACCESS_REVIEWS = Resource("authorization.k8s.io/v1", "selfsubjectaccessreviews")
_BEARER = re.compile(r"Bearer +([!-~]+)", re.IGNORECASE)
# The configuration fields that say how to reach the API server. The others identify the client.
_CONNECTION_FIELDS = ("host", "ssl_ca_cert", "verify_ssl", "tls_server_name", "proxy")
_HOW_TO_LOG_IN = (
    "Send a Kubernetes token that may list leasereports, as 'Authorization: Bearer TOKEN'. "
    "Or read the same findings with: kubectl lease-reaper report -A\n"
)


@dataclass(frozen=True)
class _Caller(Login):
    """A login that reaches the operator's API server with the caller's token, and nothing else."""

    token: str = field(default="", repr=False)

    async def configuration(self) -> Any:
        ours, theirs = await super().configuration(), client.Configuration()
        for name in _CONNECTION_FIELDS:
            setattr(theirs, name, getattr(ours, name))
        theirs.api_key["BearerToken"] = f"Bearer {self.token}"
        return theirs


class FindingsEndpoint:
    """The route's handler. It caches no token or answer, so a revoked permission ends at once."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        # Any pod can call this route. Checking one token at a time keeps a flood of calls from
        # slowing down the scans.
        self._checking = asyncio.Lock()

    async def handle(self, request: web.Request) -> web.Response:
        bearer = _BEARER.fullmatch(request.headers.get("Authorization", ""))
        if not bearer:
            raise _unauthorized("This route needs a login.")
        try:
            async with self._checking, Api(_Caller(token=bearer[1])) as api:
                allowed = None if await _may_list_reports(api, "") else await self._allowed(api)
        except (ApiError, UsageError) as error:
            if isinstance(error, ApiError) and error.status == 401:
                raise _unauthorized("The API server does not accept this token.") from None
            raise web.HTTPServiceUnavailable(text="The token cannot be checked.\n") from None
        statuses = self._operator.statuses()
        shown = {key: x for key, x in statuses.items() if allowed is None or key[0] in allowed}
        if statuses and not shown:
            raise web.HTTPForbidden(text=f"This token may read no report. {_HOW_TO_LOG_IN}")
        document = findings_document(shown, self._operator.why_not_scanning_all())
        # A program that sees only some clusters must not conclude that there is no leak at all.
        hidden = len(statuses) - len(shown)
        complete = document["complete"] and not hidden
        return web.json_response(document | {"complete": complete, "hidden_clusters": hidden})

    async def _allowed(self, api: Api) -> set[str]:
        namespaces = {namespace for namespace, _ in self._operator.statuses()}
        return {each for each in namespaces if await _may_list_reports(api, each)}


async def _may_list_reports(api: Api, namespace: str) -> bool:
    """Whether the login may list LeaseReports in a namespace or, given "", in all namespaces."""
    group = REPORTS.api_version.partition("/")[0]
    wanted = {"verb": "list", "group": group, "resource": REPORTS.plural, "namespace": namespace}
    review = {
        "apiVersion": _ACCESS_REVIEWS.api_version,
        "kind": "SelfSubjectAccessReview",
        "metadata": {"namespace": None},
        "spec": {"resourceAttributes": wanted},
    }
    return (await api.create(_ACCESS_REVIEWS, review))["status"]["allowed"] is True


def _unauthorized(why: str) -> web.HTTPUnauthorized:
    headers = {"WWW-Authenticate": "Bearer"}
    return web.HTTPUnauthorized(text=f"{why} {_HOW_TO_LOG_IN}", headers=headers)
