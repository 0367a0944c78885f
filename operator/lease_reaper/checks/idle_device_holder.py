"""`idle-device-holder`: a pooled worker has no lease, and still holds a device open.

This is advice. Ray may give the worker another task at any moment, and it may own objects.
"""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.checks.check import Check
from lease_reaper.checks.processes import NodeProcesses, is_dropped, process_evidence
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.verdicts import Healthy, Leak, Verdict
from lease_reaper.processes.table import Process
from lease_reaper.reads.look import Look

# The process itself is the subject of `lingering-worker`.
_SUBJECT = "devices of "


class IdleDeviceHolder(Check):
    """It looks into the pooled workers once a scan, and follows those that hold a device."""

    kind = Kind.IDLE_DEVICE_HOLDER
    can_block = False

    def __init__(self, processes: NodeProcesses) -> None:
        self._processes = processes

    async def subjects(self, look: Look) -> list[str]:
        workers = await self._processes.unleased_workers(look) if look.thorough else {}
        return [f"{_SUBJECT}{process}" for process in workers]

    async def judge(self, look: Look, subject: str) -> Verdict:
        process = Process.parse(subject.removeprefix(_SUBJECT))
        worker_id = (await self._processes.unleased_workers(look)).get(process)
        devices = self._processes.open_devices(process)
        if not (worker_id and devices) or await is_dropped(look, process):
            return Healthy()
        row = await look.find_worker_row(worker_id)
        worker = await look.worker_stats(worker_id) if row and not row.dead else None
        return prove(process, worker, devices, look.graces)


def prove(
    process: Process, worker: WorkerStats | None, devices: Sequence[str], graces: Graces
) -> Verdict:
    """The dump leaves out blocked workers, so the worker must confirm that it has no lease."""
    if worker is None or worker.actor_id or worker.tasks_running:
        return Healthy()
    about = process_evidence(Kind.IDLE_DEVICE_HOLDER, process, worker.id, devices, graces.process)
    reason = (
        f"Pooled worker pid {process.pid} has no lease, yet holds {', '.join(devices)} open and "
        "may hold its memory. It may also own objects that a job needs. Ray starts a fresh worker "
        "for each task that has the option max_calls=1."
    )
    return Leak(replace(about, subject=f"{_SUBJECT}{process}", reason=reason))
