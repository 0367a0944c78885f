"""Finds the token and the TLS files of a Ray cluster, by reading the spec of its head pod.

The spec names the Secrets that Ray itself takes them from, so the operator needs no settings for
each cluster. If the credentials come from somewhere else, the error says what to do instead.
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from lease_reaper.kube.annotations import PREFIX, Annotations
from lease_reaper.kube.api import SECRETS, Api, ApiError, Body
from lease_reaper.kube.objects import Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.ray_container import ray_container
from lease_reaper.raycluster.credentials import TLS_VARIABLES, Credentials, Tls, is_on, parse_token

_NAME_THE_TOKEN = f"Name its Secret in the annotation {PREFIX}token-secret"
_NAME_THE_FILES = (
    "For a cluster with TLS, name a Secret with ca.crt, tls.crt and tls.key in the annotation "
    f"{PREFIX}tls-secret"
)


@dataclass(frozen=True)
class SecretReader:
    """The party that reads the Secrets, and the hints that its error messages end with."""

    who: str
    token_hint: str
    tls_hint: str
    permission_hint: str
    kubernetes_token_hint: str
    reads_secrets: bool = True


OPERATOR = SecretReader(
    "the operator",
    f"{_NAME_THE_TOKEN}, or add the sidecar.",
    f"{_NAME_THE_FILES}, or add the sidecar.",
    "Allow it with the Helm value rbac.secrets, or add the sidecar.",
    "Add the sidecar, with the webhook or lease-reaper inject.",
)
LAPTOP = SecretReader(
    "this login",
    f"{_NAME_THE_TOKEN}, or set RAY_AUTH_TOKEN.",
    f"{_NAME_THE_FILES}, or set RAY_USE_TLS=1 and the RAY_TLS_* files.",
    "You need get on secrets. Or set RAY_AUTH_TOKEN and, for TLS, RAY_USE_TLS with its files.",
    "Set RAY_AUTH_TOKEN to a token that is meant for Ray.",
)


class HeadPod:
    """Reads the variables and files of a head pod's Ray container, from its spec and Secrets."""

    def __init__(self, api: Api, pod: Body, reader: SecretReader) -> None:
        self.pod = Pod.read(pod)
        self._api = api
        self._reader = reader
        self._container = ray_container(pod["spec"])
        self._volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes") or ()}
        self._env = {entry["name"]: entry for entry in self._container.get("env") or ()}
        self._secrets: dict[str, dict[str, bytes]] = {}

    def setting(self, name: str) -> str:
        """A variable's value if the pod's spec gives it literally, or else an empty string."""
        return str(self._env.get(name, {}).get("value", "")).strip()

    async def credentials(self, annotations: Annotations) -> Credentials:
        """Find the token and the TLS files. A Secret named in an annotation takes precedence."""
        token, tls = await self._token(annotations), await self._tls(annotations)
        return Credentials(token, tls, self._reader.token_hint, self._reader.tls_hint)

    async def _token(self, annotations: Annotations) -> str | None:
        if annotations.token_secret:
            name, _, key = annotations.token_secret.partition("/")
            content = await self._value(name.lower(), key or "auth_token")
            return parse_token(content, f"The Secret {name}")
        mode = self.setting("RAY_AUTH_MODE").lower()
        if mode == "disabled":
            return None
        if is_on(self.setting("RAY_ENABLE_K8S_TOKEN_AUTH")):
            # Ray would accept our own Kubernetes token, but a Ray pod could then use that token
            # against the API server (safety rule 9).
            who, hint = self._reader.who, self._reader.kubernetes_token_hint
            message = (
                f"The cluster takes Kubernetes tokens, and {who} never sends its own to a pod."
            )
            raise ReadError(Cause.NEEDS_SIDECAR, f"{message} {hint}")
        found = await self._variable("RAY_AUTH_TOKEN")
        if found is None and (path := self.setting("RAY_AUTH_TOKEN_PATH")):
            found = await self._file(path)
        if found is None and mode == "token":
            message = f"The head pod's token is not in a Secret that {self._reader.who} can read."
            raise ReadError(Cause.NO_CREDENTIALS, f"{message} {self._reader.token_hint}")
        return None if found is None else parse_token(found, "The head pod's token")

    async def _tls(self, annotations: Annotations) -> Tls | None:
        if name := annotations.tls_secret.lower():
            keys = ("ca.crt", "tls.crt", "tls.key")
            return Tls.checked({f"{key} of {name}": await self._value(name, key) for key in keys})
        if not is_on(self.setting("RAY_USE_TLS")):
            return None
        files = {}
        for variable in TLS_VARIABLES:
            if (content := await self._file(self.setting(variable))) is None:
                message = f"The head pod's {variable} does not come from a Secret."
                raise ReadError(Cause.NEEDS_SIDECAR, f"{message} {self._reader.tls_hint}")
            files[variable] = content
        return Tls.checked(files)

    async def _variable(self, name: str) -> bytes | None:
        """The value of a variable, following `secretKeyRef` and `envFrom` to their Secrets."""
        if entry := self._env.get(name):
            if reference := (entry.get("valueFrom") or {}).get("secretKeyRef"):
                return await self._value(reference["name"], reference["key"])
            return self.setting(name).encode() or None
        for source in reversed(self._container.get("envFrom") or ()):
            if "secretRef" in source and name.startswith(prefix := source.get("prefix", "")):
                try:
                    return await self._value(source["secretRef"]["name"], name.removeprefix(prefix))
                except ReadError as error:
                    # Most Secrets in `envFrom` are unrelated to Ray, so try the next one.
                    if error.cause is not Cause.NO_CREDENTIALS:
                        raise
        return None

    async def _file(self, path: str) -> bytes | None:
        """The content of a file in Ray's container, if it is mounted from a Secret."""
        file = PurePosixPath(path)
        mounts = self._container.get("volumeMounts") or ()
        covering = [mount for mount in mounts if file.is_relative_to(mount["mountPath"])]
        if not covering:
            return None
        mount = max(covering, key=lambda mount: len(mount["mountPath"]))
        inside = str(PurePosixPath(mount.get("subPath", ""), file.relative_to(mount["mountPath"])))
        for name, items in _secrets_of(self._volumes.get(mount["name"], {})):
            keys = {item["path"]: item["key"] for item in items}
            data = await self._secret(name)
            if (key := keys.get(inside) if keys else inside) in data:
                return data[key]
        return None

    async def _value(self, name: str, key: str) -> bytes:
        data = await self._secret(name)
        if key not in data:
            raise ReadError(Cause.NO_CREDENTIALS, f"The Secret {name} has no key {key}.")
        return data[key]

    async def _secret(self, name: str) -> dict[str, bytes]:
        if name not in self._secrets:
            data = (await self._fetch(name)).get("data") or {}
            self._secrets[name] = {key: base64.b64decode(value) for key, value in data.items()}
        return self._secrets[name]

    async def _fetch(self, name: str) -> Body:
        who, hint = self._reader.who.capitalize(), self._reader.permission_hint
        forbidden = f"{who} may not read the Secret {name}. {hint}"
        if not self._reader.reads_secrets:
            raise ReadError(Cause.NO_CREDENTIALS, forbidden)
        try:
            secret = await self._api.get(SECRETS, self.pod.namespace, name) if name else None
        except ApiError as error:
            if error.status in (400, 403):
                raise ReadError(Cause.NO_CREDENTIALS, forbidden) from None
            raise ReadError(Cause.UNREACHABLE, str(error)) from None
        if secret is None:
            raise ReadError(Cause.NO_CREDENTIALS, f"The Secret {name} does not exist.")
        if secret.get("type") == "kubernetes.io/service-account-token":
            message = f"The Secret {name} holds a Kubernetes token, which is never sent to Ray."
            raise ReadError(Cause.NO_CREDENTIALS, message)
        return secret


def _secrets_of(volume: Body) -> Iterator[tuple[str, list[Body]]]:
    """Yield the name and the `items` of each Secret in a volume, which may be a projected one."""
    if secret := volume.get("secret"):
        yield secret["secretName"], secret.get("items") or []
    for source in (volume.get("projected") or {}).get("sources") or ():
        if secret := source.get("secret"):
            yield secret["name"], secret.get("items") or []
