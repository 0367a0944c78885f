"""Adds to the answer of `gpus` what the autoscaler and Kubernetes know.

That is what keeps each node that uses no GPU, and why no new node has come for the waiting work.
Each read is made only if it is needed. A failure is reported, and the rest of the answer stays.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lease_reaper.account.holders import Allocation, Keeper
from lease_reaper.account.keepers import Keepers
from lease_reaper.account.kubernetes_notices import notices
from lease_reaper.account.naming import Reading, Tables
from lease_reaper.account.node_work import NodeWork, has_primary_objects, uses_none
from lease_reaper.account.scaling import Scaling, could_use_a_new_node
from lease_reaper.model.autoscaler import Autoscaler, NodeActivity
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node, WorkerRow
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.model.waiting import Waiting
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.optional_reads import OptionalReads

# The most raylets that are asked for their tasks, and the most workers for their objects.
_MOST_TO_ASK = 64


class ScalingReader:
    """Makes these reads once, for one answer."""

    def __init__(
        self,
        session: Session,
        nodes: Iterable[Node],
        readings: Mapping[str, Reading],
        tables: Tables,
    ) -> None:
        self._session, self._ray = session, session.ray
        self._readings, self._tables = dict(readings), tables
        self._nodes = {node.id: node for node in nodes}
        self._optional = OptionalReads()

    async def explain(self, allocation: Allocation) -> Allocation:
        nodes = list(self._nodes.values())
        view = await self._optional(self._ray.kubernetes(), None)
        accounts, waiting = allocation.nodes, [*allocation.waiting, *allocation.other_waiting]
        unused = [x.node for x in accounts if uses_none(x, self._readings[x.node.id], self._tables)]
        kept = await self._keepers(unused, view, waiting) if unused else {}
        if any(map(could_use_a_new_node, waiting)):
            autoscaler = await self._optional(self._ray.autoscaler(), Autoscaler())
            known = nodes, allocation.rooms, view, autoscaler, clock.wall_time()
            waiting = Scaling(*known).follow(waiting)
        said = notices(view, nodes, clock.wall_time()) if view else []
        return replace(
            allocation,
            nodes=[
                replace(x, kept_by=kept[x.node.id]) if x.node.id in kept else x for x in accounts
            ],
            waiting=waiting[: len(allocation.waiting)],
            other_waiting=waiting[len(allocation.waiting) :],
            notices=[*allocation.notices, *said],
            errors=[*allocation.errors, *self._optional.errors],
        )

    async def _keepers(
        self,
        unused: Sequence[Node],
        view: KubernetesView | None,
        waiting: Sequence[Waiting],
    ) -> dict[str, list[Keeper]]:
        activity = await self._optional(self._ray.activity(), None)
        states, readings = activity.nodes if activity else {}, self._readings
        # The head stays whatever runs on it, so its work is not listed.
        workers = [node for node in unused if not node.is_head]
        await self._read_tasks(workers, states)
        storing = {x.id for x in workers if has_primary_objects(readings[x.id], states.get(x.id))}
        owners = await self._optional(self._object_owners(storing), {}) if storing else {}
        finder = NodeWork(self._tables, owners)
        work = {x.id: finder.on(x.id, readings[x.id], states.get(x.id)) for x in workers}
        keepers = Keepers([*self._nodes.values()], work, activity, view, waiting, clock.wall_time())
        return {node.id: keepers.of(node) for node in unused}

    async def _read_tasks(self, nodes: Sequence[Node], states: Mapping[str, NodeActivity]) -> None:
        """Find the tasks on nodes with busy workers. A dump lacks the new and the blocked ones."""
        busy = [x for x in nodes if x.id in states and states[x.id].has_busy_workers]
        may_ask = (x for x in busy if self._readings[x.id].may_ask_raylet)
        unasked = [x for x in may_ask if not self._readings[x.id].answers]
        # The nodes that no actor accounts for go first.
        unasked.sort(key=lambda node: node.id in self._tables.actors_by_node)

        async def ask(node: Node) -> None:
            # If the raylet does not answer, the tasks in its dump are listed.
            with contextlib.suppress(ReadError):
                answers = await self._ray.node_stats(node)
                self._readings[node.id] = replace(self._readings[node.id], answers=answers)

        await tasks.for_each(unasked[:_MOST_TO_ASK], ask, _MOST_TO_ASK)
        if busy and not self._tables.running_tasks:
            running = await self._optional(self._ray.tasks("RUNNING"), ())
            by_worker = {task.worker_id: task for task in running if task.worker_id}
            self._tables = replace(self._tables, running_tasks=by_worker)

    async def _object_owners(self, node_ids: set[str]) -> dict[str, dict[WorkerRow, int]]:
        """Ask the drivers, who own most objects, and then other workers if that was not enough."""
        owners: dict[str, dict[WorkerRow, int]] = defaultdict(dict)

        async def ask(row: WorkerRow) -> None:
            # Workers come and go. If the owner is not found, the keeper says so.
            with contextlib.suppress(ReadError):
                objects = await self._ray.owned_objects(self._nodes[row.node_id or ""], row)
                for node_id in node_ids & objects.bytes_by_node.keys():
                    owner = replace(row, job_id=objects.job_id)
                    owners[node_id][owner] = objects.bytes_by_node[node_id]

        rows = [row for row in await self._ray.live_workers() if row.node_id in self._nodes]
        rows.sort(key=lambda row: row.id not in self._tables.actors.bound)
        for drivers in (True, False):
            if node_ids - owners.keys():
                asked = [row for row in rows if row.is_driver == drivers][:_MOST_TO_ASK]
                await tasks.for_each(asked, ask, self._session.tuning.workers_at_once)
        return dict(owners)
