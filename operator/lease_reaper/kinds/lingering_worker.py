"""`lingering-worker`: a worker's process is still running, although Ray counts it as dead.

The worker has hung while exiting, or became busy just after it agreed to exit. It has no lease, but
it may still hold a device's memory. Only a sidecar can see it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, LeakKind, Scope
from lease_reaper.kinds.processes import is_dropped, process_details, processes_of, unleased_workers
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Verdict
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.text import short
from lease_reaper.processes.table import Process
from lease_reaper.remedies.signal_process import SignalProcess


class LingeringWorker(LeakKind):
    """Compares the worker processes in /proc with the raylet's list and the GCS's rows."""

    name = "lingering-worker"
    scope = Scope.PROCESSES
    can_block = False

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        # Examining every idle worker is expensive, so only a full snapshot does.
        workers = await unleased_workers(snapshot)
        return [str(x) for x in workers if await is_dropped(snapshot, x) or snapshot.is_full]

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        process = Process.parse(subject)
        worker_id = (await unleased_workers(snapshot)).get(process)
        if not process.is_alive():
            return Gone()
        if worker_id is None:
            return Healthy()

        dropped = await is_dropped(snapshot, process)
        devices = processes_of(snapshot).open_devices(process)
        if dropped is False and not devices:
            return Healthy()
        if not earlier and not await snapshot.find_worker_row(worker_id):
            # The worker is still registering with the GCS.
            return Healthy()
        dead = (await snapshot.worker_row(worker_id)).dead
        worker = await snapshot.worker_stats(worker_id)
        if not process.is_alive():
            return Gone()
        suspect = Suspect(process, worker_id, devices, worker, dead, bool(dropped))
        return prove(suspect, snapshot.graces, snapshot.ray.gcs.graceful_shutdown)


@dataclass(frozen=True)
class Suspect:
    """A running worker process with no lease, and what each source says about it."""

    process: Process
    worker_id: str
    devices: Sequence[str]
    # None if the worker does not answer.
    says: WorkerStats | None
    dead_in_gcs: bool
    dropped_by_raylet: bool


def prove(suspect: Suspect, graces: Graces, cluster_shutdown: float) -> Verdict:
    worker, pid = suspect.says, suspect.process.pid
    if not (suspect.dead_in_gcs or suspect.dropped_by_raylet) or (worker and not worker.runs_tasks):
        return Healthy()
    grace, hold = graces.past_shutdown(graces.process, cluster_shutdown)
    but = "the GCS says that it is dead" if suspect.dead_in_gcs else "the raylet no longer lists it"
    evidence = Evidence(
        reason=f"Worker {short(suspect.worker_id)} is still running as pid {pid}, but {but}.",
        grace=grace,
        remedy=SignalProcess(suspect.process),
        hold=Hold.WORKER_IN_USE if worker and (worker.owned or worker.tasks_running) else hold,
        worker_id=suspect.worker_id,
        pid=pid,
        details={
            **process_details(suspect.process, suspect.devices),
            "dead_in_gcs": suspect.dead_in_gcs,
            "dropped_by_raylet": suspect.dropped_by_raylet,
            "worker": worker and worker.details(),
        },
    )
    return Leak(evidence)
