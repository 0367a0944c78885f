"""`unaccounted-resources`: a node's balance does not close, and no other kind explains the gap.

This is how a leak shows that nobody has met yet, and a stale lease on a node so large that its dump
leaves the lease out. It is never reaped: the balance says that something is lost, not who has it.
"""

from collections.abc import Sequence

from lease_reaper.checks.check import Check
from lease_reaper.checks.remainder import BALANCE, unaccounted
from lease_reaper.model import losses
from lease_reaper.model.census import Remainder
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node, WorkerStats
from lease_reaper.model.findings import Evidence, Hold, Kind
from lease_reaper.model.resources import describe
from lease_reaper.model.text import counted
from lease_reaper.model.verdicts import Healthy, Leak, Unknown, Verdict
from lease_reaper.reads.look import Look

_MOST_NAMED = 20


class UnaccountedResources(Check):
    """Its one subject is the node. One whose dump balances costs no call."""

    kind = Kind.UNACCOUNTED_RESOURCES

    async def subjects(self, look: Look) -> list[str]:
        return [] if look.balance.closes else [BALANCE]

    async def judge(self, look: Look, subject: str) -> Verdict:
        remainder = await unaccounted(look)
        if not remainder:
            return Healthy()
        unlisted = look.dump.unlisted_workers
        # At first sight the silence may be that of a worker that has just exited.
        if unlisted and subject in look.findings and (await look.node_stats()).silent:
            message = "Its balance does not close, and its raylet cannot reach one of its workers."
            return Unknown(ReadError(Cause.PARTIAL, f"{message} Check for a worker that has died."))
        return prove(remainder, (await look.census()).quiet, look.graces.unaccounted, look.node)


def prove(remainder: Remainder, quiet: Sequence[WorkerStats], grace: float, node: Node) -> Verdict:
    # A stale lease goes to a worker that has never run anything.
    pids = [x.pid for x in sorted(quiet, key=lambda each: (not each.pristine, each.pid))]
    held = (
        describe(remainder.resources) if remainder.resources else counted(remainder.leases, "lease")
    )
    reason = f"The raylet counts {held} as in use, beyond its actors, tasks and bundles."
    if pids:
        more = " and others" if len(pids) > _MOST_NAMED else ""
        reason += (
            " Its dump leaves some leases out, and any of these workers may hold it, or be idle: "
            f"pid {', '.join(map(str, pids[:_MOST_NAMED]))}{more}. A raylet that "
            "starts with a larger RAY_worker_max_resource_analysis_iteration lists every lease."
        )
    else:
        reason += " No worker can be holding it, so only a new raylet frees it."
    evidence = Evidence(
        kind=Kind.UNACCOUNTED_RESOURCES,
        subject=BALANCE,
        reason=f"{reason} {losses.of_replacing(node)}",
        grace=grace,
        hold=Hold.HOLDER_UNKNOWN,
        # The workers answer later than the dump, and some work may have ended in between.
        tentative=True,
        unlisted=True,
        resources=remainder.resources,
        details={"unlisted_leases": remainder.leases, "possible_holders": pids[:_MOST_NAMED]},
    )
    return Leak(evidence)
