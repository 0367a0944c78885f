"""Nodes as Ray's scheduler sees them: what each has, what is free, and its labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Load, Node
from lease_reaper.model.resources import REPLICA_LIMIT, Name, Resources, added
from lease_reaper.model.text import printable

_ROUNDING_ERROR = 0.00005
# How many rooms one answer may look at. It bounds the time with very many different requests.
_MOST_EFFORT = 60_000


@dataclass(frozen=True, slots=True)
class Room:
    """The room that one node has for more work."""

    id: str
    total: Resources
    free: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    # The free part of each device, by resource. Without it, the devices count as tightly packed.
    devices: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    draining: bool = False
    # For people: its pod, or else its address.
    name: str = ""

    @classmethod
    def of(cls, node: Node, dump: Dump | None, load: Load | None = None) -> "Room":
        """Take the amounts from `load`, or else from the dump. Only a dump tells of devices."""
        load = load or (Load({}, dump.free, dump.total) if dump else Load(total=node.resources))
        devices = {}
        for name, each in dump.devices.items() if dump else ():
            free = tuple(amount for _, amount in each)
            # A dump that disagrees with the newer load says nothing about the devices now.
            if abs(sum(free) - load.available.get(name, 0)) < _ROUNDING_ERROR:
                devices[name] = free
        name = printable(node.pod or node.address, 70)
        return cls(node.id, load.total, load.available, node.labels, devices, node.draining, name)

    def has(self, name: str) -> float:
        """Every node has one unit of each of Serve's replica limits, without listing it."""
        return self.total.get(name, 1 if name.startswith(REPLICA_LIMIT) else 0)

    def has_free(self, name: str) -> float:
        return self.free.get(name, 0 if name in self.total else self.has(name))

    def has_free_at_once(self, name: str) -> float:
        """What one request can get. Inside a placement group, that must come from one bundle."""
        free = self.has_free(name)
        bundles = self._in_bundles(name)
        return min(free, max(map(self.has_free, bundles))) if bundles else free

    def _in_bundles(self, name: str) -> list[str]:
        """For a placement group's total of a resource: the name of each bundle's share of it."""
        plain, group_id, index = Name.parse(name)
        if group_id is None or index is not None:
            return []
        start, end = f"{plain}_group_", f"_{group_id}"
        return [x for x in self.total if x.endswith(end) and x.startswith(start) and x != name]

    def emptied(self) -> "Room":
        return Room(self.id, self.total, self.total, self.labels, {}, self.draining, self.name)

    def with_freed(self, resources: Resources) -> "Room":
        """The room after `resources` are given back. Nobody says on which devices they were."""
        free = added([{name: self.has_free(name) for name in resources}, resources])
        for name, amount in resources.items():
            # Work that has named no bundle may have been in any of them.
            if resources.keys().isdisjoint(bundles := self._in_bundles(name)):
                free |= {x: min(self.has_free(x) + amount, self.has(x)) for x in bundles}
        devices = dict(self.devices)
        for name in resources.keys() & devices.keys():
            # A fraction was on one device: at best on the emptiest that has so much in use.
            each, share = sorted(devices.pop(name)), resources[name]
            if at := sum(x + share < 1 + _ROUNDING_ERROR for x in each):
                devices[name] = (*each[: at - 1], each[at - 1] + share, *each[at:])
        return replace(self, free={**self.free, **free}, devices=devices)


class Rooms:
    """The rooms of a cluster. Thousands of nodes fall into a few sets of alike nodes."""

    def __init__(self, rooms: Iterable[Room] = ()) -> None:
        self.by_id = {room.id: room for room in rooms}
        # How many rooms have been looked at. It lets a caller bound its time on a huge cluster.
        self.effort = 0
        self._alike: dict[tuple[frozenset[str], frozenset[str]], list[list[Room]]] = {}

    def __len__(self) -> int:
        return len(self.by_id)

    @property
    def is_out_of_effort(self) -> bool:
        return self.effort > _MOST_EFFORT

    @cached_property
    def emptied(self) -> "Rooms":
        """The same nodes with no work on them."""
        return Rooms(room.emptied() for room in self.by_id.values())

    def with_freed(self, by_node: Mapping[str, Resources]) -> "Rooms":
        """The same nodes after some have been given resources back."""
        return Rooms(
            room.with_freed(by_node[key]) if key in by_node else room
            for key, room in self.by_id.items()
        )

    @cached_property
    def having(self) -> Mapping[str, Sequence[Room]]:
        """The rooms by the name of each resource that they have."""
        index = defaultdict(list)
        for room in self.by_id.values():
            for name in room.total:
                index[name].append(room)
        return dict(index)

    def alike(self, names: Collection[str], label_keys: Collection[str]) -> list[list[Room]]:
        """Sort the rooms into sets that do not differ in these resources and labels."""
        key = frozenset(names), frozenset(label_keys)
        if key not in self._alike:
            sets = defaultdict(list)
            for room in self.by_id.values():
                amounts = [
                    (room.total.get(x), room.free.get(x), room.devices.get(x)) for x in names
                ]
                sets[room.draining, *amounts, *map(room.labels.get, label_keys)].append(room)
            self._alike[key] = list(sets.values())
            self.effort += len(self)
        self.effort += len(self._alike[key])
        return self._alike[key]
