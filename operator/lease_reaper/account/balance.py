"""Adds up a node's dump. All of a dump's figures are from one instant, so they can be compared.

    total - free = listed leases + reserved bundles + unlisted

The unlisted part belongs to requests whose workers are still starting, to leases that the dump
leaves out, or to nobody. `unlisted_workers.py` tells those apart.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lease_reaper.model.dump import Dump, Grant, Lease
from lease_reaper.model.facts import Load, NodeStats, Shape
from lease_reaper.model.resources import (
    Name,
    Resources,
    added,
    beyond,
    common,
    fits,
    shape,
    without_memory,
)


@dataclass
class Reservation:
    """The bundles that one placement group has on a node."""

    resources: dict[str, float] = field(default_factory=dict)
    bundle_indexes: set[int] = field(default_factory=set)
    has_work_inside: bool = False


@dataclass(frozen=True)
class Balance:
    """The sums of one dump, by plain resource names. Work inside a bundle counts as the bundle."""

    dump: Dump
    # By the id of the placement group.
    reservations: Mapping[str, Reservation]
    # What is in use, but not by a listed lease or a bundle. Some of it may lie inside a bundle.
    unlisted: Resources

    @classmethod
    def of(cls, dump: Dump) -> Self:
        reservations = reservations_in(dump.total, dump.free)
        leased = added(lease.resources for lease in dump.leases)
        reserved = added(each.resources for each in reservations.values())
        unlisted = []
        for key, used in beyond(dump.total, dump.free).items():
            name = Name.parse(key)
            # A placement group's name for a resource, without an index, covers all its bundles.
            if name.is_counted and name.bundle_index is None:
                known = leased.get(key, 0) + reserved.get(key, 0)
                unlisted.append(beyond({name.plain: used}, {name.plain: known}))
        return cls(dump, reservations, added(unlisted))

    @property
    def adds_up(self) -> bool:
        """Whether the dump explains all the resources in use, and all its workers."""
        return not (self.unlisted or self.dump.unlisted_workers)


def held_by_no_work(load: Load, stats: NodeStats) -> Resources:
    """What a raylet's live figures have in use, beyond its bundles and its actors and tasks."""
    in_use = Balance.of(Dump("", "", total=load.total, free=load.available)).unlisted
    return beyond(in_use, added(x.resources for x in stats.workers.values() if x.is_at_work))


def is_held_by_no_work(lease: Lease, load: Load, stats: NodeStats) -> bool:
    """Whether the raylet's live figures still have the lease's worker and resources, unused."""
    held = without_memory(lease.resources)
    # A task that waits in `ray.get` lends its CPUs out, so any other resource is better evidence.
    telling = {name: amount for name, amount in held.items() if name != "CPU"} or held
    return lease.worker_id in stats.workers and fits(telling, held_by_no_work(load, stats))


def reservations_in(total: Resources, free: Resources) -> dict[str, Reservation]:
    """The placement groups' bundles in a raylet's amounts, which are from its dump or its load."""
    reservations: dict[str, Reservation] = {}
    for key, amount in total.items():
        name = Name.parse(key)
        if name.group_id is None or amount <= 0:
            continue
        reservation = reservations.setdefault(name.group_id, Reservation())
        if name.bundle_index is not None:
            reservation.bundle_indexes.add(name.bundle_index)
        elif name.is_counted:
            reservation.resources[name.plain] = amount
        # On an old Ray, the work takes only what it has asked for, and none of the bundle's marker.
        if free.get(key, 0) < amount:
            reservation.has_work_inside = True
    return reservations


def grants_beyond(grants: Iterable[Grant], known: Iterable[tuple[bool, Resources]]) -> list[Grant]:
    """The grants that are left after each known holder has taken one of its own shape.

    Each known holder is given as whether it is a constructor, and the resources that it has.
    """
    holders = Counter((constructor, shape(without_memory(held))) for constructor, held in known)
    left = []
    for grant in grants:
        key = grant.is_constructor, shape(grant.resources)
        if holders[key]:
            holders[key] -= 1
        else:
            left.append(grant)
    return left


def wanted_by_live_work(
    grants: Sequence[Grant], waiting_actors: Sequence[Resources]
) -> list[Grant]:
    """The grants that may be for a worker that is starting for live work.

    Each waiting actor can have one constructor's grant of its own shape. Any other constructor's
    grant is a stale request's, and is a leak.
    """

    def key(resources: Resources) -> Shape:
        # An actor can need a CPU to be placed that it does not hold afterwards.
        return shape({x: amount for x, amount in without_memory(resources).items() if x != "CPU"})

    # An old Ray does not say what a waiting actor asks for, so such an actor fits any grant.
    actors = Counter(key(each) if each else None for each in waiting_actors)
    wanted = []
    for grant in grants:
        if grant.is_constructor:
            actor = key(grant.resources) if actors[key(grant.resources)] else None
            if not actors[actor]:
                continue
            actors[actor] -= 1
        wanted.append(grant)
    return wanted


def left_after(in_use: Resources, grants: Sequence[Grant], most: int) -> Resources:
    """What is left of `in_use` after at most `most` grants have taken theirs, best fit first."""

    def fit(grant: Grant) -> float:
        return sum(x / in_use[name] for name, x in common(in_use, grant.resources).items())

    left = list(grants)
    for _ in range(min(most, len(left))):
        if not in_use:
            break
        best = max(dict.fromkeys(left), key=fit)
        left.remove(best)
        in_use = beyond(in_use, best.resources)
    return in_use
