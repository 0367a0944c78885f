"""`lingering-worker`: a worker's process lives on, though Ray has written it off.

It has hung on its way out, or turned busy just after it agreed to exit. It has no lease, but may
still hold a device's memory. Only a sidecar can see it.
"""

from dataclasses import replace

from lease_reaper.checks.check import Check
from lease_reaper.checks.processes import NodeProcesses, is_dropped, process_evidence
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.findings import Evidence, Hold, Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.text import short
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.processes.table import Process
from lease_reaper.reads.look import Look


class LingeringWorker(Check):
    """It compares the workers in /proc with the raylet's list and the GCS's rows."""

    kind = Kind.LINGERING_WORKER
    can_block = False

    def __init__(self, processes: NodeProcesses) -> None:
        self._processes = processes

    async def subjects(self, look: Look) -> list[str]:
        workers = await self._processes.unleased_workers(look)
        # Looking into every pooled worker is too dear for every look.
        return [str(each) for each in workers if await is_dropped(look, each) or look.thorough]

    async def judge(self, look: Look, subject: str) -> Verdict:
        process = Process.parse(subject)
        worker_id = (await self._processes.unleased_workers(look)).get(process)
        if not process.is_alive():
            return Gone()
        if subject in look.killed:
            return Leak(look.findings[subject])
        if worker_id is None:
            return Healthy()

        dropped, devices = await is_dropped(look, process), self._processes.open_devices(process)
        if dropped is False and not devices:
            return Healthy()
        if subject not in look.findings and not await look.find_worker_row(worker_id):
            # It is still registering.
            return Healthy()
        dead = (await look.worker_row(worker_id)).dead
        worker = await look.worker_stats(worker_id)
        if not process.is_alive():
            return Gone()
        about = process_evidence(self.kind, process, worker_id, devices, look.graces.process)
        signs = {"dead_in_gcs": dead, "dropped_by_raylet": bool(dropped)}
        return prove(about, worker, look.graces, look.ray.gcs.graceful_shutdown, **signs)


def prove(
    about: Evidence,
    worker: WorkerStats | None,
    graces: Graces,
    cluster_shutdown: float,
    *,
    dead_in_gcs: bool,
    dropped_by_raylet: bool,
) -> Verdict:
    if not (dead_in_gcs or dropped_by_raylet) or (worker and not worker.runs_tasks):
        return Healthy()
    grace, hold = graces.past_shutdown(about.grace, cluster_shutdown)
    says = "the GCS says that it is dead" if dead_in_gcs else "the raylet no longer lists it"
    evidence = replace(
        about,
        reason=f"Worker {short(about.worker_id or '')} is still running as pid {about.pid}, "
        f"but {says}.",
        grace=grace,
        hold=Hold.WORKER_IN_USE if worker and (worker.owned or worker.tasks_running) else hold,
        details={
            **about.details,
            "dead_in_gcs": dead_in_gcs,
            "dropped_by_raylet": dropped_by_raylet,
            "worker": worker and worker.details(),
        },
    )
    return Leak(evidence)
