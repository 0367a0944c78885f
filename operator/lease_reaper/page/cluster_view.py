"""Prepares the view Cluster: the map of pods and cards, the holders, and who waits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lease_reaper.account.holders import NodeAllocation
from lease_reaper.account.states import GpuState
from lease_reaper.page.commands import Commands
from lease_reaper.page.holdings import Holding, model_name
from lease_reaper.page.paging import Page, Pager
from lease_reaper.page.queues import Queue
from lease_reaper.page.snapshot import Cluster, Scope
from lease_reaper.page.totals import Totals
from lease_reaper.page.view import View, anchor
from lease_reaper.reports.models import StoredFinding

_HOLDERS_A_PAGE = 25
_PODS_A_PAGE = 24
# Of the findings, and of the waiting work.
_ROWS_A_PAGE = 8
_MOST_REAPS = 3
# A later release may store a state that this one lacks.
_STATES = {state.value: state for state in GpuState}
_ORDERS: dict[str, Callable[[Holding], Any]] = {
    "name": lambda each: each.name.casefold(),
    "user": lambda each: (not each.holder.user, (each.holder.user or "").casefold()),
    "gpus": lambda each: -each.amount,
    "use": lambda each: math.inf if (used := each.holder.use.utilization) is None else -used,
}


class Card(NamedTuple):
    """One GPU of the map."""

    number: int
    state: GpuState
    # The holders that name this card, with the most urgent first.
    holdings: Sequence[Holding]


@dataclass(frozen=True)
class Pod:
    """One node of the map."""

    anchor: str
    account: NodeAllocation
    cards: Sequence[Card]


@dataclass(frozen=True)
class ClusterView:
    """Everything that the template of a cluster shows."""

    cluster: Cluster
    commands: Commands
    totals: Totals
    pods: Page[Pod]
    holders: Page[Holding]
    findings: Page[tuple[str, StoredFinding]]
    queues: Page[Queue]
    # The latest leaks that were freed, by their anchors, newest first.
    reaps: Mapping[str, StoredFinding]


def cluster_view(cluster: Cluster, scope: Scope, view: View, pager: Pager) -> ClusterView:
    holdings = [
        each
        for each in cluster.holdings
        if view.state in ("", each.state) and each.has_model(view.model)
        if not view.q or view.matches(*each.texts)
    ]
    if order := _ORDERS.get(view.sort):
        holdings.sort(key=order)
    queues = [each for each in cluster.queues if view.matches(*each.texts)]
    reaps = cluster.leases.status.recent_reaps if cluster.leases else []
    reaps = sorted(reaps, key=lambda each: each.changed or "", reverse=True)[:_MOST_REAPS]
    return ClusterView(
        cluster,
        Commands(scope, cluster),
        Totals(cluster.with_only(view.model).gpus, cluster.is_complete),
        _pods(cluster, view, holdings, pager),
        pager.page("holders", holdings, _HOLDERS_A_PAGE, lambda each: each.anchor),
        pager.page("findings", [*cluster.findings.items()], _ROWS_A_PAGE, lambda each: each[0]),
        pager.page("queues", queues, _ROWS_A_PAGE, lambda each: each.anchor),
        {anchor("reap", cluster.key, each.key, each.changed): each for each in reaps},
    )


def _pods(cluster: Cluster, view: View, matching: Sequence[Holding], pager: Pager) -> Page[Pod]:
    """The pods with a match, in the report's order, which has those that need attention first."""
    with_a_match = {id(node) for each in matching for node, _ in each.parts}
    is_stale, chosen = cluster.report.is_stale, []
    for account, stored in zip(cluster.allocation.nodes, cluster.report.status.nodes, strict=True):
        cards = [GpuState.UNINSPECTED.value] * len(stored.cards) if is_stale else stored.cards
        is_match = view.state in ("", *cards) and view.model in ("", model_name(stored.gpu_model))
        is_match = is_match and view.matches(stored.pod, stored.address, stored.worker_group)
        if is_match or id(account) in with_a_match:
            chosen.append((account, cards))
    page = pager.page("pods", chosen, _PODS_A_PAGE)

    on_card: dict[tuple[int, int], list[Holding]] = {}
    for holding in cluster.holdings:
        for node, part in holding.parts:
            for number in part.devices:
                on_card.setdefault((id(node), number), []).append(holding)

    def pod(account: NodeAllocation, states: Sequence[str]) -> Pod:
        cards = [
            Card(n, _STATES.get(state, GpuState.UNINSPECTED), on_card.get((id(account), n), ()))
            for n, state in enumerate(states)
        ]
        return Pod(anchor("pod", cluster.key, account.node.id, account.node.pod), account, cards)

    pods = [pod(*each) for each in page.rows]
    return Page(page.name, pods, page.number, page.first_row, page.total_rows)
