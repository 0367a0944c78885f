"""A snapshot is one node at the time of one dump. Kinds and remedies see the node only through it.

Several kinds ask about the same worker. A snapshot makes each read once, so that they all judge the
same answer.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from lease_reaper.account.balance import Balance
from lease_reaper.account.unlisted_workers import (
    UnlistedHistory,
    UnlistedWorkers,
    account_for_unlisted,
)
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Load, Node, NodeStats, WorkerRow, WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.replies import Link
from lease_reaper.model.resources import Resources
from lease_reaper.model.rooms import Room
from lease_reaper.model.text import short
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.session import Session, read_waiting_actors

T = TypeVar("T")


@dataclass(frozen=True)
class KnownLeak:
    """Resources that an open finding has already explained."""

    kind: str
    resources: Resources
    is_a_task: bool
    # The dump has no line for it.
    is_unlisted: bool
    # False while it has been seen in one dump only, and may be an effect of that dump's age.
    is_reported: bool


@dataclass(frozen=True)
class NodeSnapshot:
    """A node's dump, and the reads that can add to it. None of its methods changes anything."""

    session: Session
    node: Node
    dump: Dump
    # The node has outlived a GCS, and may still have that GCS's requests in its queue.
    exposed: bool = False
    # Expensive reads are made only in a full snapshot, which is taken about once per scan.
    is_full: bool = False
    # Since the last failover or outage, nobody has checked that the running tasks have owners.
    may_have_missed_deaths: bool = False
    # The check before this one failed, or there was none. A new suspect may then be of any age.
    follows_an_outage: bool = False
    # The last check before a kill reuses no earlier answer (safety rule 5).
    is_last_check: bool = False
    # Inputs to the node's account: its earlier unlisted workers, and its open leaks by subject.
    history: UnlistedHistory = field(default_factory=UnlistedHistory)
    known_leaks: Mapping[str, KnownLeak] = field(default_factory=dict)
    # No two snapshots share these, not even a copy made by `dataclasses.replace`.
    _answers: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _locks: dict[Hashable, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock), init=False
    )

    def for_the_last_check(self) -> Self:
        """A snapshot with the same dump, which makes every other read again."""
        return replace(self, is_last_check=True, is_full=False, may_have_missed_deaths=False)

    @property
    def ray(self) -> Ray:
        return self.session.ray

    @property
    def graces(self) -> Graces:
        return self.session.tuning.graces

    @cached_property
    def balance(self) -> Balance:
        return Balance.of(self.dump)

    @cached_property
    def room(self) -> Room:
        return Room.of(self.node, self.dump)

    # Leases

    @cached_property
    def leases(self) -> Mapping[str, Lease]:
        """The leases that the dump lists, by subject."""
        return {lease.subject: lease for lease in self.dump.leases}

    async def known_leases(self) -> Mapping[str, Lease]:
        """The listed leases, and the unlisted leases that are certain to exist."""
        if self.dump.unlisted_workers:
            # `unaccounted-resources` reports a failure here. The listed leases can still be judged.
            with contextlib.suppress(ReadError):
                return {**self.leases, **(await self.unlisted_workers()).leases}
        return self.leases

    async def find_lease(self, subject: str) -> Lease | None:
        return self.leases.get(subject) or (await self.known_leases()).get(subject)

    async def unlisted_workers(self) -> UnlistedWorkers:
        """The workers that the dump leaves out. If there are none, no worker is asked."""
        return await self.once(self._account_for_unlisted_workers)

    @property
    def unlisted_workers_if_read(self) -> UnlistedWorkers:
        answer = self._answers.get((self._account_for_unlisted_workers.__qualname__, ()))
        return answer if isinstance(answer, UnlistedWorkers) else UnlistedWorkers()

    # What the GCS says

    async def find_worker_row(self, worker_id: str) -> WorkerRow | None:
        return await self.once(self.ray.worker_row, worker_id)

    async def worker_row(self, worker_id: str) -> WorkerRow:
        """The worker's row in the GCS. A missing row is a failed read (safety rule 2)."""
        row = await self.find_worker_row(worker_id)
        if row is None or not (row.dead or row.node_id == self.node.id):
            message = f"The GCS has no row for its worker {short(worker_id)} on this node."
            raise ReadError(Cause.PARTIAL, message)
        return row

    async def is_dead_in_gcs(self, worker_id: str) -> bool:
        """A missing row counts as a death only if the dump has stopped listing the worker too."""
        read = self.worker_row if worker_id in self.leases else self.find_worker_row
        row = await read(worker_id)
        return row is None or row.dead

    async def link(self) -> Link:
        """The GCS's counters for this raylet, from a read that begins after this call."""
        return (await self.session.links.fresh()).get(self.node.raylet_address, Link())

    # What the raylet says now

    async def load(self, *, fresh: bool = False) -> Load:
        """The raylet's resources and queue. Unless `fresh`, the answer may be some seconds old."""
        return await self.session.load_of(self.node, fresh=fresh or self.is_last_check)

    async def node_stats(self) -> NodeStats:
        """What all the node's workers say, collected by the raylet in one call."""
        return await self.once(self._get_node_stats)

    async def live_pids(self) -> set[int] | None:
        return await self.once(self._get_live_pids)

    # What a worker says

    async def has_a_live_worker(self, lease: Lease) -> bool:
        """Whether the GCS has the lease's worker as alive. A dead worker's port may be reused."""
        return lease.worker_id is not None and not (await self.worker_row(lease.worker_id)).dead

    async def worker_stats(self, worker_id: str) -> WorkerStats | None:
        """What the worker says about itself, or None if it does not answer."""
        return await self.once(self._get_stats, worker_id)

    async def ask_worker_of(self, lease: Lease) -> WorkerStats | None:
        """Like `worker_stats`, but cheaper for many workers, because it tries `node_stats`."""
        with contextlib.suppress(ReadError):
            if worker := (await self.node_stats()).workers.get(lease.subject):
                return worker
        return (
            await self.worker_stats(lease.subject) if await self.has_a_live_worker(lease) else None
        )

    # Making each read once

    async def once(self, read: Callable[..., Awaitable[T]], *arguments: Hashable) -> T:
        """Make a read the first time. Later calls get the same answer, or the same failure."""
        # A bound method as the key would make a reference cycle, and keep the snapshot in memory.
        key = read.__qualname__, arguments
        # A node's subjects are judged concurrently, and many of them want the same read.
        async with self._locks[key]:
            if key not in self._answers:
                try:
                    self._answers[key] = await read(*arguments)
                except ReadError as error:
                    self._answers[key] = error.without_traceback()
        answer: T | ReadError = self._answers[key]
        if isinstance(answer, ReadError):
            raise answer.without_traceback()
        return answer

    async def _get_node_stats(self) -> NodeStats:
        return await self.ray.node_stats(self.node)

    async def _account_for_unlisted_workers(self) -> UnlistedWorkers:
        waiting = await self._waiting_actors()
        if self.dump.unlisted_workers:
            return self.history.add(self.balance, await self.node_stats(), waiting)
        return account_for_unlisted(self.balance, NodeStats(), waiting, None)

    async def _waiting_actors(self) -> Sequence[Resources]:
        """What the node's waiting actors ask for. It is read only if an actor may be starting."""
        dump = self.dump
        if not (dump.starting and any(grant.is_constructor for grant in dump.grants or ())):
            return ()
        waiting = await self.session.shared(read_waiting_actors).since(dump.written)
        return waiting.get(self.node.id, ())

    async def _get_live_pids(self) -> set[int] | None:
        return await self.ray.live_pids(self.node)

    async def _get_stats(self, worker_id: str) -> WorkerStats | None:
        async with self.ray.worker(self.node, await self.worker_row(worker_id)) as worker:
            return await worker.get_stats()
