"""Prints the answer of `lease-reaper gpus` for a person, in 80 columns.

Colour only repeats what the letters say. On a large cluster only some nodes are shown, and the
nodes with a problem come first.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration, printable, short
from lease_reaper.model.waiting import Type
from lease_reaper.views import allocation_use
from lease_reaper.views.keepers import keeper_lines, notice_lines
from lease_reaper.views.waiting_table import brief_lines, display_name

MOST_NODES = 12
_MAX_HOLDERS, _MAX_INSIDE, _MAX_DEVICES = 8, 4, 16
_WIDTH = 80
_STYLES = {
    Type.ACTOR: ("A", "actor", "cyan"),
    Type.TASK: ("T", "task", "blue"),
    Type.PLACEMENT_GROUP: ("G", "group", "magenta"),
    Type.LEAK: ("L", "leak", "bold red"),
    Type.UNACCOUNTED: ("?", "unaccounted", "bold yellow"),
}
_LEGEND = "A actor  T task  G group  L leak  ? unaccounted  . free  (lower case: in part)"


def print_allocation(allocation: Allocation, out: Console, now: float) -> None:
    for line in _lines(allocation, now):
        out.print(line, width=min(out.width, _WIDTH))


def _lines(allocation: Allocation, now: float) -> Iterator[Text]:
    resource = printable(allocation.resource, 30)
    nodes = sorted(allocation.nodes, key=_trouble_first)
    if nodes:
        yield Text(_summary(allocation, resource), "bold")
    else:
        others = printable(", ".join(allocation.other_resources), 300)
        yield Text(f"No node has any {resource}. --resource takes: {others}")
    for each in nodes[:MOST_NODES]:
        yield Text()
        yield from _node(each, now)
    if rest := nodes[MOST_NODES:]:
        more = f"And {counted(len(rest), 'more node')}, with {_in_use(rest)} in use."
        yield Text(f"\n{more} --output json has them all.")
    yield from brief_lines(allocation.waiting, allocation.waiting_not_listed, now)
    if allocation.errors:
        yield Text("\nA read has failed, so more work may wait than is shown.", "yellow")
    yield from keeper_lines(allocation, now)
    yield from notice_lines(allocation.notices)
    if any(map(_device_map, nodes[:MOST_NODES])):
        yield Text(f"\n{_LEGEND}", "dim")
    if allocation.reported_at:
        if any(map(_has_a_leak, nodes)):
            yield Text("A leak here may be only a suspect. `report` lists the proven ones.", "dim")
        return
    yield from allocation_use.sampling_hint(allocation)
    if any(each.unaccounted or _has_a_leak(each) for each in nodes):
        yield Text(
            "`gpus` does not prove a leak. `scan` does, and `scan --enforce` reaps it.", "dim"
        )


def _summary(allocation: Allocation, resource: str) -> str:
    nodes = allocation.nodes
    parts = [f"{_in_use(nodes)} {resource} in use on {counted(len(nodes), 'node')}"]
    holders = (x for each in nodes for holder in each.holders for x in (holder, *holder.inside))
    figures = {
        "idle": allocation_use.idle_amount(nodes),
        "leaked": sum(each.amount for each in holders if each.type is Type.LEAK),
        "unaccounted": sum(each.unaccounted for each in nodes),
        "waiting": len(allocation.waiting) + allocation.waiting_not_listed,
    }
    parts += [f"{number(figure)} {word}" for word, figure in figures.items() if figure]
    if unread := sum(bool(each.error) for each in nodes):
        parts.append(f"{counted(unread, 'node')} not read in full")
    return ", ".join(parts) + "."


def _in_use(nodes: Sequence[NodeAllocation]) -> str:
    total = sum(each.total for each in nodes)
    return f"{number(total - sum(each.free for each in nodes))} of {number(total)}"


def _has_a_leak(each: NodeAllocation) -> bool:
    return any(holder.has_a_leak for holder in each.holders)


def _trouble_first(each: NodeAllocation) -> tuple[bool, ...]:
    forgotten = any(holder.may_be_forgotten for holder in each.holders)
    is_wasted = forgotten or each.busy_without_a_holder or allocation_use.idle_amount([each])
    signs = _has_a_leak(each), each.error, each.unaccounted, is_wasted, each.holders
    return tuple(not sign for sign in signs)


def _node(each: NodeAllocation, now: float) -> Iterator[Text]:
    node, devices = each.node, _device_map(each)
    name = printable(node.pod or f"{node.address} ({short(node.id)})", 76)
    state = Text.assemble(devices, "  " if devices else "", f"{_in_use([each])} in use")
    separator = "  " if cell_len(name) + 2 + len(state) <= _WIDTH else "\n  "
    title = Text.assemble((name, "bold"), separator, state)
    if hardware := allocation_use.hardware(node):
        fits = cell_len(title.plain.rpartition("\n")[2] + hardware) + 2 <= _WIDTH
        title.append(("  " if fits else "\n  ") + hardware, "dim")
    yield title
    if each.error:
        yield Text(f"  Not read in full: {each.error.cause}.", "yellow")
    if each.unaccounted:
        yield _row(Holder(Type.UNACCOUNTED, "", each.unaccounted), 1, now, inside=False)
    yield from _holders(each.holders, now, inside=False)
    yield from allocation_use.use_lines(each)


def _device_map(each: NodeAllocation) -> Text:
    """Draw one letter per device: L if a leak holds any of it, or else its largest holder's."""
    shares: list[dict[Type, float]] = [defaultdict(float) for _ in range(each.device_count)]
    for holder in each.holders:
        for index in (x for x in holder.devices if x < len(shares)):
            shares[index][holder.type] += holder.amount / len(holder.devices)
    unplaced = {holder.type for holder in each.holders if not holder.devices}
    presumed = unplaced.pop() if len(unplaced) == 1 and not each.unaccounted else Type.UNACCOUNTED
    for index, amount in each.unclaimed.items():
        shares[index][presumed] += amount
    drawn = Text()
    for share in shares[: 2 * _MAX_DEVICES]:
        worst = Type.LEAK if Type.LEAK in share else max(share, key=share.__getitem__, default=None)
        letter, _, colour = _STYLES[worst] if worst else (".", "", "green")
        drawn.append(letter if sum(share.values()) > 0.9999 else letter.lower(), colour)
    return Text.assemble("[", drawn, "]") if drawn else drawn


def _holders(holders: Sequence[Holder], now: float, *, inside: bool) -> Iterator[Text]:
    """Yield the rows for these holders. Holders of one type, name, job and use share a row.

    A leak, or a holder with work inside it, always has its own row.
    """

    def row_key(x: Holder) -> tuple[object, ...]:
        own = x.id if x.inside or x.type is Type.LEAK else None
        trouble = not x.has_a_leak, allocation_use.rank(x.use), not x.may_be_forgotten
        return *trouble, x.type, display_name(x), x.job_id or "", x.starting, own or ""

    rows = [list(alike) for _, alike in groupby(sorted(holders, key=row_key), row_key)]
    most = _MAX_INSIDE if inside else _MAX_HOLDERS
    for alike in rows[:most]:
        merged = replace(
            alike[0],
            amount=sum(each.amount for each in alike),
            devices=sorted({index for each in alike for index in each.devices}),
            since=min((each.since for each in alike if each.since), default=None),
            use=allocation_use.merged_use(alike),
        )
        yield _row(merged, len(alike), now, inside=inside)
        yield from () if inside else allocation_use.owner_lines(merged)
        yield from _holders(merged.inside, now, inside=True)
    if rest := [each for alike in rows[most:] for each in alike]:
        amount = number(sum(each.amount for each in rest))
        yield Text(f"  {amount:>5} in {counted(len(rest), 'more holder')}", "dim")


def _row(holder: Holder, count: int, now: float, *, inside: bool) -> Text:
    _, word, colour = _STYLES[holder.type]
    word = "job" if holder.managed_by is Manager.JOBS else word
    word = f" + {word}" if inside else word
    times = f" x{count}" if count > 1 else ""
    age = "starting" if holder.starting else duration(now - holder.since) if holder.since else ""
    if holder.kind:
        about = f"{holder.kind} pid {holder.pid}" if holder.pid else str(holder.kind)
    elif holder.managed_by is Manager.JOBS:
        about = printable(holder.job_status or "status unknown", 21)
    else:
        about = _cell(allocation_use.owner(holder), allocation_use.OWNER_WIDTH)
    # The column for the use takes its room from the name and the devices.
    is_measured = allocation_use.is_measured(holder.use)
    is_empty = holder.type is Type.PLACEMENT_GROUP and not holder.inside
    row = Text(f"  {number(holder.amount):>5} ")
    row.append(f"{word:<8} ", colour)
    suffix = " (empty)" * is_empty + times
    row.append(_cell(display_name(holder), 19 if is_measured else 23, suffix) + " ")
    row.append(_cell(_ranges(holder.devices), 6 if is_measured else 8) + " ", "dim")
    row.append(f"{about} {age:<4} ", "yellow" if holder.may_be_forgotten else "")
    if is_measured and not (inside or holder.kind or holder.starting):
        row.append(allocation_use.use_cell(holder.use))
    row.rstrip()
    return row


def _cell(text: str, width: int, suffix: str = "") -> str:
    cell = Text(printable(text))
    cell.truncate(width - len(suffix), overflow="ellipsis")
    cell.append(suffix)
    cell.truncate(width, pad=True)
    return cell.plain


def _ranges(indexes: Sequence[int]) -> str:
    runs = [[x for _, x in run] for _, run in groupby(enumerate(indexes), lambda x: x[1] - x[0])]
    listed = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"#{listed}" if listed else ""
