"""`unschedulable-request`: accelerators are free, but work waits for a shape that no node can give.

No node is large enough, or the free amounts are scattered over nodes or over devices. So the
cluster is not simply full. This is advice, and it is not given while the autoscaler adds a node.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import waiting_work
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier, Scope
from lease_reaper.kinds.loads import read_for_advice, shared_loads
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Load
from lease_reaper.model.fit import Request
from lease_reaper.model.resources import (
    Resources,
    accelerators,
    added,
    common,
    describe,
    fits,
    plain,
    shape,
)
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import Waiting, WaitingWork, is_in_a_group
from lease_reaper.reads.session import Session

_MOST_SHAPES = 20
# If more nodes than this have a fraction free in total, one probably has it on a single device.
_MOST_DUMPS_TO_READ = 16


class _Misfit(NamedTuple):
    """A shape that does not fit anywhere."""

    want: Resources
    why: str
    # The nearest shape that some node can give.
    offer: Resources


class _Misfits(NamedTuple):
    """All the shapes in a cluster that do not fit."""

    # A finding needs a node, so these are reported on the first one that has an accelerator free.
    node_id: str | None
    free: Resources
    by_subject: dict[str, _Misfit]


class UnschedulableRequest(AdviceKind):
    """Finds waiting requests that cannot fit. Each shape of request is one subject."""

    name = "unschedulable-request"
    scope = Scope.CLUSTER
    event_reason = "WorkBlocked"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not accelerators(snapshot.node.resources):
            return []
        misfits = await snapshot.session.shared(_read_misfits).recent()
        return list(misfits.by_subject) if misfits.node_id == snapshot.node.id else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        misfits = await read_for_advice(snapshot, earlier, _read_misfits)
        misfit = misfits.by_subject.get(subject)
        if not (misfit and misfits.node_id == snapshot.node.id):
            return None
        waiting = (await waiting_work(snapshot)).matching(_asks_for(subject))
        if not waiting:
            # A request that no actor or task waits for is a `stale-request`.
            return None
        first, offer = waiting[0], {name: x for name, x in misfit.offer.items() if x > 0}
        return Advice(
            reason=f"{describe(misfits.free)} is free, and {first.type} "
            f"{printable(first.name, 60)} ({first.id}) waits for {describe(misfit.want)}, but "
            f"{misfit.why}. Add such a node, or ask for what one can give: {describe(offer)}.",
            resources=misfits.free,
            details={"request": plain(misfit.want)},
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        return waiting.matching(_asks_for(subject))


def _asks_for(subject: str) -> Callable[[Request], bool]:
    return lambda request: any(_subject(part.resources) == subject for part in request.parts)


async def _read_misfits(session: Session) -> _Misfits:
    loads = await shared_loads(session)
    spare = {key: x for key, load in loads.items() if (x := accelerators(load.available))}
    found: dict[str, _Misfit] = {}
    for want in loads.wanted if spare else ():
        if is_in_a_group(want) or len(found) >= _MOST_SHAPES:
            continue
        with_room = [key for key, load in loads.items() if fits(want, load.available)]
        is_a_fraction = min(accelerators(want).values(), default=1) < 1
        if not with_room:
            misfit = _fits_on_no_node(want, list(loads.values()))
        elif is_a_fraction and len(with_room) <= _MOST_DUMPS_TO_READ:
            nodes = await session.nodes.recent()
            dumps = [await session.ray.dump(nodes[key]) for key in with_room if key in nodes]
            misfit = _fits_on_no_device(want, dumps)
        else:
            continue
        if misfit:
            found[_subject(want)] = misfit
    if found and (autoscaler := await session.ray.autoscaler()).is_adding_nodes:
        found = {key: x for key, x in found.items() if shape(x.want) in autoscaler.infeasible}
    return _Misfits(min(spare, default=None), added(spare.values()), found)


def _fits_on_no_node(want: Resources, loads: Sequence[Load]) -> _Misfit | None:
    """Explain a shape that no node has room for now. None if the cluster is simply full."""

    def nearest(amounts: list[Resources]) -> Resources:
        offers = (common(want, each) for each in amounts)
        return max(offers, key=lambda x: (sum(accelerators(x).values()), sum(x.values())))

    if not any(fits(want, load.total) for load in loads):
        return _Misfit(want, "no node is that large", nearest([load.total for load in loads]))
    wanted, free = accelerators(want), [load.available for load in loads]
    is_free_in_total = fits(wanted, added(map(accelerators, free)))
    if is_free_in_total and not any(fits(wanted, each) for each in free):
        offer = {**want, **accelerators(nearest(free))}
        return _Misfit(want, "no one node has that many free", offer)
    return None


def _fits_on_no_device(want: Resources, dumps: Sequence[Dump]) -> _Misfit | None:
    """Explain a fraction that these nodes have free in total. Ray takes it from a single device."""
    for name, amount in accelerators(want).items():
        most = max((free for dump in dumps for _, free in dump.devices.get(name, ())), default=1)
        if 0 < most < amount < 1:
            return _Misfit(want, "no single device has that much free", {**want, name: most})
    return None


def _subject(want: Resources) -> str:
    return hashlib.blake2b(repr(sorted(shape(want))).encode(), digest_size=8).hexdigest()
