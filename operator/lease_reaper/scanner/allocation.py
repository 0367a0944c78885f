"""Makes the reads for `lease-reaper gpus`: the GCS's tables once, and each node's dump.

A node's raylet and workers are asked only if its dump and the GCS leave a question open. A node
that might have a leak is judged by the same kinds as in `scan`. No grace period is waited out, but
the kinds judge twice, because work that starts or ends between two reads can look like a leak.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.naming import Reading, Tables, allocation_of
from lease_reaper.account.snapshot import KnownLeak, NodeSnapshot
from lease_reaper.account.unexplained import BALANCE
from lease_reaper.account.waiting import read_waiting
from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.kinds.verdicts import Leak, Unknown
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import GcsError, ReadError
from lease_reaper.model.facts import Actor, LiveActors, Load, Loads, Node
from lease_reaper.model.jobs import Submission, submission_run_by
from lease_reaper.model.resources import Resources, added, plain
from lease_reaper.model.waiting import Type, WaitingWork
from lease_reaper.reads.session import Session
from lease_reaper.remedies.drop_worker import DROP_WORKER_CALL
from lease_reaper.scanner.coverage import FailedReads
from lease_reaper.scanner.judging import Judgement, judge_node
from lease_reaper.scanner.open_findings import OpenFindings
from lease_reaper.scanner.optional_reads import OptionalReads
from lease_reaper.scanner.scaling import ScalingReader
from lease_reaper.scanner.status import Tally

T = TypeVar("T")
# The leaks of each node: by the node's id, and then by subject.
LeaksByNode = Mapping[str, Mapping[str, KnownLeak]]

# An owner returns an unused lease within a second.
_SECONDS_BETWEEN_CHECKS = 1.5


class AllocationReader:
    """Reads one cluster once. `done` and `nodes` show how far it has come."""

    def __init__(
        self, session: Session, resource: str, most_to_ask: float, leaks: LeaksByNode | None = None
    ) -> None:
        """`most_to_ask` limits the raylets that are asked only for task names and dead actors.

        A caller that runs a scanner gives that scanner's `leaks`. No node is then judged here.
        """
        self._leaks = leaks
        self.nodes: list[Node] = []
        self.done = 0
        self._session, self._ray = session, session.ray
        self._resource = resource
        self._most_to_ask = most_to_ask
        self._optional = OptionalReads()
        self._failures: dict[str, ReadError] = {}

    async def read(self) -> Allocation:
        everywhere = (await self._session.nodes.fresh()).values()
        offered = {name for node in everywhere for name in plain(node.resources)}
        names = sorted(offered - {"object_store_memory"})
        alike = (name for name in names if name.lower() == self._resource.lower())
        if self._resource not in names:
            self._resource = next(alike, self._resource)
        self.nodes = sorted((x for x in everywhere if self._resource in x.resources), key=_in_order)

        loads, tables, dumps = await asyncio.gather(
            self._session.loads.fresh(),
            self._read_tables(),
            asyncio.gather(*map(self._read_dump, self.nodes)),
        )
        first = (self._read_node(*x, loads, tables) for x in zip(self.nodes, dumps, strict=True))
        waiting, found = await asyncio.gather(
            self._optional(read_waiting(self._session, loads, fetch_dumps=True), WaitingWork()),
            asyncio.gather(*first),
        )
        readings = {node.id: reading for node, reading in zip(self.nodes, found, strict=True)}
        if any(each.answers for each in found):
            running = await self._optional(self._ray.tasks("RUNNING"), ())
            tables = replace(tables, running_tasks={x.worker_id: x for x in running if x.worker_id})
        accounts = {x.id: self._account(x, readings[x.id], tables) for x in self.nodes}

        doubtful = [x for x in self.nodes if self._is_doubtful(accounts[x.id], readings, tables)]
        if doubtful and self._leaks is None:
            judged = await asyncio.gather(*(self._judge(x, readings[x.id]) for x in doubtful))
            # Read after the workers, so that an actor which was just placed is in the table.
            tables = replace(await self._read_tables(), running_tasks=tables.running_tasks)
            for node, reading in zip(doubtful, judged, strict=True):
                readings[node.id], accounts[node.id] = reading, self._account(node, reading, tables)

        wanting, others = waiting.split_by(self._resource)
        allocation = Allocation(
            self._resource,
            list(accounts.values()),
            wanting.with_leaks_blamed(self._leaked(accounts, readings)),
            names,
            [*self._optional.errors, *waiting.errors],
            waiting_not_listed=sum(wanting.not_listed.values()),
            other_waiting=others.all,
            other_waiting_not_listed=sum(others.not_listed.values()),
            rooms=list(waiting.rooms.by_id.values()),
        )
        return await ScalingReader(self._session, everywhere, readings, tables).explain(allocation)

    async def _read_tables(self) -> Tables:
        actors = self._session.known_actors = LiveActors(await self._ray.live_actors(whole=True))
        by_node: dict[str, list[Actor]] = defaultdict(list)
        for actor in actors.bound.values():
            by_node[actor.node_id or ""].append(actor)
        groups = await self._optional(self._ray.placement_groups(), None)
        jobs = await self._optional(self._session.jobs.fresh(), {})
        self._session.known_group_names = {x.id: x.name for x in groups or () if x.name}
        by_id = None if groups is None else {x.id: x for x in groups}
        submissions = await self._optional(self._read_submissions(actors), {})
        return Tables(actors, by_node, by_id, jobs, submissions=submissions)

    async def _read_submissions(self, actors: LiveActors) -> dict[str, Submission]:
        """Read the status of each submitted job whose supervisor holds the resource."""
        holders = (x for x in actors.detached if self._resource in x.resources)
        ids, user_key = (
            list(filter(None, map(submission_run_by, holders))),
            self._session.tuning.user_key,
        )
        found = await asyncio.gather(*(self._ray.submission(each, user_key) for each in ids))
        return {key: each for key, each in zip(ids, found, strict=True) if each}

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

    async def _read_node(
        self, node: Node, dump: Dump | None, loads: Loads, tables: Tables
    ) -> Reading:
        """Ask the raylet too if the dump disagrees with the GCS, or the node has its turn."""
        gcs_load = loads.get(node.id, Load(total=node.resources))
        if dump is None:
            return Reading(Dump(node.id, ""), gcs_load)
        resource = self._resource
        leases = [x for x in dump.leases if resource in plain(x.resources)]
        actors = tables.actors_by_node.get(node.id, ())
        bound = {x.worker_id for x in actors if resource in plain(x.resources)}
        listed = {x.worker_id for x in leases if x.class_name or x.worker_id in bound}
        keys = (x for x in dump.total.keys() | gcs_load.total.keys() if x.startswith(resource))
        differs = any(abs(dump.free.get(x, 0) - gcs_load.available.get(x, 0)) > 1e-5 for x in keys)
        is_unclear = listed != bound or differs or dump.unlisted_workers or dump.starting

        self._most_to_ask -= bool(leases)
        has_its_turn = self._most_to_ask >= 0 or self._session.outlived_a_gcs(node)
        reading = Reading(dump, Load(available=dump.free, total=dump.total))
        if self._leaks is not None:
            reading = replace(reading, leaks=self._leaks.get(node.id, {}))
            # Only the raylet can say whose a task is. The GCS has named the actors.
            has_its_turn = len(listed) < len(leases)
            if await self._asking_could_spoil_a_kill(node, dump, tables):
                return replace(reading, may_ask_raylet=False)
        if is_unclear or (leases and has_its_turn):
            return await self._ask_raylet(node, reading)
        return reading

    async def _asking_could_spoil_a_kill(self, node: Node, dump: Dump, tables: Tables) -> bool:
        """Asking a raylet about its workers makes it give up on a frozen one.

        Some versions of Ray can end a frozen worker only until then. See `unresponsive-worker`.
        """

        async def has_only_that_way(node: Node) -> bool:
            has_another = await self._ray.raylet(node).first_offered(DROP_WORKER_CALL)
            return not has_another and await self._ray.supports_kill_local_actor(node)

        suspects = (x for x in dump.leases if x.subject not in tables.actors.bound)
        may_be_stale = any(each.may_be_for_an_actor for each in suspects)
        return may_be_stale and bool(await self._on_node(node, has_only_that_way))

    async def _ask_raylet(self, node: Node, before: Reading) -> Reading:
        state = await self._on_node(node, self._ray.node_state)
        return replace(before, load=state[0], answers=state[1]) if state else before

    def _account(self, node: Node, reading: Reading, tables: Tables) -> NodeAllocation:
        account = allocation_of(node, self._resource, reading, tables)
        if account.unaccounted and BALANCE in reading.leaks:
            account = replace(account, unaccounted_is_a_leak=True)
        error = self._failures.get(node.id)
        return replace(account, error=error, may_ask_raylet=reading.may_ask_raylet)

    def _is_doubtful(
        self, account: NodeAllocation, readings: Mapping[str, Reading], tables: Tables
    ) -> bool:
        """Whether anything on the node could be a leak. Only then are the kinds run on it."""
        node, reading = account.node, readings[account.node.id]

        def is_vouched_for(holder: Holder) -> bool:
            if holder.type is Type.PLACEMENT_GROUP:
                group = tables.groups.get(holder.id or "") if tables.groups else None
                is_placed = tables.groups is None or (group and group.may_be_reserved_on(node.id))
                return bool(is_placed) and all(map(is_vouched_for, holder.inside))
            if holder.type is Type.ACTOR:
                return holder.starting or holder.id in actor_ids
            if holder.starting or not reading.answers:
                return True
            worker = reading.worker(holder.id or "")
            return bool(worker and worker.tasks_running) and not self._session.outlived_a_gcs(node)

        actor_ids = {actor.id for actor in tables.actors_by_node.get(node.id, ())}
        has_silent_workers = reading.answers and reading.answers.silent
        adds_up = not (account.unaccounted or has_silent_workers) and account.free >= 0
        return not account.error and not (adds_up and all(map(is_vouched_for, account.holders)))

    async def _judge(self, node: Node, reading: Reading) -> Reading:
        """Keep the leaks that two checks in a row find, and then read the node's state again."""
        kinds = [x for x in remote_kinds() if not x.is_advice]
        findings = OpenFindings(Tally(kinds))

        async def check(node: Node) -> dict[str, Judgement]:
            snapshot = NodeSnapshot(
                self._session,
                node,
                reading.dump,
                is_full=True,
                may_have_missed_deaths=self._session.outlived_a_gcs(node),
                known_leaks=findings.known_leaks(),
            )
            failures = FailedReads()
            judgements = await judge_node(snapshot, kinds, findings, failures)
            unknown = [x.why for _, x in judgements.values() if isinstance(x, Unknown)]
            if errors := failures.errors + unknown:
                raise errors[0]
            return judgements

        for subject, (kind, verdict) in (await self._on_node(node, check) or {}).items():
            if isinstance(verdict, Leak):
                findings.add(kind, subject, verdict.evidence, node)
        leaks = findings.known_leaks()
        if leaks:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            second = await self._on_node(node, check) or {}
            still = {key for key, each in second.items() if isinstance(each.verdict, Leak)}
            leaks = {key: leak for key, leak in leaks.items() if key in still}
        return await self._ask_raylet(node, replace(reading, leaks=leaks))

    def _leaked(
        self, accounts: Mapping[str, NodeAllocation], readings: Mapping[str, Reading]
    ) -> dict[str, Resources]:
        """What the leaks hold, by the id of their node."""
        leaked: dict[str, Resources] = {}
        for node_id, account in accounts.items():
            reading = readings[node_id]
            holders = (x for holder in account.holders for x in (holder, *holder.inside))
            leases = {lease.worker_id: lease.resources for lease in reading.dump.leases}
            leaks = (x for x in holders if x.type is Type.LEAK)
            if held := added(leases.get(x.id, {self._resource: x.amount}) for x in leaks):
                leaked[node_id] = held
        return leaked


def _in_order(node: Node) -> tuple[str, str, str]:
    return node.pod or "", node.address, node.id
