"""Reads which actors, tasks and placement groups wait for resources. No single table says so.

The GCS lists the actors and the groups. Of tasks, the raylets' queues have only the shapes. Ray's
task events have their names and times, but a failover wipes those, and then the owners are asked.
"""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from lease_reaper.account.creators import Origin, with_deadlocks
from lease_reaper.account.holders_of_rooms import HoldersOfRooms
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting_tasks import read_tasks
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import (
    Actor,
    Load,
    Loads,
    Node,
    PlacementGroup,
    Shape,
    Task,
)
from lease_reaper.model.fit import Part, Request
from lease_reaper.model.jobs import Job
from lease_reaper.model.resources import Resources, shape
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import printable, short
from lease_reaper.model.waiting import Type, WaitCause, Waiting, WaitingWork
from lease_reaper.model.why.queues import Queues, is_underreported
from lease_reaper.model.why.reasons import Explanation
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock

T = TypeVar("T")

# The limit on each sort of read that is made for single nodes or placement groups.
_MOST_EXTRA_READS = 16
# The GCS puts only so many waiting placement groups into the loads. Some versions allow more.
_MOST_GROUPS_IN_LOADS = 100
_NODE_TIMEOUT_SECONDS = 3
_NOT_IN_A_LOAD = (WaitCause.PINNED, WaitCause.STARTING, WaitCause.WORKER_NOT_REGISTERED)
_GROUP_NOT_READ = WaitCause.UNKNOWN, "the cause is unknown: its placement group was not read"


async def waiting_work(snapshot: NodeSnapshot, max_age: float = math.inf) -> WaitingWork:
    """All the waiting work, from a shared read of at most two dumps' age and `max_age` seconds."""
    return await snapshot.session.shared(_read).recent(
        min(max_age, 2 * snapshot.ray.gcs.dump_period)
    )


async def _read(session: Session) -> WaitingWork:
    return await read_waiting(session, await session.loads.recent(age=0.5))


async def read_waiting(session: Session, loads: Loads, *, fetch_dumps: bool = False) -> WaitingWork:
    """Read the waiting work. A scan has the dumps already, and must not wait for one that fails.

    With `fetch_dumps`, the answer is for a person. It then survives a failed read that would only
    have added names or causes, and has that failure among its `errors`.
    """
    return await _Reader(session, loads, fetch_dumps).read()


def queues_of(
    session: Session, loads: Loads, nodes: Iterable[Node], unconfirmed: Collection[str] = ()
) -> Queues:
    dumps = session.known_dumps
    rooms = Rooms(Room.of(node, dumps.get(node.id), loads.get(node.id)) for node in nodes)
    holders = HoldersOfRooms(session.known_actors, dumps, dict(session.known_group_names))
    return Queues(rooms, loads, dumps, holders, unconfirmed)


def _alike(actors: Iterable[Actor]) -> Iterable[list[Actor]]:
    """Sort actors into sets that ask for the same on one node. Their order stays."""
    alike: dict[object, list[Actor]] = defaultdict(list)
    for actor in actors:
        alike[actor.node_id, shape(actor.resources), actor.selectors].append(actor)
    return alike.values()


class _Known(NamedTuple):
    """What is known of some work before its wait is explained."""

    type: Type
    id: str
    name: str
    parts: Sequence[Resources]
    since: float | None
    job_id: str | None


class _Reader:
    """One reading of the waiting work."""

    def __init__(self, session: Session, loads: Loads, fetch_dumps: bool) -> None:
        self._session, self._ray = session, session.ray
        self._fetch_dumps = fetch_dumps
        self._errors: list[ReadError] = []
        self._unconfirmed: set[str] = set()
        self._loads = Loads(loads, loads.waiting_groups)
        self._nodes: Mapping[str, Node] = {}
        self._jobs: Mapping[str, Job] = {}
        self._waiting: list[Waiting] = []
        self._origins: dict[str, Origin] = {}
        self._not_listed: Counter[Shape] = Counter()

    async def read(self) -> WaitingWork:
        session, loads, fetch_dumps = self._session, self._loads, self._fetch_dumps
        actors = await self._ray.waiting_actors()
        in_loads = any(load.demands for load in loads.values())
        # A task with a node affinity is in no load. It shows only in a count in its node's dump.
        in_dumps = any(dump.queued for dump in session.known_dumps.values())
        is_queued = actors or in_loads or in_dumps
        events: Sequence[Task] = ()
        if is_queued or fetch_dumps:
            events = await self._optional(self._ray.tasks("PENDING_NODE_ASSIGNMENT"), ())
        if not (is_queued or events or loads.waiting_groups or session.known_actors.unready):
            return WaitingWork(errors=self._errors)
        self._nodes = await session.nodes.recent()
        actors = await self._confirm_unreported(actors)
        if session.tuning.reads_one_node:
            self._nodes = {**(await self._ray.node_table()).alive, **self._nodes}
        elif fetch_dumps:
            unread = self._nodes.keys() - session.known_dumps.keys()
            if len(unread) > _MOST_EXTRA_READS:
                unread &= {actor.node_id for actor in actors}
            await self._on_some_nodes(unread, self._fetch_dump)
        if len(loads.waiting_groups) >= _MOST_GROUPS_IN_LOADS:
            groups = await self._optional(self._ray.placement_groups(), loads.waiting_groups)
            loads.waiting_groups = [x for x in groups if x.unplaced]
        # The jobs give only names. `gpus` reports a failure of that read by itself.
        # A scan must not wait for it, and looks up the names in `scanner/finding_jobs.py`.
        if fetch_dumps:
            with contextlib.suppress(ReadError):
                self._jobs = await session.jobs.recent(age=60)

        queues = queues_of(session, loads, self._nodes.values(), self._unconfirmed)
        for group in loads.waiting_groups:
            self._add_group(group, queues.of_group(group))
        self._add_actors(actors, events, queues)
        await self._add_tasks(actors, [x for x in events if not x.actor_id], queues)
        deadlocks = with_deadlocks(session, self._waiting, self._origins, queues.rooms)
        self._waiting = await self._optional(deadlocks, self._waiting)
        await self._explain_missing_groups(queues.rooms)
        return WaitingWork(self._waiting, queues.rooms, +self._not_listed, self._errors)

    async def _optional(self, read: Awaitable[T], fallback: T) -> T:
        try:
            return await read
        except ReadError as error:
            if not self._fetch_dumps:
                raise
            self._errors.append(error.without_traceback())
            return fallback

    async def _confirm_unreported(self, actors: Sequence[Actor]) -> Sequence[Actor]:
        """An actor that is missing from its node's load may only be newer. So ask the raylet."""

        async def read_load(node: Node) -> None:
            self._loads[node.id] = await self._ray.load(node)
            self._unconfirmed.remove(node.id)

        self._unconfirmed = {
            node_id
            for each in _alike(actors)
            if (node_id := each[0].node_id or "") in self._nodes
            and is_underreported(each, self._loads.get(node_id, Load()))
        }
        if not self._unconfirmed:
            return actors
        await self._on_some_nodes(self._unconfirmed, read_load)
        # An actor that has started or moved meanwhile is missing from the load for that reason.
        now = {actor.id: actor.node_id for actor in await self._ray.waiting_actors()}
        return [
            x if now[x.id] == x.node_id else replace(x, node_id=None) for x in actors if x.id in now
        ]

    async def _fetch_dump(self, node: Node) -> None:
        await self._session.current_dump(node)

    async def _on_some_nodes(self, ids: set[str], read: Callable[[Node], Awaitable[None]]) -> None:
        """Make a read that only sharpens a reason. What the GCS says will do if the read fails."""

        async def attempt(node: Node) -> None:
            with contextlib.suppress(ReadError, TimeoutError):
                async with asyncio.timeout(_NODE_TIMEOUT_SECONDS):
                    await read(node)

        chosen = sorted(ids & self._nodes.keys())[:_MOST_EXTRA_READS]
        await asyncio.gather(*(attempt(self._nodes[key]) for key in chosen))

    def _add(
        self, known: _Known, why: Explanation, origin: Origin, actor: Actor | None = None
    ) -> None:
        job = self._jobs.get(known.job_id or "")
        self._origins[known.id] = origin
        self._waiting.append(
            Waiting(
                *known[:5],
                reason=why.reason,
                job_id=known.job_id,
                deployment=actor.deployment if actor else None,
                application=actor.application if actor else None,
                submission_id=job.submission_id if job else None,
                user=job.user if job else None,
                cause=why.cause,
                verdicts=why.verdicts,
                asked=why.request,
                needs_room=why.needs_room,
            )
        )

    def _add_group(self, group: PlacementGroup, why: Explanation) -> None:
        known = group.id, group.name or short(group.id), group.unplaced, group.created or None
        self._add(_Known(Type.PLACEMENT_GROUP, *known, group.job_id), why, Origin(group.creator))

    def _add_actors(self, actors: Sequence[Actor], events: Iterable[Task], queues: Queues) -> None:
        asked = {each.actor_id: each for each in events if each.actor_id}
        since = {key: each.since for key, each in asked.items()}
        now = clock.wall_time()
        for each in _alike(sorted(actors, key=lambda x: (since.get(x.id) or 0, x.id))):
            waited = [(began := since.get(x.id)) and now - began for x in each]
            for actor, why in zip(each, queues.of_actors(each, waited), strict=True):
                parent = asked[actor.id].parent_id if actor.id in asked else None
                self._add_actor(
                    actor, since.get(actor.id), why, Origin(None, actor.creator, parent)
                )
        listed = {actor.id for actor in actors}
        for actor in (x for x in self._session.known_actors.unready if x.id not in listed):
            request = Request((Part.of(actor.resources, actor.selectors),))
            reason = "the arguments of its constructor are not ready"
            why = Explanation(request, WaitCause.ARGUMENTS, reason, needs_room=False)
            self._add_actor(actor, None, why, Origin())

    def _add_actor(
        self, actor: Actor, since: float | None, why: Explanation, origin: Origin
    ) -> None:
        # One that asks for nothing still needs a CPU to be placed.
        known = actor.id, actor.name or actor.class_name, [actor.resources or {"CPU": 1}], since
        self._add(_Known(Type.ACTOR, *known, actor.job_id), why, origin, actor)

    async def _add_tasks(
        self, actors: Sequence[Actor], events: Sequence[Task], queues: Queues
    ) -> None:
        pinned = Counter(x.request.node_id for x in self._waiting if x.cause is WaitCause.PINNED)
        absent = {x.id for x in self._waiting if x.cause in _NOT_IN_A_LOAD}
        in_loads = [actor for actor in actors if actor.id not in absent]
        found = await read_tasks(self._session, queues, events, in_loads, pinned)
        self._not_listed = found.not_listed
        for why, tasks in found.alike:
            for x in tasks:
                known = _Known(Type.TASK, x.id, x.name, [x.resources], x.since, x.job_id)
                self._add(known, why, Origin(task_id=x.parent_id))

    async def _explain_missing_groups(self, rooms: Rooms) -> None:
        """Work for a placement group that is on no node waits for the group itself."""
        groups = {x.id: x for x in self._waiting if x.type is Type.PLACEMENT_GROUP}
        fates: dict[str, tuple[WaitCause, str] | None] = {}
        for at, each in enumerate(self._waiting):
            if each.cause is not WaitCause.BUNDLE_TOO_SMALL or not (key := each.request.group_id):
                continue
            why: tuple[WaitCause, str] | None
            if group := groups.get(key):
                its = f"its placement group {printable(group.name, 60)}"
                why = WaitCause.GROUP_NOT_PLACED, f"{its} is not placed: {group.reason}"
            else:
                if key not in fates and len(fates) < _MOST_EXTRA_READS:
                    fates[key] = await self._optional(self._fate_of(key, rooms), _GROUP_NOT_READ)
                why = fates.get(key, _GROUP_NOT_READ)
            if why:
                self._waiting[at] = replace(each, cause=why[0], reason=why[1], verdicts=())

    async def _fate_of(self, group_id: str, rooms: Rooms) -> tuple[WaitCause, str] | None:
        group = await self._ray.placement_group(group_id)
        name = printable(group.name, 60) if group and group.name else short(group_id)
        if group is None or group.state == "REMOVED":
            return WaitCause.GROUP_REMOVED, f"its placement group {name} has been removed"
        if f"bundle_group_{group_id}" in rooms.having and not group.unplaced:
            return None
        return WaitCause.GROUP_NOT_PLACED, f"its placement group {name} is being placed just now"
