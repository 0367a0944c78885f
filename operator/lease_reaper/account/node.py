"""Draws up one node's account of one resource, from what has been read. It is pure.

A dump can be ten seconds old. Where it disagrees with the GCS, or names a holder that only its
worker can vouch for, the raylet is asked for its present state. The dump then adds only what nobody
else says: the names of tasks, and the leases of workers that are doing nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lease_reaper.account.balance import grants_beyond, reservations_in
from lease_reaper.account.holders import Holder, NodeAllocation
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.facts import Actor, Load, Node, NodeStats, PlacementGroup, Task, WorkerStats
from lease_reaper.model.resources import Name, Resources, number
from lease_reaper.model.text import short
from lease_reaper.model.waiting import Type

# Ray counts in ten-thousandths.
_NOTHING = 0.00005


@dataclass(frozen=True)
class Tables:
    """What the GCS says. A table that could not be read is None."""

    # By node, those that are bound to a worker.
    actors: Mapping[str, Sequence[Actor]]
    groups: Mapping[str, PlacementGroup] | None = None
    # Whether each job has finished.
    jobs: Mapping[str, bool] = field(default_factory=dict)
    # By worker.
    running: Mapping[str, Task] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """What one node says. Its `load` is the raylet's own if there are `answers`."""

    dump: Dump
    load: Load
    answers: NodeStats | None = None
    # The workers that have run a task since the reading before. They may be between two just now.
    busy: frozenset[str] = frozenset()


def amount_in(resources: Resources, resource: str) -> tuple[float, str | None]:
    """How much of a resource a lease has, and the group in whose bundle that is."""
    if resource in resources:
        return resources[resource], None
    for key, amount in resources.items():
        if (name := Name.parse(key)).plain == resource:
            return amount, name.group_id
    return 0, None


class Account:
    """It is used once: `allocation` enters the holders one after another."""

    def __init__(self, resource: str, node: Node, reading: Reading, tables: Tables) -> None:
        self._resource, self._node, self._tables = resource, node, tables
        self._dump, self._load = reading.dump, reading.load
        self._answers, self._busy = reading.answers, reading.busy
        self._reservations = reservations_in(self._load.total, self._load.available)
        # By group, and under None for the node itself: the holders, and what is in use by nobody.
        self._holders: dict[str | None, list[Holder]] = defaultdict(list)
        self._left: dict[str | None, float] = {None: self._in_use(resource)}
        self._left |= {x: self._in_use(f"{resource}_group_{x}") for x in self._reservations}
        self._left[None] -= sum(x.resources.get(resource, 0) for x in self._reservations.values())

    def allocation(self) -> NodeAllocation:
        bound = set()
        for actor in self._tables.actors.get(self._node.id, ()):
            bound.add(actor.worker_id)
            self._enter_actor(actor)
        leases = {x.subject: x for x in self._dump.leases if x.subject not in bound}
        for worker in self._answers.workers.values() if self._answers else ():
            if worker.is_at_work and worker.id not in bound:
                self._enter_worker(worker, leases.pop(worker.id, None))
        for lease in leases.values():
            self._enter_lease(lease)
        self._enter_starting()

        holders = [*self._holders[None], *self._groups()]
        total, left = self._load.total.get(self._resource, 0), self._left[None]
        unaccounted = left if left > _NOTHING else 0
        # Some holder may have ended between two reads. The sum is kept whole all the same.
        free = number(total - unaccounted - sum(each.amount for each in holders))
        holders, unclaimed = self._place_on_devices(holders)
        devices = len(self._dump.devices.get(self._resource, ()))
        sums = total, free, number(unaccounted)
        return NodeAllocation(self._node, *sums, holders, devices, unclaimed)

    def _in_use(self, key: str) -> float:
        return self._load.total.get(key, 0) - self._load.available.get(key, 0)

    def _enter(self, holder: Holder, group_id: str | None) -> None:
        if group_id in self._left:
            self._left[group_id] -= holder.amount
            self._holders[group_id].append(holder)

    def _has_room(self, amount: float, group_id: str | None) -> bool:
        return 0 < amount <= self._left.get(group_id, 0) + _NOTHING

    def _enter_actor(self, actor: Actor) -> None:
        amount, group_id = amount_in(actor.resources, self._resource)
        if amount:
            holder = Holder(
                Type.ACTOR,
                actor.name or actor.class_name,
                amount,
                actor.devices.get(self._resource, ()),
                actor.id,
                actor.pid or None,
                actor.job_id,
                self._tables.jobs.get(actor.job_id),
                actor.detached,
                actor.started or None,
                actor.deployment,
            )
            self._enter(holder, group_id)

    def _enter_worker(self, worker: WorkerStats, lease: Lease | None) -> None:
        amount = worker.resources.get(self._resource, 0)
        # A task that waits in `ray.get` has lent its CPUs out.
        if not amount or (self._resource == "CPU" and not self._has_room(amount, worker.group_id)):
            return
        task = None if worker.actor_id else self._tables.running.get(worker.id)
        name = task.name if task else lease and (lease.class_name or lease.function)
        holder = Holder(
            Type.LEAK if worker.actor_id else Type.TASK,
            name or f"pid {worker.pid}",
            amount,
            worker.devices.get(self._resource, ()),
            worker.id,
            worker.pid,
            worker.job_id,
            self._tables.jobs.get(worker.job_id or ""),
            since=task.since if task else None,
            kind="zombie-actor" if worker.actor_id else None,
        )
        self._enter(holder, worker.group_id)

    def _enter_lease(self, lease: Lease) -> None:
        """For one whose worker is quiet, or has not been asked."""
        amount, group_id = amount_in(lease.resources, self._resource)
        answers = self._answers
        has_exited = answers and not answers.silent and lease.subject not in answers.workers
        if has_exited or not self._has_room(amount, group_id):
            return
        stands_still = answers and lease.subject not in self._busy
        kind = "stale-lease" if lease.class_name else "orphaned-task" if stands_still else None
        type_, name = Type.LEAK if kind else Type.TASK, lease.class_name or lease.function
        self._enter(
            Holder(type_, name, amount, (), lease.worker_id, lease.pid, kind=kind), group_id
        )

    def _enter_starting(self) -> None:
        """The dump does not say which of its grants those are, so each must fit what is left."""
        tasks = ((False, x.resources) for x in self._dump.leases if not x.class_name)
        slots = self._dump.starting
        for grant in grants_beyond(self._dump.grants or (), tasks):
            amount = grant.resources.get(self._resource, 0)
            if slots and self._has_room(amount, None):
                slots -= 1
                type_ = Type.ACTOR if grant.is_constructor else Type.TASK
                name = grant.function.removesuffix(".__init__")
                self._enter(Holder(type_, name, amount, starting=True), None)

    def _groups(self) -> Iterator[Holder]:
        groups = self._tables.groups
        for group_id, reservation in self._reservations.items():
            if not (amount := reservation.resources.get(self._resource)):
                continue
            row = groups.get(group_id) if groups else None
            is_leaked = groups is not None and not (row and row.may_be_reserved_on(self._node.id))
            devices = self._dump.devices.get(f"{self._resource}_group_{group_id}", ())
            holder = Holder(
                Type.LEAK if is_leaked else Type.PLACEMENT_GROUP,
                (row and row.name) or short(group_id),
                amount,
                [index for index, (reserved, _) in enumerate(devices) if reserved],
                group_id,
                kind="leaked-bundle" if is_leaked else None,
                inside=self._holders[group_id],
            )
            if row:
                finished = self._tables.jobs.get(row.job_id)
                about = replace(holder, detached=row.detached, since=row.created or None)
                holder = replace(about, job_id=row.job_id, job_finished=finished)
            yield holder

    def _place_on_devices(self, holders: list[Holder]) -> tuple[list[Holder], dict[int, float]]:
        """A worker that runs nothing does not say which devices it has. They are those left."""
        unplaced = [each for each in holders if not each.devices]
        if not (unplaced or self._left[None] > _NOTHING):
            return holders, {}
        devices = self._dump.devices.get(self._resource, ())
        used = {index: total - free for index, (total, free) in enumerate(devices)}
        for holder in holders:
            for index in holder.devices:
                used[index] = used.get(index, 0) - holder.amount / len(holder.devices)
        unclaimed = {index: amount for index, amount in used.items() if amount > _NOTHING}
        if len(unplaced) == 1 and abs(sum(unclaimed.values()) - unplaced[0].amount) < _NOTHING:
            return [x if x.devices else replace(x, devices=list(unclaimed)) for x in holders], {}
        return holders, unclaimed
