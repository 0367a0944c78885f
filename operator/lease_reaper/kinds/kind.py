"""The interface of a kind of finding. A new kind extends `LeakKind` or `AdviceKind`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, final

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.verdicts import Evidence, Healthy, Leak, Verdict
from lease_reaper.model.policy import Policy
from lease_reaper.model.resources import Resources, added
from lease_reaper.model.waiting import Waiting, WaitingWork


class Scope(Enum):
    """What a kind has to see, which decides where it can run."""

    # One node's dump, raylet and workers. The operator, the commands and a sidecar all can.
    NODE = auto()
    # Every node's load. A sidecar reads only its own node, so it does not run these kinds.
    CLUSTER = auto()
    # The node's processes, which only a sidecar can see.
    PROCESSES = auto()


@dataclass(frozen=True, slots=True)
class Earlier:
    """What the previous check found against a subject that has an open finding."""

    evidence: Evidence
    # Whether people have been told. Advice and tentative evidence have then been seen twice.
    is_reported: bool = False
    # It has outlasted every grace period and stays, as in `audit`. Cheaper reads will do for it.
    is_old: bool = False


class Kind(ABC):
    """One kind of finding. It lets a `ReadError` escape, which becomes the verdict `Unknown`."""

    # The name appears in JSON, metrics and stored reports, so it must never change.
    name: ClassVar[str]
    is_advice: ClassVar[bool]
    scope: ClassVar[Scope] = Scope.NODE
    # Whether a failover of the GCS causes it. Its findings then name that failover.
    follows_a_failover: ClassVar[bool] = False
    # Whether its findings are leases of tasks, and not of actors.
    leaks_a_tasks_lease: ClassVar[bool] = False
    # Whether work can be waiting for what its findings hold.
    can_block: ClassVar[bool] = True
    # The reason of its Kubernetes Events. By default that follows from the finding's outcome.
    event_reason: ClassVar[str | None] = None

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    async def subjects(self, snapshot: NodeSnapshot) -> Iterable[str]:
        """The ids of what is worth judging on this node, such as workers or placement groups.

        The subjects of this kind's open findings are judged too, and need not be listed.
        """

    @abstractmethod
    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        """Give a verdict on one subject. The last check before a kill calls this method too."""

    def is_enabled(self, policy: Policy) -> bool:
        """Whether `enforce` reaps this kind. A kind with a weaker proof asks for an opt-in here."""
        return True

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        """The work that could start if this finding and the node's other leaks were cured."""

        def held(subject: str, resources: Resources) -> Resources:
            # Only the lease itself says whether its resources are inside a bundle.
            lease = snapshot.leases.get(subject)
            return lease.resources if lease else resources

        leaks = snapshot.known_leaks.items()
        others = added(held(key, leak.resources) for key, leak in leaks if key != subject)
        return waiting.blocked_by(held(subject, evidence.resources), snapshot.room, others)


class LeakKind(Kind):
    """A kind of leak: resources that are lost. `enforce` sends the remedy that its evidence names.

    Leak kinds share their subjects. A worker has one finding, even if its kind changes.
    """

    is_advice = False


@dataclass(frozen=True, kw_only=True)
class Advice:
    """Something that a person should know. Unlike `Evidence`, it cannot name a remedy."""

    # What was seen, whose it is, and what would be lost by ending it. Never a command to paste.
    reason: str
    resources: Resources = field(default_factory=dict)
    worker_id: str | None = None
    pid: int | None = None
    class_name: str | None = None
    details: Mapping[str, object] = field(default_factory=dict)
    # Advice is given once two dumps have shown it, this many seconds apart or more.
    grace: float = 0


class AdviceKind(Kind):
    """A kind of advice. Nothing is ever killed for it, and it changes no exit code.

    The scanner keeps its subjects apart from those of every other kind, so it cannot hide a leak.
    """

    is_advice = True
    event_reason = "GpuIdle"

    @abstractmethod
    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        """The advice on one subject, or None if there is none to give."""

    @final
    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        advice = await self.advise(snapshot, subject, earlier)
        return Leak(Evidence(**vars(advice))) if advice else Healthy()


# The subject of a kind that judges the node as a whole.
THE_NODE = "node"
