"""What the engine tells its listeners: the log, the counters and Kubernetes."""

from collections.abc import Callable
from dataclasses import dataclass

from lease_reaper.core.errors import ReadError
from lease_reaper.core.facts import Node
from lease_reaper.core.findings import Credit, Finding, Outcome


@dataclass(frozen=True)
class FindingChanged:
    finding: Finding
    previous: Outcome | None


@dataclass(frozen=True)
class FindingCleared:
    """It was no leak, or it ended by itself."""

    finding: Finding


@dataclass(frozen=True)
class KillSent:
    finding: Finding


@dataclass(frozen=True)
class KillUnverified:
    """The node or the reaper went away before a dump could show what came of the kill."""

    finding: Finding


@dataclass(frozen=True)
class Reclaimed:
    resources: Credit


@dataclass(frozen=True)
class GcsRestarted:
    pass


@dataclass(frozen=True)
class BreakerOpened:
    pass


@dataclass(frozen=True)
class NotInspected:
    """Sent when the cause changes, not at every attempt. No node means the whole cluster."""

    node: Node | None
    error: ReadError


Event = (
    FindingChanged
    | FindingCleared
    | KillSent
    | KillUnverified
    | Reclaimed
    | GcsRestarted
    | BreakerOpened
    | NotInspected
)
Listener = Callable[[Event], None]
