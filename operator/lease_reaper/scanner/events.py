"""The events that a scanner sends to its listeners: the log, the counters and Kubernetes."""

from collections.abc import Callable
from dataclasses import dataclass

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Outcome
from lease_reaper.scanner.finding import AmountsByKind, Finding, WrongKill


@dataclass(frozen=True)
class FindingChanged:
    """A finding is new, or has another kind, outcome or hold."""

    finding: Finding
    previous: Outcome | None


@dataclass(frozen=True)
class FindingCleared:
    """A finding was no leak, or has ended without a kill by this reaper."""

    finding: Finding


@dataclass(frozen=True)
class FindingUnwatched:
    """A leak may still be there, but the mode is off, or another reaper has taken it over."""

    finding: Finding
    handed_over: bool


@dataclass(frozen=True)
class KillPending:
    """The last check before a kill is about to be made. Only a journal writes this event."""

    finding: Finding


@dataclass(frozen=True)
class KillSent:
    """A kill is about to be sent. The finding has the evidence of the last check."""

    finding: Finding
    # The death notices for another finding are about to go out, and they fit this one too.
    is_shared: bool = False


@dataclass(frozen=True)
class KillRefused:
    """Ray or the kernel has refused a kill."""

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

    resources: AmountsByKind


@dataclass(frozen=True)
class GcsRestarted:
    """A new GCS has answered."""


@dataclass(frozen=True)
class BreakerOpened:
    """Several kills in a row have freed nothing, or one has hit a live actor."""

    wrong_kill: WrongKill | None = None


@dataclass(frozen=True)
class NotInspected:
    """A node cannot be read or, with no node, the whole cluster. Sent when the cause changes."""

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
