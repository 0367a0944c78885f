"""`unschedulable-request`: accelerators are free, and work waits for a shape that nobody can give.

No node is large enough, or what is free is scattered over nodes or over devices. The cluster is
then not merely full. This is advice, and is not given while the autoscaler is adding a node.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from lease_reaper.checks.check import Check
from lease_reaper.checks.loads import loads_from_gcs, read_for, shared_loads
from lease_reaper.checks.waiting import waiting_work
from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Load
from lease_reaper.model.findings import Evidence, Kind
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
from lease_reaper.model.verdicts import Healthy, Leak, Verdict
from lease_reaper.model.waiting import Waiting, WaitingWork, is_in_a_group
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session

_MOST_SHAPES = 20
# If more nodes have a fraction free in all, one of them is likely to have it on a single device.
_MOST_DUMPS = 16


class _Misfit(NamedTuple):
    want: Resources
    why: str
    # The nearest thing that some node can give.
    offer: Resources


class _Misfits(NamedTuple):
    # They are the cluster's, and are reported on the first node that has an accelerator free.
    node_id: str | None
    free: Resources
    by_subject: dict[str, _Misfit]


class UnschedulableRequest(Check):
    """Its subjects are shapes. It needs every node's load, so no sidecar runs it."""

    kind = Kind.UNSCHEDULABLE_REQUEST

    async def subjects(self, look: Look) -> list[str]:
        if not accelerators(look.node.resources):
            return []
        misfits = await look.session.shared(_read).recent()
        return list(misfits.by_subject) if misfits.node_id == look.node.id else []

    async def judge(self, look: Look, subject: str) -> Verdict:
        misfits = await read_for(look, subject, _read)
        misfit = misfits.by_subject.get(subject)
        if not (misfit and misfits.node_id == look.node.id):
            return Healthy()
        # A request with nobody behind it is a `stale-request`.
        waiting = (await waiting_work(look)).wanting([misfit.want])
        return Leak(_evidence(subject, misfit, misfits.free, waiting[0])) if waiting else Healthy()

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        return waiting.wanting(x for x in waiting.parts if _subject(x) == evidence.subject)


async def _read(session: Session) -> _Misfits:
    loads = await shared_loads(session, loads_from_gcs)
    spare = {key: x for key, load in loads.items() if (x := accelerators(load.available))}
    found: dict[str, _Misfit] = {}
    for want in loads.wanted if spare else ():
        if is_in_a_group(want) or len(found) >= _MOST_SHAPES:
            continue
        roomy = [key for key, load in loads.items() if fits(want, load.available)]
        if not roomy:
            misfit = on_no_node(want, list(loads.values()))
        elif len(roomy) <= _MOST_DUMPS and min(accelerators(want).values(), default=1) < 1:
            nodes = await session.nodes.recent()
            misfit = on_no_device(
                want, [await session.ray.dump(nodes[x]) for x in roomy if x in nodes]
            )
        else:
            continue
        if misfit:
            found[_subject(want)] = misfit
    if found and (autoscaler := await session.ray.autoscaler()).is_adding_nodes:
        found = {key: x for key, x in found.items() if shape(x.want) in autoscaler.infeasible}
    return _Misfits(min(spare, default=None), added(spare.values()), found)


def on_no_node(want: Resources, loads: Sequence[Load]) -> _Misfit | None:
    """For a shape that no node has room for just now."""

    def nearest(amounts: list[Resources]) -> Resources:
        offers = (common(want, each) for each in amounts)
        return max(offers, key=lambda x: (sum(accelerators(x).values()), sum(x.values())))

    if not any(fits(want, load.total) for load in loads):
        return _Misfit(want, "no node is that large", nearest([load.total for load in loads]))
    wanted, free = accelerators(want), [load.available for load in loads]
    is_free_in_all = fits(wanted, added(map(accelerators, free)))
    if is_free_in_all and not any(fits(wanted, each) for each in free):
        offer = {**want, **accelerators(nearest(free))}
        return _Misfit(want, "no one node has that many free", offer)
    return None


def on_no_device(want: Resources, dumps: Sequence[Dump]) -> _Misfit | None:
    """For a fraction that these nodes have free in all. Ray takes it from a single device."""
    for name, amount in accelerators(want).items():
        most = max((free for dump in dumps for _, free in dump.devices.get(name, ())), default=1)
        if 0 < most < amount < 1:
            return _Misfit(want, "no single device has that much free", {**want, name: most})
    return None


def _subject(want: Resources) -> str:
    named = repr(sorted(shape(want))).encode()
    return f"request {hashlib.blake2b(named, digest_size=8).hexdigest()}"


def _evidence(subject: str, misfit: _Misfit, free: Resources, first: Waiting) -> Evidence:
    offer = {name: amount for name, amount in misfit.offer.items() if amount > 0}
    return Evidence(
        kind=Kind.UNSCHEDULABLE_REQUEST,
        subject=subject,
        reason=f"{describe(free)} is free, and {first.type} {printable(first.name, 60)} "
        f"({first.id}) waits for {describe(misfit.want)}, but {misfit.why}. Add such a node, "
        f"or ask for what one can give: {describe(offer)}.",
        grace=0,
        resources=free,
        details={"request": plain(misfit.want)},
    )
