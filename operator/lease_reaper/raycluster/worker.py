"""Calls to a worker."""

from typing import Any

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Worker
from lease_reaper.raycluster.rpc import Server, id_of, name_of


class WorkerClient(Server):
    role = "The worker"

    async def ask(self, worker_id: str) -> Worker | None:
        """None for silence. A refusal or a strange reply is an error, not silence."""
        try:
            worker = await self.call("CoreWorkerService/GetCoreWorkerStats", _worker)
        except ReadError as error:
            if error.cause is Cause.UNREACHABLE:
                return None
            raise
        # Safety rule 4. Ports are reused, and a worker answers whomever the call was meant for.
        return worker if worker.id == worker_id else None

    async def kill(self, actor_id: bytes) -> None:
        """The worker exits only if it is that actor. It does not check its own id."""
        fields = {"intended_actor_id": actor_id, "force_kill": True}
        await self.call("CoreWorkerService/KillActor", lambda _: None, 1, **fields)


def _worker(reply: Any) -> Worker:
    stats = reply.core_worker_stats
    # Tasks that it has submitted are its own too: killing their owner can poison other nodes.
    owned = stats.num_owned_objects + stats.num_owned_actors + stats.num_pending_tasks
    return Worker(
        id=stats.worker_id.hex(),
        actor_id=id_of(stats.actor_id),
        runs_tasks=name_of(stats, "worker_type") == "WORKER",
        tasks_run=stats.num_executed_tasks,
        tasks_running=stats.num_running_tasks + stats.task_queue_length,
        owned=max(owned, stats.num_object_refs_in_scope),
    )
