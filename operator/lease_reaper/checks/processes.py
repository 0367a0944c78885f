"""Gives the checks of processes one view of the node's processes for each look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.remedies import NoRemedy, SignalProcess
from lease_reaper.processes.raylet import Raylet
from lease_reaper.processes.table import Process, Table, read_row
from lease_reaper.processes.tree import Origin, WorkerProcessTree
from lease_reaper.reads.look import Look


@dataclass(frozen=True)
class Snapshot:
    """Ray's workers with their ids, and the processes that were started under one."""

    workers: Mapping[Process, str]
    children: Mapping[Process, Origin]


class NodeProcesses:
    """The processes in the sidecar's PID namespace. It outlives a raylet, as orphans do."""

    def __init__(self, device_patterns: Sequence[str]) -> None:
        # Set at each connection, before any check runs.
        self.raylet: Raylet
        self._tree = WorkerProcessTree()
        self._device_patterns = device_patterns

    def exists(self, pid: int) -> bool:
        return read_row(pid) is not None

    async def snapshot(self, look: Look) -> Snapshot:
        return await look.once(self._read)

    async def unleased_workers(self, look: Look) -> dict[Process, str]:
        leased = {lease.pid for lease in look.dump.leases}
        workers = (await self.snapshot(look)).workers
        return {process: workers[process] for process in workers if process.pid not in leased}

    def open_devices(self, process: Process) -> list[str]:
        files, patterns = process.open_files(), self._device_patterns
        return sorted(file for file in files if any(fnmatchcase(file, each) for each in patterns))

    async def _read(self) -> Snapshot:
        table = Table()
        self.raylet.check_alive()
        self._tree.update(self.raylet, table)
        return Snapshot(dict(self._tree.workers), dict(self._tree.origins))


async def is_dropped(look: Look, process: Process) -> bool | None:
    """Whether the raylet has stopped counting a worker as alive. None if this Ray cannot say."""
    live = await look.live_pids()
    return None if live is None else process.pid not in live


def process_evidence(
    kind: Kind, process: Process, worker_id: str, devices: Sequence[str], grace: float
) -> Evidence:
    """What any finding about a process says. Its check adds the reason."""
    return Evidence(
        kind=kind,
        subject=str(process),
        reason="",
        grace=grace,
        remedy=NoRemedy() if kind.is_advice else SignalProcess(*process),
        details={"process": str(process), "devices": list(devices)},
        worker_id=worker_id,
        pid=process.pid,
    )
