"""The work that waits for resources, why it waits, and which of it a finding blocks.

None of this is evidence. It is for people, and no kill depends on it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from heapq import nsmallest
from itertools import takewhile

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Shape
from lease_reaper.model.fit import Part, Request, Strategy, fits_on, lacking, obstacle, unmet_units
from lease_reaper.model.resources import (
    Resources,
    added,
    is_one_cpu,
    plain,
    shape,
)
from lease_reaper.model.rooms import Room, Rooms

# A finding names at most this many waiting requests: those that have waited longest.
MOST_BLOCKED = 100


class Type(StrEnum):
    """The type of a resource's holder. The first three types can also wait for a resource."""

    ACTOR = "actor"
    TASK = "task"
    PLACEMENT_GROUP = "placement-group"
    LEAK = "leak"
    UNACCOUNTED = "unaccounted"


class WaitCause(StrEnum):
    """Why work waits. The codes appear in JSON and in stored reports, so they never change."""

    # It would fit on the present nodes if other work ended.
    FULL = "full"
    FRAGMENTED = "fragmented"
    DEVICES_SHARED = "devices-shared"
    STARVED = "starved"
    PINNED = "pinned"
    NOT_MOVED = "not-moved"
    REPLICA_LIMIT = "replica-limit"
    BUNDLE_FULL = "bundle-full"
    DEADLOCK = "deadlock"
    LEAK = "leak"
    # It would not fit even if the present nodes were empty.
    TOO_LARGE = "too-large"
    TOO_FEW_NODES = "too-few-nodes"
    NO_SUCH_RESOURCE = "no-such-resource"
    NO_SUCH_ACCELERATOR = "no-such-accelerator"
    NO_SUCH_LABEL = "no-such-label"
    NO_SUCH_NODE = "no-such-node"
    DRAINING = "draining"
    BUNDLE_TOO_SMALL = "bundle-too-small"
    # It waits for something other than free resources.
    GROUP_NOT_PLACED = "group-not-placed"
    GROUP_REMOVED = "group-removed"
    ARGUMENTS = "arguments"
    STARTING = "starting"
    WORKER_NOT_REGISTERED = "worker-not-registered"
    UNKNOWN = "unknown"
    # A new node would start it. These say why none has come.
    LAUNCHING = "autoscaler-launching"
    MAX_REPLICAS = "max-replicas"
    NO_GROUP_FITS = "no-group-fits"
    POD_STARTING = "pod-starting"
    POD_PENDING = "pod-pending"
    POD_NOT_JOINED = "pod-not-joined"
    POD_NOT_CREATED = "pod-not-created"
    UPGRADE_STUCK = "upgrade-stuck"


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
    cause: str = WaitCause.UNKNOWN
    # True if Ray has lost the time of the request, so that `since` is only when it was first seen.
    since_is_first_seen: bool = False
    verdicts: Sequence[NodeVerdict] = field(default=(), compare=False)
    # The parts with their labels, node and strategy. A stored report does not keep this.
    asked: Request | None = field(default=None, compare=False)
    # False if free resources would not start it: it has its own already, or it can fit nowhere.
    needs_room: bool = True

    @property
    def resources(self) -> Resources:
        return added(map(plain, self.parts))

    @property
    def request(self) -> Request:
        strategy = Strategy.PACK if self.type is Type.PLACEMENT_GROUP else None
        return self.asked or Request(tuple(map(Part.of, self.parts)), strategy)


class WaitingWork:
    """All the waiting work of a cluster, indexed by request, since a long queue has few of them."""

    def __init__(
        self,
        waiting: Iterable[Waiting] = (),
        rooms: Rooms | None = None,
        not_listed: Mapping[Shape, int] | None = None,
        errors: Sequence[ReadError] = (),
    ) -> None:
        self.all = sorted(waiting, key=longest_first)
        self.rooms = rooms or Rooms()
        # The tasks that wait besides those in `all`, because Ray names only so many.
        self.not_listed = not_listed or {}
        # The reads that failed, and without which names, ages or causes may be missing.
        self.errors = errors
        self._unmet: dict[Request, Sequence[Part]] = {}

    @cached_property
    def by_request(self) -> Mapping[Request, Sequence[Waiting]]:
        index: dict[Request, list[Waiting]] = {}
        for each in self.all:
            index.setdefault(each.request, []).append(each)
        return index

    @cached_property
    def _needing_room(self) -> Mapping[Request, None]:
        """The requests that free resources could start, in the order of the longest wait."""
        return {key: None for key, x in self.by_request.items() if any(y.needs_room for y in x)}

    def split_by(self, resource: str) -> tuple["WaitingWork", "WaitingWork"]:
        """The work that wants a resource, and the rest."""
        listed: tuple[list[Waiting], list[Waiting]] = [], []
        for alike in self.by_request.values():
            listed[resource not in alike[0].resources].extend(alike)
        more = {key: n for key, n in self.not_listed.items() if resource in plain(dict(key))}
        rest = {key: n for key, n in self.not_listed.items() if key not in more}
        return WaitingWork(listed[0], self.rooms, more), WaitingWork(listed[1], self.rooms, rest)

    def matching(
        self, is_wanted: Callable[[Request], bool], only: Callable[[Waiting], bool] = bool
    ) -> tuple[Waiting, ...]:
        """The work that passes both tests, as far as a finding names it."""
        found = (x for request, each in self.by_request.items() if is_wanted(request) for x in each)
        return tuple(nsmallest(MOST_BLOCKED, filter(only, found), key=longest_first))

    def blocked_by(
        self, held: Resources, room: Room, held_by_others: Resources
    ) -> tuple[Waiting, ...]:
        """The work that lacks part of `held`, and would fit if that and `held_by_others` were free.

        Any of these requests could be the one to start. A placement group may need other nodes
        as well, but it does not count if it waits only for bundles that this node cannot take.
        """
        freed = room.with_freed(held).with_freed(held_by_others)

        def is_blocked(part: Part) -> bool:
            if obstacle(part, room) is None or obstacle(part, freed) is not None:
                return False
            # If no amount is lacking, the devices are in the way.
            names = lacking(part, room) or [x for x, _ in part.amounts if x in room.devices]
            return any(held.get(name) for name in names)

        def is_wanted(request: Request) -> bool:
            if request.node_id not in (None, room.id) or room.id in request.taken_nodes:
                return False
            if request not in self._needing_room or not any(map(is_blocked, request.units)):
                return False
            if request not in self._unmet:
                self._unmet[request] = unmet_units(request, self.rooms)
            return any(map(is_blocked, self._unmet[request]))

        return self.matching(is_wanted, only=lambda each: each.needs_room)

    def with_leaks_blamed(self, leaked: Mapping[str, Resources]) -> list[Waiting]:
        """All the work. What would start if the leaks were gone gets the cause `leak`.

        `leaked` is by the id of the node.
        """
        if not leaked:
            return self.all
        now, freed = self.rooms, self.rooms.with_freed(leaked)
        tried = takewhile(lambda _: not freed.is_out_of_effort, self._needing_room)
        blamed = {x for x in tried if fits_on(x, freed) and not fits_on(x, now)}
        return [
            replace(x, cause=WaitCause.LEAK, reason="a leak holds what it needs")
            if x.needs_room and x.request in blamed
            else x
            for x in self.all
        ]

    def with_room_on(self, room: Room) -> tuple[Waiting, ...]:
        """The actors and tasks that a node has the resources for, and that wait all the same."""
        alone = Rooms([room])
        return self.matching(lambda request: not request.strategy and fits_on(request, alone))


def longest_first(waiting: Waiting) -> tuple[float, str]:
    # A request with no time on record is most likely from before a failover.
    return waiting.since or -math.inf, waiting.id


def queued_beyond(queued: Mapping[Shape, int], wanted: Iterable[Resources]) -> Counter[Shape]:
    """The queued requests that are left after each known actor or task has taken its own."""
    left = Counter(queued)
    for want, count in Counter(map(shape, wanted)).most_common():
        # An actor that asks for no CPUs of its own may still need one to be placed.
        alike = [key for key in left if want < key and is_one_cpu(key - want)]
        for key in [want, *alike]:
            struck = min(count, left[key])
            left[key], count = left[key] - struck, count - struck
    return +left
