"""The Kubernetes API, as plain JSON. The client library does the login, TLS and token refresh."""

import json
import logging
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client, config

from lease_reaper.core.errors import ReaperError, UsageError

Body = dict[str, Any]

_TIMEOUT = 10
_PAGE = 100
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"

    def path(self, namespace: str | None, name: str | None = None) -> str:
        """Names may come from annotations, so they are quoted."""
        parts = ["namespaces", namespace, self.plural] if namespace else [self.plural]
        return "/".join([self.root, *(quote(part, safe="") for part in [*parts, name] if part)])


PODS = Resource("v1", "pods")
SECRETS = Resource("v1", "secrets")
EVENTS = Resource("v1", "events")
LEASES = Resource("coordination.k8s.io/v1", "leases")
CLUSTERS = Resource("ray.io/v1", "rayclusters")
OWNERS = {
    "RayService": Resource("ray.io/v1", "rayservices"),
    "RayJob": Resource("ray.io/v1", "rayjobs"),
}
REPORTS = Resource("leasereaper.dev/v1alpha1", "leasereports")


class ApiError(ReaperError):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


def _kubeconfig() -> str:
    """The library reads the variable only once, when it is imported."""
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


async def load_configuration(context: str | None = None) -> Any:
    """From the pod's ServiceAccount, or else the kubeconfig. It reads the files anew."""
    configuration = client.Configuration()
    # Its warning of a missing file would come before our own error, which says more.
    logging.getLogger("kubernetes.aio.config.kube_config").setLevel(logging.ERROR)
    try:
        if in_cluster():
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        else:
            await config.load_kube_config(  # type: ignore[no-untyped-call]
                _kubeconfig(), context, configuration, persist_config=False
            )
    except config.ConfigException as error:
        raise UsageError(f"Cannot log in to Kubernetes ({error}). Check KUBECONFIG.") from None
    except Exception as error:
        # The library passes on whatever its parsers raise, and they quote the file's content.
        fault = f"The kubeconfig cannot be read ({type(error).__name__})."
        raise UsageError(f"{fault} Check KUBECONFIG with: kubectl config view") from None
    return configuration


def default_namespace(context: str | None = None) -> str:
    if in_cluster():
        return _OWN_NAMESPACE.read_text().strip()
    contexts, current = config.list_kube_config_contexts(_kubeconfig())  # type: ignore[no-untyped-call]
    chosen = next((each for each in contexts if each["name"] == context), current)
    return str(chosen["context"].get("namespace") or "default")


class Api:
    def __init__(self, context: str | None = None) -> None:
        self._context = context

    async def __aenter__(self) -> Self:
        self._client: Any = await self._log_in()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def serves(self, resource: Resource) -> bool:
        found = await self._get(resource.root)
        return any(each["name"] == resource.plural for each in (found or {}).get("resources", ()))

    async def get(self, resource: Resource, namespace: str, name: str) -> Body | None:
        return await self._get(resource.path(namespace, name))

    async def list(
        self, resource: Resource, namespace: str | None, selector: str = ""
    ) -> AsyncIterator[Body]:
        query = {"limit": _PAGE, "labelSelector": selector, "continue": ""}
        while True:
            page = await self._call("GET", resource.path(namespace), query=query)
            for item in page["items"]:
                yield item
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    async def create(self, resource: Resource, body: Body) -> Body:
        return await self._call("POST", resource.path(body["metadata"]["namespace"]), body)

    async def replace(self, resource: Resource, body: Body) -> Body:
        """Fails with 409 if the object has changed since the body's resourceVersion."""
        metadata = body["metadata"]
        return await self._call("PUT", resource.path(metadata["namespace"], metadata["name"]), body)

    async def delete(self, resource: Resource, body: Body) -> None:
        """Only if the object is still as it was read."""
        metadata = body["metadata"]
        options = {"preconditions": {key: metadata[key] for key in ("uid", "resourceVersion")}}
        await self._call("DELETE", resource.path(metadata["namespace"], metadata["name"]), options)

    async def _get(self, path: str) -> Body | None:
        try:
            return await self._call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _call(
        self, method: str, path: str, body: Body | None = None, query: Mapping[str, object] = {}
    ) -> Body:
        status, content = await self._send(method, path, body, query)
        if status == 401:
            # The token has rotated. The request was refused, so it is safe to send again.
            expired, self._client = self._client, await self._log_in()
            await expired.close()
            status, content = await self._send(method, path, body, query)
        try:
            reply: Body = json.loads(content)
        except ValueError:
            reply = {"message": "The reply is not JSON."}
            status = status if status >= 300 else 502
        if status >= 300:
            raise ApiError(status, f"{method} {path} failed with {status}: {reply.get('message')}")
        return reply

    async def _send(
        self, method: str, path: str, body: Body | None, query: Mapping[str, object]
    ) -> tuple[int, bytes]:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=[(name, value) for name, value in query.items() if value],
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._client.call_api(*request, _request_timeout=_TIMEOUT)
            return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            host, cause = self._client.configuration.host, str(error) or "no answer in time"
            raise ApiError(None, f"The API server at {host} cannot be reached: {cause}") from None

    async def _log_in(self) -> Any:
        return client.ApiClient(await load_configuration(self._context))
