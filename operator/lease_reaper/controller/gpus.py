"""Publishes one RayCluster's GPUs: as its GpuReport, and as the rates at which usage is counted.

Nothing here is read by the scanner, or waited for before a kill. So a failure here stops no reap.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from lease_reaper.account.holders import Allocation, NodeAllocation
from lease_reaper.account.snapshot import KnownLeak
from lease_reaper.account.states import portions_of
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.kube.objects import Cluster, Pod
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.resources import ACCELERATOR_TYPE
from lease_reaper.model.text import printable
from lease_reaper.reports.gpu_convert import status_of
from lease_reaper.reports.gpu_store import GpuReportStore
from lease_reaper.reports.usage_ledger import Rates, RowKey
from lease_reaper.runtime import clock
from lease_reaper.scanner.accountant import Accountant
from lease_reaper.scanner.allocation import LeaksByNode
from lease_reaper.views.documents import Document

# How often the account is compared with the stored report.
_CHECK_SECONDS = 5
# How long a new controller waits for its first account, before it calls the GPUs uninspected.
_FIRST_READ_SECONDS = 60
# An account counts for three intervals and this long. After that, the accountant must be stuck.
_SLOWEST_READ_SECONDS = 120
_LONGEST_NAME = 100
_UNREAD = ReadError(Cause.NOT_SCANNED, "The operator has no recent account of the cluster.")
_UNLISTED = ReadError(Cause.PARTIAL, "The pod has GPUs, and Ray lists no node with GPUs on it.")


class ClusterGpus:
    """Joins the accountant's latest account with the cluster's running pods."""

    def __init__(
        self,
        cluster: Cluster,
        accountant: Accountant,
        hosts: PodHosts,
        source: AnnotationPolicy,
        store: GpuReportStore,
        interval: float,
    ) -> None:
        self._name = cluster.name
        self._owner = str(cluster.owner) if cluster.owner else None
        self._accountant = accountant
        self._hosts = hosts
        self._source = source
        self._store = store
        self._interval = interval
        self._began = clock.now()
        # What the account and the rates were last worked out from.
        self._inputs: tuple[Allocation | None, object] | None = None
        self._account = Allocation("GPU")
        self._rates: Rates = {}
        # By the uid of a running pod: its last known nodes, for when Ray cannot be read.
        self._nodes_of: dict[str, list[Node]] = {}

    @property
    def rates(self) -> Rates | None:
        """The GPUs by user, model and state. None while the first read is still awaited."""
        if self._is_starting and any(pod.ips for pod in self._hosts.pods):
            return None
        self._refresh()
        return self._rates

    async def keep_report(self) -> None:
        reported: object = None
        while True:
            await asyncio.sleep(min(_CHECK_SECONDS, self._interval))
            if self._is_starting or not self._store.may_write:
                continue
            self._refresh()
            labels = self._source.labels
            if reported == (self._account, labels) and not self._store.needs_a_write:
                continue
            reported, status = (self._account, labels), status_of(self._account)
            status.team, status.owner = self._source.team, self._owner
            status.dormant = str(self._accountant.dormant or "") or None
            read_at = self._accountant.read_at if self._latest else clock.wall_time()
            await self._store.write(status, labels, read_at)

    @property
    def _is_starting(self) -> bool:
        return self._accountant.latest is None and clock.now() - self._began < _FIRST_READ_SECONDS

    @property
    def _latest(self) -> Allocation | None:
        age = clock.wall_time() - self._accountant.read_at
        return self._accountant.latest if age < 3 * self._interval + _SLOWEST_READ_SECONDS else None

    def _refresh(self) -> None:
        latest, team = self._latest, self._source.team
        pods = [pod for pod in self._hosts.pods if pod.ips]
        others = team, [pod.uid for pod in pods]
        if self._inputs and self._inputs[0] is latest and self._inputs[1] == others:
            return
        self._inputs = latest, others
        account = latest or Allocation("GPU", errors=[_UNREAD])
        current = self._without_replaced(account.nodes)
        running, listed = [], defaultdict(list)
        for each in current:
            if own := self._pods_of(each.node):
                running.append(each)
                for pod in own:
                    listed[pod.uid].append(each.node)
        self._nodes_of = {x.uid: listed.get(x.uid) or self._nodes_of.get(x.uid, []) for x in pods}
        error = next(iter(account.errors), _UNLISTED)
        unread = list(self._unread((pod for pod in pods if pod.uid not in listed), error))
        unread += _beyond_ray(pods, self._nodes_of)
        self._account = replace(account, nodes=[*current, *unread])
        self._rates = self._rates_of([*running, *unread], team)

    def _without_replaced(self, nodes: Sequence[NodeAllocation]) -> list[NodeAllocation]:
        """Leave out each unread node that would make its pod's GPUs count twice.

        After Ray's container restarts, the GCS lists the old node beside the new one for a while.
        """
        taken: dict[str, float] = defaultdict(float)
        replaced = set()
        for each in sorted(nodes, key=lambda each: bool(each.error)):
            pods = self._pods_of(each.node)
            if len(pods) == 1 and (state := pods[0].state):
                if each.error and 0 < state.gpus <= taken[state.name]:
                    replaced.add(each.node.id)
                taken[state.name] += each.total
        return [each for each in nodes if each.node.id not in replaced]

    def _pods_of(self, node: Node) -> Sequence[Pod]:
        """A node's pod, or all the pods that share its address if that cannot be told."""
        pods = self._hosts.at(self._hosts.host_of(node) or "")
        return [pod for pod in pods if pod.name == node.pod] or pods

    def _unread(self, pods: Iterable[Pod], error: ReadError) -> Iterable[NodeAllocation]:
        """The GPUs of the running pods that the account lacks. They are uninspected, not absent."""
        nodes: dict[str, Node] = {}
        for pod in pods:
            if known := self._nodes_of[pod.uid]:
                nodes |= {each.id: each for each in known}
            elif pod.state and pod.state.gpus:
                nodes[pod.uid] = _node_for(pod, pod.state.gpus)
        return [_uninspected(node, error) for node in nodes.values()]

    def _rates_of(self, nodes: Iterable[NodeAllocation], team: str) -> Rates:
        rates: dict[RowKey, float] = defaultdict(float)
        for each in nodes:
            model = _name(each.node.gpu_model)
            for state, amount, holder in portions_of(each):
                user = _name(holder.user) if holder else None
                rates[RowKey(self._name, self._owner, team, user, model, state.value)] += amount
        return dict(rates)


def _beyond_ray(
    pods: Iterable[Pod], nodes_of: Mapping[str, list[Node]]
) -> Iterator[NodeAllocation]:
    """The GPUs that pods have besides those of their Ray nodes, as when `num-gpus` is too low."""
    for pod in pods:
        listed = sum(each.resources["GPU"] for each in nodes_of[pod.uid])
        if listed and pod.state and pod.state.gpus > listed:
            fault = f"The pod has {pod.state.gpus:g} GPUs, and Ray lists only {listed:g} of them."
            node = _node_for(pod, pod.state.gpus - listed, nodes_of[pod.uid][0].gpu_model)
            yield _uninspected(node, ReadError(Cause.PARTIAL, fault))


def _node_for(pod: Pod, gpus: float, model: str | None = None) -> Node:
    """A node with no id, which stands for GPUs that Ray does not list."""
    resources = {"GPU": gpus} | ({ACCELERATOR_TYPE + model: 1} if model else {})
    return Node("", pod.ips[0], resources=resources, pod=pod.name, worker_group=pod.group)


def _uninspected(node: Node, error: ReadError) -> NodeAllocation:
    total = node.resources["GPU"]
    return NodeAllocation(node, total, 0, total, (), error=error)


def _name(text: str | None) -> str | None:
    return printable(text, _LONGEST_NAME) if text else None


def leaks_of_sidecars(findings: Iterable[Document]) -> LeaksByNode:
    """The leaks among the sidecars' findings, which the operator's own scanner may not see."""
    leaks: dict[str, dict[str, KnownLeak]] = defaultdict(dict)
    for each in findings:
        if each["outcome"] not in (Outcome.ADVICE, Outcome.REAPED):
            leaks[str(each["node_id"])][str(each["subject"])] = KnownLeak(
                str(each["kind"]), {}, is_a_task=False, is_unlisted=False, is_reported=True
            )
    return leaks
