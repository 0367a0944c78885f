"""Reads the `leasereaper.dev/*` annotations, with which people steer the reaper in one cluster.

Case and surrounding spaces do not matter.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lease_reaper.model.policy import Mode
from lease_reaper.model.text import printable

PREFIX = "leasereaper.dev/"
_KNOWN = ("mode", "paused-until", "reset-breaker", "token-secret", "tls-secret")
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")


@dataclass(frozen=True)
class Annotations:
    """What the annotations of one object ask for."""

    mode: Mode | None = None
    paused_until: float = 0
    reset_breaker: str = ""
    token_secret: str = ""
    tls_secret: str = ""
    # What could not be read.
    faults: tuple[str, ...] = ()


def ours(metadata: Mapping[str, Any]) -> dict[str, str]:
    annotations = metadata.get("annotations") or {}
    return {key: value for key, value in annotations.items() if key.lower().startswith(PREFIX)}


def put_by_people(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Of an owned RayCluster: without the copy that KubeRay made of its owner's annotations.

    The API server records who wrote each field. One that KubeRay alone has written is a copy. Any
    other may be a stop, so in doubt it counts.
    """
    by_kuberay: set[str] = set()
    by_others: set[str] = set()
    for entry in metadata.get("managedFields") or ():
        manager = entry.get("manager", "")
        written = (entry.get("fieldsV1") or {}).get("f:metadata") or {}
        # A build of KubeRay may go by another name. It is then known by having set the owner.
        has_made_it = "f:ownerReferences" in written and not manager.startswith("kubectl")
        keys = {key.removeprefix("f:") for key in written.get("f:annotations", ())}
        (by_kuberay if manager == "kuberay-operator" or has_made_it else by_others).update(keys)
    copies = by_kuberay - by_others
    return {key: value for key, value in ours(metadata).items() if key not in copies}


def read_annotations(annotations: Mapping[str, str]) -> Annotations:
    """Whatever cannot be read may have been meant to stop kills, so it means `audit`."""
    values: dict[str, str] = {}
    faults = []
    for key, text in sorted(annotations.items()):
        name, value = key.lower().removeprefix(PREFIX), text.strip().lower()
        if name not in _KNOWN:
            close = difflib.get_close_matches(name, _KNOWN, n=1)
            faults.append(f"{key} is unknown" + (f"; use {PREFIX}{close[0]}" if close else ""))
        elif values.setdefault(name, text.strip()).lower() != value:
            faults.append(f"{key} is set twice, differently")

    mode, paused_until = None, 0.0
    try:
        mode = Mode.parse(values["mode"]) if "mode" in values else None
    except ValueError as error:
        faults.append(f"{PREFIX}mode is {printable(values['mode'], 60)!r}, but {error}")
    if "paused-until" in values:
        try:
            paused_until = _moment(values["paused-until"].upper())
        except ValueError:
            given = printable(values["paused-until"], 60)
            faults.append(f"{PREFIX}paused-until is {given!r}, not like 2027-01-31T09:00:00Z")

    return Annotations(
        mode=Mode.AUDIT if faults and mode is not Mode.OFF else mode,
        paused_until=paused_until,
        reset_breaker=values.get("reset-breaker", "")[:100].lower(),
        token_secret=values.get("token-secret", ""),
        tls_secret=values.get("tls-secret", ""),
        faults=tuple(faults),
    )


def _moment(text: str) -> float:
    # Python would also take a time with no zone, and guess one.
    if not _RFC_3339.fullmatch(text):
        raise ValueError(text)
    return datetime.fromisoformat(text).timestamp()
