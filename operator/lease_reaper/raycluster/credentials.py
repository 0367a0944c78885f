"""Reads the token and the TLS files with which a client authenticates to a Ray cluster.

No error message or repr in this module shows their content.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lease_reaper.model.errors import Cause, ReadError

_LARGEST_FILE_BYTES = 1 << 20
_TOKEN = re.compile(r"[!-~]{1,16384}")
_KUBERNETES_TOKEN_PATH = "/var/run/secrets/ray.io/serviceaccount/token"
TLS_VARIABLES = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")


@dataclass(frozen=True, repr=False)
class Tls:
    """The contents of the three PEM files that mutual TLS needs."""

    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def checked(cls, files: Mapping[str, bytes]) -> "Tls":
        """Build a Tls from three files, after checking that each is a PEM file.

        The files are in the order of TLS_VARIABLES. Each key is the file's name for error messages.
        """
        for name, content in files.items():
            if b"-----BEGIN " not in content:
                raise ReadError(Cause.NO_CREDENTIALS, f"{name} is not a PEM file.")
        return cls(*files.values())


@dataclass(frozen=True)
class Credentials:
    """The token and TLS files for one cluster, with advice for when the cluster refuses them."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    # Error messages end with these sentences, which tell the user what to do.
    token_cure: str = "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to this cluster's token."
    tls_cure: str = "If the cluster uses TLS, set RAY_USE_TLS=1 and its RAY_TLS_* files."
    # The file that the token came from, if any. The file is read again for each call, because a
    # pod's projected token lasts only about an hour.
    token_file: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        token = self.token
        if self.token_file:
            # The read may fail while the file is being replaced. Send the original token then, and
            # let the server decide whether it is still valid.
            with contextlib.suppress(ReadError):
                token = _read_token_file(self.token_file, "The token file")
        return {"authorization": f"Bearer {token}"} if token else {}

    def refused_by(self, server: str) -> str:
        """Return the error message for a server that has refused a call as unauthenticated."""
        what = "refused the token" if self.token else "wants a token"
        return f"{server} {what}. {self.token_cure}"

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> "Credentials":
        """Read the credentials from the same environment variables and files as Ray does."""
        token, file = _token_and_its_file(env)
        return cls(token, _tls(env), token_file=file)


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true")


def parse_token(content: bytes, source: str) -> str:
    """Return the token in a file or a Secret. `source` names that file or Secret in errors.

    Line ends and a byte-order mark, which editors and shells add, are ignored. The content may also
    be in UTF-16, which PowerShell writes.
    """
    token = content.decode(json.detect_encoding(content), errors="replace").strip()
    if not _TOKEN.fullmatch(token):
        fault = "must hold the token alone, on one line, in ASCII" if token else "is empty"
        raise ReadError(Cause.NO_CREDENTIALS, f"{source} {fault}.")
    return token


def _token_and_its_file(env: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Return the token and the path of its file. Either is None if there is no such thing."""
    mode = env.get("RAY_AUTH_MODE", "").strip().lower()
    if mode == "disabled":
        return None, None
    if token := env.get("RAY_AUTH_TOKEN"):
        return parse_token(token.encode(errors="replace"), "RAY_AUTH_TOKEN"), None
    if path := env.get("RAY_AUTH_TOKEN_PATH"):
        return _read_token_file(path, "RAY_AUTH_TOKEN_PATH"), path
    if is_on(env.get("RAY_ENABLE_K8S_TOKEN_AUTH")):
        return _read_token_file(
            _KUBERNETES_TOKEN_PATH, "The pod's Ray token"
        ), _KUBERNETES_TOKEN_PATH
    default = Path(env.get("HOME", "/"), ".ray", "auth_token")
    if _exists(default):
        return _read_token_file(str(default), "The token file"), str(default)
    if mode == "token":
        message = f"RAY_AUTH_MODE is token, but no token was found. {Credentials.token_cure}"
        raise ReadError(Cause.NO_CREDENTIALS, message)
    return None, None


def _read_token_file(path: str, name: str) -> str:
    return parse_token(_read(path, name), f"The token file {path}")


def _tls(env: Mapping[str, str]) -> Tls | None:
    if not is_on(env.get("RAY_USE_TLS")):
        return None
    if missing := [name for name in TLS_VARIABLES if not env.get(name)]:
        raise ReadError(Cause.NO_CREDENTIALS, f"RAY_USE_TLS is on, so set {', '.join(missing)}.")
    return Tls.checked({f"{name} ({env[name]})": _read(env[name], name) for name in TLS_VARIABLES})


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def _read(path: str, name: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        message = f"{name} ({path}) cannot be read: {error.strerror}."
        raise ReadError(Cause.NO_CREDENTIALS, message) from None
    if len(content) > _LARGEST_FILE_BYTES:
        raise ReadError(Cause.NO_CREDENTIALS, f"{name} ({path}) is too large to be a credential.")
    return content
