"""Could a constructor's lease be a live grant, whose reply has not reached the GCS yet?

Such a grant looks just like a stale lease, and behind a cut link it can do so for any length of
time. So it is ruled out by evidence, and never by a clock alone:

1. Its grantee would be an actor of the same class and shape that the GCS has had waiting on this
   node ever since the lease was first seen. If there is none, there is no live grant.
2. If there is one, the GCS must have heard from the raylet since the grant. It would then have had
   the reply too, and bound its actor to the worker.
3. That actor's request should also still be in the raylet's queue. This alone would not do:
   requests have no names, and a stale one or a task's could stand in for it.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from lease_reaper.model.dump import Lease, Listing
from lease_reaper.model.facts import Actor, Gcs, LiveActors, Shape
from lease_reaper.model.findings import Evidence, Grantees, Hold
from lease_reaper.model.resources import fits, shape, without_memory
from lease_reaper.reads.look import Look
from lease_reaper.reads.ports import MARKER_CALLS
from lease_reaper.runtime import clock

# If the connection was reset, the GCS asks again for a lost reply, a second or so after it is back.
_TO_ASK_AGAIN = 3
_MOST_ROWS = 8


class Hearing(Enum):
    """Whether the GCS has heard from the raylet since the grant, and how that shows."""

    # It does not matter, since the lease has no possible grantee.
    NOT_NEEDED = auto()
    # Its polls went on after the grant. `model/traffic.py` counts them.
    POLLS = auto()
    # The same under TLS, where they have a connection of their own. After a cut, that of the grants
    # may stay silent for as long as TCP backs off, which is up to 120 s.
    POLLS_ON_ANOTHER_CONNECTION = auto()
    # It has had the reply to a later grant.
    LATER_GRANT = auto()
    # It heard the raylet until lately. A later dump will tell.
    NOT_YET = auto()
    # Its polls have stopped or are not counted, or it has an old view of the raylet's queue.
    DEAF = auto()


@dataclass(frozen=True)
class LiveGrant:
    """What is known of who else might have a right to one lease."""

    hearing: Hearing
    actors: LiveActors
    grantees: Grantees
    # Some possible grantee has no request in the raylet's queue.
    lacks_a_request: bool = False

    @property
    def hold(self) -> Hold | None:
        return Hold.GRANT_IN_DOUBT if self.hearing is Hearing.DEAF else None

    @property
    def allows_a_short_grace(self) -> bool:
        in_doubt = self.hearing in (Hearing.DEAF, Hearing.POLLS_ON_ANOTHER_CONNECTION)
        return not (in_doubt or self.lacks_a_request)

    def long_grace(self, grace: float, gcs: Gcs) -> float:
        """With a possible grantee, it lasts until the GCS would have given a silent node up."""
        return max(grace, gcs.health_check_patience) if self.grantees.ids else grace

    def noted_in(self, evidence: Evidence) -> Evidence:
        seen = self.grantees.later_grant_seen
        return replace(
            evidence,
            grantees=self.grantees,
            premature=self.hearing is Hearing.NOT_YET,
            not_before=0 if seen is None else seen + _TO_ASK_AGAIN,
        )


async def examine(look: Look, lease: Lease) -> LiveGrant:
    """Makes the reads. A lease with no possible grantee takes only one."""
    actors, before = await look.live_actors(lease.subject), look.findings.get(lease.subject)
    waiting = actors.waiting.get(look.node.id, [])
    grantees = narrow(lease, waiting, look.dump.written, before)
    if not grantees.ids or lease.subject in actors.bound:
        return LiveGrant(Hearing.NOT_NEEDED, actors, grantees)

    hearing = await _hearing(look, lease, actors, grantees)
    if hearing is not Hearing.LATER_GRANT:
        grantees = replace(grantees, later_grant_seen=None)
    elif grantees.later_grant_seen is None:
        grantees = replace(grantees, later_grant_seen=clock.now())
    shapes = {shape(actor.resources) for actor in waiting if actor.id in grantees.ids}
    wanted, queued = Counter(shape(x.resources) for x in waiting), (await look.load()).queued
    lacks_a_request = any(wanted[key] > queued.get(key, 0) for key in shapes)

    # The GCS's view of the loads is a large read. It is made before a kill, and to end a hold.
    was_held = before is not None and before.hold is Hold.GRANT_IN_DOUBT
    if (look.is_last_check or was_held) and hearing is not Hearing.DEAF:
        if not await _gcs_has_the_queue_as_it_is(look, shapes):
            hearing = Hearing.DEAF
        # Once more, so that whatever the GCS had heard by now shows in its actors.
        actors = await look.live_actors(lease.subject)
    return LiveGrant(hearing, actors, grantees, lacks_a_request)


def narrow(
    lease: Lease, waiting: Sequence[Actor], listed: float, before: Evidence | None
) -> Grantees:
    """An actor that was no possible grantee at an earlier look cannot become one."""
    earlier = before.grantees if before and not before.tentative else None
    # Where only the dump's counts show a lease, they do not say whose it is.
    is_listed = lease.listing is Listing.LISTED
    ids = frozenset(x.id for x in waiting if not is_listed or could_be_for(lease, x))
    if earlier is None:
        return Grantees(ids, waiting, granted_by=listed)
    return replace(earlier, ids=ids & earlier.ids if is_listed else ids, waiting=waiting)


def could_be_for(lease: Lease, actor: Actor) -> bool:
    """What is not known counts as a match."""
    # A dump has only what follows the last dot of a class's name.
    names = {name.rpartition(".")[2] for name in (lease.class_name, actor.class_name) if name}
    held, wanted = without_memory(lease.resources), without_memory(actor.resources)
    return len(names) < 2 and (not wanted or (fits(held, wanted) and fits(wanted, held)))


async def _hearing(look: Look, lease: Lease, actors: LiveActors, grantees: Grantees) -> Hearing:
    if look.traffic and look.traffic.has_stalled:
        return Hearing.DEAF
    # Without the marker, any reaper's calls would pass for the polls.
    has_marker = await look.ray.raylet(look.node).first_offered(*MARKER_CALLS) is not None
    are_counted = has_marker and look.dump.polls is not None
    was_polled = are_counted and await _was_polled_after_the_grant(look, lease, grantees)
    if was_polled and not look.ray.gcs.uses_tls:
        return Hearing.POLLS
    if grantees.later_grant_seen is not None or await _has_bound_a_younger_worker(look, actors):
        return Hearing.LATER_GRANT
    if was_polled:
        return Hearing.POLLS_ON_ANOTHER_CONNECTION
    return Hearing.NOT_YET if are_counted else Hearing.DEAF


async def _was_polled_after_the_grant(look: Look, lease: Lease, grantees: Grantees) -> bool:
    dump, traffic = look.dump, look.traffic
    if traffic is None:
        return False
    granted_ago = dump.written - grantees.granted_by
    # Ray starts a worker in advance only as a request comes in. So with none, a worker that is
    # new was started for this lease, and got it at once. Both times are on the node's clock.
    age = (dump.stamp or 0) - (await look.worker_row(lease.subject)).started
    if dump.stamp and not traffic.lease_requests and age < traffic.seconds:
        granted_ago = max(granted_ago, age)
    return granted_ago > traffic.heard_ago


async def _has_bound_a_younger_worker(look: Look, actors: LiveActors) -> bool:
    """One that started after the dump was written, and so was granted after all its leases."""
    if (stamp := look.dump.stamp) is None:
        return False
    # It may have been cut to whole seconds.
    written = stamp + 1 if stamp == int(stamp) else stamp
    here = (key for key, actor in actors.bound.items() if actor.node_id == look.node.id)
    for worker_id in [key for key in here if key not in look.leases][-_MOST_ROWS:]:
        row = await look.find_worker_row(worker_id)
        if row and row.started > written:
            return True
    return False


async def _gcs_has_the_queue_as_it_is(look: Look, shapes: set[Shape]) -> bool:
    async def agrees() -> bool:
        heard = (await look.session.loads.fresh()).get(look.node.id)
        actual = await look.load()
        return bool(heard and all(heard.queued.get(x) == actual.queued.get(x) for x in shapes))

    if await agrees():
        return True
    # The queue may have changed since the GCS's last poll.
    await asyncio.sleep(1.5 * look.ray.gcs.poll_period)
    return await agrees()
