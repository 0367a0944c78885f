"""Gives each GPU of a node exactly one state. The reports, the metrics and the page all use it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from lease_reaper.account.holders import Holder, NodeAllocation
from lease_reaper.model.resources import number
from lease_reaper.model.use import UseState
from lease_reaper.model.waiting import Type

# Ray lets a node claim any number of GPUs. No real node has more than this.
_MOST_CARDS = 64


class GpuState(StrEnum):
    """What a GPU, or a fraction of one, is doing."""

    BUSY = "busy"
    IDLE = "idle"
    # Held, and its use is unknown.
    UNMEASURED = "unmeasured"
    LEAKED = "leaked"
    FREE = "free"
    # Its node could not be read in full, so it may be in any of the other states.
    UNINSPECTED = "uninspected"


_STATE_OF_USE = {UseState.BUSY: GpuState.BUSY, UseState.IDLE: GpuState.IDLE}
# A card that is shared shows the first of its states in this order.
_CARD_PRECEDENCE = (GpuState.LEAKED, GpuState.BUSY, GpuState.UNMEASURED, GpuState.IDLE)


class Portion(NamedTuple):
    """An amount of a node's GPUs that is in one state."""

    state: GpuState
    amount: float
    holder: Holder | None = None


def portions_of(node: NodeAllocation) -> list[Portion]:
    """Split a node's GPUs by state and holder. The amounts add up to the node's total."""
    portions, left = [], node.total
    # Reads at different moments can claim more than the node has. The leaks then come first.
    for claim in sorted(_claims(node), key=lambda each: each.state is not GpuState.LEAKED):
        is_known = claim.state is GpuState.LEAKED or not node.error
        if is_known and (amount := number(min(claim.amount, left))) > 0:
            portions.append(claim._replace(amount=amount))
            left = number(left - amount)
    if left > 0:
        portions.append(Portion(GpuState.UNINSPECTED if node.error else GpuState.FREE, left))
    return portions


def _claims(node: NodeAllocation) -> Iterator[Portion]:
    for holder in node.holders:
        if holder.type is Type.LEAK:
            yield Portion(GpuState.LEAKED, holder.amount, holder)
            continue
        leaks = [each for each in holder.inside if each.type is Type.LEAK]
        yield from (Portion(GpuState.LEAKED, each.amount, each) for each in leaks)
        state = _STATE_OF_USE.get(holder.use.state, GpuState.UNMEASURED)
        yield Portion(state, holder.amount - sum(each.amount for each in leaks), holder)
    state = GpuState.LEAKED if node.unaccounted_is_a_leak else GpuState.UNMEASURED
    yield Portion(state, node.unaccounted)


def gpus_by_state(nodes: Iterable[NodeAllocation]) -> dict[GpuState, float]:
    """The number of GPUs in each of the six states."""
    sums = dict.fromkeys(GpuState, 0.0)
    for node in nodes:
        for portion in portions_of(node):
            sums[portion.state] += portion.amount
    return {state: number(amount) for state, amount in sums.items()}


def cards_of(node: NodeAllocation) -> list[GpuState]:
    """One state for each card, for a map. A card that is held in part shows as held.

    A holder that does not say which cards it has is drawn on cards that no other holder names.
    """
    count = min(node.device_count or math.ceil(node.total), _MOST_CARDS)
    held = [each for each in portions_of(node) if each.state in _CARD_PRECEDENCE]
    states: dict[int, set[GpuState]] = defaultdict(set)
    unplaced: dict[GpuState, float] = defaultdict(float)
    for portion in held:
        devices: Sequence[int] = portion.holder.devices if portion.holder else ()
        for index in devices:
            states[index].add(portion.state)
        if not devices:
            unplaced[portion.state] += portion.amount
    for state in _CARD_PRECEDENCE:
        spare = [x for x in range(count) if x in node.unclaimed or x not in states]
        spare.sort(key=lambda index: (index not in node.unclaimed, index in states))
        for index in spare[: math.ceil(number(unplaced[state]))]:
            states[index].add(state)
    rest = GpuState.UNINSPECTED if node.error else GpuState.FREE
    return [min(states[x], key=_CARD_PRECEDENCE.index, default=rest) for x in range(count)]
