"""Defines what a scanner tells its listeners: the log, the counters and Kubernetes."""

from collections.abc import Callable
from dataclasses import dataclass

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Credit, Finding, Outcome
from lease_reaper.model.limits import Harm


@dataclass(frozen=True)
class FindingChanged:
    """A finding is new, or has another kind, outcome or hold."""

    finding: Finding
    previous: Outcome | None


@dataclass(frozen=True)
class FindingCleared:
    """It was no leak, or it has ended, and not by this reaper's kill."""

    finding: Finding


@dataclass(frozen=True)
class FindingUnwatched:
    """It may still be there, but the mode is off, or another reaper has taken it over."""

    finding: Finding
    handed_over: bool


@dataclass(frozen=True)
class KillPending:
    """The last check before a kill is about to be made. Only a journal writes this event."""

    finding: Finding


@dataclass(frozen=True)
class KillSent:
    """Told just before the kill, with the evidence of the last check."""

    finding: Finding
    # The death notices for another finding are about to go out, and they fit this one too.
    is_shared: bool = False


@dataclass(frozen=True)
class KillRefused:
    """Ray or the kernel has refused it."""

    finding: Finding
    why: str


@dataclass(frozen=True)
class KillUnverified:
    """The node or the reaper went away before a dump could show what came of the kill."""

    finding: Finding
    # The reaper is stopping, and an operator's next leader can still find out.
    still_pending: bool = False


@dataclass(frozen=True)
class Reclaimed:
    """Reaps have freed these resources, and no new suspect has taken them."""

    resources: Credit


@dataclass(frozen=True)
class GcsRestarted:
    """A new GCS has answered."""


@dataclass(frozen=True)
class BreakerOpened:
    """Reaps in a row have freed nothing, or else one has done harm."""

    harm: Harm | None = None


@dataclass(frozen=True)
class NotInspected:
    """Sent when the cause changes, not at every attempt. No node means the whole cluster."""

    node: Node | None
    error: ReadError


@dataclass(frozen=True)
class AdviceMissing:
    """A read that only advice needs has failed. Leaks are still found and reaped."""

    error: ReadError


Event = (
    FindingChanged
    | FindingCleared
    | FindingUnwatched
    | KillPending
    | KillSent
    | KillRefused
    | KillUnverified
    | Reclaimed
    | GcsRestarted
    | BreakerOpened
    | NotInspected
    | AdviceMissing
)
Listener = Callable[[Event], None]
