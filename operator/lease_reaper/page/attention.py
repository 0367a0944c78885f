"""Picks what needs a person's attention in a fleet, with the most urgent first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lease_reaper.account.states import GpuState
from lease_reaper.model.resources import describe
from lease_reaper.model.text import and_others, counted, duration
from lease_reaper.page.formats import gpus, waited, whose
from lease_reaper.page.holdings import name_of
from lease_reaper.page.snapshot import Cluster

_MOST_ITEMS = 3


@dataclass(frozen=True)
class Item:
    """One thing to look at."""

    cluster: Cluster
    # The row of the cluster's view that says more.
    anchor: str
    title: str
    detail: str
    # The largest comes first.
    weight: float
    # How many leaks, requests or holders it stands for.
    count: int = 1


@dataclass(frozen=True)
class Group:
    """The items of one sort. `mark` is the name of their symbol."""

    title: str
    mark: str
    items: Sequence[Item]
    # How many leaks, requests or holders there are, shown or not.
    count: int
    # The changes to the fleet's view that list them all. None if every item is shown.
    more: dict[str, str] | None


def attention(clusters: Sequence[Cluster], model: str) -> list[Group]:
    sorts = (
        ("Leaks", "leaked", _leaks, {"state": "leaked"}),
        ("Blocked work", "waiting", _blocked_work, {"sort": "waiting"}),
        ("Largest idle holders", "idle", _idle_holders, {"state": "idle"}),
        ("Not fully inspected", "uninspected", _not_inspected, {"sort": "uninspected"}),
        ("Advice", "advice", _advice, {"sort": "findings"}),
    )
    groups = []
    for title, mark, find, more in sorts:
        items = [item for cluster in clusters for item in find(cluster, model)]
        items.sort(key=lambda each: -each.weight)
        if items:
            count, is_cut = sum(each.count for each in items), len(items) > _MOST_ITEMS
            groups.append(Group(title, mark, items[:_MOST_ITEMS], count, more if is_cut else None))
    return groups


def _leaks(cluster: Cluster, model: str) -> Iterator[Item]:
    """The proven leaks, and what only looks like one in the account."""
    proven = {key: each for key, each in cluster.findings.items() if each.is_leak}
    for kind in sorted({each.kind for each in proven.values()}):
        alike = {key: each for key, each in proven.items() if each.kind == kind}
        held, (key, first) = sum(each.gpus for each in alike.values()), next(iter(alike.items()))
        blocked = max(each.blocked_requests or 0 for each in alike.values())
        sentences = (
            f"{kind} on {first.pod or first.node_address}.{and_others(len(alike), 'leak')}",
            f"It blocks {counted(blocked, 'request')}." if blocked else "",
            "The report is out of date." if cluster.leases and cluster.leases.is_stale else "",
        )
        title = f"{gpus(held) if held else 'Resources'} leaked"
        detail = " ".join(filter(None, sentences))
        yield Item(cluster, key, title, detail, held + bool(blocked), len(alike))
    unproven = cluster.with_only(model).gpus[GpuState.LEAKED] - sum(x.gpus for x in proven.values())
    if unproven > 0.0001:
        workers = {each.worker_id for each in proven.values()}
        leaks = (each for each in cluster.holdings if each.state is GpuState.LEAKED)
        row = next((each.anchor for each in leaks if each.holder.id not in workers), "")
        detail = "No finding that proves it is listed yet."
        yield Item(cluster, row, f"{gpus(unproven)} may have leaked", detail, unproven - 0.5)


def _blocked_work(cluster: Cluster, _: str) -> Iterator[Item]:
    if cluster.report.is_stale:
        return
    now = cluster.report.now
    for queue in cluster.queues:
        first, count = queue.first, len(queue.requests)
        times = f" x{count}" if count > 1 else ""
        title = f"{name_of(first)}{times} waits for {describe(first.resources)}"
        detail = " · ".join(filter(None, (waited(first, now), first.user, first.reason)))
        yield Item(cluster, queue.anchor, title, detail, now - (first.since or now), count)
    if omitted := cluster.allocation.waiting_not_listed:
        title = f"{counted(omitted, 'more request')} waiting"
        yield Item(cluster, "", title, "The report is too long to list them.", -1, omitted)


def _idle_holders(cluster: Cluster, model: str) -> Iterator[Item]:
    for each in cluster.holdings:
        if each.state is GpuState.IDLE and each.has_model(model):
            seconds = each.holder.use.idle_seconds
            parts = (f"Idle for {duration(seconds)}" if seconds else "", whose(each.holder))
            title = f"{each.name} holds {gpus(each.amount)}"
            yield Item(cluster, each.anchor, title, " · ".join(filter(None, parts)), each.amount)


def _not_inspected(cluster: Cluster, _: str) -> Iterator[Item]:
    if problem := cluster.problem or cluster.blind_spot:
        amount = cluster.report.gpus[GpuState.UNINSPECTED]
        title = f"{gpus(amount)} not inspected" if amount else "Not fully inspected"
        yield Item(cluster, "", title, problem, amount)


def _advice(cluster: Cluster, _: str) -> Iterator[Item]:
    """The advice that the other groups do not already cover."""
    for key, each in cluster.findings.items():
        if not (each.is_leak or each.blocks or each.kind == "idle-gpu"):
            yield Item(cluster, key, each.kind, each.reason, each.gpus)
