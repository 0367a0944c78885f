"""`idle-placement-group`: a placement group reserves accelerators, and has long had no work.

Its job may still want it, so this is advice.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lease_reaper.account.balance import reservations_in
from lease_reaper.account.last_use import last_work, seconds_empty, seconds_unused
from lease_reaper.account.rays_own import read_rays_own, read_whole_actors
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds import losses
from lease_reaper.kinds.idle_gpu import LatestAccount
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import has_accelerators_to_give, read_for_advice, shared_loads
from lease_reaper.kinds.measured_use import MeasuredUse
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.facts import Actor, Load, Loads, PlacementGroup
from lease_reaper.model.jobs import whose
from lease_reaper.model.last_use import TaskRecord
from lease_reaper.model.resources import ACCELERATORS, Name, accelerators, added, describe
from lease_reaper.model.text import duration, printable, short
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.session import Session


class _EmptyGroups(NamedTuple):
    # A placement group can span nodes. It is reported once, on the first that has a device of it.
    by_node: Mapping[str, Mapping[str, PlacementGroup]]
    # By the group's id: for how long no read has shown work inside it.
    seconds: Mapping[str, float]


class IdlePlacementGroup(AdviceKind):
    """Finds placement groups in which nothing has run of late. Its subjects are the groups' ids."""

    name = "idle-placement-group"

    def __init__(self, latest_account: LatestAccount | None = None) -> None:
        self._use = MeasuredUse(latest_account)

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not has_accelerators_to_give(snapshot):
            return []
        groups = await snapshot.session.shared(_read_empty_groups).recent()
        return list(groups.by_node.get(snapshot.node.id, ()))

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        empty = await read_for_advice(snapshot, earlier, _read_empty_groups)
        group = empty.by_node.get(snapshot.node.id, {}).get(subject)
        enough = snapshot.graces.idle_placement_group
        if not (group and has_accelerators_to_give(snapshot) and empty.seconds[subject] >= enough):
            return None
        if self._use.is_busy(snapshot, group.id):
            return None
        unused = min(empty.seconds[subject], await _seconds_unused(snapshot, earlier, group))
        if unused < enough:
            return None
        if (await snapshot.session.shared(read_rays_own).recent()).manager_of_group(group.id):
            return None
        jobs = await losses.read_jobs(snapshot)
        reserved = added(map(accelerators, group.reserved.values()))
        return Advice(
            reason=f"Placement group {printable(group.name, 60) or short(group.id)} of "
            f"{whose(group.job_id, jobs)} reserves {describe(reserved)}. It is empty, and Ray has "
            f"recorded no work in it for at least {duration(unused)}. Its job may want it again, "
            "so ask its owner. Removing it would fail any work that is sent to it later. "
            f"{losses.how_to_release('--group', group.id)}",
            resources=reserved,
            details={
                "placement_group_id": group.id,
                "name": group.name,
                **losses.owner_details(group.job_id, jobs),
            },
            grace=self._use.seconds_to_wait(snapshot, group.id, enough),
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        here = snapshot.balance.reservations.get(subject)
        return waiting.blocked_by(here.resources, snapshot.room, {}) if here else ()


async def _read_empty_groups(session: Session) -> _EmptyGroups:
    loads, empty = await shared_loads(session), []
    by_node: dict[str, dict[str, PlacementGroup]] = {}
    # The table is large, so it is read only while some placement group has an accelerator free.
    free = (x for load in loads.values() for x, n in load.available.items() if n > 0)
    if any(name.group_id and name.plain in ACCELERATORS for name in map(Name.parse, free)):
        for group in await session.ray.placement_groups():
            nodes = [node for node, held in group.reserved.items() if accelerators(held)]
            if nodes and _is_empty(group, loads):
                by_node.setdefault(min(nodes), {})[group.id] = group
                empty.append(group)
    return _EmptyGroups(by_node, seconds_empty(session, empty))


async def _seconds_unused(
    snapshot: NodeSnapshot, earlier: Earlier | None, group: PlacementGroup
) -> float:
    """Look for the work that the raylets' amounts do not show."""
    actors = await read_for_advice(snapshot, earlier, read_whole_actors)
    # On an old Ray, an actor that asks for nothing takes nothing of the bundle that it is in.
    if any(actor.group_id == group.id for actor in actors):
        return 0
    # Short tasks can come and go between two reads. Only Ray's record of tasks has those.
    record = await read_for_advice(snapshot, earlier, _read_record)

    async def read_actor(actor_id: str) -> Actor | None:
        return await snapshot.session.shared(_read_actor, actor_id).recent()

    return seconds_unused(await last_work(group, record, {x.id for x in actors}, read_actor))


async def _read_actor(session: Session, actor_id: str) -> Actor | None:
    return await session.ray.actor(actor_id)


async def _read_record(session: Session) -> TaskRecord:
    return await session.ray.task_record()


def _is_empty(group: PlacementGroup, loads: Loads) -> bool:
    """Whether no work runs inside the placement group, on any of the nodes that it still has."""
    for node_id in group.reserved:
        load = loads.get(node_id, Load())
        reservation = reservations_in(load.total, load.available).get(group.id)
        if not reservation or reservation.has_work_inside:
            return False
    return True
