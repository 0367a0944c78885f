"""Draws up the account of one node: who holds each part of the resources that are in use.

This is the only place that shares resources out among holders. `gpus` and the metrics both show its
result, and both take the leaks from the kinds' verdicts, so they agree with the findings.

The sources are read at different moments. So a claim that may be out of date gets only what is
really in use and not yet explained. What is left at the end is unaccounted.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from lease_reaper.account.balance import reservations_in
from lease_reaper.account.snapshot import KnownLeak
from lease_reaper.account.unexplained import BALANCE, BUNDLES_OF
from lease_reaper.account.unlisted_workers import UnlistedWorkers
from lease_reaper.model.dump import Dump, Grant, Lease
from lease_reaper.model.facts import Shape
from lease_reaper.model.resources import Name, Resources, beyond, common, plain
from lease_reaper.model.waiting import Type


@dataclass(frozen=True)
class Claims:
    """Everything that may hold some of a node's resources, the most certain first."""

    # Leases that are known to exist now.
    certain: Iterable[Lease] = ()
    # Leases that were seen at another moment than the node's amounts.
    possible: Iterable[Lease] = ()
    # The open leaks, by subject. A lease or a bundle with such a subject counts as that leak.
    leaks: Mapping[str, KnownLeak] = field(default_factory=dict)
    # What nobody can be holding. No grant may explain this part.
    unexplained: Resources = field(default_factory=dict)
    # Requests that have been given resources. These name no worker, so they are the weakest claim.
    grants: Iterable[Grant] = ()


@dataclass(frozen=True, slots=True)
class Share:
    """One holder's part of a node's resources, by their plain names."""

    type: Type
    resources: Resources
    # The lease, the grant or the placement group's id that it is for.
    source: Lease | Grant | str | None = None
    # The placement group whose bundle it is inside. That group's share includes it already.
    inside: str | None = None
    # For a leak, the name of its kind.
    kind: str | None = None


def draw_up(total: Resources, free: Resources, claims: Claims) -> list[Share]:
    """The shares of all that is in use. Those outside bundles add up to `total - free`."""
    leaks, shares = dict(claims.leaks), []
    # What is in use and not yet explained: in each placement group, and under None on the node.
    rest: dict[str | None, dict[str, float]] = defaultdict(dict)
    for key, amount in beyond(total, free).items():
        name = Name.parse(key)
        if not name.is_bookkeeping and name.bundle_index is None:
            rest[name.group_id][name.plain] = amount

    def enter(
        type_: Type,
        wanted: Resources,
        source: Lease | Grant | str | None = None,
        subject: str | None = None,
        *,
        is_certain: bool = False,
    ) -> None:
        resources, group_id = _split(frozenset(wanted.items()))
        if not is_certain:
            resources = common(resources, rest[group_id])
        rest[group_id] = beyond(rest[group_id], resources)
        leak = leaks.pop(subject, None) if subject else None
        if resources:
            kind = leak.kind if leak else None
            shares.append(Share(Type.LEAK if leak else type_, resources, source, group_id, kind))

    for group_id, reserved in reservations_in(total, free).items():
        subject = BUNDLES_OF + group_id
        enter(Type.PLACEMENT_GROUP, reserved.resources, group_id, subject, is_certain=True)
    for lease in claims.certain:
        enter(_type_of(lease), lease.resources, lease, lease.subject, is_certain=True)
    for lease in claims.possible:
        enter(_type_of(lease), lease.resources, lease, lease.subject)
    for subject, leak in list(leaks.items()):
        if leak.is_unlisted and subject != BALANCE:
            enter(Type.LEAK, leak.resources, subject=subject)
    enter(Type.UNACCOUNTED, claims.unexplained)
    for grant in claims.grants:
        enter(Type.ACTOR if grant.is_constructor else Type.TASK, grant.resources, grant)
    enter(Type.UNACCOUNTED, rest[None])
    return shares


def _type_of(lease: Lease) -> Type:
    return Type.TASK if lease.may_be_for_a_task else Type.ACTOR


@lru_cache(maxsize=256)
def _split(wanted: Shape) -> tuple[Resources, str | None]:
    """A lease's resources by their plain names, and the placement group that they come from."""
    group_ids = (Name.parse(key).group_id for key, _ in wanted)
    return plain(dict(wanted)), next(filter(None, group_ids), None)


# Amounts by the type of holder and the name of the resource. What is free has no holder.
AmountsByHolder = Mapping[tuple[Type | None, str], float]


@dataclass(frozen=True)
class DumpAccount:
    """A node's account at the time of its dump. It is drawn up only if somebody asks for it."""

    dump: Dump
    unlisted: UnlistedWorkers
    leaks: Mapping[str, KnownLeak]

    @cached_property
    def amounts(self) -> AmountsByHolder:
        dump, unlisted = self.dump, self.unlisted
        # A worker names its resources plainly, even inside a bundle. The bundle covers those.
        in_a_bundle = {key for key, worker in unlisted.workers.items() if worker.group_id}
        possible = (lease for key, lease in unlisted.leases.items() if key not in in_a_bundle)
        unexplained = unlisted.least_unexplained.resources
        claims = Claims(dump.leases, possible, self.leaks, unexplained, dump.grants or ())
        amounts: dict[tuple[Type | None, str], float] = defaultdict(float)
        for share in draw_up(dump.total, dump.free, claims):
            for name, amount in () if share.inside else share.resources.items():
                amounts[share.type, name] += amount
        for name in dump.total:
            amounts[None, name] = dump.free.get(name, 0)
        return {key: x for key, x in amounts.items() if x and _is_counted(key[1])}


def _is_counted(resource: str) -> bool:
    name = Name.parse(resource)
    return name.is_counted and not name.group_id
