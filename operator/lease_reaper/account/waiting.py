"""Reads which actors, tasks and placement groups wait for resources. No single table says so.

The GCS lists the actors and the groups. Of tasks, the raylets' queues have only the shapes. Ray's
task events have their names and times, but a failover wipes those, and then the owners are asked.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from lease_reaper.account import owners
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.facts import Actor, Loads, PlacementGroup, Shape, Task
from lease_reaper.model.fit import Part, Request, Strategy
from lease_reaper.model.resources import shape
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import short
from lease_reaper.model.waiting import Type, Waiting, WaitingWork, queued_beyond, why_it_waits
from lease_reaper.reads.session import Session

_MOST_UNNAMED = 1000


async def waiting_work(snapshot: NodeSnapshot, max_age: float = math.inf) -> WaitingWork:
    """All the waiting work, from a shared read of at most two dumps' age and `max_age` seconds."""
    return await snapshot.session.shared(_read).recent(
        min(max_age, 2 * snapshot.ray.gcs.dump_period)
    )


async def _read(session: Session) -> WaitingWork:
    return await read_waiting(session, await session.loads.recent(age=0.5))


async def read_waiting(session: Session, loads: Loads, *, fetch_dumps: bool = False) -> WaitingWork:
    queued = sum((Counter(load.queued) for load in loads.values()), Counter[Shape]())
    waiting = [_group(each) for each in loads.waiting_groups]
    if queued:
        actors = await session.ray.waiting_actors()
        events = await session.ray.tasks("PENDING_NODE_ASSIGNMENT")
        waiting += _actors(actors, events)
        for_tasks = queued_beyond(queued, (each.resources for each in actors))
        waiting += await _tasks(session, loads, for_tasks, events)

    everywhere = list(loads.values())
    why = cache(lambda part: why_it_waits(dict(sorted(part)), everywhere))

    def with_reason(each: Waiting) -> Waiting:
        if each.type is not Type.PLACEMENT_GROUP:
            return replace(each, reason=why(shape(each.parts[0])))
        stuck = (x for x in each.parts if not loads.has_room_for(x))
        part = next(stuck, None)
        return replace(each, reason=why(shape(part)) if part else "its bundles do not all fit")

    nodes = (await session.nodes.recent()).values() if waiting else ()
    rooms = Rooms(Room.of(x, session.known_dumps.get(x.id), loads.get(x.id)) for x in nodes)
    return WaitingWork(map(with_reason, waiting), rooms)


def _group(group: PlacementGroup) -> Waiting:
    name, since = group.name or short(group.id), group.created or None
    parts = tuple(Part.of(x.resources, x.selectors) for x in group.bundles if not x.node_id)
    strategy = Strategy(group.strategy)
    taken = frozenset(group.reserved if strategy is Strategy.STRICT_SPREAD else ())
    asked = Request(parts, strategy, None, taken, group.same_label)
    known = Type.PLACEMENT_GROUP, group.id, name, group.unplaced, since
    return Waiting(*known, job_id=group.job_id, asked=asked)


def _actors(actors: Iterable[Actor], events: Iterable[Task]) -> Iterator[Waiting]:
    asked = {each.actor_id: each.since for each in events if each.actor_id}
    for actor in actors:
        name, since = actor.name or actor.class_name, asked.get(actor.id)
        # One that asks for nothing still needs a CPU to be placed.
        parts = [actor.resources or {"CPU": 1}]
        request = Request((Part.of(parts[0], actor.selectors),))
        whose = actor.job_id, actor.deployment, actor.application
        yield Waiting(Type.ACTOR, actor.id, name, parts, since, "", *whose, asked=request)


async def _tasks(
    session: Session, loads: Loads, queued: Counter[Shape], events: Sequence[Task]
) -> list[Waiting]:
    tasks = [x for x in events if not x.actor_id and shape(x.resources) in queued]
    unnamed = queued_beyond(queued, (each.resources for each in tasks))
    nodes = await session.nodes.recent()
    where = (key for key, load in loads.items() if unnamed.keys() & load.queued.keys())
    if any(key in nodes and session.outlived_a_gcs(nodes[key]) for key in where):
        # Such a request may be stale, with nobody behind it.
        known = {each.id for each in tasks}
        owned = (await owners.ask_what_waits(session, fresh=False)).waiting
        tasks += [x for x in owned if x.id not in known and shape(x.resources) in unnamed]
    else:
        requests = zip(range(_MOST_UNNAMED), unnamed.elements(), strict=False)
        tasks += [Task(f"request {n}", "unknown", dict(sorted(key))) for n, key in requests]
    return [Waiting(Type.TASK, x.id, x.name, [x.resources], x.since, "", x.job_id) for x in tasks]
