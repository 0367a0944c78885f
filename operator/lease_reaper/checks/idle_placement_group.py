"""`idle-placement-group`: a group reserves accelerators, has had time to be used, and is empty.

Its owner may still want it. This is advice, and never leads to a kill.
"""

from typing import NamedTuple

from lease_reaper.checks.check import Check
from lease_reaper.checks.loads import ReadLoads, has_accelerators_to_give, read_for, shared_loads
from lease_reaper.model.balance import reservations_in
from lease_reaper.model.facts import Load, Loads, PlacementGroup
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import ACCELERATORS, Name, accelerators, added, describe
from lease_reaper.model.text import counted, printable
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock


class _Groups(NamedTuple):
    loads: Loads
    # A group may span nodes. It is reported once, on the first that holds one of its devices.
    by_node: dict[str, dict[str, PlacementGroup]]


class IdlePlacementGroup(Check):
    """Its subjects are the ids of groups."""

    kind = Kind.IDLE_PLACEMENT_GROUP

    def __init__(self, loads: ReadLoads) -> None:
        self._loads = loads

    async def subjects(self, look: Look) -> list[str]:
        if self.kind in look.delegated or not has_accelerators_to_give(look):
            return []
        groups = await look.session.shared(self._read).recent()
        return list(groups.by_node.get(look.node.id, ()))

    async def judge(self, look: Look, subject: str) -> Verdict:
        groups = await read_for(look, subject, self._read)
        group = groups.by_node.get(look.node.id, {}).get(subject)
        if group is None or not has_accelerators_to_give(look):
            return Gone()
        age = clock.wall_time() - group.created if group.created else 0
        return prove(group, groups.loads, age, look.graces.idle_placement_group)

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        here = look.balance.reservations.get(evidence.subject)
        return waiting.blocked_by(here.resources, look.dump.free, {}) if here else ()

    async def _read(self, session: Session) -> _Groups:
        groups = _Groups(await shared_loads(session, self._loads), {})
        # The table keeps removed groups too, so it is read only while a group has one free.
        free = (x for load in groups.loads.values() for x, n in load.available.items() if n > 0)
        if any(name.group_id and name.plain in ACCELERATORS for name in map(Name.parse, free)):
            for group in await session.ray.placement_groups():
                if homes := [node for node, held in group.reserved.items() if accelerators(held)]:
                    groups.by_node.setdefault(min(homes), {})[group.id] = group
        return groups


def prove(group: PlacementGroup, loads: Loads, age: float, least_age: float) -> Verdict:
    """Whether the group has no work inside, on any of its nodes. It may have lost some of those."""
    if age < least_age:
        return Healthy()
    for node_id in group.reserved:
        load = loads.get(node_id, Load())
        reservation = reservations_in(load.total, load.available).get(group.id)
        if not reservation or reservation.has_work_inside:
            return Healthy()
    reserved = added(map(accelerators, group.reserved.values()))
    name = f"{printable(group.name, 60)} ({group.id})" if group.name else group.id
    evidence = Evidence(
        kind=Kind.IDLE_PLACEMENT_GROUP,
        subject=group.id,
        reason=f"Placement group {name} of job {group.job_id} reserves {describe(reserved)}, is "
        f"{counted(round(age / 60), 'minute')} old and has no work inside just now. Its job may "
        "be between two tasks, so ask its owner. Removing the group would fail any work that is "
        "sent to it later.",
        grace=0,
        resources=reserved,
        details={"placement_group_id": group.id, "name": group.name},
    )
    return Leak(evidence)
