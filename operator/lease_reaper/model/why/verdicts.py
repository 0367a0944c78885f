"""Says in words what one node lacks for a request, and who has it. Alike nodes share one row."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from lease_reaper.model.fit import Obstacle, Part, Request, candidates, lacking, obstacle
from lease_reaper.model.labels import describe_selectors
from lease_reaper.model.resources import (
    ACCELERATOR_TYPE,
    BUNDLE_MARKER,
    REPLICA_LIMIT,
    Name,
    Resources,
    amount_of,
    number,
)
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import counted, printable
from lease_reaper.model.waiting import NodeVerdict, WaitCause

_MOST_ROWS, _MOST_NAMES = 8, 3
# These two codes are for nodes only: the node could take it, or the request names other nodes.
HAS_ROOM, NOT_ASKED_FOR = "has-room", "not-asked-for"


class Held(NamedTuple):
    """What one actor, task or placement group holds on a node, by Ray's own names."""

    who: str
    resources: Resources


# Gives the holders on a node, as far as they are known.
Holders = Callable[[Room], Sequence[Held]]


def listed(words: Iterable[str], most: int = _MOST_NAMES) -> str:
    """Such as "a, b and c", or "a, b, c and 4 more"."""
    shown = list(words)
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most} more"]
    shown = [printable(word, 70) for word in shown]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def amount(name: str, size: float) -> str:
    """An amount under its plain name, even if it is inside a placement group."""
    return printable(amount_of(Name.parse(name).plain, size), 70)


def by_importance(names: Iterable[str]) -> list[str]:
    """Each resource once, GPUs first. In a group, the bundle's own amount stands for it."""
    parsed = sorted(
        ((Name.parse(x), x) for x in names), key=lambda x: x[0].bundle_index is not None
    )
    once = {name.plain: full for name, full in parsed}
    return [once[x] for x in sorted(once, key=lambda x: (x != "GPU", x == BUNDLE_MARKER, x))]


def replicas_allowed(share: float) -> str:
    return counted(round(1 / share), "replica")


def shortage(part: Part, room: Room, holders: Holders | None) -> str:
    """What a node that is large enough lacks now. It completes "The node ..."."""
    if obstacle(part, room) is Obstacle.DRAINING:
        return "is draining"
    if not (names := by_importance(lacking(part, room))):
        return _shared_devices(part, room)
    name = names[0]
    if name.startswith(REPLICA_LIMIT):
        return f"already has the {replicas_allowed(part.resources[name])} that it may have"
    free, total = max(room.has_free(name), 0), amount(name, room.has(name))
    if free >= part.resources[name]:
        text = f"has at most {amount(name, room.has_free_at_once(name))} free in any one bundle"
    elif "memory" in name:
        text = f"has {amount(name, free)} free"
    else:
        text = f"has {number(free)} of {total} free"
    held: dict[str, float] = defaultdict(float)
    for each in holders(room) if holders else ():
        held[each.who] += each.resources.get(name, 0)
    largest = sorted(held.items(), key=lambda each: (-each[1], each[0]))
    who = [f"{x} holds {amount(name, size)}" for x, size in largest if size]
    return f"{text} ({listed(who, 2)})" if who else text


def _shared_devices(part: Part, room: Room) -> str:
    name = next((x for x in by_importance(part.resources) if x in room.devices), None)
    if name is None:
        return "cannot give these fractions from single devices"
    free, device = room.devices[name], printable(Name.parse(name).plain)
    if part.resources[name] >= 1:
        return f"has only {counted(sum(x >= 1 for x in free), f'whole {device}')} free"
    most = "" if len(set(free)) == 1 else "at most "
    return f"has {most}{number(max(free))} free on each {device}"


def verdicts(
    request: Request, part: Part, rooms: Rooms, holders: Holders | None
) -> list[NodeVerdict]:
    """A verdict for every node on one part of a request. The largest sets of nodes come first."""
    rows: dict[tuple[str, str], list[Sequence[Room]]] = defaultdict(list)
    sets = candidates(request, rooms)
    for alike in sets:
        rows[_verdict(request, part, alike[0])].append(alike)
    found = []
    for (cause, reason), each in rows.items():
        count = sum(map(len, each))
        if count == 1 and obstacle(part, each[0][0]) is Obstacle.FULL:
            reason = shortage(part, each[0][0], holders)
        names = [room.name for room in islice((x for y in each for x in y), _MOST_NAMES)]
        found.append(NodeVerdict(count, names, cause, reason))
    found.sort(key=lambda row: (-row.count, row.nodes))
    if rest := found[_MOST_ROWS:]:
        names = [row.nodes[0] for row in rest[:_MOST_NAMES]]
        causes = {row.cause for row in rest}
        cause = causes.pop() if len(causes) == 1 else WaitCause.UNKNOWN
        found[_MOST_ROWS:] = [NodeVerdict(sum(x.count for x in rest), names, cause, "not shown")]
    if others := len(rooms) - sum(map(len, sets)):
        tried = {room.id for alike in sets for room in alike}
        names = list(
            islice((x.name for x in rooms.by_id.values() if x.id not in tried), _MOST_NAMES)
        )
        found.append(NodeVerdict(others, names, NOT_ASKED_FOR, "is not a node that it asks for"))
    return found


def _verdict(request: Request, part: Part, room: Room) -> tuple[str, str]:
    match obstacle(part, room):
        case None if request.strategy and part in request.parts:
            times = min((int(room.has_free(x) / n + 1e-6) for x, n in part.amounts), default=1)
            return HAS_ROOM, f"has room for {counted(times, 'bundle')}"
        case None:
            return HAS_ROOM, "has room"
        case Obstacle.LABELS:
            wanted = printable(describe_selectors(part.selectors), 100)
            keys = sorted({rule.key for each in part.selectors for rule in each})
            has = listed(f"{key}={room.labels[key]}" for key in keys if key in room.labels)
            return WaitCause.NO_SUCH_LABEL, f"has {has}, not {wanted}" if has else f"lacks {wanted}"
        case Obstacle.TOO_SMALL:
            return too_small(part, room)
        case Obstacle.DRAINING:
            cause = WaitCause.DRAINING
        case Obstacle.DEVICES:
            cause = WaitCause.DEVICES_SHARED
        case Obstacle.FULL:
            is_limited = by_importance(lacking(part, room))[0].startswith(REPLICA_LIMIT)
            cause = WaitCause.REPLICA_LIMIT if is_limited else WaitCause.FULL
    return cause, shortage(part, room, None)


def too_small(part: Part, room: Room) -> tuple[str, str]:
    """The cause and the words for a node that would be too small even if it were empty."""
    name = by_importance(lacking(part, room.emptied()))[0]
    if room.has(name):
        return WaitCause.TOO_LARGE, f"has only {amount(name, room.has(name))}"
    if name.startswith(ACCELERATOR_TYPE):
        models = listed(accelerator_types([room])) or "no accelerator type"
        wanted = printable(name.removeprefix(ACCELERATOR_TYPE), 70)
        return WaitCause.NO_SUCH_ACCELERATOR, f"has {models}, not {wanted}"
    if name.startswith("node:"):
        return WaitCause.NO_SUCH_NODE, f"is not {node_named_by(name)}"
    return WaitCause.NO_SUCH_RESOURCE, f"has no {printable(Name.parse(name).plain, 70)}"


def accelerator_types(rooms: Iterable[Room]) -> list[str]:
    names = {x for room in rooms for x in room.total if x.startswith(ACCELERATOR_TYPE)}
    return sorted(name.removeprefix(ACCELERATOR_TYPE) for name in names)


def node_named_by(resource: str) -> str:
    address = resource.removeprefix("node:")
    return "the head" if address == "__internal_head__" else printable(address, 70)
