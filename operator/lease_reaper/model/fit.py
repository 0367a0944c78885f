"""Decides whether a request fits on a cluster's nodes, by the rules of Ray's scheduler.

Every reason for a wait, every `blocks` and the advice on waiting work come from here.
tests/real_ray/test_fit.py compares the answers with what a real cluster does.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from lease_reaper.model.labels import NODE_ID_LABEL, Selectors, any_of, matches
from lease_reaper.model.resources import ACCELERATORS, Name, Resources, added, is_a_node_address
from lease_reaper.model.rooms import Room, Rooms

# Ray counts in ten-thousandths, so less than this is a rounding error.
_ROUNDING_ERROR = 0.00005
_BUILT_IN = ("GPU", "object_store_memory", "memory", "CPU")


class Strategy(StrEnum):
    """How a placement group's bundles are shared out among nodes."""

    PACK = "PACK"
    SPREAD = "SPREAD"
    STRICT_PACK = "STRICT_PACK"
    STRICT_SPREAD = "STRICT_SPREAD"


class Part(NamedTuple):
    """What must fit on one node: an actor, a task, or one bundle of a placement group."""

    # By Ray's own names, sorted.
    amounts: tuple[tuple[str, float], ...]
    selectors: Selectors = ()

    @classmethod
    def of(cls, resources: Resources, selectors: Selectors = ()) -> "Part":
        amounts = ((name, round(x, 4)) for name, x in resources.items() if x > 0)
        return cls(tuple(sorted(amounts)), selectors)

    @property
    def resources(self) -> dict[str, float]:
        return dict(self.amounts)


@dataclass(frozen=True, slots=True)
class Request:
    """Everything that decides where an actor, a task or a placement group can start."""

    parts: tuple[Part, ...]
    # None for an actor or a task.
    strategy: Strategy | None = None
    # The one node that it waits for, because of a node affinity or because Ray does not move it.
    node_id: str | None = None
    # The nodes on which a STRICT_SPREAD group that has lost a node still has bundles.
    taken_nodes: frozenset[str] = frozenset()
    # A label in which all the nodes of a group must agree, such as that of a rack.
    same_label: str | None = None
    # The index of each part's bundle.
    indexes: tuple[int, ...] = ()

    @property
    def group_id(self) -> str | None:
        """The placement group in which an actor or a task wants to run."""
        return next(filter(None, (Name.parse(x).group_id for x, _ in self.parts[0].amounts)), None)

    def name_of(self, unit: Part) -> str:
        """What a sentence calls one of the `units`."""
        if self.strategy is Strategy.STRICT_PACK and len(self.parts) > 1:
            return "all its bundles together (STRICT_PACK)"
        return f"bundle {self.indexes[self.parts.index(unit)]}" if self.indexes else "it"

    @property
    def whole(self) -> Part:
        """The sum of the parts."""
        return Part.of(added(part.resources for part in self.parts))

    @property
    def units(self) -> Sequence[Part]:
        """The different things that must each fit on one node."""
        if self.strategy is not Strategy.STRICT_PACK:
            return list(dict.fromkeys(self.parts))
        # The node must match every bundle's selector. A bundle has no fallbacks.
        rules = {rule for part in self.parts for each in part.selectors for rule in each}
        return [Part(self.whole.amounts, any_of(tuple(sorted(rules))))]


class Obstacle(Enum):
    """What keeps a part off one node. If several things do, the first of these counts."""

    LABELS = auto()
    # The node does not have that much at all.
    TOO_SMALL = auto()
    DRAINING = auto()
    FULL = auto()
    # Enough is free in total, but not on one device, or not as whole devices.
    DEVICES = auto()


class Misfit(NamedTuple):
    """The first part of a request that found no node, and how many parts had found one."""

    part: Part
    placed: int = 0
    # The node that Ray chooses for the part, but whose devices then cannot take it.
    refused_by: Room | None = None


def fits_on(request: Request, rooms: Rooms) -> bool:
    return misfit(request, rooms) is None


def misfit(request: Request, rooms: Rooms) -> Misfit | None:
    """Try to place a request as Ray would. Returns None if it fits."""
    sets = candidates(request, rooms)
    if request.strategy is None:
        [part] = request.parts
        return Misfit(part) if all(obstacle(part, alike[0]) for alike in sets) else None
    if request.same_label is None:
        return _place_group(request, sets)
    domains = defaultdict(list)
    for alike in sets:
        if (value := alike[0].labels.get(request.same_label)) is not None:
            domains[value].append(alike)
    best = Misfit(request.parts[0])
    for domain in domains.values():
        if (found := _place_group(request, domain)) is None:
            return None
        best = max(best, found, key=lambda each: each.placed)
    return best


def obstacle(part: Part, room: Room) -> Obstacle | None:
    """What keeps a part from starting on a node now, if anything."""
    if not matches(part.selectors, room.labels):
        return Obstacle.LABELS
    if any(x > room.has(name) + _ROUNDING_ERROR for name, x in part.amounts):
        return Obstacle.TOO_SMALL
    if room.draining:
        return Obstacle.DRAINING
    if lacking(part, room):
        return Obstacle.FULL
    return None if _fit_on_devices([part], room) else Obstacle.DEVICES


def lacking(part: Part, room: Room) -> list[str]:
    """The resources of which the node has too little free, whatever the state of its devices."""
    return [name for name, x in part.amounts if x > room.has_free_at_once(name) + _ROUNDING_ERROR]


def unmet_units(request: Request, rooms: Rooms) -> list[Part]:
    """The units that keep a placement group waiting. Its other units could find room."""
    units = request.units
    if len(units) == 1 or (stuck := misfit(request, rooms)) is None:
        return list(units)
    return [x for x in units if x == stuck.part or not fits_on(Request((x,)), rooms)]


def candidates(request: Request, rooms: Rooms) -> list[list[Room]]:
    """The nodes that are worth trying, in sets of nodes that are alike for this request."""
    parts = set(request.parts)
    named = [(request.node_id,)] if request.node_id else [_named_nodes(x, rooms) for x in parts]
    if None not in named:
        ids = sorted({key for each in named for key in each or () if key in rooms.by_id})
        sets = [[rooms.by_id[key]] for key in ids]
    else:
        names = {name for part in parts for name, _ in part.amounts}
        keys = {rule.key for part in parts for each in part.selectors for rule in each}
        sets = rooms.alike(names, keys | {request.same_label} if request.same_label else keys)
    if request.taken_nodes:
        sets = [[x for x in alike if x.id not in request.taken_nodes] for alike in sets]
    return [alike for alike in sets if alike]


def is_tied_to_a_node(part: Part) -> bool:
    """Whether a part names a node's address, a node's id or a bundle. No new node has those."""
    return _named_nodes(part, Rooms()) is not None


def _named_nodes(part: Part, rooms: Rooms) -> Iterable[str] | None:
    """The only nodes that a part can use, if it names an address, a group or node ids."""
    for name, _ in part.amounts:
        if is_a_node_address(name) or Name.parse(name).group_id:
            return [room.id for room in rooms.having.get(name, ())]
    rules = part.selectors[0] if len(part.selectors) == 1 else ()
    return next((x.values for x in rules if x.key == NODE_ID_LABEL and not x.negated), None)


def _fit_on_devices(parts: Sequence[Part], room: Room) -> bool:
    """Ray gives a whole amount from unused devices, and a fraction from the fullest that has it."""
    left: dict[str, list[float]] = {}
    for name, amount in (each for part in parts for each in part.amounts):
        if Name.parse(name).plain not in ACCELERATORS:
            continue
        if name not in left:
            whole, rest = divmod(max(room.has_free(name), 0) + _ROUNDING_ERROR, 1)
            left[name] = sorted(room.devices.get(name) or [rest, *[1.0] * int(whole)])
        whole, rest = divmod(amount, 1)
        for share in [1.0] * int(whole) + [rest] * (rest > _ROUNDING_ERROR):
            devices = left[name]
            at = next((i for i, x in enumerate(devices) if x > share - _ROUNDING_ERROR), None)
            if at is None:
                return False
            devices[at] -= share
            devices.sort()
    return True


class _Slot:
    """A node while bundles are being put on it. Like the GCS, it counts only total amounts."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.parts: list[Part] = []
        self._used: dict[str, float] = defaultdict(float)

    def score(self, part: Part) -> float | None:
        """Ray prefers the node that keeps the largest share free. None if the part does not fit."""
        if self.room.draining or not matches(part.selectors, self.room.labels):
            return None
        score = 0.0
        for name, amount in part.amounts:
            free = self.room.has_free(name) - self._used[name]
            if amount > free + _ROUNDING_ERROR:
                return None
            score += (free - amount) / free
        return score

    def add(self, part: Part) -> None:
        self.parts.append(part)
        for name, amount in part.amounts:
            self._used[name] += amount


class _Placing:
    """One attempt to place a group. Ray is greedy: it never moves a bundle that it has placed."""

    def __init__(self, sets: Sequence[Sequence[Room]]) -> None:
        self.used: list[_Slot] = []
        self._unused = [(_Slot(alike[0]), list(alike)) for alike in sets]
        self._ranked: dict[Part, list[list[Room]]] = {}

    def open_node_for(self, part: Part) -> _Slot | None:
        """Start to use the best node that has no bundle yet."""
        if part not in self._ranked:
            scored = ((slot.score(part), rooms) for slot, rooms in self._unused)
            possible = [(score, rooms) for score, rooms in scored if score is not None]
            self._ranked[part] = [rooms for _, rooms in sorted(possible, key=lambda x: x[0])]
        ranked = self._ranked[part]
        while ranked and not ranked[-1]:
            ranked.pop()
        if not ranked:
            return None
        self.used.append(_Slot(ranked[-1].pop()))
        return self.used[-1]

    def pack(self, left: dict[Part, int]) -> Part | None:
        """Fill one node after another. Returns the first part that finds no node."""
        while first := next((part for part, count in left.items() if count), None):
            if not (slot := self.open_node_for(first)):
                return first
            for part in left:
                while left[part] and slot.score(part) is not None:
                    slot.add(part)
                    left[part] -= 1
        return None

    def spread(self, left: dict[Part, int], *, strictly: bool) -> Part | None:
        """Give each part a node of its own, or else, unless `strictly`, the best that is in use."""
        for part, count in left.items():
            while count and (slot := self.open_node_for(part)):
                slot.add(part)
                count -= 1
            shared = enumerate(self.used if count and not strictly else ())
            best = [(-x, at) for at, each in shared if (x := each.score(part)) is not None]
            heapq.heapify(best)
            for _ in range(count):
                if not best:
                    return part
                _, at = heapq.heappop(best)
                self.used[at].add(part)
                if (score := self.used[at].score(part)) is not None:
                    heapq.heappush(best, (-score, at))
        return None


def _place_group(request: Request, sets: Sequence[Sequence[Room]]) -> Misfit | None:
    counts = Counter(request.parts)
    names = {name for part in counts for name, _ in part.amounts}
    # Ray places the bundle with the most GPUs first. Custom resources come next, and CPUs last.
    order = [_BUILT_IN[0], *sorted(names.difference(_BUILT_IN)), *_BUILT_IN[1:]]
    in_order = sorted(counts, key=lambda x: [-x.resources.get(name, 0) for name in order])
    left = {part: counts[part] for part in in_order}
    if request.strategy is Strategy.STRICT_PACK:
        left = {request.units[0]: 1}

    placing = _Placing(sets)
    if request.strategy in (Strategy.PACK, Strategy.STRICT_PACK):
        stuck = placing.pack(left)
    else:
        stuck = placing.spread(left, strictly=request.strategy is Strategy.STRICT_SPREAD)
    placed = sum(len(slot.parts) for slot in placing.used)
    if stuck:
        return Misfit(stuck, placed)
    # Only now does each raylet look for devices. If one finds none, the GCS tries the same again.
    for slot in placing.used:
        parts = request.parts if request.strategy is Strategy.STRICT_PACK else slot.parts
        if not _fit_on_devices(parts, slot.room):
            return Misfit(parts[0], placed, slot.room)
    return None
