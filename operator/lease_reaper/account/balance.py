"""Balances a node's books from its dump alone, whose figures are all from one instant.

    total - free = listed leases + reserved bundles + gap

The gap belongs to requests whose workers are still starting, to leases that the dump leaves out, or
to nobody. `census.py` tells those apart.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lease_reaper.model.dump import Dump, Grant, Lease
from lease_reaper.model.facts import Load, NodeStats
from lease_reaper.model.resources import (
    BUNDLE_MARKER,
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
    """Amounts go by their plain names. Work inside a bundle is counted once, as the bundle."""

    dump: Dump
    # By the group's id.
    reservations: Mapping[str, Reservation]
    # In use, and neither by a listed lease nor by a bundle. It may lie inside a bundle.
    gap: Resources

    @classmethod
    def of(cls, dump: Dump) -> Self:
        reservations = reservations_in(dump.total, dump.free)
        leased = added(lease.resources for lease in dump.leases)
        reserved = added(each.resources for each in reservations.values())
        gaps = []
        for key, used in beyond(dump.total, dump.free).items():
            name = Name.parse(key)
            # A group's own name for a resource covers all its bundles.
            if name.is_counted and name.bundle_index is None:
                known = leased.get(key, 0) + reserved.get(key, 0)
                gaps.append(beyond({name.plain: used}, {name.plain: known}))
        return cls(dump, reservations, added(gaps))

    @property
    def adds_up(self) -> bool:
        """Whether the dump has no gap, and accounts for every worker."""
        return not (self.gap or self.dump.unlisted_workers)


def is_held_by_no_work(lease: Lease, load: Load, stats: NodeStats) -> bool:
    """The same balance, live: the raylet still has the worker, and no work has those resources."""
    in_use = Balance.of(Dump("", "", total=load.total, free=load.available)).gap
    at_work = added(each.resources for each in stats.workers.values() if each.is_at_work)
    held = without_memory(lease.resources)
    # A blocked task lends its CPUs out, so any other resource is the better witness.
    telling = {name: amount for name, amount in held.items() if name != "CPU"} or held
    return lease.worker_id in stats.workers and fits(telling, beyond(in_use, at_work))


def reservations_in(total: Resources, free: Resources) -> dict[str, Reservation]:
    """From a raylet's amounts, whether they are those of its dump or of its load."""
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
        if name.plain == BUNDLE_MARKER and free.get(key, 0) < amount:
            reservation.has_work_inside = True
    return reservations


def grants_beyond(grants: Iterable[Grant], known: Iterable[tuple[bool, Resources]]) -> list[Grant]:
    """Strike off one grant for each known holder: whether it is a constructor, and what it has."""
    holders = Counter((constructor, shape(without_memory(held))) for constructor, held in known)
    left = []
    for grant in grants:
        key = grant.is_constructor, shape(grant.resources)
        if holders[key]:
            holders[key] -= 1
        else:
            left.append(grant)
    return left


def cover(gap: Resources, grants: Sequence[Grant], most: int) -> Resources:
    """What is left of a gap once at most so many grants have gone into it, best fit first."""

    def fit(grant: Grant) -> float:
        return sum(amount / gap[name] for name, amount in common(gap, grant.resources).items())

    left = list(grants)
    for _ in range(min(most, len(left))):
        if not gap:
            break
        best = max(dict.fromkeys(left), key=fit)
        left.remove(best)
        gap = beyond(gap, best.resources)
    return gap
