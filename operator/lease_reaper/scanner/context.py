"""Adds the two things to a finding that people ask first: what it blocks, and what caused it."""

from dataclasses import replace

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import waiting_work
from lease_reaper.kinds.kind import Kind
from lease_reaper.model.waiting import Waiting
from lease_reaper.runtime import clock
from lease_reaper.scanner.tracker import State, TrackedFinding


def failover_behind(
    kind: Kind, snapshot: NodeSnapshot, *, queue_was_empty_before: bool
) -> float | None:
    """When the present head started. None if an earlier failover could also be the cause."""
    session = snapshot.session
    if not (session.head and kind.follows_a_failover and session.outlived_a_gcs(snapshot.node)):
        return None
    is_the_only_one = snapshot.dump.gcs_restarts <= 1 or queue_was_empty_before
    return session.head.started if is_the_only_one else None


async def find_blocked_work(finding: TrackedFinding, snapshot: NodeSnapshot) -> None:
    """Update the finding's `blocks`. After a kill they are kept, to say what the reap helped."""

    def is_wanted() -> bool:
        will_be_reported = bool(finding.reported) or finding.kind.is_advice
        return will_be_reported and finding.is_open and finding.state is not State.KILLED

    if not (finding.kind.can_block and is_wanted()):
        return
    waiting = await waiting_work(snapshot, max_age=clock.now() - finding.first_seen + 1)
    if is_wanted():
        blocked = finding.kind.blocks(snapshot, finding.own_subject, finding.evidence, waiting)
        # If Ray has lost the time of a request, it has waited at least since we first saw it.
        seen = {each.id: each for each in finding.blocks}
        finding.block([x if x.since else _dated(x, seen.get(x.id)) for x in blocked])


def _dated(waiting: Waiting, before: Waiting | None) -> Waiting:
    if before and before.since:
        return replace(waiting, since=before.since, since_is_first_seen=before.since_is_first_seen)
    return replace(waiting, since=clock.now(), since_is_first_seen=True)
