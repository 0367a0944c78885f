"""The parts of the `gpus` table that say whose each holder is, and whether its GPUs work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from rich.cells import cell_len
from rich.text import Text

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.use import MEASURED_RESOURCE
from lease_reaper.model.facts import Node
from lease_reaper.model.text import duration, printable
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type
from lease_reaper.views.keepers import wrapped

OWNER_WIDTH = 21
_NAME_COLUMN = 17
_MOST_NAMES, _MOST_REASONS = 3, 3
# Idle holders come first, because a node shows only some of its rows.
_ORDER = (UseState.IDLE, UseState.UNKNOWN, UseState.BUSY)


def hardware(node: Node) -> str:
    """The node's GPU model and worker group, as far as they are known."""
    group = node.worker_group and f"worker group {printable(node.worker_group, 45)}"
    return ", ".join(filter(None, [printable(node.gpu_model or "", 16), group]))


def owner(holder: Holder) -> str:
    """The holder's user and job, or as much of them as fits the column."""
    return next(x for x in _owner_texts(holder) if cell_len(x) <= OWNER_WIDTH)


def owner_lines(holder: Holder) -> Iterator[Text]:
    """A line under the row for what `owner` has left out, so that an id can be pasted whole."""
    if not holder.kind and (shown := owner(holder)) != (whole := _owner_texts(holder)[0]):
        yield wrapped(whole.removeprefix(f"{shown}, "), _NAME_COLUMN, "dim")


def _owner_texts(holder: Holder) -> list[str]:
    """Ways to name a holder's owner, from the fullest to one that always fits."""
    job_id = holder.submission_id or holder.job_id
    ended = " finished" if holder.job_finished else ""
    job = f"job {printable(job_id, 100)}{ended}" if job_id else ""
    user = printable(holder.user or "", 60)
    return [", ".join(filter(None, [user, job])), user or ended.strip(), ""]


def is_measured(use: Use) -> bool:
    """Whether anything has tried to measure this use."""
    return use.state is not UseState.UNKNOWN or use.reason is not None


def rank(use: Use) -> int:
    return _ORDER.index(use.state)


def merged_use(holders: Sequence[Holder]) -> Use:
    """The use of holders that share a row, and so have the same state."""
    percents = [x.use.utilization for x in holders if x.use.utilization is not None]
    return replace(
        holders[0].use,
        utilization=fmean(percents) if len(percents) == len(holders) else None,
        idle_seconds=min((x.use.idle_seconds or 0) for x in holders),
    )


def use_cell(use: Use) -> Text:
    if use.state is UseState.BUSY:
        return Text(f"busy {max(1, round(use.utilization or 0))}%", "green")
    if use.state is UseState.IDLE:
        return Text(f"idle {duration(use.idle_seconds or 0)}", "bold yellow")
    return Text("unknown", "dim")


def idle_amount(nodes: Sequence[NodeAllocation]) -> float:
    """How much is held and idle. A leak is counted as leaked, and not here."""
    holders = (x for each in nodes for x in each.holders if x.type is not Type.LEAK)
    return sum(x.amount for x in holders if x.use.state is UseState.IDLE)


def use_lines(account: NodeAllocation) -> Iterator[Text]:
    """The lines under a node's rows: cards that work without a holder, and why a use is unknown."""
    if cards := ", ".join(f"#{x}" for x in account.busy_without_a_holder):
        advice = "Look for a process that was started outside Ray, or without num_gpus."
        yield wrapped(f"Working without a holder: {cards}. {advice}", 2, "yellow")
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for holder in account.holders:
        if holder.use.reason and holder.type is not Type.LEAK:
            names[holder.use.reason][printable(holder.deployment or holder.name, 24)] = None
    for reason, alike in list(names.items())[:_MOST_REASONS]:
        listed = ", ".join(list(alike)[:_MOST_NAMES]) + " and others" * (len(alike) > _MOST_NAMES)
        yield wrapped(f"Use unknown for {listed}: {printable(reason)}.", 2, "dim")


def sampling_hint(allocation: Allocation) -> Iterator[Text]:
    uses = [holder.use for each in allocation.nodes for holder in each.holders]
    if uses and allocation.resource == MEASURED_RESOURCE and not any(map(is_measured, uses)):
        yield Text("Add --sample 30 to see which of these GPUs are working.", "dim")
