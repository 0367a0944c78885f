"""Asks a Ray worker which actor it is, what it is running, and what it owns.

The worker's own answer is the third source of facts about a lease, beside the GCS's tables and the
raylet's dump.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import MOST_WAITING_OF_A_SHAPE, Task, WorkerStats, WorkerTasks
from lease_reaper.model.resources import Name, without_memory
from lease_reaper.raycluster import rows
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.rpc import Caller, RpcClient, id_of, name_of

STATS = "CoreWorkerService/GetCoreWorkerStats"
# A task in these states is not running. Finished tasks are listed because an owner keeps a task for
# as long as it may have to run the task again.
_STATES_WITHOUT_A_LEASE = ("PENDING_ARGS_AVAIL", "FINISHED")


class WorkerClient(RpcClient):
    """A gRPC client for one worker, at the port that the GCS has on record for that worker.

    Each read returns None if the worker cannot be reached, or if another worker answers on that
    port. Any other failure, such as a refused token or a malformed reply, raises ReadError. Such a
    failure must not count as a worker that does not answer.
    """

    role = "The worker"
    tables = (STATS,)

    def __init__(
        self, worker_id: str, address: Address, caller: Caller, *, shares_schema: bool = False
    ) -> None:
        super().__init__(address, caller, shares_schema=shares_schema)
        self.worker_id = worker_id

    async def get_stats(self) -> WorkerStats | None:
        def read(reply: Any) -> WorkerStats | None:
            return (
                read_stats(reply.core_worker_stats)
                if self._is_from_expected_worker(reply)
                else None
            )

        with _suppress_unreachable():
            return await self.call(STATS, read)
        return None

    async def get_tasks(self, most_owned: int) -> WorkerTasks | None:
        """Return the tasks that the worker runs, and up to `most_owned` tasks that it owns."""
        tasks, is_expected_worker = _TaskList(), False

        def read(reply: Any) -> tuple[()]:
            nonlocal is_expected_worker
            is_expected_worker |= self._is_from_expected_worker(reply)
            tasks.add(reply)
            self._limit_rows(STATS, len(tasks.owned) + len(tasks.waiting))
            return ()

        with _suppress_unreachable():
            await self.call_for_table(STATS, read, include_task_info=True, limit=most_owned)
            return tasks.result() if is_expected_worker else None
        return None

    def _is_from_expected_worker(self, reply: Any) -> bool:
        """Check the worker id in a reply (safety rule 4).

        Ports are reused, and a worker answers even a call that was meant for another worker.
        """
        return bool(reply.core_worker_stats.worker_id.hex() == self.worker_id)


@contextlib.contextmanager
def _suppress_unreachable() -> Iterator[None]:
    try:
        yield
    except ReadError as error:
        if error.cause is not Cause.UNREACHABLE:
            raise


def read_stats(stats: Any) -> WorkerStats:
    # The tasks that the worker has submitted count as owned too. Killing their owner can leave
    # their arguments pinned on other nodes for good (ray-project/ray#64627).
    owned = stats.num_owned_objects + stats.num_owned_actors + stats.num_pending_tasks
    used = stats.used_resources.items()
    held = {name: sum(slot.allocation for slot in each.resource_slots) for name, each in used}
    return WorkerStats(
        id=stats.worker_id.hex(),
        actor_id=id_of(stats.actor_id),
        runs_tasks=name_of(stats, "worker_type") == "WORKER",
        tasks_run=stats.num_executed_tasks,
        tasks_running=stats.num_running_tasks + stats.task_queue_length,
        owned=max(owned, stats.num_object_refs_in_scope),
        pid=stats.pid,
        language=name_of(stats, "language"),
        job_id=id_of(stats.job_id),
        resources=without_memory(held),
        devices=rows.devices(stats.used_resources),
        group_id=next(filter(None, (Name.parse(name).group_id for name in held)), None),
    )


class _TaskList:
    """Collects what the checks need from a worker's task list, which arrives in pieces."""

    def __init__(self) -> None:
        self.running: set[str] = set()
        self.owned: set[str] = set()
        self.waiting: list[Task] = []
        self._waiting_by_shape: Counter[frozenset[tuple[str, float]]] = Counter()
        self._unlisted = 0

    def add(self, reply: Any) -> None:
        self.running.update(each.hex() for each in reply.running_task_ids)
        self._unlisted += reply.tasks_total - len(reply.owned_task_info_entries)
        for entry in reply.owned_task_info_entries:
            kind, state = name_of(entry, "type"), name_of(entry, "scheduling_state")
            if kind == "NORMAL_TASK" and state == "PENDING_NODE_ASSIGNMENT":
                self._add_waiting(entry)
            elif kind != "ACTOR_TASK" and state not in _STATES_WITHOUT_A_LEASE:
                self.owned.add(entry.task_id.hex())

    def _add_waiting(self, entry: Any) -> None:
        wanted = frozenset(entry.required_resources.items())
        self._waiting_by_shape[wanted] += 1
        if self._waiting_by_shape[wanted] <= MOST_WAITING_OF_A_SHAPE:
            self.waiting.append(rows.task(entry))

    def result(self) -> WorkerTasks:
        running, owned = frozenset(self.running), frozenset(self.owned)
        return WorkerTasks(running, owned, self._unlisted <= 0, self.waiting)
