"""Says what is left of a node's balance, once the findings about single leases have their share."""

from lease_reaper.model.census import Remainder
from lease_reaper.model.dump import Grant, Listing
from lease_reaper.model.findings import Kind
from lease_reaper.model.resources import Resources, added, beyond, common, without_memory
from lease_reaper.reads.look import Look

# The subjects of the two findings that are about amounts, and about no one worker.
UNLISTED_TASKS, BALANCE = "unlisted tasks", "balance"


async def unlisted_tasks(look: Look) -> list[Grant]:
    """The grants for tasks that quiet workers hold, and that have no finding of their own."""
    tasks = {k: x.resources for k, x in look.findings.items() if x.kind is Kind.ORPHANED_TASK}
    taken = {key: held for key, held in tasks.items() if key in look.shown}
    return (await _remainder(look, UNLISTED_TASKS, taken)).of_tasks()


async def unaccounted(look: Look) -> Remainder:
    taken = {key: each.resources for key, each in look.findings.items() if key in look.shown}
    leases = (await look.census()).leases
    taken |= {key: x.resources for key, x in leases.items() if x.listing is not Listing.AT_WORK}
    tasks = await unlisted_tasks(look) if UNLISTED_TASKS in look.findings else []
    return (await _remainder(look, BALANCE, taken)).without([each.resources for each in tasks])


async def _remainder(look: Look, subject: str, taken: dict[str, Resources]) -> Remainder:
    """A gap counts only if it never closes, so it must have something in common with the last."""
    census = await look.census()
    shares = [without_memory(taken[worker.id]) for worker in census.quiet if worker.id in taken]
    remainder = census.remainder.without(shares)

    before = look.findings.get(subject)
    if subject == BALANCE and not before and look.after_blind_spell and look.dump.unlisted_workers:
        # With no earlier census, it is a guess which work has just begun or ended. A wrong one
        # would let an old leak pass for a new suspect later, so the next dump has to tell.
        return census.unclaimed.without(shares)
    if before and subject in look.shown:
        # What has shown on two dumps is not put down to some worker that is starting now.
        firm = census.firm_remainder.without(shares)
        kept = beyond(common(before.resources, firm.resources), remainder.resources)
        leases = remainder.leases if before.resources else firm.leases
        remainder = Remainder(added([remainder.resources, kept]), leases, firm.grants)
    if before and not (common(before.resources, remainder.resources) or remainder.leases):
        return Remainder()
    return remainder
