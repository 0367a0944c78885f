"""`idle-device-holder`: a worker in Ray's idle pool has no lease, and still has a device open.

This is advice, because Ray may give the worker another task at any moment, and the worker may own
objects that a job needs.
"""

from collections.abc import Sequence

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier, Scope
from lease_reaper.kinds.processes import is_dropped, process_details, processes_of, unleased_workers
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.text import duration
from lease_reaper.processes.table import Process


class IdleDeviceHolder(AdviceKind):
    """Examines the idle workers once per scan, and then follows those that have a device open."""

    name = "idle-device-holder"
    scope = Scope.PROCESSES
    can_block = False

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return list(map(str, await unleased_workers(snapshot))) if snapshot.is_full else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        process = Process.parse(subject)
        worker_id = (await unleased_workers(snapshot)).get(process)
        devices = processes_of(snapshot).open_devices(process)
        if not (worker_id and devices) or await is_dropped(snapshot, process):
            return None
        row = await snapshot.find_worker_row(worker_id)
        worker = await snapshot.worker_stats(worker_id) if row and not row.dead else None
        return advice_on(process, worker, devices, snapshot.graces)


def advice_on(
    process: Process, worker: WorkerStats | None, devices: Sequence[str], graces: Graces
) -> Advice | None:
    """A dump leaves out tasks that wait in `ray.get`, so the worker must say that it is idle."""
    if worker is None or worker.is_at_work:
        return None
    owner = f" of job {worker.job_id}" if worker.job_id else ""
    return Advice(
        reason=f"Pooled worker pid {process.pid}{owner} has no lease, yet has held "
        f"{', '.join(devices)} open for at least {duration(graces.process)}, and may hold its "
        "memory. Ending it would lose any objects that it owns. Ray starts a fresh worker for each "
        "task that has the option max_calls=1.",
        worker_id=worker.id,
        pid=process.pid,
        details=process_details(process, devices),
        grace=graces.process,
    )
