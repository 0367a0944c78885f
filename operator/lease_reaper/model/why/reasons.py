"""Explains why a request does not fit now. Each reason completes "It waits because ..."."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lease_reaper.model.fit import (
    Misfit,
    Obstacle,
    Part,
    Request,
    Strategy,
    candidates,
    fits_on,
    lacking,
    misfit,
    obstacle,
)
from lease_reaper.model.resources import (
    ACCELERATORS,
    BUNDLE_MARKER,
    REPLICA_LIMIT,
    Name,
    accelerators,
)
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import counted, printable
from lease_reaper.model.waiting import NodeVerdict, WaitCause
from lease_reaper.model.why.never import Why, how_far, usable, which_nodes, why_never
from lease_reaper.model.why.verdicts import (
    Holders,
    amount,
    by_importance,
    listed,
    replicas_allowed,
    shortage,
    verdicts,
)

# Placing a group tries each of its different bundles on every node. This many take under a second.
_MOST_TRIES_FOR_A_GROUP = 100_000


class Explanation(NamedTuple):
    """Why one request waits."""

    request: Request
    cause: WaitCause
    reason: str
    verdicts: Sequence[NodeVerdict] = ()
    # See `Waiting.needs_room`.
    needs_room: bool = True


class Explainer:
    """Explains requests on one state of a cluster. It works on each different request once."""

    def __init__(self, rooms: Rooms, holders: Holders | None = None) -> None:
        self.rooms = rooms
        self._holders = holders
        self._explained: dict[Request, Explanation | None] = {}
        self._rooms_with_room: dict[Part, Room | None] = {}

    def explain(self, request: Request) -> Explanation | None:
        """Returns None if the request fits now."""
        if request not in self._explained:
            self._explained[request] = self._explain(request)
        return self._explained[request]

    def with_verdicts(self, request: Request, why: Why, *, needs_room: bool) -> Explanation:
        """An explanation whose cause does not follow from what is free."""
        return Explanation(request, *why, self._verdicts(request, request.units[0]), needs_room)

    def on_one_node(self, part: Part, room: Room, cause: WaitCause) -> Explanation:
        """Explain a request that is PINNED to a node without room, or is NOT_MOVED from it."""
        request = Request((part,), node_id=room.id)
        if (known := self._explained.get(request)) and known.cause is cause:
            return known
        how = "has a node affinity for" if cause is WaitCause.PINNED else "is queued on"
        reason = f"it {how} {room.name}, which {shortage(part, room, self._holders)}"
        if not self.rooms.is_out_of_effort and (other := self.room_for(part)):
            moves = "" if cause is WaitCause.PINNED else "Ray does not move it, although "
            reason += f"; {moves}{other.name} has {_free_for(part, other)}"
        found = Explanation(request, cause, reason, self._verdicts(request, part))
        self._explained[request] = found
        return found

    def room_for(self, part: Part) -> Room | None:
        """One of the nodes on which a part could start now."""
        if part not in self._rooms_with_room:
            nodes = (alike[0] for alike in candidates(Request((part,)), self.rooms))
            self._rooms_with_room[part] = next((x for x in nodes if not obstacle(part, x)), None)
        return self._rooms_with_room[part]

    def _verdicts(self, request: Request, part: Part) -> Sequence[NodeVerdict]:
        if self.rooms.is_out_of_effort:
            return ()
        return verdicts(request, part, self.rooms, self._holders)

    def _explain(self, request: Request) -> Explanation | None:
        if len(set(request.parts)) * len(self.rooms) > _MOST_TRIES_FOR_A_GROUP:
            reason = "the cause is unknown: it has too many different bundles to try on every node"
            return Explanation(request, WaitCause.UNKNOWN, reason, needs_room=False)
        if self.rooms.is_out_of_effort:
            reason = "the cause is unknown: so many different requests wait that it was skipped"
            return Explanation(request, WaitCause.UNKNOWN, reason)
        if (now := misfit(request, self.rooms)) is None:
            return None
        if request.group_id:
            return self._inside_a_group(request)
        if never := misfit(request, self.rooms.emptied):
            # Saying what exists instead takes a look at every node.
            self.rooms.effort += len(self.rooms) // 4
            part, why = why_never(request, never, self.rooms.emptied)
            return Explanation(request, *why, self._verdicts(request, part), needs_room=False)
        return Explanation(request, *self._not_now(request, now), self._verdicts(request, now.part))

    def _inside_a_group(self, request: Request) -> Explanation:
        [part] = request.parts
        indexes = {Name.parse(name).bundle_index for name, _ in part.amounts} - {None}
        bundle = (
            f"bundle {indexes.pop()} of its placement group" if indexes else "its placement group"
        )
        if not (sets := usable(request, self.rooms)):
            nodes = [alike[0] for alike in candidates(request, self.rooms)]
            draining = [x.name for x in nodes if obstacle(part, x) is Obstacle.DRAINING]
            why = WaitCause.BUNDLE_TOO_SMALL, f"{bundle} does not reserve what it asks for"
            if draining:
                why = WaitCause.DRAINING, f"{bundle} is on {listed(draining)}, which is draining"
            return self.with_verdicts(request, why, needs_room=False)
        room = _nearest(part, sets)
        where = "" if len(sets) == 1 else f"is full on {len(sets)} nodes; at best, its part "
        reason = f"{bundle} {where}on {room.name} {shortage(part, room, self._holders)}"
        short_of = {Name.parse(name).plain for name in lacking(part, room)}
        free = {Name.parse(name).plain for name, _ in part.amounts} & ACCELERATORS - short_of
        if free and short_of:
            reason += f"; its {listed(sorted(free))} is free"
        return self.with_verdicts(request, (WaitCause.BUNDLE_FULL, reason), needs_room=True)

    def _not_now(self, request: Request, now: Misfit) -> Why:
        """Explain a request that would fit on empty nodes."""
        if why := self._one_bundle(request):
            return why
        part, sets = now.part, usable(request, self.rooms)
        shared = (x[0] for x in sets if not request.strategy and not lacking(part, x[0]))
        if room := now.refused_by or next(shared, None):
            reason = f"{room.name} has enough free in total, but {shortage(part, room, None)}"
            return WaitCause.DEVICES_SHARED, reason
        if limits := [name for name, _ in part.amounts if name.startswith(REPLICA_LIMIT)]:
            is_reached_everywhere = all(limits[0] in lacking(part, x[0]) for x in sets)
            if is_reached_everywhere or fits_on(_without(request, limits), self.rooms):
                return WaitCause.REPLICA_LIMIT, _at_the_limit(part, limits[0], sets)

        wanted, those = request.whole.resources, which_nodes(part)
        devices = accelerators(wanted)
        others = [x for x in wanted if x not in devices and not _is_a_constraint(x)]
        if devices and others and fits_on(_without(request, others), self.rooms):
            return WaitCause.STARVED, self._starved(request, now, sets)
        if why := self._draining(request, part):
            return why
        for name in by_importance(x for x in wanted if x not in limits):
            free = sum(len(alike) * max(alike[0].has_free(name), 0) for alike in sets)
            if free < wanted[name] - 0.00005:
                return WaitCause.FULL, self._full(request, part, name, free, sets)
        if len(request.units) == 1 and not now.placed:
            room = _nearest(part, sets)
            nearest = f"{room.name} {shortage(part, room, self._holders)}"
            reason = f"enough is free in total, but not on one node{those}; at best, {nearest}"
            return WaitCause.FRAGMENTED if devices else WaitCause.FULL, reason
        reason = how_far(request, now)
        if request.strategy is Strategy.STRICT_SPREAD:
            reason += ", since each needs a node of its own (STRICT_SPREAD)"
        return WaitCause.FRAGMENTED if devices else WaitCause.FULL, reason

    def _one_bundle(self, request: Request) -> Why | None:
        """Explain a placement group by a bundle that may use only some nodes, and finds no room."""
        units = request.units
        for part in filter(which_nodes, units if len(units) > 1 else ()):
            if now := misfit(alone := Request((part,)), self.rooms):
                cause, reason = self._not_now(alone, now)
                return cause, f"{request.name_of(part)} has no room: {reason}"
        return None

    def _starved(self, request: Request, now: Misfit, sets: Sequence[Sequence[Room]]) -> str:
        part, devices = now.part, listed(accelerators(request.whole.resources))
        short = [x for x in sets if lacking(part, x[0])]
        with_devices = [x for x in short if not ACCELERATORS.intersection(lacking(part, x[0]))]
        if not with_devices:
            short_of = f"enough {devices} is free, but other resources are short"
            return f"{short_of}: {how_far(request, now)}"
        room = _nearest(part, with_devices)
        return f"enough {devices} is free, but {room.name} {shortage(part, room, self._holders)}"

    def _draining(self, request: Request, part: Part) -> Why | None:
        sets = (x for x in candidates(request, self.rooms) if x[0].draining)
        idle = [x for x in sets if not obstacle(part, replace(x[0], draining=False))]
        if request.strategy or not idle:
            return None
        names = listed(room.name for alike in idle for room in alike)
        return WaitCause.DRAINING, f"the only room for it is on a node that is draining: {names}"

    def _full(
        self, request: Request, part: Part, name: str, free: float, sets: Sequence[Sequence[Room]]
    ) -> str:
        # With bundles of several sorts, `sets` has the nodes that could take any of them.
        count, those = sum(map(len, sets)), which_nodes(part) if len(request.units) == 1 else ""
        if count == 1 and name in lacking(part, room := sets[0][0]):
            lacks = shortage(part, room, self._holders)
            return f"the only node{those} that could take it is {room.name}, which {lacks}"
        total = sum(len(alike) * alike[0].has(name) for alike in sets)
        nodes = f"the {counted(count, 'node')}{those} that could take it"
        if not free:
            return f"all {amount(name, total)} are in use on {nodes}"
        wanted = amount(name, request.whole.resources[name])
        return f"it needs {wanted}, and only {amount(name, free)} is free on {nodes}"


def _is_a_constraint(name: str) -> bool:
    """Whether a resource only chooses among nodes, as an address or an accelerator type does."""
    return name.startswith(("node:", "accelerator_type:"))


def _without(request: Request, names: Sequence[str]) -> Request:
    def rest(part: Part) -> Part:
        return Part(tuple(x for x in part.amounts if x[0] not in names), part.selectors)

    return replace(request, parts=tuple(map(rest, request.parts)))


def _nearest(part: Part, sets: Sequence[Sequence[Room]]) -> Room:
    """The node that lacks least. A lack of accelerators weighs most."""

    def lack(room: Room) -> tuple[float, int]:
        names = lacking(part, room)
        devices = (x for x in names if Name.parse(x).plain in ACCELERATORS)
        return sum(part.resources[x] - room.has_free(x) for x in devices), len(names)

    return min((alike[0] for alike in sets), key=lack)


def _at_the_limit(part: Part, limit: str, sets: Sequence[Sequence[Room]]) -> str:
    allowed = replicas_allowed(part.resources[limit])
    reached = sum(len(alike) for alike in sets if limit in lacking(part, alike[0]))
    rest = "" if reached == sum(map(len, sets)) else "; the others are full"
    nodes = f"{counted(reached, 'node')} that could take it {'has' if reached == 1 else 'have'}"
    return (
        f"Serve allows {allowed} of it per node (max_replicas_per_node), "
        f"and {'' if rest else 'the '}{nodes} that many{rest}"
    )


def _free_for(part: Part, room: Room) -> str:
    names = [x for x in by_importance(part.resources) if not _is_a_constraint(x)]
    if not names or Name.parse(names[0]).plain == BUNDLE_MARKER:
        return "room"
    return f"{printable(amount(names[0], room.has_free(names[0])))} free"
