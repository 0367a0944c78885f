"""The metrics that only the operator has: its leadership, what is not inspected, and GPU time."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lease_reaper.controller.operator import Operator
from lease_reaper.model.errors import Cause
from lease_reaper.raycluster.address import ip_of
from lease_reaper.views.metrics import CLUSTER_LABELS


class OperatorMetrics(Collector):
    """Computes metrics from the cache, so they exist even if a cluster's GCS is unreachable."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    def collect(self) -> Iterator[Metric]:
        operator, statuses = self._operator, self._operator.statuses()
        meaning = "1 on the replica that inspects and reaps."
        yield GaugeMetricFamily("lease_reaper_leader", meaning, value=operator.election.leads())

        meaning = (
            "RayClusters that are not being scanned. Only a leader with a current list has it."
        )
        unscanned = GaugeMetricFamily("lease_reaper_unscanned_clusters", meaning, labels=())
        if not operator.why_not_scanning_all():
            causes = [status.error.cause for status in statuses.values() if status.error]
            unscanned.add_metric((), causes.count(Cause.NOT_SCANNED))
        yield unscanned

        meaning = "Running Ray pods that the operator does not inspect, and that have no sidecar."
        uncovered = GaugeMetricFamily("lease_reaper_uncovered_pods", meaning, labels=CLUSTER_LABELS)
        pods, clusters = operator.cache.pods_by_cluster(), operator.cache.clusters_by_name()
        for place, status in statuses.items():
            seen = {str(ip_of(each.node.address)) for each in status.nodes if each.inspected}
            running = () if status.dormant else pods.get(clusters[place].uid, ())
            unseen = (pod for pod in running if pod.ips and seen.isdisjoint(pod.ips))
            uncovered.add_metric(place, sum(not pod.has_sidecar for pod in unseen))
        yield uncovered

        meaning = "Sidecars, by whether they have told the operator that they inspect their nodes."
        labels = (*CLUSTER_LABELS, "state")
        sidecars = GaugeMetricFamily("lease_reaper_sidecars", meaning, labels=labels)
        for place in statuses:
            has_problem = Counter(map(bool, operator.sidecar_problems(place).values()))
            sidecars.add_metric((*place, "inspecting"), has_problem[False])
            sidecars.add_metric((*place, "unconfirmed"), has_problem[True])
        yield sidecars

        meaning = "The time that the GPUs of running Ray pods have spent in each state."
        labels = ("state", "model", "team")
        gpu_seconds = CounterMetricFamily("lease_reaper_gpu_seconds", meaning, labels=labels)
        for (team, model), by_state in operator.usage.totals.items():
            for state, seconds in by_state.items():
                gpu_seconds.add_metric((state, model, team), seconds)
        yield gpu_seconds
