"""Reads what the creators of waiting work hold, to find deadlocks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lease_reaper.account.holders_of_rooms import call_actor
from lease_reaper.model.facts import Actor, actor_in
from lease_reaper.model.fit import Request
from lease_reaper.model.resources import shape
from lease_reaper.model.rooms import Rooms
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import WaitCause, Waiting
from lease_reaper.model.why.deadlocks import Creator, deadlocked, reason_for
from lease_reaper.reads.session import Session

# With more creators than this, some deadlocks are reported as a full cluster.
_MOST_CREATORS = 64


class Origin(NamedTuple):
    """What Ray has on record about the creator of some work. Any one of these is enough."""

    actor_id: str | None = None
    worker_id: str | None = None
    task_id: str | None = None


async def with_deadlocks(
    session: Session, waiting: Sequence[Waiting], origins: Mapping[str, Origin], rooms: Rooms
) -> Sequence[Waiting]:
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
    bound, creators, of_tasks = session.known_actors.bound, {}, {}
    actors: dict[str, Actor | None] = {}
    for origin in origins:
        known = bound.get(origin.worker_id or "")
        actor_id = origin.actor_id or (known and known.id) or actor_in(origin.task_id or "")
        if actor_id and actor_id not in actors and len(actors) < _MOST_CREATORS:
            actors[actor_id] = await session.ray.actor(actor_id)
        if not actor_id:
            # A driver holds nothing. Its task's id has only `f`s before the id of its job.
            if (origin.task_id or "")[:-8].strip("f"):
                of_tasks[origin] = origin.task_id
        elif (x := actors.get(actor_id)) and x.worker_id in bound and x.node_id:
            creators[origin] = Creator(x.id, call_actor(x), x.node_id, shape(x.resources))
    running = {task.id: task for task in await session.ray.tasks("RUNNING")} if of_tasks else {}
    for origin, task_id in of_tasks.items():
        if (task := running.get(task_id or "")) and task.node_id:
            who = f"task {printable(task.name, 40)}"
            creators[origin] = Creator(task.id, who, task.node_id, shape(task.resources))
    return creators
