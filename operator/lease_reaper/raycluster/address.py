"""Parses and validates `HOST:PORT` addresses, both from users and from a cluster's tables."""

import ipaddress
import re
from typing import NamedTuple

from lease_reaper.model.errors import UsageError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:\[\]]*)):(?P<port>[0-9]{1,5})")
_DNS_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_ADDRESS_HINT = "Give the address of the GCS as HOST:PORT, usually the head node's port 6379."
_NAME_HINT = "Or name a cluster in Kubernetes: raycluster/NAME, rayservice/NAME or rayjob/NAME."
# The servers whose addresses users often give by mistake, instead of the GCS's address.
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
        """The `HOST:PORT` that a request names as its target, with the DNS name if there is one.

        A service mesh routes requests by this value, and a TLS certificate may be for this name.
        """
        return f"{self.name}:{self.port}" if self.name else str(self)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, *, any_host: bool = False) -> "Address | None":
        """Parse `HOST:PORT` or `[IPV6]:PORT`, and with `any_host` also `:PORT`. None if invalid."""
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or not 0 < int(match["port"]) < 65536:
            return None
        host = match["v6"] or match["name"]
        return cls(host, int(match["port"])) if is_host(host) or (any_host and not host) else None


def is_host(text: str) -> bool:
    """Return whether the text is a DNS name or an IP address, and nothing more.

    A host that a cluster names goes into a URL, so it must not be able to add a path or a user.
    """
    return bool(_DNS_NAME.fullmatch(text)) or (ip_of(text) is not None and "%" not in text)


def ip_of(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def gcs_address(text: str | None) -> Address:
    """Parse the GCS address that a user gave, or raise a UsageError that says what to give."""
    if not text:
        raise UsageError(f"Neither --address nor RAY_ADDRESS is set. {_ADDRESS_HINT} {_NAME_HINT}")
    scheme, found, _ = text.strip().partition("://")
    if found:
        server = _SERVER_BY_SCHEME.get(scheme.lower(), "something else")
        raise UsageError(f"An address that begins with {scheme}:// names {server}. {_ADDRESS_HINT}")
    if address := Address.parse(text):
        return address
    raise UsageError(f"{text!r} is not an address. {_ADDRESS_HINT}")
