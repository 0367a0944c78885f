"""`leaked-bundle`: the raylet still reserves a bundle of a placement group that has been removed.

The GCS asks each raylet to release a removed group's bundles, and gives up if that call keeps
failing. The remedy is to make the same call for it.
"""

from lease_reaper.checks.check import Check
from lease_reaper.model.balance import Reservation, reservations_in
from lease_reaper.model.facts import PlacementGroup
from lease_reaper.model.findings import Evidence, Hold, Kind
from lease_reaper.model.remedies import ReleaseBundles
from lease_reaper.model.resources import describe
from lease_reaper.model.text import printable
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.reads.look import Look
from lease_reaper.reads.ports import RELEASE_BUNDLE_CALLS
from lease_reaper.reads.session import Session

# The group's id alone is the subject of `idle-placement-group`.
_SUBJECT = "bundles of "


class LeakedBundle(Check):
    """It reads one group's row at a time, since the table keeps every group there has been."""

    kind = Kind.LEAKED_BUNDLE

    async def subjects(self, look: Look) -> list[str]:
        return [
            _SUBJECT + group_id
            for group_id, reservation in look.balance.reservations.items()
            if look.has_its_turn or not reservation.has_work_inside
        ]

    async def judge(self, look: Look, subject: str) -> Verdict:
        group_id = subject.removeprefix(_SUBJECT)
        reservation = look.balance.reservations.get(group_id)
        if reservation is None:
            return Gone()
        if subject in look.killed:
            return Leak(look.findings[subject])
        # The nodes of one group share a read in each scan.
        row = look.session.shared(_read_row, group_id)
        group = await (row.fresh() if subject in look.findings else row.recent())
        if group and may_be_reserved_on(group, look.node.id):
            return Healthy()

        # Work may have been placed inside since the dump, and a release would kill it.
        raylet = look.ray.raylet(look.node)
        supported = await raylet.first_offered(*RELEASE_BUNDLE_CALLS) is not None
        load = await look.load()
        live = reservations_in(load.total, load.available).get(group_id, reservation)
        in_use = reservation.has_work_inside or live.has_work_inside
        grace = look.graces.leaked_bundle
        return prove(group_id, group, reservation, grace, in_use=in_use, supported=supported)


async def _read_row(session: Session, group_id: str) -> PlacementGroup | None:
    return await session.ray.placement_group(group_id)


def may_be_reserved_on(group: PlacementGroup, node_id: str) -> bool:
    """While a group is being placed, its row does not yet say where."""
    return node_id in group.reserved if group.state == "CREATED" else group.state != "REMOVED"


def prove(
    group_id: str,
    group: PlacementGroup | None,
    reservation: Reservation,
    grace: float,
    *,
    in_use: bool,
    supported: bool,
) -> Verdict:
    """For a reservation that the GCS's row, or the lack of one, does not account for."""
    hold = None
    if group is None:
        says, hold = "has no row for that group", Hold.NO_GCS_ROW
    elif group.state != "REMOVED":
        says, hold = "has placed that group on other nodes", Hold.GROUP_NOT_REMOVED
    else:
        says = "says that it is REMOVED"
        if in_use:
            hold = Hold.WORK_INSIDE
        elif not supported:
            hold = Hold.UNSUPPORTED_CALL

    indexes = reservation.bundle_indexes
    bundles = tuple(each for each in group.bundles if each.index in indexes) if group else ()
    name = f"{printable(group.name)} ({group_id})" if group and group.name else group_id
    evidence = Evidence(
        kind=Kind.LEAKED_BUNDLE,
        subject=_SUBJECT + group_id,
        reason=f"The raylet reserves {describe(reservation.resources)} for placement group "
        f"{name}, but the GCS {says}.",
        grace=grace,
        remedy=ReleaseBundles(group_id, bundles),
        hold=hold,
        # Every removal looks like this until the next dump.
        tentative=True,
        resources=reservation.resources,
        details={
            "placement_group_id": group_id,
            "bundle_indexes": sorted(indexes),
            "gcs": {"state": group.state} if group else None,
        },
    )
    return Leak(evidence)
