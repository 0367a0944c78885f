"""Finds work that waits for resources which its own creator holds, while the creator waits for it.

Ray does not say whether a creator is really waiting. So this is a deadlock unless a creator ends.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from lease_reaper.model.facts import Shape
from lease_reaper.model.fit import Request, fits_on
from lease_reaper.model.resources import Name, describe
from lease_reaper.model.rooms import Rooms
from lease_reaper.model.text import printable


class Creator(NamedTuple):
    """A running actor or task that has asked for more work."""

    id: str
    who: str
    node_id: str
    holds: Shape


def deadlocked(
    asked: Mapping[Creator, Collection[Request]], empty: Rooms
) -> dict[Creator, set[Request]]:
    """The requests that cannot start even after all other work has ended, by their creators.

    A creator whose requests could then all start may end, which can free the next one in turn.
    """
    stuck = {creator: set(requests) for creator, requests in asked.items() if _kept(creator)}
    while stuck:
        rooms = _with_only(stuck, empty)
        unmet = {x for x in set().union(*stuck.values()) if not fits_on(x, rooms)}
        still = {creator: left for creator, each in stuck.items() if (left := each & unmet)}
        if len(still) == len(stuck):
            return still
        stuck = still
    return {}


def reason_for(creator: Creator) -> str:
    held = printable(describe(_kept(creator)), 70)
    return (
        f"it is in a deadlock: its creator, {creator.who}, holds {held}, "
        "and the present nodes have no room until it or another waiting creator ends"
    )


def _kept(creator: Creator) -> dict[str, float]:
    """Ray lends out the CPUs of a task that waits for a result."""
    return {name: x for name, x in creator.holds if Name.parse(name).plain != "CPU"}


def _with_only(creators: Collection[Creator], empty: Rooms) -> Rooms:
    free: dict[str, dict[str, float]] = defaultdict(dict)
    for creator in creators:
        if room := empty.by_id.get(creator.node_id):
            left = free[room.id]
            left |= {x: left.get(x, room.has(x)) - size for x, size in _kept(creator).items()}
    return Rooms(
        replace(room, free={**room.total, **free[room.id]}) if room.id in free else room
        for room in empty.by_id.values()
    )
