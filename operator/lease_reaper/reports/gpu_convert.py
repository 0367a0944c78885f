"""Turns an `Allocation` into the status of a GpuReport, and back.

A report has to fit in etcd, so its lists are cut to a size in bytes. What needs attention is kept.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

from lease_reaper.account.holders import Allocation, Holder, Keeper, NodeAllocation
from lease_reaper.account.states import GpuState, cards_of, gpus_by_state
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.resources import ACCELERATOR_TYPE, number
from lease_reaper.model.text import counted, printable
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import NodeVerdict, Type, Waiting
from lease_reaper.reports import gpu_report as stored
from lease_reaper.reports.stored import Model, Stored
from lease_reaper.views.documents import moment, timestamp

Code = TypeVar("Code", bound=StrEnum)
Plain = TypeVar("Plain")

# etcd takes 1.5 MiB. The nodes get what the waiting work leaves, and their holders get the rest.
MOST_BYTES = 1_100_000
_MOST_BYTES_OF_WAITING, _MOST_BYTES_OF_OTHER_WAITING = 120_000, 30_000
# Kept back from the list of nodes, so that even the largest cluster names its leaks.
_LEAST_BYTES_OF_HOLDERS = 150_000
# With less room than this a list is full, so no time is spent on entries that will not fit.
_FULL_BYTES = 2000
_CODES = ("kind", "cause", "job_id", "job_status", "managed_by", "id")
_MOST_WAITING, _MOST_SENTENCES, _MOST_MODELS, _MOST_CHARACTERS = 200, 20, 50, 1000


def status_of(allocation: Allocation) -> stored.GpuReportStatus:
    """The part of a report's status that comes from Ray."""
    by_model: dict[str | None, list[NodeAllocation]] = defaultdict(list)
    for each in allocation.nodes:
        model = _cut(each.node.gpu_model)
        by_model[model if model in by_model or len(by_model) < _MOST_MODELS else None].append(each)
    waiting = _fitting(map(_store_waiting, _varied(allocation.waiting)), _MOST_BYTES_OF_WAITING)
    others = map(_store_waiting, _varied(allocation.other_waiting))
    status = stored.GpuReportStatus(
        complete=allocation.complete,
        errors=[_store_error(each) for each in allocation.errors[:_MOST_SENTENCES]],
        notices=[_cut(each) for each in allocation.notices[:_MOST_SENTENCES]],
        gpus=stored.GpuCounts(**_counts(allocation.nodes)),
        models=[stored.ModelCounts(model=key, **_counts(x)) for key, x in by_model.items()],
        waiting=waiting,
        other_waiting=_fitting(others, _MOST_BYTES_OF_OTHER_WAITING),
    )
    # After a failed read, a count of 0 would tell `kubectl get` that nothing waits.
    if allocation.waiting or not allocation.errors:
        status.waiting_count = len(allocation.waiting) + allocation.waiting_not_listed
    if allocation.other_waiting or not allocation.errors:
        others_not_listed = allocation.other_waiting_not_listed
        status.other_waiting_count = len(allocation.other_waiting) + others_not_listed
    if not allocation.nodes:
        status.other_resources = [_cut(x) for x in allocation.other_resources[:_MOST_SENTENCES]]
    status.nodes = _store_nodes(allocation.nodes, MOST_BYTES - _size(status))
    status.nodes_omitted = len(allocation.nodes) - len(status.nodes)
    return status


def allocation_of(status: stored.GpuReportStatus) -> Allocation:
    """The account that a report holds. Its notices say what the report has left out."""
    notices = list(status.notices)
    if status.nodes_omitted:
        more = counted(status.nodes_omitted, "more node")
        notices.append(f"The report omits {more}. The cluster has {status.gpus.total} GPUs in all.")
    if omitted := sum(each.holders_omitted for each in status.nodes):
        notices.append(f"The report omits {counted(omitted, 'holder')}, to stay small.")
    errors = [_error(each) for each in status.errors]
    nodes = [_node(each) for each in status.nodes]
    if not (status.complete or errors or any(each.error for each in nodes)):
        errors = [ReadError(Cause.PARTIAL, "The report is incomplete.")]
    return Allocation(
        "GPU",
        nodes=nodes,
        waiting=[_waiting(each) for each in status.waiting],
        other_resources=status.other_resources,
        errors=errors,
        waiting_not_listed=max(0, status.waiting_count - len(status.waiting)),
        notices=notices,
        other_waiting=[_waiting(each) for each in status.other_waiting],
        other_waiting_not_listed=max(0, status.other_waiting_count - len(status.other_waiting)),
    )


# From the account to the report


def _counts(nodes: Sequence[NodeAllocation]) -> dict[str, Any]:
    counts = {state.value: amount for state, amount in gpus_by_state(nodes).items()}
    return {"total": number(sum(counts.values())), **counts}


def _varied(waiting: Sequence[Waiting]) -> list[Waiting]:
    """The requests to list. One long queue must not push out the requests that differ from it."""
    seen: Counter[object] = Counter()
    ranks = []
    for index, each in enumerate(waiting):
        key = each.type, each.name, each.job_id, each.cause
        seen[key] += 1
        ranks.append((seen[key], index))
    chosen = ranks if len(ranks) <= _MOST_WAITING else sorted(ranks)[:_MOST_WAITING]
    return [waiting[index] for _, index in chosen]


def _store_nodes(nodes: Sequence[NodeAllocation], room: int) -> list[stored.StoredNode]:
    ordered = sorted(nodes, key=_attention_first)
    listed = _fitting(map(_store_node, ordered), room - _LEAST_BYTES_OF_HOLDERS)
    room -= sum(map(_size, listed))
    for node, entry in zip(ordered, listed, strict=False):
        most_needed = sorted(node.holders, key=lambda each: not each.has_a_leak)
        if holders := _fitting(map(_store_holder, most_needed), room):
            entry.holders = holders
            room -= sum(map(_size, holders))
        if entry.holders_omitted:
            entry.holders_omitted -= len(holders)
        if not entry.holders_omitted:
            entry.model_fields_set.discard("holders_omitted")
    return listed


def _attention_first(node: NodeAllocation) -> tuple[float, ...]:
    gpus = gpus_by_state([node])
    return -gpus[GpuState.LEAKED], not node.error, -gpus[GpuState.IDLE], not node.kept_by


def _store_node(each: NodeAllocation) -> stored.StoredNode:
    """A node's entry, without its holders."""
    return _store(
        stored.StoredNode,
        each,
        id=each.node.id,
        address=each.node.address,
        pod=each.node.pod,
        worker_group=each.node.worker_group,
        gpu_model=each.node.gpu_model,
        free=max(0, each.free),
        cards=[state.value for state in cards_of(each)],
        holders=[],
        holders_omitted=len(each.holders),
        unclaimed={str(index): number(amount) for index, amount in each.unclaimed.items()},
        kept_by=[_store(stored.StoredKeeper, x) for x in each.kept_by[:_MOST_SENTENCES]],
        error=each.error and _store_error(each.error),
    )


def _store_holder(holder: Holder) -> stored.StoredHolder:
    def use(each: Holder) -> stored.StoredUse | None:
        return None if each.use == Use() else _store(stored.StoredUse, each.use)

    inside = [_store(stored.StoredWork, each, use=use(each)) for each in holder.inside]
    return _store(stored.StoredHolder, holder, use=use(holder), inside=inside)


def _store_waiting(each: Waiting) -> stored.StoredWaiting:
    parts = [{name: number(amount) for name, amount in part.items()} for part in each.parts]
    verdicts = [_store(stored.StoredVerdict, verdict) for verdict in each.verdicts]
    return _store(stored.StoredWaiting, each, parts=parts, verdicts=verdicts)


def _store_error(error: ReadError) -> stored.StoredError:
    return stored.StoredError(cause=error.cause.value, message=_cut(str(error)))


def _store(model: type[Model], source: Any, **values: Any) -> Model:
    """Copy the fields that a dataclass shares with a model. Empty ones are left out."""
    fields = {}
    for name, default in _defaults(model):
        value = values[name] if name in values else getattr(source, name)
        if value is None or value == default or value == ():
            continue
        if name == "since":
            value = timestamp(value)
        fields[name] = number(value) if isinstance(value, float) else _cut(value)
    return model.model_validate(fields)


@cache
def _defaults(model: type[Stored]) -> list[tuple[str, object]]:
    return [(k, x.get_default(call_default_factory=True)) for k, x in model.model_fields.items()]


def _cut(value: Any) -> Any:
    """Shorten a text, and replace what cannot be written as UTF-8."""
    if not isinstance(value, str):
        return value
    return value[:_MOST_CHARACTERS].encode(errors="replace").decode()


def _fitting(entries: Iterable[Model], room: int) -> list[Model]:
    """The entries that fit in this many bytes. One that is too large is skipped."""
    kept = []
    for entry in entries if room >= _FULL_BYTES else ():
        if (size := _size(entry)) <= room:
            kept.append(entry)
            room -= size
        if room < _FULL_BYTES:
            break
    return kept


def _size(entry: Stored) -> int:
    """The bytes that the API server stores. It writes each of `<`, `>` and `&` as six bytes."""
    text = entry.model_dump_json(by_alias=True, exclude_unset=True, exclude_none=True)
    return len(text.encode()) + 5 * sum(map(text.count, "<>&\u2028\u2029")) + 1


# From the report to the account


def _node(each: stored.StoredNode) -> NodeAllocation:
    resources = {"GPU": each.total} | (
        {ACCELERATOR_TYPE + each.gpu_model: 1} if each.gpu_model else {}
    )
    holders = [_holder(holder) for holder in each.holders]
    cards = {str(index): index for index in range(len(each.cards))}
    unclaimed = {cards[key]: amount for key, amount in each.unclaimed.items() if key in cards}
    if each.holders_omitted:
        # The cards of the omitted holders must not look free.
        named = {index for holder in holders for index in holder.devices}
        held = (index for index, state in enumerate(each.cards) if state != GpuState.FREE)
        unclaimed = {index: 1 for index in held if index not in named}
    return _plain(
        NodeAllocation,
        each,
        node=Node(
            each.id, each.address, resources=resources, pod=each.pod, worker_group=each.worker_group
        ),
        holders=holders,
        device_count=len(each.cards),
        unclaimed=unclaimed,
        error=each.error and _error(each.error),
        kept_by=[_plain(Keeper, keeper) for keeper in each.kept_by],
    )


def _holder(each: stored.StoredWork) -> Holder:
    use = Use()
    if each.use:
        use = _plain(Use, each.use, state=_code(each.use.state, UseState.UNKNOWN))
    inside = [_holder(x) for x in each.inside] if isinstance(each, stored.StoredHolder) else []
    type_ = _code(each.type, Type.UNACCOUNTED)
    return _plain(Holder, each, type=type_, name=each.name or "", use=use, inside=inside)


def _waiting(each: stored.StoredWaiting) -> Waiting:
    return _plain(
        Waiting,
        each,
        type=_code(each.type, Type.TASK),
        id=each.id or "",
        name=each.name or "",
        verdicts=[_plain(NodeVerdict, verdict) for verdict in each.verdicts],
    )


def _error(each: stored.StoredError) -> ReadError:
    return ReadError(_code(each.cause, Cause.PARTIAL), each.message)


def _code(text: str, unknown: Code) -> Code:
    """The member of an enum. A later release may have stored a code that this one lacks."""
    try:
        return type(unknown)(text)
    except ValueError:
        return unknown


def _plain(kind: type[Plain], source: BaseModel, **values: Any) -> Plain:
    """Build a dataclass from the fields that it shares with a model."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    fields = {name: getattr(source, name) for name in names if name in type(source).model_fields}
    # The views escape names, and print codes as they are.
    fields |= {name: printable(fields[name]) for name in _CODES if fields.get(name)}
    if fields.get("since"):
        fields["since"] = moment(fields["since"])
    return kind(**fields | values)
