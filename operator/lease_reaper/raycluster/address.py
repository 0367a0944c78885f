"""Parses and checks hosts and ports, whether a user typed them or a cluster named them."""

import ipaddress
import re
from typing import NamedTuple

from lease_reaper.model.errors import UsageError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:\[\]]*)):(?P<port>[0-9]{1,5})")
_DNS_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_ADDRESS_HINT = "Give the address of the GCS as HOST:PORT, usually the head node's port 6379."
_NAME_HINT = "Or name a cluster in Kubernetes: raycluster/NAME, rayservice/NAME or rayjob/NAME."
_SERVER_BY_SCHEME = {
    "ray": "the Ray Client server",
    "http": "the dashboard",
    "https": "the dashboard",
}


class Address(NamedTuple):
    """A host and a port. The host may be an IPv6 address."""

    host: str
    port: int
    # The DNS name that `host` was resolved from.
    name: str | None = None

    @property
    def authority(self) -> str:
        """What a request says it is for. A mesh routes by it, and a certificate may name it."""
        return f"{self.name}:{self.port}" if self.name else str(self)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, *, any_host: bool = False) -> "Address | None":
        """`HOST:PORT` or `[IPV6]:PORT`, and with `any_host` also `:PORT`."""
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or not 0 < int(match["port"]) < 65536:
            return None
        host = match["v6"] or match["name"]
        return cls(host, int(match["port"])) if is_host(host) or (any_host and not host) else None


def is_host(text: str) -> bool:
    """A host from a cluster goes into a URL, so it must be nothing but a host."""
    return bool(_DNS_NAME.fullmatch(text)) or (ip_of(text) is not None and "%" not in text)


def ip_of(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def gcs_address(text: str | None) -> Address:
    if not text:
        raise UsageError(f"Neither --address nor RAY_ADDRESS is set. {_ADDRESS_HINT} {_NAME_HINT}")
    scheme, found, _ = text.strip().partition("://")
    if found:
        server = _SERVER_BY_SCHEME.get(scheme.lower(), "something else")
        raise UsageError(f"An address that begins with {scheme}:// names {server}. {_ADDRESS_HINT}")
    if address := Address.parse(text):
        return address
    raise UsageError(f"{text!r} is not an address. {_ADDRESS_HINT}")
