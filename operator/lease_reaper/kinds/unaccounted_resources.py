"""`unaccounted-resources`: resources are in use on a node, and nothing explains who has them.

A leak of a new, unknown kind shows up as this one. So does a stale lease that a large node's dump
leaves out, if it cannot be identified. It is never reaped, because its holder is not known.
"""

from collections.abc import Sequence

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unexplained import BALANCE, unaccounted
from lease_reaper.account.unlisted_workers import Unexplained
from lease_reaper.kinds import losses
from lease_reaper.kinds.kind import Earlier, LeakKind
from lease_reaper.kinds.verdicts import Evidence, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import describe
from lease_reaper.model.text import counted

_MOST_PIDS_NAMED = 20


class UnaccountedResources(LeakKind):
    """Reports what is left over in a node's account. If the dump adds up, it makes no call."""

    name = "unaccounted-resources"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [] if snapshot.balance.adds_up else [BALANCE]

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        left = await unaccounted(snapshot)
        if not left:
            return Healthy()
        # At the first check, a silent worker may only be one that has just exited.
        if earlier and snapshot.dump.unlisted_workers and (await snapshot.node_stats()).silent:
            message = "Its balance does not close, and its raylet cannot reach one of its workers."
            return Unknown(ReadError(Cause.PARTIAL, f"{message} Check for a worker that has died."))

        # Unused workers come first, because a stale lease goes to one that has never run anything.
        quiet = (await snapshot.unlisted_workers()).quiet
        pids = [x.pid for x in sorted(quiet, key=lambda each: (not each.is_unused, each.pid))]
        evidence = Evidence(
            reason=f"{_reason(left, pids)} {losses.of_replacing(snapshot.node)}",
            grace=snapshot.graces.unaccounted,
            hold=Hold.HOLDER_UNKNOWN,
            resources=left.resources,
            details={"unlisted_leases": left.leases, "possible_holders": pids[:_MOST_PIDS_NAMED]},
            # The workers answer after the dump was written, and work may have ended in between.
            tentative=True,
            unlisted=True,
        )
        return Leak(evidence)


def _reason(left: Unexplained, pids: Sequence[int]) -> str:
    held = describe(left.resources) if left.resources else counted(left.leases, "lease")
    reason = f"The raylet counts {held} as in use, beyond its actors, tasks and bundles."
    if not pids:
        return f"{reason} No worker can be holding it, so only a new raylet frees it."
    named = ", ".join(map(str, pids[:_MOST_PIDS_NAMED]))
    more = " and others" if len(pids) > _MOST_PIDS_NAMED else ""
    return (
        f"{reason} Its dump leaves some leases out, and any of these workers may hold it, or be "
        f"idle: pid {named}{more}. A raylet that starts with a larger "
        "RAY_worker_max_resource_analysis_iteration lists every lease."
    )
