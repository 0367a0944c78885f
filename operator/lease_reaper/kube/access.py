"""Finds a cluster's token and TLS files where its head pod finds them."""

import base64
from collections.abc import Iterator
from pathlib import PurePosixPath

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.kube.annotations import PREFIX, Wishes
from lease_reaper.kube.api import SECRETS, Api, ApiError, Body
from lease_reaper.raycluster.credentials import TLS_VARIABLES, Credentials, Tls, is_on, parse_token

_TOKEN_CURE = f"Name its Secret in the annotation {PREFIX}token-secret, or add the sidecar."
_TLS_CURE = (
    f"For a cluster with TLS, name a Secret with ca.crt, tls.crt and tls.key in the annotation "
    f"{PREFIX}tls-secret, or add the sidecar."
)


class HeadPod:
    """The environment and files of a head pod's Ray container, as far as Secrets supply them."""

    def __init__(self, api: Api, pod: Body, *, read_secrets: bool) -> None:
        self._api = api
        self._read_secrets = read_secrets
        self._namespace = pod["metadata"]["namespace"]
        self._container = pod["spec"]["containers"][0]
        self._volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes") or ()}
        self._env = {entry["name"]: entry for entry in self._container.get("env") or ()}
        self._secrets: dict[str, dict[str, bytes]] = {}

    def setting(self, name: str) -> str:
        """A variable that is written out in the pod's spec."""
        return str(self._env.get(name, {}).get("value", "")).strip()

    async def credentials(self, wishes: Wishes) -> Credentials:
        token, tls = await self._token(wishes), await self._tls(wishes)
        return Credentials(token, tls, _TOKEN_CURE, _TLS_CURE)

    async def _token(self, wishes: Wishes) -> str | None:
        if wishes.token_secret:
            name, _, key = wishes.token_secret.partition("/")
            content = await self._value(name.lower(), key or "auth_token")
            return parse_token(content, f"The Secret {name}")
        mode = self.setting("RAY_AUTH_MODE").lower()
        if mode == "disabled":
            return None
        if is_on(self.setting("RAY_ENABLE_K8S_TOKEN_AUTH")):
            # Ray would accept the operator's own token, and could then replay it (safety rule 9).
            message = "The cluster takes Kubernetes tokens, and the operator's own goes to no pod."
            raise ReadError(Cause.NEEDS_SIDECAR, f"{message} Add the sidecar: lease-reaper inject.")
        found = await self._variable("RAY_AUTH_TOKEN")
        if found is None and (path := self.setting("RAY_AUTH_TOKEN_PATH")):
            found = await self._file(path)
        if found is None and mode == "token":
            message = "The head pod takes its token from no Secret that the operator can read."
            raise ReadError(Cause.NO_CREDENTIALS, f"{message} {_TOKEN_CURE}")
        return None if found is None else parse_token(found, "The head pod's token")

    async def _tls(self, wishes: Wishes) -> Tls | None:
        if name := wishes.tls_secret.lower():
            keys = ("ca.crt", "tls.crt", "tls.key")
            return Tls.checked({f"{key} of {name}": await self._value(name, key) for key in keys})
        if not is_on(self.setting("RAY_USE_TLS")):
            return None
        files = {}
        for variable in TLS_VARIABLES:
            if (content := await self._file(self.setting(variable))) is None:
                message = f"The head pod's {variable} does not come from a Secret."
                raise ReadError(Cause.NEEDS_SIDECAR, f"{message} {_TLS_CURE}")
            files[variable] = content
        return Tls.checked(files)

    async def _variable(self, name: str) -> bytes | None:
        if entry := self._env.get(name):
            if reference := (entry.get("valueFrom") or {}).get("secretKeyRef"):
                return await self._value(reference["name"], reference["key"])
            return self.setting(name).encode() or None
        for source in reversed(self._container.get("envFrom") or ()):
            if "secretRef" in source and name.startswith(prefix := source.get("prefix", "")):
                try:
                    return await self._value(source["secretRef"]["name"], name.removeprefix(prefix))
                except ReadError as error:
                    # Most such Secrets have nothing to do with Ray.
                    if error.cause is not Cause.NO_CREDENTIALS:
                        raise
        return None

    async def _file(self, path: str) -> bytes | None:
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
        forbidden = (
            f"The operator may not read the Secret {name}. "
            "Allow it with the Helm value rbac.secrets, or add the sidecar."
        )
        if not self._read_secrets:
            raise ReadError(Cause.NO_CREDENTIALS, forbidden)
        try:
            secret = await self._api.get(SECRETS, self._namespace, name) if name else None
        except ApiError as error:
            if error.status in (400, 403):
                raise ReadError(Cause.NO_CREDENTIALS, forbidden) from None
            raise ReadError(Cause.UNREACHABLE, str(error)) from None
        if secret is None:
            raise ReadError(Cause.NO_CREDENTIALS, f"The Secret {name} does not exist.")
        if secret.get("type") == "kubernetes.io/service-account-token":
            message = f"The Secret {name} holds a Kubernetes token, which goes to no Ray pod."
            raise ReadError(Cause.NO_CREDENTIALS, message)
        return secret


def _secrets_of(volume: Body) -> Iterator[tuple[str, list[Body]]]:
    if secret := volume.get("secret"):
        yield secret["secretName"], secret.get("items") or []
    for source in (volume.get("projected") or {}).get("sources") or ():
        if secret := source.get("secret"):
            yield secret["name"], secret.get("items") or []
