"""Reads all that a person must know before ending an actor or a placement group. It only reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from lease_reaper.account.balance import reservations_in
from lease_reaper.account.last_use import last_call, last_work, unfinished_tasks
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Actor, Load, Node, NodeStats, PlacementGroup, WorkerStats
from lease_reaper.model.jobs import Job
from lease_reaper.model.last_use import LastUse
from lease_reaper.model.rays_own import Manager, RaysOwn
from lease_reaper.model.resources import Resources
from lease_reaper.reads.ports import Ray
from lease_reaper.release.names import Target
from lease_reaper.runtime import tasks

_NODES_AT_ONCE = 32


@dataclass(frozen=True)
class Tables:
    """What the GCS says. Every one of these reads must succeed."""

    actors: Sequence[Actor]
    groups: Sequence[PlacementGroup]
    jobs: Mapping[str, Job]
    nodes: Mapping[str, Node]

    @classmethod
    async def read(cls, ray: Ray, user_key: str) -> Self:
        """The nodes are read last, so that a holder's node is missing only if it has died."""
        jobs = await ray.jobs(user_key)
        actors, groups = await ray.live_actors(whole=True), await ray.placement_groups()
        return cls(actors, groups, jobs, {node.id: node for node in await ray.nodes()})

    @property
    def targets(self) -> Sequence[Target]:
        return [*self.actors, *self.groups]

    def manager_of(self, target: Target) -> Manager | None:
        rays_own = RaysOwn(self.actors, self.groups)
        if isinstance(target, Actor):
            return rays_own.manager_of_actor(target)
        return rays_own.manager_of_group(target.id)


@dataclass(frozen=True)
class Place:
    """A node on which the target holds resources, and what that node's raylet says."""

    node: Node
    held: Resources
    load: Load
    # None if the raylet cannot ask its workers, as when one of them is frozen.
    stats: NodeStats | None


@dataclass(frozen=True)
class Holding:
    """An actor or a placement group at one moment, with all that would end if it did."""

    target: Target
    jobs: Mapping[str, Job]
    places: Sequence[Place]
    # The actor itself, or the actors inside the placement group. Each of these is ended.
    actors: Sequence[Actor]
    # What those actors and the tasks inside have made and not detached. Ray may end it with them.
    dependents: Sequence[Target]
    # The workers that are at work for the target. None if one is starting, or does not answer.
    workers: Sequence[WorkerStats] | None
    use: LastUse
    # For an actor: how many of the tasks that it has submitted are unfinished, if that is known.
    submitted: int | None = 0


async def read_holding(ray: Ray, target: Target, tables: Tables) -> Holding:
    """The workers are asked last, so that a call has the least time to reach them unseen."""
    if isinstance(target, Actor):
        return await _read_actor(ray, target, tables)
    return await _read_group(ray, target, tables)


async def _read_actor(ray: Ray, actor: Actor, tables: Tables) -> Holding:
    dependents = _dependents([actor], [], tables)
    node = tables.nodes.get(actor.node_id or "")
    if not (node and actor.worker_id):
        # It still waits for resources.
        return Holding(actor, tables.jobs, [], [actor], dependents, [], LastUse())
    place, record = await read_place(ray, node, actor.resources), await ray.task_record(actor.id)
    silent = Holding(actor, tables.jobs, [place], [actor], dependents, None, LastUse(), None)
    if (row := await ray.worker_row(actor.worker_id)) is None:
        return silent
    submitted = await unfinished_tasks(ray, node, row)
    async with ray.worker(node, row) as connection:
        worker = await connection.get_stats()
    if worker is None:
        return silent
    use = last_call(actor, worker, record)
    return replace(silent, workers=[worker], use=use, submitted=submitted)


async def _read_group(ray: Ray, group: PlacementGroup, tables: Tables) -> Holding:
    inside = [actor for actor in tables.actors if actor.group_id == group.id]
    outside = {actor.id for actor in tables.actors if actor.group_id != group.id}
    # A failover wipes the record.
    failover = max((node.started for node in tables.nodes.values() if node.is_head), default=0)
    record = await ray.task_record()
    record = replace(record, reaches_back_to=max(record.reaches_back_to, failover))
    use = await last_work(group, record, outside, ray.actor)

    held = group.reserved
    nodes = [tables.nodes[node_id] for node_id in held if node_id in tables.nodes]
    places = await tasks.for_each(nodes, lambda x: read_place(ray, x, held[x.id]), _NODES_AT_ONCE)
    workers = _workers_inside(group, inside, places)
    if any(worker.tasks_running for worker in workers or ()):
        use = LastUse(is_running=True)
    dependents = _dependents(inside, workers or [], tables)
    return Holding(group, tables.jobs, places, inside, dependents, workers, use)


async def read_place(ray: Ray, node: Node, held: Resources) -> Place:
    """Raises ReadError if the raylet does not answer, since a release could not be confirmed."""
    try:
        stats = await ray.node_stats(node)
    except ReadError:
        stats = None
    return Place(node, held, await ray.load(node), stats)


def _workers_inside(
    group: PlacementGroup, actors: Sequence[Actor], places: Sequence[Place]
) -> list[WorkerStats] | None:
    """The workers that are at work inside the placement group, or None if some may be missing."""
    of_actors, found = {actor.worker_id for actor in actors if actor.worker_id}, []
    for place in places:
        if place.stats is None:
            return None
        at_work = (worker for worker in place.stats.workers.values() if worker.is_at_work)
        here = [each for each in at_work if each.group_id == group.id or each.id in of_actors]
        # The raylet's amounts also show a worker that is starting, or that it cannot reach.
        bundles = reservations_in(place.load.total, place.load.available).get(group.id)
        if bundles and bundles.has_work_inside and (place.stats.silent or not here):
            return None
        found += here
    return found if of_actors <= {each.id for each in found} else None


def _dependents(
    ended: Sequence[Actor], workers: Sequence[WorkerStats], tables: Tables
) -> list[Target]:
    """What is not detached ends with the actor or task that made it, as does all that is in it."""
    ends_with: dict[str | None, list[Target]] = defaultdict(list)
    for each in tables.targets:
        # An actor's creator is a worker, and a placement group's is an actor.
        if each.creator and not each.detached:
            ends_with[each.creator].append(each)
        if isinstance(each, Actor) and each.group_id:
            ends_with[each.group_id].append(each)

    found: dict[str, Target] = {actor.id: actor for actor in ended}
    found |= {each.id: each for worker in workers for each in ends_with[worker.id]}
    queue = list(found.values())
    while queue:
        parent = queue.pop()
        worker_id = parent.worker_id if isinstance(parent, Actor) else None
        for child in (*ends_with[parent.id], *ends_with[worker_id]):
            if child.id not in found:
                found[child.id] = child
                queue.append(child)
    return list(found.values())[len(ended) :]
