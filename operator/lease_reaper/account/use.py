"""Says of each holder of GPUs whether they are busy or idle, from the history of its cards.

A holder is joined to its cards by slot, which is the number that Ray gave the device. A pid cannot
do that, because the driver often gives the host's pids. A working GPU must never be called idle, so
every doubt makes the state unknown, with the reason.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.use_history import History, NodeHistory
from lease_reaper.model.text import counted, duration
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type

# The only resource that Ray's agent measures for every make that it supports.
MEASURED_RESOURCE = "GPU"
# A card with nothing loaded still shows some hundreds of MiB, which its driver reserves.
_MOST_MIB_OF_AN_EMPTY_CARD = 1024


@dataclass(frozen=True, slots=True)
class _Node:
    """A node's account with its history."""

    account: NodeAllocation
    history: NodeHistory
    # Why its samples say nothing about its holders, if that is so.
    doubt: str | None
    # The cards that have worked in the window while nobody held them.
    worked_unheld: Sequence[int] = ()
    # Whether a card has worked in the window, and has more processes than Ray has put on it.
    has_a_crowded_card: bool = False


# A holder on one node. Only a placement group has more than one part.
_Part = tuple[_Node, Holder]


def with_use(allocation: Allocation, history: History, now: float) -> Allocation:
    """Return the allocation with each holder's `use`, and each node's `busy_without_a_holder`."""
    if allocation.resource != MEASURED_RESOURCE:
        return allocation
    nodes = [_node(account, history, now) for account in allocation.nodes]
    groups: dict[str | None, list[_Part]] = defaultdict(list)
    for node in nodes:
        for holder in node.account.holders:
            if holder.type is Type.PLACEMENT_GROUP:
                groups[holder.id].append((node, holder))
    of_groups = {key: _judge(parts, history.window, now) for key, parts in groups.items()}

    def measured(node: _Node, holder: Holder) -> Holder:
        is_a_group = holder.type is Type.PLACEMENT_GROUP
        use = of_groups[holder.id] if is_a_group else _judge([(node, holder)], history.window, now)
        # The work inside a placement group may use any of the group's cards.
        return replace(holder, use=use, inside=tuple(replace(x, use=use) for x in holder.inside))

    accounts = [
        replace(
            node.account,
            holders=[measured(node, holder) for holder in node.account.holders],
            busy_without_a_holder=[
                x for x in node.worked_unheld if node.history.cards[x].utilization
            ],
        )
        for node in nodes
    ]
    return replace(allocation, nodes=accounts)


def _node(account: NodeAllocation, history: History, now: float) -> _Node:
    own = history.nodes.get(account.node.id) or NodeHistory()
    if not own.is_current(now):
        return _Node(account, own, history.failure or "no recent sample has come from its node")
    if doubt := _doubt_about_slots(account, own):
        return _Node(account, own, doubt)
    held = {x for holder in account.holders for x in holder.devices}
    worked = [
        card
        for card, since in own.free_since.items()
        if card not in held and any(own.percents(card, max(since, now - history.window)))
    ]
    workers = [each for holder in account.holders for each in holder.inside or [holder]]
    is_crowded = any(
        len(card.pids) > max(1, sum(card.number in each.devices for each in workers))
        and any(own.percents(card.number, now - history.window))
        for card in own.cards
    )
    return _Node(account, own, None, worked, is_crowded)


def _doubt_about_slots(account: NodeAllocation, history: NodeHistory) -> str | None:
    """Say why Ray's slots on this node may not be the driver's numbers for the cards."""
    cards = history.cards
    if not cards:
        return "its node's agent cannot read the GPUs"
    if len(cards) != account.total:
        return f"its node has {counted(len(cards), 'card')}, and Ray has {account.total:g}"
    if any(card.number != slot for slot, card in enumerate(cards)):
        return "its node's cards are not numbered from 0, as with MIG"
    if len(cards) > 1 and account.node.renumbers_gpus:
        return "its pod sets CUDA_VISIBLE_DEVICES, which renumbers the cards"
    if len({card.model for card in cards}) > 1:
        return "its node has cards of several models, which CUDA may number differently"
    slots = {x.pid: each.devices for each in account.holders for x in (each, *each.inside)}
    if any(slots.get(pid) and x.number not in slots[pid] for x in cards for pid in x.pids):
        return "a process on its node uses another card than Ray gave it"
    return None


def _judge(parts: Sequence[_Part], window: float, now: float) -> Use:
    """Judge one holder by all its cards, on all its nodes."""
    readings, memory, doubt = bytearray(), [], None
    for node, holder in parts:
        history = node.history
        if why := node.doubt or _doubt_about_cards(holder, history):
            doubt = doubt or why
            continue
        # What a card did before the holder came is not the holder's work.
        since = min(max(now - window, holder.since or 0), history.sampled_at or now)
        for slot in holder.devices:
            readings += history.percents(slot, since)
            memory.append(history.cards[slot].memory_mib)

    percent = sum(readings) / len(readings) if readings else None
    memory_mib = None if doubt or None in memory else sum(filter(None, memory))
    if percent:
        # Rounding must not make a busy holder read 0%.
        return Use(UseState.BUSY, max(0.1, round(percent, 1)), memory_mib)
    if doubt:
        return Use(reason=doubt)
    if why := next(filter(None, (_doubt_about_idleness(*part) for part in parts)), None):
        return Use(UseState.UNKNOWN, percent, memory_mib, reason=why)

    calls = [node.history.calls[holder.id] for node, holder in parts]
    without_calls = min(each.read_at - each.same_since for each in calls)
    at_zero = min(
        (node.history.sampled_at or now) - (node.history.zero_since[slot] or now)
        for node, holder in parts
        for slot in holder.devices
    )
    if at_zero < window:
        why = f"its cards have read 0% for only {duration(at_zero)}"
    elif without_calls < window:
        # Ray samples a fifth of the time at most, so short calls can go unseen for long.
        why = "its cards read 0%, but it is new or has had calls"
    if why:
        return Use(UseState.UNKNOWN, 0, memory_mib, reason=why)
    seconds, is_in_a_call = round(min(at_zero, without_calls)), any(x.is_running for x in calls)
    return Use(UseState.IDLE, 0, memory_mib, seconds, is_in_a_call=is_in_a_call)


def _doubt_about_cards(holder: Holder, history: NodeHistory) -> str | None:
    if holder.starting:
        return "it is still starting"
    if not holder.devices or not all(0 <= x < len(history.cards) for x in holder.devices):
        return "Ray does not say which cards it has"
    return None


def _doubt_about_idleness(node: _Node, holder: Holder) -> str | None:
    """Say why a holder whose cards have shown no work may be working all the same."""
    history = node.history
    if not history.reads_zero(holder):
        return "the driver gives no utilization for its card, as with MIG"
    if node.account.error:
        return "its node was not read in full"
    if not (history.has_current_calls and holder.id in history.calls):
        return "its cards read 0%, but its worker did not say whether it gets calls"
    cards = [history.cards[slot] for slot in holder.devices]
    is_loaded = any(x.pids or (x.memory_mib or 0) > _MOST_MIB_OF_AN_EMPTY_CARD for x in cards)
    if node.worked_unheld and not is_loaded:
        # This is how CUDA_VISIBLE_DEVICES looks where no pod's spec shows it.
        return "its cards are empty while a card with no holder works, which may be its work"
    if node.has_a_crowded_card and not is_loaded:
        # This is how it looks when the holder's own code chooses a card, and another has that one.
        return "its cards are empty while another card has an extra process, which may be its own"
    return None
