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
    is_actor: bool = False


def deadlocked(
    asked: Mapping[Creator, Collection[Request]], empty: Rooms
) -> dict[Creator, set[Request]]:
    """The requests that cannot start even after all other work has ended, by their creators.

    A creator whose requests could then all start may end, which can free the next one in turn.
    """
    # A request that even empty nodes cannot take does not wait for any creator.
    possible = {x for x in set[Request]().union(*asked.values()) if fits_on(x, empty)}
    stuck = {x: possible.intersection(requests) for x, requests in asked.items() if _kept(x)}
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
        f"its creator, {creator.who}, holds {held}, and there is no room until that creator, or "
        "another whose work waits, has ended. This is a deadlock if they wait for their work"
    )


def _kept(creator: Creator) -> dict[str, float]:
    """Ray lends out the CPUs of a task that waits for a result, but not those of an actor."""
    return {x: n for x, n in creator.holds if creator.is_actor or Name.parse(x).plain != "CPU"}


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
