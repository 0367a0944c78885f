"""Works out when an actor or a placement group was last used. Its age says nothing about that.

No check at one moment can see the short calls that fall between two checks. Two things can: a
worker's count of the calls that it has run, and Ray's record of tasks.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Container, Mapping

from lease_reaper.model.facts import Actor, Node, PlacementGroup, WorkerRow, WorkerStats
from lease_reaper.model.last_use import LastUse, TaskRecord
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock

# The record does not say in which placement group an actor was. At most this many rows are read.
_MOST_ACTORS_TO_READ = 50
_MOST_TASKS_TO_LIST = 10_000


def last_call(actor: Actor, worker: WorkerStats, record: TaskRecord) -> LastUse:
    """An actor's last call, from what its worker says and from Ray's record of that actor."""
    if worker.tasks_running:
        return LastUse(is_running=True)
    # Both the worker and the record count the constructor as a call.
    if worker.tasks_run == 1 and actor.started and not actor.restarts:
        return LastUse(unused_since=actor.started)
    latest = record.tasks[0].changed if record.tasks else None
    # After a restart the record also has the calls of earlier workers, so the counts say nothing.
    has_every_call = len(record.tasks) >= worker.tasks_run and not actor.restarts
    is_exact = has_every_call and all(task.has_ended for task in record.tasks)
    return LastUse(latest=latest, unused_since=latest if is_exact else None)


async def seconds_without_a_call(session: Session, actor: Actor, worker: WorkerStats) -> float:
    """For how long a scanner knows an actor to have had no call.

    Ray's record is read only at first sight. From then on, the worker's count of calls tells.
    """
    watched, now = session.quiet.calls, clock.now()
    if worker.id not in watched:
        for ended in watched.keys() - session.known_actors.bound.keys():
            del watched[ended]
        record = await session.ray.task_record(actor.id)
        since = now - seconds_unused(last_call(actor, worker, record))
    else:
        count, since = watched[worker.id]
        since = since if count == worker.tasks_run and not worker.tasks_running else now
    # Ray counts a call when it starts, so the count does not show when a long call has ended.
    watched[worker.id] = None if worker.tasks_running else worker.tasks_run, since
    return now - since


async def unfinished_tasks(ray: Ray, node: Node, row: WorkerRow) -> int | None:
    """How many tasks a worker has submitted that still run or wait. None if that is not known."""
    tasks = await ray.worker_tasks(node, row, _MOST_TASKS_TO_LIST)
    if tasks is None:
        return None
    return len(tasks.owned) + len(tasks.waiting) or (0 if tasks.is_whole else None)


def seconds_unused(use: LastUse) -> float:
    """For how long a holder is known to have had no use. 0 if that is not known."""
    return clock.wall_time() - use.unused_since if use.unused_since else 0


async def last_work(
    group: PlacementGroup,
    record: TaskRecord,
    actors_outside: Container[str],
    read_actor: Callable[[str], Awaitable[Actor | None]],
) -> LastUse:
    """The last task in a placement group, or the last call to an actor in it, alive or not.

    `actors_outside` are the ids of the live actors that are known to be elsewhere. This function
    takes the record on trust, so the caller must allow for a failover.
    """
    if not record.tasks:
        # Ray records even a driver, so the record has been turned off, or has just been wiped.
        return LastUse()
    elsewhere: set[str] = set()
    for task in record.tasks:
        is_inside = task.group_id == group.id
        actor_id = None if task.group_id else task.actor_id
        if actor_id and actor_id not in actors_outside and actor_id not in elsewhere:
            actor = await read_actor(actor_id)
            if actor is None or len(elsewhere) == _MOST_ACTORS_TO_READ:
                # This call may have been inside the placement group.
                return LastUse(unused_since=max(task.changed, record.reaches_back_to))
            is_inside = actor.group_id == group.id
            elsewhere.add(actor_id)
        if is_inside:
            since = max(task.changed, record.reaches_back_to)
            return LastUse(latest=task.changed, unused_since=since)
    return LastUse(unused_since=max(group.created, record.reaches_back_to) or None)


def seconds_empty(session: Session, empty: Collection[PlacementGroup]) -> Mapping[str, float]:
    """Note which placement groups are empty now. Returns for how long each may have been empty.

    A task that was running at a failover never appears in the new GCS's record, not even when it
    ends. So a group that is older than the GCS counts as empty only from when it was seen so.
    """
    now, before, head = clock.now(), session.quiet.empty_since, session.head

    def since(group: PlacementGroup) -> float:
        if before is not None:
            return before.get(group.id, now)
        return -math.inf if head and group.created > head.started else now

    session.quiet.empty_since = {group.id: since(group) for group in empty}
    return {key: now - moment for key, moment in session.quiet.empty_since.items()}
