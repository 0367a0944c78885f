"""Builds the Prometheus metrics from each cluster's status, again at every scrape.

As a result, every series exists at 0 from the discovery of its cluster, and ends with the cluster.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lease_reaper.model.errors import Cause
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.model.resources import ACCELERATORS
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import Type
from lease_reaper.scanner.finding import AmountsByKind
from lease_reaper.scanner.status import Histogram, Status
from lease_reaper.views.documents import Statuses

Samples = Iterable[tuple[tuple[str, ...], float]]

_PREFIX = "lease_reaper_"
CLUSTER_LABELS = ("namespace", "ray_io_cluster")
# A user may give each node a resource of its own, so the number of series needs a limit. Beyond
# this many names, a resource appears in the metrics of leaks only if it has a value, and is left
# out of the metrics of allocation.
_MAX_RESOURCE_NAMES = 32
_CLUSTER_WIDE_METRICS = (
    *("gcs_restarts", "nodes", "inspected", "mode", "allocated_resources", "free_resources"),
    *("last_complete_scan_timestamp_seconds", "scan_duration_seconds"),
)


class Metrics(Collector):
    """Collects the metrics of each cluster, for the operator and `watch`."""

    def __init__(self, statuses: Callable[[], Statuses]) -> None:
        self.statuses = statuses

    def collect(self) -> Iterator[Metric]:
        statuses = self.statuses()
        for family_type, name, labels, meaning, samples in _FAMILIES:
            family = family_type(_PREFIX + name, meaning, labels=[*CLUSTER_LABELS, *labels])
            for cluster, status in statuses.items():
                for values, sample in samples(status):
                    family.add_metric([*cluster, *values], sample)
            yield family
        for name, meaning, histogram_of in _HISTOGRAMS:
            histograms = HistogramMetricFamily(_PREFIX + name, meaning, labels=CLUSTER_LABELS)
            for cluster, status in statuses.items():
                seen = histogram_of(status)
                buckets = [(str(float(bound)), seen.at_most[bound]) for bound in seen.bounds]
                histograms.add_metric(cluster, [*buckets, ("+Inf", seen.count)], seen.sum)
            yield histograms


class SidecarMetrics(Metrics):
    """Collects a sidecar's metrics. Cluster-wide metrics are left out if an operator has them."""

    def __init__(self, statuses: Callable[[], Statuses], *, alone: bool) -> None:
        super().__init__(statuses)
        self._left_out = () if alone else [_PREFIX + name for name in _CLUSTER_WIDE_METRICS]

    def collect(self) -> Iterator[Metric]:
        yield from (family for family in super().collect() if family.name not in self._left_out)
        meaning = "1 if this sidecar can see its raylet and Ray's processes, or its mode is off."
        inspecting = GaugeMetricFamily(
            _PREFIX + "sidecar_inspecting", meaning, labels=CLUSTER_LABELS
        )
        for cluster, status in self.statuses().items():
            inspecting.add_metric(cluster, status.inspected or bool(status.dormant))
        yield inspecting


def _leak_kinds(status: Status) -> list[str]:
    return sorted(kind.name for kind in status.tally.kinds if not kind.is_advice)


def _by_resource(status: Status, credit: AmountsByKind) -> Samples:
    names = sorted(status.resource_names, key=lambda name: (name not in ("GPU", "CPU"), name))
    zeros = dict.fromkeys(product(_leak_kinds(status), names[:_MAX_RESOURCE_NAMES]), 0.0)
    # Two long names may be cut to the same label.
    samples: dict[tuple[str, ...], float] = {}
    for (kind, name), value in (zeros | credit).items():
        # A resource that only one node had loses its series when that node is gone.
        if name in status.resource_names:
            key = (kind, printable(name))
            samples[key] = samples.get(key, 0) + value
    return samples.items()


def _reaps(status: Status) -> Samples:
    for key in product(_leak_kinds(status), (Outcome.REAPED, Outcome.FAILED)):
        yield key, status.tally.reaps[key]


def _findings(status: Status) -> Samples:
    counts = Counter((finding.kind.name, finding.outcome) for finding in status.findings)
    for kind, outcome in product(status.tally.kinds, Outcome):
        if kind.is_advice == (outcome is Outcome.ADVICE):
            yield (kind.name, outcome), counts[kind.name, outcome]


def _held(status: Status) -> Samples:
    holds = Counter((each.kind.name, each.hold) for each in status.findings if each.hold)
    return holds.items()


def _allocated(status: Status, holders: Iterable[Type | None]) -> Samples:
    sums = status.amounts
    # A user may give each node a resource of its own, so the number of names is limited.
    names = {"CPU", "GPU", *(name for _, name in sums)}
    first = sorted(names, key=lambda x: (x not in ("GPU", "CPU"), x not in ACCELERATORS, x))
    shown = {printable(name): name for name in first[:_MAX_RESOURCE_NAMES]}
    for (label, name), holder in product(shown.items(), holders):
        yield (label, holder) if holder else (label,), round(sums.get((holder, name), 0), 4)


def _blocked(status: Status) -> Samples:
    blocked: dict[str, set[str]] = {kind.name: set() for kind in status.tally.kinds}
    for finding in status.findings:
        if finding.outcome.is_leaking or finding.outcome is Outcome.ADVICE:
            blocked[finding.kind.name].update(each.id for each in finding.blocks)
    return [((kind,), len(requests)) for kind, requests in blocked.items()]


def _nodes(status: Status) -> Samples:
    inspected = [node for node in status.nodes if node.inspected]
    yield ("inspected",), len(inspected)
    yield ("exposed",), sum(node.exposed for node in inspected)
    yield ("uninspected",), len(status.nodes) - len(inspected)


_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_FAMILIES: tuple[tuple[_Family, str, tuple[str, ...], str, Callable[[Status], Samples]], ...] = (
    (
        GaugeMetricFamily,
        "leaked_resources",
        ("kind", "resource"),
        "Resources held by proven leaks that have not been released yet.",
        lambda status: _by_resource(status, status.leaked),
    ),
    (
        CounterMetricFamily,
        "leaked_resource_seconds",
        ("kind", "resource"),
        "Resources held by proven leaks, times the seconds since each was first seen.",
        lambda status: _by_resource(status, status.tally.leaked_seconds),
    ),
    (
        CounterMetricFamily,
        "reclaimed_resources",
        ("kind", "resource"),
        "Resources that reaps have given back to the cluster. It does not rise in audit mode.",
        lambda status: _by_resource(status, status.tally.reclaimed),
    ),
    (
        GaugeMetricFamily,
        "allocated_resources",
        ("resource", "holder"),
        "Resources in use on the nodes that can be read, by the type of their holder.",
        lambda status: _allocated(status, Type),
    ),
    (
        GaugeMetricFamily,
        "free_resources",
        ("resource",),
        "Resources that are free on the nodes that can be read.",
        lambda status: _allocated(status, [None]),
    ),
    (
        GaugeMetricFamily,
        "blocked_requests",
        ("kind",),
        "Actors, tasks and placement groups that a proven leak or a piece of advice blocks.",
        _blocked,
    ),
    (
        CounterMetricFamily,
        "reaps",
        ("kind", "result"),
        "Kills, by whether they freed a leak.",
        _reaps,
    ),
    (
        GaugeMetricFamily,
        "findings",
        ("kind", "outcome"),
        "Current findings, and those reaped in the last hour.",
        _findings,
    ),
    (
        GaugeMetricFamily,
        "held_findings",
        ("kind", "reason"),
        "Proven leaks that are not being reaped, by reason.",
        _held,
    ),
    (
        CounterMetricFamily,
        "gcs_restarts",
        (),
        "Restarts of the GCS that the reaper has seen.",
        lambda status: [((), status.tally.gcs_restarts)],
    ),
    (
        CounterMetricFamily,
        "scan_errors",
        ("reason",),
        "Failed reads of the GCS or of a node.",
        lambda status: [((cause,), status.tally.errors[cause]) for cause in Cause],
    ),
    (
        GaugeMetricFamily,
        "nodes",
        ("state",),
        "Live nodes. Exposed nodes ran through a GCS failover, and also count as inspected.",
        _nodes,
    ),
    (
        GaugeMetricFamily,
        "inspected",
        (),
        "1 if every node was checked for leaks. Absent for a cluster that is off or suspended.",
        lambda status: [] if status.dormant else [((), status.complete)],
    ),
    (
        GaugeMetricFamily,
        "last_complete_scan_timestamp_seconds",
        (),
        "The Unix time at which a scan last inspected every node, or 0 if none has.",
        lambda status: [((), status.tally.last_complete_scan)],
    ),
    (
        GaugeMetricFamily,
        "mode",
        ("mode",),
        "1 for the cluster's mode, and 0 for the other modes.",
        lambda status: [((mode,), mode is status.policy.mode) for mode in Mode],
    ),
    (
        GaugeMetricFamily,
        "breaker_open",
        (),
        "1 while the circuit breaker is open, which stops all kills in the cluster.",
        lambda status: [((), status.breaker_open)],
    ),
)

_HISTOGRAMS: tuple[tuple[str, str, Callable[[Status], Histogram]], ...] = (
    (
        "time_to_reclaim_seconds",
        "The time from finding a leak to killing it, for kills that freed the leak.",
        lambda status: status.tally.time_to_reclaim,
    ),
    (
        "scan_duration_seconds",
        "How long a scan of every node took.",
        lambda status: status.tally.scan_duration,
    ),
)
