"""A finding as it is reported to people: in tables, JSON, the log, Events and stored reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.facts import Actor, Node
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.waiting import Waiting

# Amounts of resources, by the name of the kind of leak and the name of the resource.
AmountsByKind = dict[tuple[str, str], float]


@dataclass(frozen=True, slots=True)
class Finding:
    """The evidence against one subject on one node, and what has come of it so far."""

    kind: Kind
    # What it is about, such as a worker's id. No other finding of the node has the same subject.
    subject: str
    evidence: Evidence
    node: Node
    outcome: Outcome
    hold: Hold | None
    first_seen: float
    changed: float
    # Resources that it took over from a reaped lease, which were therefore not reclaimed.
    inherited: AmountsByKind = field(default_factory=dict)
    # The work that its resources would let start.
    blocks: Sequence[Waiting] = ()
    # The time of the failover that caused it.
    failover: float | None = None

    @property
    def amounts(self) -> AmountsByKind:
        return {(self.kind.name, name): x for name, x in self.evidence.resources.items()}

    @property
    def summary(self) -> tuple[str, Outcome, Hold | None]:
        """A change in any of these is worth a line in the log, and an Event."""
        return self.kind.name, self.outcome, self.hold


@dataclass(frozen=True, slots=True)
class PendingKill:
    """A kill that a reaper has sent or is about to send, and whose result has not been seen."""

    finding: Finding
    reaper: str
    sent: bool


@dataclass(frozen=True)
class WrongKill:
    """The worker of this finding was killed, although the GCS had given it to this actor."""

    finding: Finding
    actor: Actor
