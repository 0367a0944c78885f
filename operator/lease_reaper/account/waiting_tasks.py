"""Puts names to the tasks in the raylets' queues, and counts those that Ray does not name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    named, queued = _by_part(events), _queued_for_tasks(queues, actors)
    unnamed = {part for part, number in queued.items() if number > len(named.get(part, ()))}
    nodes = await session.nodes.recent()
    where = {room.id for part in unnamed for room, _ in queues.demands[part]}
    # After a failover, a request without a name may be stale, with nobody behind it.
    may_be_stale = any(key in nodes and session.outlived_a_gcs(nodes[key]) for key in where)
    if may_be_stale:
        known = {task.id for task in events}
        owned = (await owners.ask_what_waits(session, fresh=False)).waiting
        for part, tasks in _by_part(x for x in owned if x.id not in known).items():
            named[part] += tasks if part in unnamed else ()

    found, not_listed, numbers = [], Counter[Shape](), count()
    for part, places in queues.demands.items():
        tasks, backlog = named.pop(part, []), sum(demand.backlog for _, demand in places)
        if part in unnamed and not may_be_stale:
            missing = min(queued[part] + backlog - len(tasks), _MOST_UNNAMED)
            tasks += [
                Task(f"request {n}", "unknown", part.resources) for n in islice(numbers, missing)
            ]
        if backlog:
            not_listed[frozenset(part.amounts)] += max(queued[part] + backlog - len(tasks), 0)
        if tasks:
            latest = max(task.since or 0 for task in tasks)
            found.append(
                (queues.of_task(part, clock.wall_time() - latest if latest else None), tasks)
            )
    return WaitingTasks([*found, *_unreported(session, queues, named, pinned_actors)], not_listed)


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


def _unreported(
    session: Session,
    queues: Queues,
    tasks: Mapping[Part, Sequence[Task]],
    pinned_actors: Mapping[str | None, int],
) -> Iterator[tuple[Explanation, Sequence[Task]]]:
    """Task events come late and can be lost. So a dump must count requests that no load has."""
    known = session.known_dumps.keys() & queues.rooms.by_id.keys() if tasks else ()
    node_ids = [key for key in known if queues.hidden_on(key) > pinned_actors.get(key, 0)]
    if not node_ids:
        return
    age = clock.now() - max(session.known_dumps[key].written for key in node_ids)
    for part, each in tasks.items():
        if older := [x for x in each if x.since and x.since < clock.wall_time() - age]:
            yield queues.of_unreported_task(part, node_ids), older
