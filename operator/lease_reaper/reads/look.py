"""A look is one judgement of one node, on one dump. It is all that a check is given.

Several checks ask about the same worker. A look makes each such read once, so that they all judge
the same answer.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from lease_reaper.model.balance import Balance
from lease_reaper.model.census import Census, Censuses, take_census
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import LiveActors, Load, Node, NodeStats, WorkerRow, WorkerStats
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.replies import Link
from lease_reaper.model.text import short
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.session import Session

T = TypeVar("T")


@dataclass(frozen=True)
class Look:
    """A dump, what is known of the node so far, and the reads that may follow from them."""

    session: Session
    node: Node
    dump: Dump
    # It has outlived a GCS, and may still have that GCS's requests in its queue.
    exposed: bool = False
    # Nobody has yet asked, under this GCS, whether the tasks that run on it still have owners.
    owners_in_doubt: bool = False
    # A leak that an earlier dump left out is open, or has only just seemed to end.
    follows_an_unlisted_leak: bool = False
    # The last check reuses no answer of the session either.
    is_last_check: bool = False
    censuses: Censuses = field(default_factory=Censuses)
    # The look before it failed, or there was none. A suspect may then be of any age.
    after_blind_spell: bool = False
    # True about once a scan, for what is too dear to read at every look.
    thorough: bool = False
    # The kinds that a sidecar leaves to the operator.
    delegated: frozenset[Kind] = frozenset()
    # The latest evidence of each open finding, by subject.
    findings: Mapping[str, Evidence] = field(default_factory=dict)
    # Subjects that are inside their grace, and those whose kill has not been verified yet.
    suspects: frozenset[str] = frozenset()
    killed: frozenset[str] = frozenset()
    # Subjects that people have been told of. Tentative evidence has shown on two dumps by then.
    shown: frozenset[str] = frozenset()
    # A leak that stays, as in audit, is not worth a read of the actors at every dump.
    past_every_grace: frozenset[str] = frozenset()
    # No other Look shares these, which the last check relies on.
    _answers: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _locks: dict[Hashable, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock), init=False
    )

    @property
    def ray(self) -> Ray:
        return self.session.ray

    @property
    def graces(self) -> Graces:
        return self.session.tuning.graces

    @cached_property
    def leases(self) -> Mapping[str, Lease]:
        """Those that the dump lists."""
        return {lease.subject: lease for lease in self.dump.leases}

    @cached_property
    def balance(self) -> Balance:
        return Balance.of(self.dump)

    @property
    def has_its_turn(self) -> bool:
        """Once a scan on an exposed node, and on the others as often as a large cluster allows."""
        return self.thorough and (self.exposed or self.session.is_turn_of(self.node))

    async def load(self, *, fresh: bool = False) -> Load:
        """From the raylet. Unless `fresh`, or in the last check, it may be some seconds old."""
        return await self.session.load_of(self.node, fresh=fresh or self.is_last_check)

    async def link(self) -> Link:
        """The GCS's counters for this raylet, from a read that begins after this call."""
        return (await self.session.links.fresh()).get(self.node.raylet_address, Link())

    async def node_stats(self) -> NodeStats:
        return await self.once(self._get_node_stats)

    async def census(self) -> Census:
        """The workers are asked only if the dump leaves some of them out."""
        return await self.once(self._take_census)

    @property
    def census_if_taken(self) -> Census | None:
        census = self._answers.get((self._take_census.__qualname__, ()))
        return census if isinstance(census, Census) else None

    async def find_worker_row(self, worker_id: str) -> WorkerRow | None:
        return await self.once(self.ray.worker_row, worker_id)

    async def worker_row(self, worker_id: str) -> WorkerRow:
        row = await self.find_worker_row(worker_id)
        if row is None or not (row.dead or row.node_id == self.node.id):
            message = f"The GCS has no row for its worker {short(worker_id)} on this node."
            raise ReadError(Cause.PARTIAL, message)
        return row

    async def worker_stats(self, worker_id: str) -> WorkerStats | None:
        """What the worker says about itself, or None if it does not answer."""
        return await self.once(self._get_stats, worker_id)

    async def live_actors(self, subject: str) -> LiveActors:
        """From a read that begins after this call, so an actor that was just placed is in it."""
        actors = self.session.actors
        return await (actors.recent() if subject in self.past_every_grace else actors.fresh())

    async def live_pids(self) -> set[int] | None:
        return await self.once(self._get_live_pids)

    async def once(self, read: Callable[..., Awaitable[T]], *arguments: Hashable) -> T:
        """Make a read, unless this look has made it. Then give the same answer, or failure."""
        # By name: a bound method would make a cycle, which only a rare full collection frees.
        key = read.__qualname__, arguments
        # A node's subjects are judged side by side, and many want the same read.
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

    async def _take_census(self) -> Census:
        if self.dump.unlisted_workers:
            return self.censuses.take(self.balance, await self.node_stats())
        return take_census(self.balance, NodeStats(), None)

    async def _get_live_pids(self) -> set[int] | None:
        return await self.ray.live_pids(self.node)

    async def _get_stats(self, worker_id: str) -> WorkerStats | None:
        async with self.ray.worker(self.node, await self.worker_row(worker_id)) as worker:
            return await worker.get_stats()
