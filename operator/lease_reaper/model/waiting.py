"""The work that waits for resources, why it waits, and which of it a finding blocks.

None of this is evidence. It is for people, and no kill depends on it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from heapq import nsmallest
from itertools import chain

from lease_reaper.model.facts import Load, Shape
from lease_reaper.model.resources import (
    Name,
    Resources,
    accelerators,
    added,
    beyond,
    common,
    describe,
    fits,
    plain,
    shape,
)

# A finding names at most this many waiting requests: those that have waited longest.
MOST_BLOCKED = 100


class Type(StrEnum):
    """The type of a resource's holder. The first three types can also wait for a resource."""

    ACTOR = "actor"
    TASK = "task"
    PLACEMENT_GROUP = "placement-group"
    LEAK = "leak"
    UNACCOUNTED = "unaccounted"


@dataclass(frozen=True, slots=True)
class NodeVerdict:
    """Why a request does not start on some nodes that are alike."""

    count: int
    # The names of the first few: their pods, or else their addresses.
    nodes: Sequence[str]
    # A short fixed code, and a sentence for people.
    cause: str
    reason: str


@dataclass(frozen=True, slots=True)
class Waiting:
    """An actor, a task or a placement group that has asked for resources and has none yet."""

    type: Type
    id: str
    # The name that it was given, or else its class or function.
    name: str
    # What must be free on one node, by Ray's own names. A group may want several such parts.
    parts: Sequence[Resources] = field(hash=False)
    # Ray keeps this only among its task events, which a failover wipes.
    since: float | None = None
    reason: str = ""
    job_id: str | None = None
    deployment: str | None = None
    application: str | None = None
    submission_id: str | None = None
    user: str | None = None
    # A short fixed code for `reason`.
    cause: str = "unknown"
    # True if Ray has lost the time of the request, so that `since` is only when it was first seen.
    since_is_first_seen: bool = False
    verdicts: Sequence[NodeVerdict] = field(default=(), compare=False)

    @property
    def resources(self) -> Resources:
        return added(map(plain, self.parts))


class WaitingWork:
    """All the waiting work of a cluster, indexed by shape, since a long queue has few shapes."""

    def __init__(self, waiting: Iterable[Waiting] = ()) -> None:
        self.all = sorted(waiting, key=_longest_first)
        self._by_part: dict[Shape, dict[str, Waiting]] = {}
        for each in self.all:
            for part in each.parts:
                self._by_part.setdefault(shape(part), {})[each.id] = each

    @property
    def parts(self) -> list[Resources]:
        return [dict(part) for part in self._by_part]

    def wanting(self, parts: Iterable[Resources]) -> tuple[Waiting, ...]:
        found = chain.from_iterable(self._by_part.get(shape(x), {}).values() for x in parts)
        return tuple(nsmallest(MOST_BLOCKED, dict.fromkeys(found), key=_longest_first))

    def blocked_by(
        self, held: Resources, free: Resources, held_by_others: Resources
    ) -> tuple[Waiting, ...]:
        """The work that lacks part of `held`, and would fit if that and `held_by_others` were free.

        Any of these requests could be the one to start. Labels and affinities are ignored.
        """
        regained = added([held, held_by_others])
        lacks = ((part, beyond(part, free)) for part in self.parts)
        return self.wanting(x for x, lack in lacks if common(lack, held) and fits(lack, regained))


def _longest_first(waiting: Waiting) -> tuple[float, str]:
    # A request with no time on record is most likely from before a failover.
    return waiting.since or -math.inf, waiting.id


def queued_beyond(queued: Mapping[Shape, int], wanted: Iterable[Resources]) -> Counter[Shape]:
    """The queued requests that are left after each known actor or task has taken its own."""
    left = Counter(queued)
    for want, count in Counter(map(shape, wanted)).most_common():
        # An actor that asks for no CPUs of its own may still need one to be placed.
        alike = [key for key in left if want < key and _is_one_cpu(key - want)]
        for key in [want, *alike]:
            struck = min(count, left[key])
            left[key], count = left[key] - struck, count - struck
    return +left


def _is_one_cpu(part: Shape) -> bool:
    return plain(dict(part)) == {"CPU": 1}


def is_in_a_group(want: Resources) -> bool:
    return any(Name.parse(name).group_id for name in want)


def why_it_waits(want: Resources, loads: Sequence[Load]) -> str:
    """The reason for a wait, from the amounts alone. It completes "It waits because ..."."""
    if any(fits(want, load.available) for load in loads):
        if any(amount < 1 for amount in accelerators(plain(want)).values()):
            return "no single device has that much free, or its worker is starting"
        return "its worker is starting, or a label, an affinity or its arguments hold it back"
    possible = [load for load in loads if fits(want, load.total)]
    if is_in_a_group(want):
        return "its placement group is full" if possible else "its placement group is not placed"
    if not possible:
        return f"no node has {describe(want) if plain(want) else 'the address that it names'}"
    # Explain the wait by the node that lacks least. A lack of accelerators weighs most.
    lacks = (beyond(want, load.available) for load in possible)
    lack = min(lacks, key=lambda each: (bool(accelerators(each)), len(each)))
    wanted = accelerators(want)
    if wanted and not accelerators(lack):
        return f"no node with {describe(wanted)} free has enough {' and '.join(lack)}"
    if wanted and fits(wanted, added(accelerators(load.available) for load in loads)):
        return f"no one node has {describe(wanted)} free"
    return f"too little {' and '.join(accelerators(lack) or lack)} is free"
