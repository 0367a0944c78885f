"""Puts names to the tasks in the raylets' queues, and counts those that Ray does not name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

from lease_reaper.account import owners
from lease_reaper.model.facts import Actor, Shape, Task
from lease_reaper.model.fit import Part
from lease_reaper.model.labels import Selectors
from lease_reaper.model.waiting import queued_beyond
from lease_reaper.model.why.queues import Queues
from lease_reaper.model.why.reasons import Explanation
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock

# Of the tasks that ask for the same and whose names Ray does not tell, only this many are listed.
_MOST_UNNAMED = 100


class WaitingTasks(NamedTuple):
    """The waiting tasks, in sets that wait for the same reason."""

    alike: Sequence[tuple[Explanation, Sequence[Task]]]
    not_listed: Counter[Shape]


async def read_tasks(
    session: Session,
    queues: Queues,
    events: Sequence[Task],
    actors: Sequence[Actor],
    pinned_actors: Mapping[str | None, int],
) -> WaitingTasks:
    """`actors` are those that have a request in a load. `pinned_actors` counts by node."""
    hidden = [x for x in queues.rooms.by_id if queues.hidden_on(x) > pinned_actors.get(x, 0)]
    named, queued = _by_part(events), _queued_for_tasks(queues, actors)
    unreported = {x: each for x, each in named.items() if x not in queues.demands and hidden}
    if unreported:
        # Task events come late and can be lost. So only those count that a dump has counted too.
        age = clock.now() - max(session.known_dumps[key].written for key in hidden)
        before = clock.wall_time() - age
        unreported = {
            x: [y for y in each if (y.since or 0) < before] for x, each in unreported.items()
        }

    unnamed = {part for part, number in queued.items() if number > len(named.get(part, ()))}
    where = {room.id for part in unnamed for room, _ in queues.demands[part]}
    nodes = await session.nodes.recent()
    outlived = {
        key for key in {*where, *hidden} if key in nodes and session.outlived_a_gcs(nodes[key])
    }
    # After a failover, a request without a name may be stale, with nobody behind it.
    may_be_stale = bool(where & outlived)
    # A failover wipes the task events, and an old Ray cannot list them.
    lacks_events = not unreported and any(
        (key in outlived or not events) and queues.is_unchanged(key) for key in hidden
    )
    if may_be_stale or lacks_events:
        known = {task.id for task in events}
        owned = (await owners.ask_what_waits(session, fresh=False)).waiting
        for part, tasks in _by_part(x for x in owned if x.id not in known).items():
            if part in unnamed:
                named[part] += tasks
            elif hidden and part not in queues.demands:
                unreported.setdefault(part, []).extend(tasks)

    alike = [(queues.of_unreported_task(x, hidden), each) for x, each in unreported.items() if each]
    not_listed, numbers = Counter[Shape](), count()
    for part, places in queues.demands.items():
        tasks, backlog = named[part], sum(demand.backlog for _, demand in places)
        missing = queued[part] + backlog - len(tasks)
        if is_live := part in unnamed and not may_be_stale:
            new = list(islice(numbers, max(min(missing, _MOST_UNNAMED), 0)))
            tasks += [Task(f"request {n}", "unknown", part.resources) for n in new]
            missing -= len(new)
        if backlog or is_live:
            not_listed[frozenset(part.amounts)] += max(missing, 0)
        if tasks:
            latest = max(task.since or 0 for task in tasks)
            waited = clock.wall_time() - latest if latest else None
            alike.append((queues.of_task(part, waited), tasks))
    return WaitingTasks(alike, not_listed)


def _by_part(tasks: Iterable[Task]) -> dict[Part, list[Task]]:
    # Alike tasks share one dict of resources, so a long queue needs few `Part`s to be made.
    alike: dict[tuple[int, Selectors], list[Task]] = defaultdict(list)
    for task in tasks:
        alike[id(task.resources), task.selectors].append(task)
    by_part: dict[Part, list[Task]] = defaultdict(list)
    for each in alike.values():
        by_part[Part.of(each[0].resources, each[0].selectors)] += each
    return by_part


def _queued_for_tasks(queues: Queues, actors: Sequence[Actor]) -> Counter[Part]:
    """The requests that are left in the queues after each actor has taken its own."""
    queued: dict[Selectors, Counter[Shape]] = defaultdict(Counter)
    for part, places in queues.demands.items():
        queued[part.selectors][frozenset(part.amounts)] += sum(
            x.ready + x.infeasible for _, x in places
        )
    wanted = defaultdict(list)
    for actor in actors:
        wanted[actor.selectors].append(actor.resources)
    return Counter(
        {
            Part.of(dict(key), selectors): number
            for selectors, shapes in queued.items()
            for key, number in queued_beyond(shapes, wanted[selectors]).items()
        }
    )
