"""`idle-placement-group`: a placement group reserves accelerators, is not new, and is empty.

Its job may still want it, so this is advice.
"""

from typing import NamedTuple

from lease_reaper.account.balance import reservations_in
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import has_accelerators_to_give, read_for_advice, shared_loads
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.facts import Load, Loads, PlacementGroup
from lease_reaper.model.resources import ACCELERATORS, Name, accelerators, added, describe
from lease_reaper.model.text import counted, printable
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock


class _Groups(NamedTuple):
    loads: Loads
    # A placement group can span nodes. It is reported once, on the first that has a device of it.
    by_node: dict[str, dict[str, PlacementGroup]]


class IdlePlacementGroup(AdviceKind):
    """Finds placement groups with no work inside. Its subjects are the groups' ids."""

    name = "idle-placement-group"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not has_accelerators_to_give(snapshot):
            return []
        groups = await snapshot.session.shared(_read_groups).recent()
        return list(groups.by_node.get(snapshot.node.id, ()))

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        groups = await read_for_advice(snapshot, earlier, _read_groups)
        group = groups.by_node.get(snapshot.node.id, {}).get(subject)
        if group is None or not has_accelerators_to_give(snapshot):
            return None
        age = clock.wall_time() - group.created if group.created else 0
        if age < snapshot.graces.idle_placement_group or not _is_empty(group, groups.loads):
            return None
        reserved = added(map(accelerators, group.reserved.values()))
        name = f"{printable(group.name, 60)} ({group.id})" if group.name else group.id
        return Advice(
            reason=f"Placement group {name} of job {group.job_id} reserves {describe(reserved)}, "
            f"is {counted(round(age / 60), 'minute')} old and has no work inside just now. Its job "
            "may be between two tasks, so ask its owner. Removing the group would fail any work "
            "that is sent to it later.",
            resources=reserved,
            details={"placement_group_id": group.id, "name": group.name},
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        here = snapshot.balance.reservations.get(subject)
        return waiting.blocked_by(here.resources, snapshot.room, {}) if here else ()


async def _read_groups(session: Session) -> _Groups:
    groups = _Groups(await shared_loads(session), {})
    # The table is large, so it is read only while some placement group has an accelerator free.
    free = (x for load in groups.loads.values() for x, n in load.available.items() if n > 0)
    if any(name.group_id and name.plain in ACCELERATORS for name in map(Name.parse, free)):
        for group in await session.ray.placement_groups():
            if nodes := [node for node, held in group.reserved.items() if accelerators(held)]:
                groups.by_node.setdefault(min(nodes), {})[group.id] = group
    return groups


def _is_empty(group: PlacementGroup, loads: Loads) -> bool:
    """Whether no work runs inside the placement group, on any of the nodes that it still has."""
    for node_id in group.reserved:
        load = loads.get(node_id, Load())
        reservation = reservations_in(load.total, load.available).get(group.id)
        if not reservation or reservation.has_work_inside:
            return False
    return True
