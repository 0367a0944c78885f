"""The answer of `lease-reaper why`: the part of an `Allocation` that a name stands for.

It needs nothing but the `Allocation`, so one from a stored report will do.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.text import Text

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration, printable
from lease_reaper.model.waiting import Waiting, longest_first
from lease_reaper.views.allocation_document import holder_document, node_document
from lease_reaper.views.documents import (
    SCHEMA,
    Document,
    error_document,
    timestamp,
    waiting_document,
)
from lease_reaper.views.keepers import keeper_sentence
from lease_reaper.views.waiting_table import (
    WIDTH,
    alike_rows,
    display_name,
    indented,
    long_lines,
    whose,
)

# The tables show this many digits of an id. Fewer could match by chance.
_SHORTEST_ID = 12
_MOST_LINES = 20


@dataclass(frozen=True)
class Answer:
    """What waits, what already runs and which pods there are under one name, or under any."""

    allocation: Allocation
    name: str | None
    waiting: Sequence[Waiting]
    not_listed: int = 0
    running: Sequence[tuple[NodeAllocation, Holder]] = ()
    nodes: Sequence[NodeAllocation] = ()
    notices: Sequence[str] = ()

    @property
    def is_found(self) -> bool:
        return self.name is None or bool(self.waiting or self.running or self.nodes or self.notices)


def answer_for(allocation: Allocation, name: str | None) -> Answer:
    waiting = sorted([*allocation.waiting, *allocation.other_waiting], key=longest_first)
    not_listed = allocation.waiting_not_listed + allocation.other_waiting_not_listed
    if name is None:
        return Answer(allocation, None, waiting, not_listed, notices=allocation.notices)
    nodes = [
        x
        for x in allocation.nodes
        if name in (x.node.pod, x.node.address) or _is_id(name, x.node.id)
    ]
    running = [
        (node, each)
        for node in allocation.nodes
        for holder in node.holders
        for each in (holder, *holder.inside)
        if _goes_by(name, each) and not each.starting
    ]
    named = [each for each in waiting if _goes_by(name, each)]
    # A pod that is not a node yet appears only in sentences.
    mentions = re.compile(rf"\b[Pp]od {re.escape(name)}(?![\w-])").search
    ids = {each.node.id for each in nodes}
    named = named or [
        x for x in waiting if mentions(x.reason) or (x.asked and x.asked.node_id in ids)
    ]
    notices = [each for each in allocation.notices if mentions(each)]
    return Answer(allocation, name, named, 0, running, nodes, notices)


def _goes_by(name: str, work: Waiting | Holder) -> bool:
    serve = work.deployment, work.application
    return name in (work.name, work.job_id, work.submission_id, *serve) or _is_id(name, work.id)


def _is_id(name: str, ray_id: str | None) -> bool:
    return len(name) >= _SHORTEST_ID and (ray_id or "").startswith(name.lower())


def answer_document(answer: Answer) -> Document:
    """The JSON of `why`. Fields may be added, but never changed."""
    allocation = answer.allocation
    errors = [*allocation.errors, *(each.error for each in allocation.nodes if each.error)]
    return {
        "schema": SCHEMA,
        "complete": allocation.complete,
        "error": error_document(next(iter(errors), None)),
        "reported_at": timestamp(allocation.reported_at) if allocation.reported_at else None,
        "name": answer.name,
        "found": answer.is_found,
        "waiting": [
            {
                **waiting_document(row[0]),
                "count": len(row),
                "ids": [each.id for each in row],
                "verdicts": [asdict(each) for each in row[0].verdicts],
            }
            for row in alike_rows(answer.waiting)
        ],
        "waiting_count": len(answer.waiting) + answer.not_listed,
        "running": [
            {**holder_document(holder), "node_id": each.node.id, "pod": each.node.pod}
            for each, holder in answer.running
        ],
        "nodes": [node_document(each) for each in answer.nodes],
        "notices": list(answer.notices),
    }


def print_answer(answer: Answer, out: Console, now: float) -> None:
    for line in _lines(answer, now):
        out.print(line, width=min(out.width, WIDTH))


def _lines(answer: Answer, now: float) -> Iterator[Text]:
    allocation = answer.allocation
    resource = printable(allocation.resource, 30)
    unnamed = allocation.waiting_not_listed + allocation.other_waiting_not_listed
    for each in answer.nodes:
        yield from _node(each, resource, now)
    for each, holder in answer.running[:_MOST_LINES]:
        where = f"on {each.node.pod or each.node.address}"
        yield indented(f"Not waiting: {_holder(holder, resource, now)} {where}.", 0)
    if rest := answer.running[_MOST_LINES:]:
        yield Text(f"And {counted(len(rest), 'more holder')}. --output json has them all.")

    if count := len(answer.waiting) + answer.not_listed:
        yield Text(f"{counted(count, 'request')} {'waits' if count == 1 else 'wait'}.", "bold")
        yield from long_lines(answer.waiting, answer.not_listed, now)
        if allocation.errors:
            yield Text("\nA read has failed, so names, causes or work may be missing.", "yellow")
    elif not allocation.complete and not (answer.running or answer.nodes):
        yield Text("Part of the cluster could not be read, so it is unknown what waits.")
    elif answer.name is None:
        yield Text("Nothing waits for resources.")
    elif not answer.is_found:
        yield indented(
            f"Nothing named {printable(answer.name, 70)} waits for resources, holds a {resource} "
            "or is a pod with one. A task whose arguments are not ready is not listed.",
            0,
        )
    if answer.name and unnamed and not answer.nodes:
        yield Text(f"The list of waiting work is cut, and {unnamed} more were not searched.")
    if answer.name and allocation.reported_at:
        age = duration(now - allocation.reported_at)
        yield Text(f"\nThis is from the operator's GpuReport, which is {age} old.", "yellow")
    for notice in answer.notices:
        yield Text()
        yield indented(notice, 0, "yellow")


def _node(each: NodeAllocation, resource: str, now: float) -> Iterator[Text]:
    name = printable(each.node.pod or each.node.address, 70)
    draining = ", and is draining" if each.node.draining else ""
    in_use = f"{number(each.total - each.free)} of {number(each.total)} {resource}"
    yield Text(f"{name} has {in_use} in use{draining}.", "bold")
    for holder in each.holders[:_MOST_LINES]:
        yield indented(f"{_holder(holder, resource, now)}.", 2)
    if rest := each.holders[_MOST_LINES:]:
        yield Text(f"  And {counted(len(rest), 'more holder')}. --output json has them all.")
    if each.unaccounted:
        yield Text(f"  No holder can be named for {each.unaccounted} {resource}.")
    for keeper in each.kept_by:
        yield indented(f"Why it stays ({keeper.cause}): {keeper_sentence(keeper, now)}", 2)
    if not (each.holders or each.unaccounted or each.kept_by):
        yield Text("  It is unknown what keeps it from scaling down.")


def _holder(holder: Holder, resource: str, now: float) -> str:
    age = f" for {duration(now - holder.since)}" if holder.since else ""
    owner = f" ({whose(holder).removeprefix(', ')})" if whose(holder) else ""
    name = f"{holder.type} {printable(display_name(holder), 60)}{owner}"
    return f"{name} has held {number(holder.amount)} {resource}{age}"
