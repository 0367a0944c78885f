"""Sums up a node's balance by the type of holder, for the metrics. It makes no read of its own."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from lease_reaper.account.balance import Balance
from lease_reaper.account.snapshot import KnownLeak
from lease_reaper.account.unexplained import BALANCE, BUNDLES_OF
from lease_reaper.account.unlisted_workers import UnlistedWorkers
from lease_reaper.model.dump import Listing
from lease_reaper.model.facts import Shape
from lease_reaper.model.resources import Name, Resources, added, beyond, common, without_memory
from lease_reaper.model.waiting import Type, is_in_a_group

# Amounts, by the type of holder and the resource's name. What is free has no holder.
Amounts = Mapping[tuple[Type | None, str], float]


@dataclass(frozen=True)
class Shares:
    """What one look has found. The sums are made only if somebody asks for the metrics."""

    balance: Balance
    census: UnlistedWorkers | None
    # The proven leaks, by subject.
    leaks: Mapping[str, KnownLeak]

    @cached_property
    def amounts(self) -> Amounts:
        return _share_out(self.balance, self.census, self.leaks)


def _share_out(
    balance: Balance, census: UnlistedWorkers | None, leaked: Mapping[str, KnownLeak]
) -> Amounts:
    """They add up to the node's totals. A lease counts as a leak once it is a proven one."""
    dump = balance.dump
    unlisted = (
        [x for x in census.leases.values() if x.listing is not Listing.LISTED] if census else []
    )
    parts: dict[Type | None, list[Resources]] = defaultdict(list)

    # A node has many leases of few shapes.
    listed = Counter(
        (Type.LEAK if x.subject in leaked else _type_of(x.may_be_for_a_task), _key(x.resources))
        for x in dump.leases
    )
    for (type_, key), count in listed.items():
        parts[type_].append({name: count * x for name, x in _outside_groups(key).items()})
    for group_id, reservation in balance.reservations.items():
        type_ = Type.LEAK if BUNDLES_OF + group_id in leaked else Type.PLACEMENT_GROUP
        parts[type_].append(reservation.resources)

    # The rest is shared out in the order of how much is known of it.
    totals = {name: x for name, x in dump.total.items() if _is_the_nodes_own(name)}
    gap = beyond(beyond(totals, dump.free), added(x for each in parts.values() for x in each))
    in_a_bundle = {x.id for x in census.workers.values() if x.group_id} if census else set()
    claims = [
        (Type.LEAK if x.subject in leaked else _type_of(x.may_be_for_a_task), x.resources)
        for x in unlisted
        if x.subject not in in_a_bundle
    ]
    known = {x.subject for x in (*dump.leases, *unlisted)}
    hidden = (x for key, x in leaked.items() if x.is_unlisted and key not in (*known, BALANCE))
    claims += [(Type.LEAK, x.resources) for x in hidden]
    if census:
        claims.append((Type.UNACCOUNTED, census.least_unexplained.resources))
    claims += [(_type_of(not x.is_constructor), x.resources) for x in dump.grants or ()]
    for type_, resources in [*claims, (Type.UNACCOUNTED, gap)]:
        parts[type_].append(common(gap, resources))
        gap = beyond(gap, resources)

    parts[None].append({name: dump.free.get(name, 0) for name in totals})
    return {(x, name): n for x, each in parts.items() for name, n in added(each).items() if n}


def _type_of(is_a_task: bool) -> Type:
    return Type.TASK if is_a_task else Type.ACTOR


def _key(resources: Resources) -> Shape:
    return frozenset(resources.items())


@lru_cache(maxsize=256)
def _outside_groups(key: Shape) -> Resources:
    """Work inside a bundle counts once, as the bundle, even if it is a leak."""
    return {} if is_in_a_group(dict(key)) else without_memory(dict(key))


def _is_the_nodes_own(key: str) -> bool:
    name = Name.parse(key)
    return name.is_counted and not name.group_id
