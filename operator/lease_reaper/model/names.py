"""Parses the name of a Ray resource as kubectl takes it: `rayservice/chat`."""

import re
from typing import NamedTuple

from lease_reaper.model.errors import UsageError

_KINDS = {kind.lower(): kind for kind in ("RayCluster", "RayService", "RayJob")}
_FORM = re.compile(r"(?P<kind>ray[a-z]+?)s?(?:(?:\.v1)?\.ray\.io)?/(?P<name>[a-z0-9][a-z0-9.-]*)")


class RayName(NamedTuple):
    """A RayCluster, or the RayService or RayJob that has one."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> "RayName":
        parts = _FORM.fullmatch(text.strip().lower())
        if parts and parts["kind"] in _KINDS:
            return cls(_KINDS[parts["kind"]], parts["name"])
        cure = "Give raycluster/NAME, rayservice/NAME or rayjob/NAME."
        raise UsageError(f"{text!r} names no Ray cluster. {cure}")
