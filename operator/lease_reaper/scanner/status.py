"""Sums up what a scanner has seen and done in one cluster, for the code that reports it.

`Status.complete` is the one test of whether "no leaks" may be said. It is false by default: with no
nodes, with an error, or with a check that is missing or old.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lease_reaper.account.node import AmountsByHolder, DumpAccount
from lease_reaper.kinds.kind import Kind
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.model.resources import plain
from lease_reaper.model.waiting import Type
from lease_reaper.scanner.events import (
    Event,
    FindingChanged,
    FindingCleared,
    GcsRestarted,
    Listener,
    Reclaimed,
)
from lease_reaper.scanner.finding import AmountsByKind, Finding, PendingKill

log = logging.getLogger(__name__)

# How long a reaped finding stays in the status.
_KEEP_REAPED_SECONDS = 3600
_MOST_ENDED = 100


@dataclass
class Histogram:
    """A Prometheus histogram: how many values were less than or equal to each bound."""

    bounds: tuple[float, ...]
    at_most: Counter[float] = field(default_factory=Counter)
    count: int = 0
    sum: float = 0

    def observe(self, value: float) -> None:
        self.at_most.update(bound for bound in self.bounds if value <= bound)
        self.count += 1
        self.sum += value


class Tally:
    """Counts a cluster's events since this process began, and passes each to the listeners."""

    def __init__(self, kinds: Sequence[Kind], listeners: Sequence[Listener] = ()) -> None:
        self.kinds = kinds
        self.reaps: Counter[tuple[str, Outcome]] = Counter()
        self.reclaimed: AmountsByKind = defaultdict(float)
        self.leaked_seconds: AmountsByKind = defaultdict(float)
        self.gcs_restarts = 0
        self.errors: Counter[Cause] = Counter()
        self.time_to_reclaim = Histogram((10, 15, 20, 30, 45, 60, 90, 150, 300, 900, 3600, 86400))
        self.scan_duration = Histogram((0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60))
        self.last_scan = 0.0
        self.last_complete_scan = 0.0
        # The latest would-be reaps that have ended. A sidecar lists them for the operator's report.
        self.ended: deque[Finding] = deque(maxlen=_MOST_ENDED)
        self._reaped: deque[Finding] = deque()
        self._listeners = [self._count, *listeners]

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                # A kill that one listener fails to record must still reach the others.
                log.exception("Could not report %s", type(event).__name__)

    def _count(self, event: Event) -> None:
        match event:
            case FindingChanged(finding) if finding.outcome in (Outcome.REAPED, Outcome.FAILED):
                self.reaps[finding.kind.name, finding.outcome] += 1
                if finding.outcome is Outcome.REAPED:
                    self._reaped.append(finding)
            case FindingCleared(finding) if finding.would_reap_since:
                self.ended.append(finding)
            case Reclaimed(resources):
                for key, amount in resources.items():
                    self.reclaimed[key] += amount
            case GcsRestarted():
                self.gcs_restarts += 1

    def recently_reaped(self, now: float) -> list[Finding]:
        while self._reaped and now - self._reaped[0].changed > _KEEP_REAPED_SECONDS:
            self._reaped.popleft()
        return list(self._reaped)


@dataclass(frozen=True)
class NodeStatus:
    """How much is known of one node."""

    node: Node
    # The reaper can check the node, at least in part. If it cannot, the node's sidecar takes over.
    judged: bool
    exposed: bool
    # It has a suspect that may be an old leak, as when it appeared right after an outage.
    undecided: bool
    error: ReadError | None
    advice_error: ReadError | None
    # Who holds its resources. None while that cannot be seen.
    account: DumpAccount | None = None

    @property
    def inspected(self) -> bool:
        return self.judged and not self.error


@dataclass(frozen=True)
class Status:
    """A snapshot of one cluster's scanner."""

    policy: Policy
    tally: Tally
    # Why the GCS cannot be read, or else why there is nothing to inspect.
    error: ReadError | None = None
    dormant: str | None = None
    # The cluster is suspended or has no pods. A cluster whose mode is only `off` may be leaking.
    has_no_nodes: bool = False
    nodes: Sequence[NodeStatus] = ()
    findings: Sequence[Finding] = ()
    # The resources of the leaks that are proven and not yet released.
    leaked: AmountsByKind = field(default_factory=dict)
    pending_kills: Sequence[PendingKill] = ()
    breaker_open: bool = False
    names: ClusterNames = field(default_factory=ClusterNames)

    @property
    def inspected(self) -> bool:
        return bool(self.nodes) and not self.error and all(node.inspected for node in self.nodes)

    @property
    def complete(self) -> bool:
        """Whether every leak that is past its grace is among the findings."""
        return self.inspected and not any(node.undecided for node in self.nodes)

    @property
    def advice_error(self) -> ReadError | None:
        return next((node.advice_error for node in self.nodes if node.advice_error), None)

    @cached_property
    def amounts(self) -> AmountsByHolder:
        """The sums of the accounts of the nodes that can be read."""
        sums: dict[tuple[Type | None, str], float] = defaultdict(float)
        for node in self.nodes:
            for key, amount in node.account.amounts.items() if node.account else ():
                sums[key] += amount
        return sums

    @cached_property
    def resource_names(self) -> set[str]:
        """The names of the resources of all live nodes and all findings."""
        names = {"CPU", "GPU"}
        for each in self.nodes:
            names.update(plain(each.node.resources))
        for finding in self.findings:
            names.update(finding.evidence.resources)
        return names
