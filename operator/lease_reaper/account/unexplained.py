"""Works out what is still unexplained on a node, after the known leaks have taken their share.

Two findings are about such amounts, and not about one worker: `unaccounted-resources`, and the
`orphaned-task` that stands for all the unused task leases that a dump does not list.
"""

from collections.abc import Mapping

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unlisted_workers import Unexplained
from lease_reaper.model.dump import Grant, Listing
from lease_reaper.model.resources import Resources, added, beyond, common, without_memory

# The subjects of those two findings.
BALANCE, UNLISTED_TASKS = "balance", "unlisted tasks"
# A placement group's id follows this in the subject of its leaked bundles.
BUNDLES_OF = "bundles of "


async def unlisted_task_grants(snapshot: NodeSnapshot) -> list[Grant]:
    """The grants for tasks that quiet workers hold, and that have no finding of their own."""
    leaks = snapshot.known_leaks.items()
    explained = {key: x.resources for key, x in leaks if x.is_a_task and x.is_reported}
    return (await _left_for(UNLISTED_TASKS, snapshot, explained)).grants_for_tasks()


async def unaccounted(snapshot: NodeSnapshot) -> Unexplained:
    """The resources in use that no lease, bundle, starting worker or other finding explains."""
    explained = {key: x.resources for key, x in snapshot.known_leaks.items() if x.is_reported}
    leases = (await snapshot.unlisted_workers()).leases.items()
    explained |= {key: x.resources for key, x in leases if x.listing is not Listing.AT_WORK}
    tasks = await unlisted_task_grants(snapshot) if UNLISTED_TASKS in snapshot.known_leaks else []
    left = await _left_for(BALANCE, snapshot, explained)
    return left.without([grant.resources for grant in tasks])


async def _left_for(
    subject: str, snapshot: NodeSnapshot, explained: Mapping[str, Resources]
) -> Unexplained:
    """What is left for one of the two findings. `explained` has what each leaked worker holds."""
    workers = await snapshot.unlisted_workers()
    shares = [without_memory(explained[x.id]) for x in workers.quiet if x.id in explained]
    left = workers.least_unexplained.without(shares)

    before = snapshot.known_leaks.get(subject)
    is_first_reading = snapshot.follows_an_outage and snapshot.dump.unlisted_workers
    if subject == BALANCE and not before and is_first_reading:
        # With no earlier answers, we can only guess which work has just begun or ended. A wrong
        # guess would hide an old leak, so suspect everything, and let the next dump decide.
        return workers.unclaimed.without(shares)
    if before and before.is_reported:
        # What two dumps have shown cannot belong to a worker that is only starting now.
        most = workers.most_unexplained.without(shares)
        kept = beyond(common(before.resources, most.resources), left.resources)
        leases = left.leases if before.resources else most.leases
        left = Unexplained(added([left.resources, kept]), leases, most.grants)
    # Only an amount that lasts is a leak, so it must have something in common with the last one.
    if before and not (common(before.resources, left.resources) or left.leases):
        return Unexplained()
    return left
