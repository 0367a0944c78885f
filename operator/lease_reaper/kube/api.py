"""A small asynchronous client for the Kubernetes API, which sends and returns plain JSON.

The `kubernetes` library is used only for the login, TLS and the HTTP requests.
"""

import asyncio
import contextlib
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

from lease_reaper.model.errors import ReaperError, UsageError

Body = dict[str, Any]

_TIMEOUT_SECONDS = 10
_PAGE_SIZE = 100
_STREAM_PROTOCOL = "v4.channel.k8s.io"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Resource:
    """A type of Kubernetes object, identified as it is in the API server's paths."""

    api_version: str
    plural: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"

    def path(self, namespace: str | None, name: str | None = None) -> str:
        """The path of a collection or of one object. Names can come from users, so are quoted."""
        parts = ["namespaces", namespace, self.plural] if namespace else [self.plural]
        return "/".join([self.root, *(quote(part, safe="") for part in [*parts, name] if part)])


PODS = Resource("v1", "pods")
NAMESPACES = Resource("v1", "namespaces")
QUOTAS = Resource("v1", "resourcequotas")
LIMIT_RANGES = Resource("v1", "limitranges")
WEBHOOKS = Resource("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
SECRETS = Resource("v1", "secrets")
EVENTS = Resource("v1", "events")
LEASES = Resource("coordination.k8s.io/v1", "leases")
CLUSTERS = Resource("ray.io/v1", "rayclusters")
OWNERS = {
    "RayService": Resource("ray.io/v1", "rayservices"),
    "RayJob": Resource("ray.io/v1", "rayjobs"),
}
CRON_JOBS = Resource("ray.io/v1", "raycronjobs")
REPORTS = Resource("leasereaper.dev/v1alpha1", "leasereports")
GPU_REPORTS = Resource(REPORTS.api_version, "gpureports")
GPU_USAGES = Resource(REPORTS.api_version, "gpuusages")


class ApiError(ReaperError):
    """A request to the API server failed.

    `status` is the HTTP status. If it is None, no reply arrived, and the API server may or may not
    have carried out the request.
    """

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Login:
    """Finds the Kubernetes credentials, in the pod's ServiceAccount or else in a kubeconfig.

    The fields have the same meaning as kubectl's flags of the same names.
    """

    context: str | None = None
    kubeconfig: str | None = None

    async def configuration(self) -> Any:
        """Build the library's configuration. Each call reads the credential files again."""
        configuration = client.Configuration()
        # The library would warn of a missing file before our own error, which is clearer.
        logging.getLogger("kubernetes.aio.config.kube_config").setLevel(logging.ERROR)
        source = "--kubeconfig" if self.kubeconfig else "KUBECONFIG"
        if not (self._is_in_cluster or self._file_exists):
            raise UsageError(f"The kubeconfig {self._file} does not exist. Check {source}.")
        try:
            if self._is_in_cluster:
                config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
            else:
                await config.load_kube_config(  # type: ignore[no-untyped-call]
                    self._file, self.context, configuration, persist_config=False
                )
        except config.ConfigException as error:
            suspects = f"--context and {source}" if self.context else source
            raise UsageError(f"Cannot log in to Kubernetes ({error}). Check {suspects}.") from None
        except Exception as error:
            # The library re-raises its parsers' errors. Those quote the kubeconfig, which holds
            # secrets, so only the type of the error is shown.
            fault = f"The kubeconfig cannot be read ({type(error).__name__})."
            raise UsageError(f"{fault} Check {source} with: kubectl config view") from None
        return configuration

    def context_name(self) -> str | None:
        """The context that is in use now. None in a pod, which has no kubeconfig."""
        if self._is_in_cluster or self.context:
            return self.context
        return str(config.list_kube_config_contexts(self._file)[1]["name"])  # type: ignore[no-untyped-call]

    def namespace(self) -> str:
        """The default namespace: that of the pod, or of the kubeconfig's context."""
        if self._is_in_cluster:
            return _OWN_NAMESPACE.read_text().strip()
        contexts, current = config.list_kube_config_contexts(self._file)  # type: ignore[no-untyped-call]
        chosen = next((each for each in contexts if each["name"] == self.context), current)
        return str(chosen["context"].get("namespace") or "default")

    @property
    def _is_in_cluster(self) -> bool:
        has_another = self.kubeconfig or self.context or "KUBECONFIG" in os.environ
        return "KUBERNETES_SERVICE_HOST" in os.environ and not has_another

    @property
    def _file_exists(self) -> bool:
        """Whether the kubeconfig exists. KUBECONFIG may list several files, and one is enough."""
        # Path.expanduser would raise an error for a user who does not exist.
        files = map(os.path.expanduser, self._file.split(os.pathsep))
        return any(map(os.path.exists, files))

    @property
    def _file(self) -> str:
        """The kubeconfig's path. The library would read KUBECONFIG only once, at its import."""
        return self.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"


class Api:
    """A connection to the API server, used as an async context manager.

    Every request has a timeout. A request is sent again only after a 401, with a fresh login. Any
    other retry is up to the caller.
    """

    def __init__(self, login: Login | None = None) -> None:
        self._login = login or Login()
        self._streams: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        self._client: Any = await self._log_in()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
        if self._streams:
            await self._streams.close()

    async def serves(self, resource: Resource) -> bool:
        """Whether the API server knows a resource, which for a custom one means it has the CRD."""
        found = await self._get(resource.root)
        return any(each["name"] == resource.plural for each in (found or {}).get("resources", ()))

    async def get(self, resource: Resource, namespace: str | None, name: str) -> Body | None:
        """Read one object, or return None if it does not exist."""
        return await self._get(resource.path(namespace, name))

    async def list(
        self, resource: Resource, namespace: str | None, selector: str = "", fields: str = ""
    ) -> AsyncIterator[Body]:
        """List objects, page by page. `selector` selects by labels, and `fields` by fields."""
        query = {"limit": _PAGE_SIZE, "labelSelector": selector, "fieldSelector": fields}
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
        """Update an object. Fails with 409 if it has changed since the body's resourceVersion."""
        metadata = body["metadata"]
        path = resource.path(metadata.get("namespace"), metadata["name"])
        return await self._call("PUT", path, body)

    async def delete(self, resource: Resource, body: Body) -> None:
        """Delete an object, but only if it has not changed since it was read."""
        metadata = body["metadata"]
        options = {"preconditions": {key: metadata[key] for key in ("uid", "resourceVersion")}}
        await self._call("DELETE", resource.path(metadata["namespace"], metadata["name"]), options)

    @contextlib.asynccontextmanager
    async def forward(
        self, namespace: str, pod: str, port: int
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Open one connection to a pod's port, in the same way as `kubectl port-forward`."""
        # The library's own WebSocket client ignores a kubeconfig's proxy-url and tls-server-name.
        if self._streams is None:
            # These connections stay open, and would exhaust aiohttp's default limit of 100.
            connector = aiohttp.TCPConnector(limit=0, ssl=self._client.rest_client.ssl_context)
            self._streams = aiohttp.ClientSession(connector=connector, trust_env=True)
        path = f"{PODS.path(namespace, pod)}/portforward"
        _, url, headers, *_ = await self._serialize("GET", path, None, {"ports": port})
        headers["Accept"] = "*/*"
        try:
            opening = self._streams.ws_connect(
                url,
                headers=headers,
                protocols=[_STREAM_PROTOCOL],
                heartbeat=_TIMEOUT_SECONDS,
                proxy=self._client.configuration.proxy,
                server_hostname=self._client.configuration.tls_server_name,
            )
            stream = await asyncio.wait_for(opening, _TIMEOUT_SECONDS)
        except aiohttp.WSServerHandshakeError as error:
            fault = f"Port forwarding to pod {pod} failed with {error.status}."
            rights = f" You need get and create on pods/portforward in the namespace {namespace}."
            raise ApiError(error.status, fault + rights * (error.status == 403)) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None
        async with stream:
            yield stream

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
            # The token may have rotated. The request was refused, so it is safe to send again.
            try:
                expired, self._client = self._client, await self._log_in()
            except UsageError as error:
                raise ApiError(status, f"{method} {path} failed with 401. {error}") from None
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
        request = await self._serialize(method, path, body, query)
        try:
            response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None

    async def _serialize(
        self, method: str, path: str, body: Body | None, query: Mapping[str, object]
    ) -> Any:
        return await self._client.param_serialize(
            method,
            path,
            query_params=[(name, value) for name, value in query.items() if value],
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )

    def _unreachable(self, error: Exception) -> ApiError:
        host, cause = self._client.configuration.host, str(error) or "no answer in time"
        return ApiError(None, f"The API server at {host} cannot be reached: {cause}")

    async def _log_in(self) -> Any:
        return client.ApiClient(await self._login.configuration())
