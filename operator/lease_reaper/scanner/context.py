"""Adds to a finding what people ask first: whom it blocks, and which failover left it.

This runs with the advice, apart from the looks for leaks, so it cannot hold up a reap.
"""

from collections.abc import Mapping
from dataclasses import replace

from lease_reaper.checks.check import Check
from lease_reaper.checks.waiting import waiting_work
from lease_reaper.model.findings import Kind
from lease_reaper.model.tracked_finding import State, TrackedFinding
from lease_reaper.reads.look import Look
from lease_reaper.runtime import clock

_LEFT_BY_A_FAILOVER = (
    *(Kind.STALE_LEASE, Kind.ZOMBIE_ACTOR, Kind.UNRESPONSIVE_WORKER),
    *(Kind.ORPHANED_TASK, Kind.STALE_REQUEST),
)


def failover_behind(kind: Kind, look: Look, *, was_clear_before: bool) -> float | None:
    """When the present head started, unless an earlier failover may be to blame as well."""
    head = look.session.head
    if not (head and kind in _LEFT_BY_A_FAILOVER and look.session.outlived_a_gcs(look.node)):
        return None
    return head.started if look.dump.gcs_restarts <= 1 or was_clear_before else None


async def find_blocked_work(
    finding: TrackedFinding, checks: Mapping[Kind, Check], look: Look
) -> None:
    """Once a kill is on its way the answer is kept, to say whom the reap has helped."""

    def is_wanted() -> bool:
        is_news = bool(finding.shown) or finding.evidence.kind.is_advice
        return is_news and finding.is_open and finding.state is not State.KILLED

    check = checks[finding.evidence.kind]
    if not (check.can_block and is_wanted()):
        return
    waiting = await waiting_work(look, at_most=clock.now() - finding.first_seen + 1)
    if is_wanted():
        blocked = check.blocks(look, finding.evidence, waiting)
        # Where Ray has lost the time of a request, it has waited at least since it was first seen.
        seen = {each.id: each.since for each in finding.blocks}
        finding.block([replace(x, since=x.since or seen.get(x.id) or clock.now()) for x in blocked])
