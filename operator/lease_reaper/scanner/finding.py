"""A finding as it is reported to people: in tables, JSON, the log, Events and stored reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.endings import Ending
from lease_reaper.model.facts import Actor, Node
from lease_reaper.model.jobs import Job
from lease_reaper.model.names import ClusterNames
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
    cluster: ClusterNames = field(default_factory=ClusterNames)
    # None until the job has been looked up, and if the evidence names no job.
    job: Job | None = None
    # When an audit first found that `enforce` would reap it. A later outcome does not undo this.
    would_reap_since: float | None = None
    # Set when it closes without this reaper's kill, and as soon as it turns out to be healthy.
    ending: Ending | None = None

    @property
    def amounts(self) -> AmountsByKind:
        return {(self.kind.name, name): x for name, x in self.evidence.resources.items()}

    @property
    def job_id(self) -> str | None:
        return self.job.id if self.job else self.evidence.job_id

    @property
    def was_wrongly_proven(self) -> bool:
        """Whether `enforce` would have reaped it, and it has since turned out to be healthy."""
        return self.would_reap_since is not None and self.ending is Ending.HEALTHY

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
