"""`leaked-bundle`: the raylet still reserves a bundle of a placement group that has been removed.

The GCS asks each raylet to release a removed placement group's bundles, and gives up if that call
keeps failing. The remedy makes the same call for it.
"""

from lease_reaper.account.balance import reservations_in
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unexplained import BUNDLES_OF
from lease_reaper.kinds.kind import Earlier, LeakKind
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Verdict
from lease_reaper.model.facts import PlacementGroup
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import describe
from lease_reaper.model.text import printable
from lease_reaper.reads.session import Session
from lease_reaper.remedies.release_bundles import RELEASE_BUNDLE_CALLS, ReleaseBundles


class LeakedBundle(LeakKind):
    """Finds reserved bundles that the GCS does not account for.

    It reads one placement group's row at a time, because the table keeps every group ever made.
    """

    name = "leaked-bundle"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [
            BUNDLES_OF + group_id
            for group_id, reservation in snapshot.balance.reservations.items()
            if snapshot.is_full or not reservation.has_work_inside
        ]

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        group_id = subject.removeprefix(BUNDLES_OF)
        reservation = snapshot.balance.reservations.get(group_id)
        if reservation is None:
            return Gone()
        # Until there is a finding, the nodes of one placement group share one read per scan.
        row = snapshot.session.shared(_read_row, group_id)
        group = await (row.fresh() if earlier else row.recent())
        if group and group.may_be_reserved_on(snapshot.node.id):
            return Healthy()

        raylet = snapshot.ray.raylet(snapshot.node)
        is_supported = await raylet.first_offered(*RELEASE_BUNDLE_CALLS) is not None
        # Work may have been placed inside since the dump, and a release would kill that work.
        load = await snapshot.load()
        live = reservations_in(load.total, load.available).get(group_id, reservation)

        hold = None
        if group is None:
            gcs_says, hold = "has no row for that group", Hold.NO_GCS_ROW
        elif group.state != "REMOVED":
            gcs_says, hold = "has placed that group on other nodes", Hold.GROUP_NOT_REMOVED
        else:
            gcs_says = "says that it is REMOVED"
            if reservation.has_work_inside or live.has_work_inside:
                hold = Hold.WORK_INSIDE
            elif not is_supported:
                hold = Hold.UNSUPPORTED_CALL

        indexes = reservation.bundle_indexes
        bundles = tuple(each for each in group.bundles if each.index in indexes) if group else ()
        name = f"{printable(group.name)} ({group_id})" if group and group.name else group_id
        evidence = Evidence(
            reason=f"The raylet reserves {describe(reservation.resources)} for placement group "
            f"{name}, but the GCS {gcs_says}.",
            grace=snapshot.graces.leaked_bundle,
            remedy=ReleaseBundles(group_id, bundles),
            hold=hold,
            resources=reservation.resources,
            details={
                "placement_group_id": group_id,
                "bundle_indexes": sorted(indexes),
                "gcs": {"state": group.state} if group else None,
            },
            # Every removal of a placement group looks like this until the next dump.
            tentative=True,
        )
        return Leak(evidence)


async def _read_row(session: Session, group_id: str) -> PlacementGroup | None:
    return await session.ray.placement_group(group_id)
