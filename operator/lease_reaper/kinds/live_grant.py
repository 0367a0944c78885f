"""Rules out that a lease is a live grant: one whose reply has not reached the GCS yet.

A live grant looks exactly like a stale lease, and killing its worker can hang the actor that it is
for. A lease is no live grant in any of three cases:

1. No pending actor could own it.
2. The GCS has received a reply that the raylet sent after the grant, on the same connection. The
   grant's own reply would have arrived first, and the GCS would have put its actor on the worker.
3. The GCS's counters cannot tell, but its connections have lasted for so long that the raylet would
   have dropped one with an undelivered reply.

If the counters show that replies do not arrive, or a connection is lost, the lease is held as
`grant-in-doubt` until one of the three holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier
from lease_reaper.kinds.leases import live_actors
from lease_reaper.kinds.verdicts import Evidence, PendingActors
from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.facts import Actor, LiveActors
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.replies import Link, ReplyWatch
from lease_reaper.model.resources import fits, without_memory
from lease_reaper.runtime import clock

# The GCS counts a reply on one thread, and updates its actor on another.
_SECONDS_TO_HANDLE_A_REPLY = 0.5
# A raylet drops a connection once a reply has gone unacknowledged for one keepalive timeout.
_KEEPALIVE_TIMEOUTS_TO_WAIT = 3


@dataclass(frozen=True)
class GrantCheck:
    """What is known of the pending actors that might own one lease."""

    actors: LiveActors
    pending: PendingActors
    # Until a live grant is ruled out, one of these two keeps the worker from being killed.
    hold: Hold | None = None
    not_before: float = 0

    def added_to(self, evidence: Evidence) -> Evidence:
        return replace(evidence, pending_actors=self.pending, not_before=self.not_before)


async def examine(snapshot: NodeSnapshot, lease: Lease, earlier: Earlier | None) -> GrantCheck:
    """Test the three cases. The caller must still check that no actor is bound to the worker."""
    before = earlier.evidence if earlier else None
    actors = await live_actors(snapshot, earlier)
    pending = _possible_owners(snapshot, lease, actors.waiting.get(snapshot.node.id, []), before)
    if not pending.ids or lease.subject in actors.bound:
        return GrantCheck(actors, pending)

    timeouts = _KEEPALIVE_TIMEOUTS_TO_WAIT * snapshot.ray.gcs.keepalive_timeout
    wait = max(snapshot.graces.undelivered_reply, timeouts)
    if pending.ruled_out is None or snapshot.is_last_check:
        pending = _with_reading(pending, await snapshot.link(), wait, clock.now())
        if pending.ruled_out is not None:
            # The actors are read after the counters, so they show every reply that was counted.
            actors = await snapshot.session.actors.fresh()
    if pending.ruled_out is not None:
        return GrantCheck(
            actors, pending, not_before=pending.ruled_out + _SECONDS_TO_HANDLE_A_REPLY
        )

    watch = pending.watch
    # Once the link has failed, only a proof ends the hold.
    was_held = before is not None and before.hold is Hold.GRANT_IN_DOUBT
    if was_held or watch is None or watch.is_stalled(clock.now()):
        return GrantCheck(actors, pending, hold=Hold.GRANT_IN_DOUBT)
    return GrantCheck(actors, pending, not_before=watch.started + wait)


def _possible_owners(
    snapshot: NodeSnapshot, lease: Lease, waiting: Sequence[Actor], before: Evidence | None
) -> PendingActors:
    """Case 1: actors of the lease's class and shape that have waited since it was first seen."""
    # The class and shape of a lease are known only if the dump lists it.
    is_listed = lease.listing is Listing.LISTED
    ids = frozenset(x.id for x in waiting if not is_listed or could_be_for(lease, x))
    # Tentative evidence may be from before the worker had its lease, so it narrows nothing down.
    known = before.pending_actors if before and not before.tentative else None
    if known and is_listed:
        ids &= known.ids
    # Another GCS has other counters, and earlier readings say nothing about a new pending actor.
    if known and known.session_started == snapshot.session.started and ids <= known.ids:
        return replace(known, ids=ids, waiting=waiting)
    return PendingActors(ids, waiting, snapshot.session.started)


def _with_reading(pending: PendingActors, link: Link, wait: float, now: float) -> PendingActors:
    """Cases 2 and 3, after one more reading of the GCS's counters."""
    watch = pending.watch.updated(link, now) if pending.watch else ReplyWatch.start(link, now)
    if watch and (watch.earlier_replies_have_arrived or watch.has_lasted(wait, now)):
        return replace(pending, watch=watch, ruled_out=pending.ruled_out or now)
    return replace(pending, watch=watch, ruled_out=None)


def could_be_for(lease: Lease, actor: Actor) -> bool:
    """Whether the lease has the actor's class and shape. What is not known counts as a match."""
    # A dump has only what follows the last dot of a class's name.
    names = {name.rpartition(".")[2] for name in (lease.class_name, actor.class_name) if name}
    held, wanted = without_memory(lease.resources), without_memory(actor.resources)
    classes_agree = len(names) < 2
    return classes_agree and (not wanted or (fits(held, wanted) and fits(wanted, held)))
