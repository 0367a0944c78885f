"""What the engine has seen and done in one cluster, for whoever reports it."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Node
from lease_reaper.core.findings import Credit, Finding, Kind, Outcome
from lease_reaper.core.policy import Policy
from lease_reaper.engine.events import Event, FindingChanged, GcsRestarted, Reclaimed

# How long a reaped finding stays in the status.
_REMEMBER = 3600


@dataclass
class Histogram:
    bounds: tuple[float, ...]
    at_most: Counter[float] = field(default_factory=Counter)
    count: int = 0
    sum: float = 0

    def observe(self, value: float) -> None:
        self.at_most.update(bound for bound in self.bounds if value <= bound)
        self.count += 1
        self.sum += value


class Tally:
    """Counts since this process began to watch the cluster."""

    def __init__(self, kinds: frozenset[Kind]) -> None:
        self.kinds = kinds
        self.resource_names = {"CPU", "GPU"}
        self.reaps: Counter[tuple[Kind, Outcome]] = Counter()
        self.reclaimed: Credit = defaultdict(float)
        self.leaked_seconds: Credit = defaultdict(float)
        self.gcs_restarts = 0
        self.errors: Counter[Cause] = Counter()
        self.time_to_reclaim = Histogram((10, 15, 20, 30, 45, 60, 90, 150, 300, 900, 3600, 86400))
        self.scan_duration = Histogram((0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60))
        self.last_scan = 0.0
        self.last_complete_scan = 0.0
        self._reaped: deque[Finding] = deque()

    def record(self, event: Event) -> None:
        match event:
            case FindingChanged(finding) if finding.outcome in (Outcome.REAPED, Outcome.FAILED):
                self.reaps[finding.claim.kind, finding.outcome] += 1
                if finding.outcome is Outcome.REAPED:
                    self._reaped.append(finding)
            case Reclaimed(resources):
                for key, amount in resources.items():
                    self.reclaimed[key] += amount
            case GcsRestarted():
                self.gcs_restarts += 1

    def recently_reaped(self, now: float) -> list[Finding]:
        while self._reaped and now - self._reaped[0].changed > _REMEMBER:
            self._reaped.popleft()
        return list(self._reaped)


@dataclass(frozen=True)
class NodeStatus:
    node: Node
    # The leases that its dump lists have been judged. With an error, it may have others.
    judged: bool
    exposed: bool
    error: ReadError | None

    @property
    def inspected(self) -> bool:
        return self.judged and not self.error


@dataclass(frozen=True)
class Status:
    policy: Policy
    # Why the GCS cannot be read, or else why there is nothing to inspect.
    error: ReadError | None
    dormant: str | None
    nodes: Sequence[NodeStatus]
    findings: Sequence[Finding]
    # Proven, and not yet released.
    leaked: Credit
    breaker_open: bool
    tally: Tally

    @property
    def complete(self) -> bool:
        return bool(self.nodes) and not self.error and all(node.inspected for node in self.nodes)
