"""Reads what the creators of waiting work hold, to find deadlocks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lease_reaper.account.holders_of_rooms import call_actor
from lease_reaper.model.facts import actor_in
from lease_reaper.model.fit import Request
from lease_reaper.model.resources import shape
from lease_reaper.model.rooms import Rooms
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import WaitCause, Waiting
from lease_reaper.model.why.deadlocks import Creator, deadlocked, reason_for
from lease_reaper.reads.session import Session
from lease_reaper.runtime import tasks

# With more creators than this, some deadlocks are reported as a full cluster.
_MOST_CREATORS = 64
_READS_AT_ONCE = 16


class Origin(NamedTuple):
    """What Ray has on record about the creator of some work. Any one of these is enough."""

    actor_id: str | None = None
    worker_id: str | None = None
    task_id: str | None = None


async def with_deadlocks(
    session: Session, waiting: list[Waiting], origins: Mapping[str, Origin], rooms: Rooms
) -> list[Waiting]:
    """Give the cause `deadlock` to the work that has it. `origins` is by the id of the work."""
    by_origin: dict[Origin, list[Waiting]] = defaultdict(list)
    for each in waiting:
        if each.needs_room and each.cause != WaitCause.UNKNOWN and each.id in origins:
            by_origin[origins[each.id]].append(each)
    creators = await _read_creators(session, list(by_origin))
    asked: dict[Creator, set[Request]] = defaultdict(set)
    for origin, creator in creators.items():
        asked[creator].update(each.request for each in by_origin[origin])
    if not (stuck := deadlocked(asked, rooms.emptied) if asked else None):
        return waiting
    reasons = {
        each.id: reason_for(creator)
        for origin, creator in creators.items()
        for each in by_origin[origin]
        if each.request in stuck.get(creator, ())
    }
    cause = WaitCause.DEADLOCK
    return [
        replace(x, cause=cause, reason=reasons[x.id]) if x.id in reasons else x for x in waiting
    ]


async def _read_creators(session: Session, origins: Sequence[Origin]) -> dict[Origin, Creator]:
    bound = session.known_actors.bound

    def actor_id(origin: Origin) -> str | None:
        known = bound.get(origin.worker_id or "")
        return origin.actor_id or (known.id if known else actor_in(origin.task_id or ""))

    ids = sorted(set(filter(None, map(actor_id, origins))))[:_MOST_CREATORS]
    by_id = {
        x.id: Creator(x.id, call_actor(x), x.node_id, shape(x.resources), is_actor=True)
        for x in await tasks.for_each(ids, session.ray.actor, _READS_AT_ONCE)
        if x and x.node_id and x.worker_id in bound
    }
    # A driver holds nothing. The id of its task has only `f`s before the id of its job.
    if any(not actor_id(x) and (x.task_id or "")[:-8].strip("f") for x in origins):
        by_id |= {
            x.id: Creator(x.id, f"task {printable(x.name, 40)}", x.node_id, shape(x.resources))
            for x in await session.ray.tasks("RUNNING")
            if x.node_id
        }
    return {x: by_id[key] for x in origins if (key := actor_id(x) or x.task_id or "") in by_id}
