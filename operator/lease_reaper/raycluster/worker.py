"""Asks a worker what it is and what it has done. Its answer is the third of the three ledgers."""

from collections.abc import Callable
from typing import Any, TypeVar

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import WorkerStats, WorkerTasks
from lease_reaper.model.resources import Name, without_memory
from lease_reaper.raycluster import rows
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.rpc import Caller, RpcClient, id_of, name_of

T = TypeVar("T")


class WorkerClient(RpcClient):
    """A connection to the port that the GCS has on record for one worker.

    Each call gives None for silence. A refusal or a strange reply is an error, not silence.
    """

    role = "The worker"

    def __init__(
        self, worker_id: str, address: Address, caller: Caller, *, shares_schema: bool = False
    ) -> None:
        super().__init__(address, caller, shares_schema=shares_schema)
        self.worker_id = worker_id

    async def get_stats(self) -> WorkerStats | None:
        return await self._ask(lambda reply: read_stats(reply.core_worker_stats))

    async def get_tasks(self, most_owned: int) -> WorkerTasks | None:
        return await self._ask(_tasks, include_task_info=True, limit=most_owned)

    async def _ask(self, read: Callable[[Any], T], **fields: object) -> T | None:
        def if_it_is_ours(reply: Any) -> T | None:
            # Safety rule 4. Ports are reused, and a worker answers whomever the call was meant for.
            is_ours = reply.core_worker_stats.worker_id.hex() == self.worker_id
            return read(reply) if is_ours else None

        try:
            name = "CoreWorkerService/GetCoreWorkerStats"
            return await self.call(name, if_it_is_ours, 1, **fields)
        except ReadError as error:
            if error.cause is Cause.UNREACHABLE:
                return None
            raise


def read_stats(stats: Any) -> WorkerStats:
    # Tasks that it has submitted are its own too: killing their owner can poison other nodes.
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


def _tasks(reply: Any) -> WorkerTasks:
    entries = reply.owned_task_info_entries
    # An owner keeps a finished task for as long as it may have to run it again.
    unfinished = [each for each in entries if name_of(each, "scheduling_state") != "FINISHED"]
    queued = (x for x in unfinished if name_of(x, "scheduling_state") == "PENDING_NODE_ASSIGNMENT")
    return WorkerTasks(
        running=frozenset(each.hex() for each in reply.running_task_ids),
        owned=frozenset(each.task_id.hex() for each in unfinished),
        is_whole=len(entries) >= reply.tasks_total,
        waiting=[rows.task(each) for each in queued if name_of(each, "type") == "NORMAL_TASK"],
    )
