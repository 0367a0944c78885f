"""Makes the reads for `lease-reaper gpus`: the GCS's tables once, and each node's dump.

A node's raylet and workers are asked only where the dump and the GCS leave something open. No grace
is waited out, but whatever looks wrong is read a second time, since work that starts or ends
between two reads looks wrong too.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from lease_reaper.account.holders import Allocation, NodeAllocation
from lease_reaper.account.node import Account, Reading, Tables, amount_in
from lease_reaper.account.waiting import read_waiting
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import GcsError, ReadError
from lease_reaper.model.facts import Actor, Load, Loads, Node
from lease_reaper.model.resources import added, plain
from lease_reaper.model.waiting import Type, Waiting, WaitingWork
from lease_reaper.reads.session import Session

T = TypeVar("T")

# An owner gives an unused lease back within a second.
_BETWEEN_READS = 1.5


class AllocationReader:
    """Reads one cluster once. `done` and `nodes` show how far it has come."""

    def __init__(self, session: Session, resource: str, most_with_tasks: float) -> None:
        """Tasks get their jobs and devices on so many nodes, and on any that outlived a GCS."""
        self.nodes: list[Node] = []
        self.done = 0
        self._session, self._ray = session, session.ray
        self._resource = resource
        self._most_with_tasks = most_with_tasks
        self._errors: list[ReadError] = []
        self._failures: dict[str, ReadError] = {}

    async def read(self) -> Allocation:
        everywhere = (await self._session.nodes.fresh()).values()
        names = sorted({name for node in everywhere for name in plain(node.resources)})
        alike = (name for name in names if name.lower() == self._resource.lower())
        if self._resource not in names:
            self._resource = next(alike, self._resource)
        self.nodes = sorted((x for x in everywhere if self._resource in x.resources), key=_in_order)

        loads, tables, dumps = await asyncio.gather(
            self._session.loads.fresh(),
            self._read_tables(),
            asyncio.gather(*map(self._read_dump, self.nodes)),
        )
        waiting, readings = await asyncio.gather(
            self._or(WaitingWork(), read_waiting(self._session, loads)),
            self._ask_where_open(zip(self.nodes, dumps, strict=True), loads, tables),
        )
        if any(x.answers for x in readings):
            running = await self._or((), self._ray.tasks("RUNNING"))
            tables = replace(tables, running={x.worker_id: x for x in running if x.worker_id})
        first = [self._account(*each, tables) for each in zip(self.nodes, readings, strict=True)]
        nodes = await self._read_again(first, readings, tables)
        wanting = [x for x in waiting.all if self._resource in x.resources]
        wanting = self._blame_leaks(wanting, nodes, readings)
        return Allocation(self._resource, nodes, wanting, names, self._errors)

    async def _or(self, nothing: T, read: Awaitable[T]) -> T:
        """For a read that the rest of the answer can do without."""
        try:
            return await read
        except ReadError as error:
            self._errors.append(error.without_traceback())
            return nothing

    async def _read_tables(self) -> Tables:
        actors: dict[str, list[Actor]] = defaultdict(list)
        for actor in await self._ray.live_actors(whole=True):
            if actor.worker_id and actor.node_id:
                actors[actor.node_id].append(actor)
        groups = await self._or(None, self._ray.placement_groups())
        jobs = await self._or({}, self._ray.finished_jobs())
        return Tables(actors, None if groups is None else {x.id: x for x in groups}, jobs)

    async def _on_node(self, node: Node, read: Callable[[Node], Awaitable[T]]) -> T | None:
        try:
            async with self._session.lanes.take():
                return await read(node)
        except GcsError:
            raise
        except ReadError as error:
            self._failures.setdefault(node.id, error.without_traceback())
            return None

    async def _read_dump(self, node: Node) -> Dump | None:
        dump = await self._on_node(node, self._session.current_dump)
        self.done += 1
        return dump

    async def _ask_where_open(
        self, dumps: Iterable[tuple[Node, Dump | None]], loads: Loads, tables: Tables
    ) -> list[Reading]:
        async def reading(node: Node, dump: Dump | None) -> Reading:
            heard = loads.get(node.id, Load(total=node.resources))
            if dump is None:
                return Reading(Dump(node.id, ""), heard)
            dumped = Reading(dump, Load(available=dump.free, total=dump.total))
            is_open, has_tasks = self._what_is_open(dump, heard, tables)
            self._most_with_tasks -= has_tasks
            is_in_turn = self._most_with_tasks >= 0 or self._session.outlived_a_gcs(node)
            return (
                await self._ask(node, dumped) if is_open or (has_tasks and is_in_turn) else dumped
            )

        return await asyncio.gather(*(reading(node, dump) for node, dump in dumps))

    def _what_is_open(self, dump: Dump, heard: Load, tables: Tables) -> tuple[bool, bool]:
        """Whether the dump is behind the GCS or leaves leases out, and whether it lists tasks."""
        resource = self._resource
        leases = [x for x in dump.leases if amount_in(x.resources, resource)[0]]
        actors = (x for x in tables.actors.get(dump.node_id, ()))
        bound = {x.worker_id for x in actors if amount_in(x.resources, resource)[0]}
        listed = {x.worker_id for x in leases if x.class_name or x.worker_id in bound}
        keys = (x for x in dump.total.keys() | heard.total.keys() if x.startswith(resource))
        has_moved = any(abs(dump.free.get(x, 0) - heard.available.get(x, 0)) > 1e-5 for x in keys)
        is_open = listed != bound or has_moved or bool(dump.unlisted_workers or dump.starting)
        return is_open, len(leases) > len(listed)

    async def _ask(self, node: Node, before: Reading) -> Reading:
        state = await self._on_node(node, self._ray.node_state)
        return Reading(before.dump, *state) if state else before

    def _account(self, node: Node, reading: Reading, tables: Tables) -> NodeAllocation:
        account = Account(self._resource, node, reading, tables).allocation()
        error = self._failures.get(node.id)
        return replace(account, error=error) if error else account

    async def _read_again(
        self, first: list[NodeAllocation], readings: list[Reading], tables: Tables
    ) -> list[NodeAllocation]:
        async def again(before: NodeAllocation, reading: Reading) -> Reading | None:
            return await self._ask(before.node, reading) if _looks_wrong(before) else None

        if not any(map(_looks_wrong, first)):
            return first
        await asyncio.sleep(_BETWEEN_READS)
        second = await asyncio.gather(*map(again, first, readings))
        # After the workers, so that an actor that has just been placed is in the table.
        tables = replace(await self._read_tables(), running=tables.running)
        return [
            self._account(x.node, _with_busy_workers(now, then), tables) if now else x
            for x, then, now in zip(first, readings, second, strict=True)
        ]

    def _blame_leaks(
        self, waiting: list[Waiting], nodes: list[NodeAllocation], readings: list[Reading]
    ) -> list[Waiting]:
        work, blocked = WaitingWork(waiting), set()
        for each, reading in zip(nodes, readings, strict=True):
            holders = [*each.holders, *(x for holder in each.holders for x in holder.inside)]
            leases = {lease.worker_id: lease.resources for lease in reading.dump.leases}
            leaks = (x for x in holders if x.type is Type.LEAK)
            if held := added(leases.get(x.id, {self._resource: x.amount}) for x in leaks):
                blocked |= {x.id for x in work.blocked_by(held, reading.load.available, {})}
        reason = "a leak holds what it needs"
        return [replace(x, reason=reason) if x.id in blocked else x for x in waiting]


def _in_order(node: Node) -> tuple[str, str, str]:
    return node.pod or "", node.address, node.id


def _looks_wrong(each: NodeAllocation) -> bool:
    is_off = bool(each.unaccounted) or each.free < 0 or any(x.has_a_leak for x in each.holders)
    return is_off and not each.error


def _with_busy_workers(now: Reading, then: Reading) -> Reading:
    if not (now.answers and then.answers):
        return now
    ran = {key: worker.tasks_run for key, worker in then.answers.workers.items()}
    busy = {key for key, worker in now.answers.workers.items() if worker.tasks_run != ran.get(key)}
    return replace(now, busy=frozenset(busy))
