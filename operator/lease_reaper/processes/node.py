"""Gives a sidecar's kinds their view of the processes on its node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lease_reaper.processes.raylet import Raylet
from lease_reaper.processes.table import Process, Table, read_row
from lease_reaper.processes.tree import Origin, WorkerProcessTree


@dataclass(frozen=True)
class RayProcesses:
    """Ray's workers with their ids, and the processes that were started under a worker."""

    workers: Mapping[Process, str]
    children: Mapping[Process, Origin]


class NodeProcesses:
    """The processes in the sidecar's PID namespace.

    This object outlives a raylet, because an orphaned process does too.
    """

    def __init__(self, device_patterns: Sequence[str]) -> None:
        # Set at each connection, before any kind runs.
        self.raylet: Raylet
        self._tree = WorkerProcessTree()
        self._device_patterns = device_patterns

    def exists(self, pid: int) -> bool:
        return read_row(pid) is not None

    def open_devices(self, process: Process) -> list[str]:
        files, patterns = process.open_files(), self._device_patterns
        return sorted(file for file in files if any(fnmatchcase(file, each) for each in patterns))

    async def read(self) -> RayProcesses:
        table = Table()
        self.raylet.check_alive()
        self._tree.update(self.raylet, table)
        return RayProcesses(dict(self._tree.workers), dict(self._tree.origins))
