"""Makes a raylet drop a worker that it cannot connect to, and so release the worker's lease.

The compare-and-kill call does nothing once the raylet's connection to the worker has failed. That
happens soon after a worker freezes or dies, if Ray's dashboard asks for the node's workers.

This remedy compares nothing: the raylet SIGKILLs the worker within 5 s, whatever it is. So a kind
may name it only for a worker that the raylet cannot reach (safety rule 5).
"""

import secrets
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.remedies.kill_worker import KillWorker, WorkerTarget, result_of_ending
from lease_reaper.remedies.remedy import Result, call_once

DROP_WORKER_CALL = "NodeManagerService/CancelLocalTask"


@dataclass(frozen=True)
class DropWorker(KillWorker):
    """Asks the raylet to cancel a task that does not exist on the worker, which ends the worker."""

    process_exists: bool = True

    async def is_target_unchanged(self, connection: WorkerTarget) -> bool:
        # The raylet kills whatever process has the worker's pid. So if the process is gone, the
        # check that its pid is still unused must stay the last read.
        return not self.process_exists or await super().is_target_unchanged(connection)

    async def send(self, connection: WorkerTarget, cause: str) -> str | None:
        raylet = connection.raylet
        # `prepare` has fetched the raylet's schema, so this line waits for nothing.
        if not (raylet and await raylet.first_offered(DROP_WORKER_CALL)):
            return await super().send(connection, cause)
        return await call_once(
            raylet,
            DROP_WORKER_CALL,
            executor_worker_id=bytes.fromhex(self.worker_id),
            intended_task_id=secrets.token_bytes(24),
            force_kill=True,
        )

    async def result(self, snapshot: NodeSnapshot) -> Result:
        return await result_of_ending(self.worker_id, snapshot)
