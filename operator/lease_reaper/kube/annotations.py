"""Parses the `leasereaper.dev/*` annotations, with which people control the reaper.

Case and surrounding spaces do not matter.
"""

import contextlib
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lease_reaper.model.policy import Mode
from lease_reaper.model.text import printable

PREFIX = "leasereaper.dev/"
_EXEMPTION = ("idle-exempt-until", "idle-exempt-reason")
_KNOWN = ("mode", "paused-until", "reset-breaker", "token-secret", "tls-secret", *_EXEMPTION)
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")


@dataclass(frozen=True)
class Annotations:
    """The settings that the annotations of one object ask for."""

    mode: Mode | None = None
    paused_until: float = 0
    reset_breaker: str = ""
    token_secret: str = ""
    tls_secret: str = ""
    # A description of each annotation that is unknown or has an invalid value.
    faults: tuple[str, ...] = ()
    # Until when the advice `idle-gpu` is not given, and what is wrong if that could not be read.
    idle_exempt_until: float = 0
    exemption_fault: str | None = None


def reaper_annotations(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The `leasereaper.dev/*` annotations in an object's metadata."""
    annotations = metadata.get("annotations") or {}
    return {key: value for key, value in annotations.items() if key.lower().startswith(PREFIX)}


def without_kuberays_copies(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The annotations of an owned RayCluster, without those that KubeRay copied from its owner.

    The API server records who wrote each field. An annotation that only KubeRay has written is a
    copy. Any other one may be a person's attempt to stop kills, so in doubt it counts.
    """
    by_kuberay: set[str] = set()
    by_others: set[str] = set()
    for entry in metadata.get("managedFields") or ():
        manager = entry.get("manager", "")
        written = (entry.get("fieldsV1") or {}).get("f:metadata") or {}
        # A custom build of KubeRay may have another name, but it will have set the owner.
        set_the_owner = "f:ownerReferences" in written and not manager.startswith("kubectl")
        keys = {key.removeprefix("f:") for key in written.get("f:annotations", ())}
        (by_kuberay if manager == "kuberay-operator" or set_the_owner else by_others).update(keys)
    copies = by_kuberay - by_others
    return {key: value for key, value in reaper_annotations(metadata).items() if key not in copies}


def read_annotations(annotations: Mapping[str, str]) -> Annotations:
    """Parse the annotations of one object.

    An invalid annotation may have been meant to stop kills, so it sets the mode to `audit`, unless
    the mode is `off`. But an invalid exemption from advice never changes the mode.
    """
    values: dict[str, str] = {}
    exemption: dict[str, str] = {}
    faults = []
    for key, text in sorted(annotations.items()):
        name, value = key.lower().removeprefix(PREFIX), text.strip().lower()
        if name.startswith("idle") or difflib.get_close_matches(name, _EXEMPTION, cutoff=0.8):
            exemption[name] = text.strip()
        elif name not in _KNOWN:
            close = difflib.get_close_matches(name, _KNOWN, n=1)
            faults.append(f"{key} is unknown" + (f"; use {PREFIX}{close[0]}" if close else ""))
        elif values.setdefault(name, text.strip()).lower() != value:
            faults.append(f"{key} is set twice, differently")

    mode, paused_until = None, 0.0
    try:
        mode = Mode.parse(values["mode"]) if "mode" in values else None
    except ValueError as error:
        faults.append(f"{PREFIX}mode is {printable(values['mode'], 60)!r}, but {error}")
    try:
        paused_until = _parse_time("paused-until", values) if "paused-until" in values else 0
    except ValueError as error:
        faults.append(str(error))
    exempt_until, exemption_fault = 0.0, None
    try:
        exempt_until = _expiry_of(exemption) if exemption else 0
    except ValueError as error:
        exemption_fault = str(error)

    return Annotations(
        mode=Mode.AUDIT if faults and mode is not Mode.OFF else mode,
        paused_until=paused_until,
        reset_breaker=values.get("reset-breaker", "")[:100].lower(),
        token_secret=values.get("token-secret", ""),
        tls_secret=values.get("tls-secret", ""),
        faults=tuple(faults),
        idle_exempt_until=exempt_until,
        exemption_fault=exemption_fault,
    )


def _expiry_of(exemption: Mapping[str, str]) -> float:
    """Return when an exemption ends. Raises ValueError unless it has a reason and an expiry."""
    if unknown := sorted(exemption.keys() - _EXEMPTION):
        known = " and ".join(PREFIX + name for name in _EXEMPTION)
        raise ValueError(f"{PREFIX}{unknown[0]} is unknown; use {known}")
    if missing := [name for name in _EXEMPTION if not exemption.get(name)]:
        raise ValueError(f"{PREFIX}{missing[0]} is missing")
    return _parse_time("idle-exempt-until", exemption)


def _parse_time(name: str, values: Mapping[str, str]) -> float:
    # `fromisoformat` would also accept a time with no zone, and assume the local one.
    if _RFC_3339.fullmatch(text := values[name].upper()):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text).timestamp()
    given = printable(values[name], 60)
    raise ValueError(f"{PREFIX}{name} is {given!r}, not like 2027-01-31T09:00:00Z")
