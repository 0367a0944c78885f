"""Tracks which processes are Ray workers, and which processes each worker has started.

A worker is recognised by its log file. A process title proves nothing, because a forked child keeps
its parent's title. Linux forgets a process's parent as soon as that parent dies, so a worker's
descendants must be recorded while the worker is alive.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass

from lease_reaper.processes.raylet import Raylet
from lease_reaper.processes.table import Process, Table

# Only a worker that has started has a log with this name. Drivers and I/O workers use other names.
_WORKER_LOG = re.compile(r"python-core-worker-(?P<id>[0-9a-f]{56})_(?P<pid>\d+)\.log$")


@dataclass(frozen=True)
class Origin:
    """The worker that a process descended from when the sidecar first saw the process."""

    worker: Process
    worker_id: str


class WorkerProcessTree:
    """The record of the node's workers and their descendants.

    The record is kept when the raylet is replaced, because the orphans of the old raylet's workers
    keep running.
    """

    def __init__(self) -> None:
        self.workers: dict[Process, str] = {}
        self.origins: dict[Process, Origin] = {}
        self._searched: set[Process] = set()

    def update(self, raylet: Raylet, table: Table) -> None:
        """Forget the processes that have ended, and record new workers and descendants."""
        self.workers = {key: value for key, value in self.workers.items() if key in table}
        self.origins = {key: value for key, value in self.origins.items() if key in table}
        self._identify_workers(raylet, table)
        # Record only the descendants of live workers. A process that an orphan starts later may be
        # a person's own work, under a daemon such as tmux.
        for worker, worker_id in self.workers.items():
            for descendant in table.descendants(worker):
                self.origins.setdefault(descendant, Origin(worker, worker_id))

    def _identify_workers(self, raylet: Raylet, table: Table) -> None:
        unknown = set()
        # Search below the raylet's direct children too, because a runtime environment may put a
        # wrapper process between the raylet and a worker.
        pending = table.children(raylet.process)
        while pending:
            process = pending.pop()
            if process in self.workers:
                continue
            logs = filter(None, map(_WORKER_LOG.search, process.open_files()))
            if own := [log["id"] for log in logs if int(log["pid"]) == process.pid]:
                self.workers[process] = own[0]
            else:
                unknown.add(process)
                pending += table.children(process)
        if unknown - self._searched:
            self._search_logs(
                raylet, {process.pid: process for process in unknown - self._searched}
            )
        self._searched = unknown

    def _search_logs(self, raylet: Raylet, unknown: dict[int, Process]) -> None:
        """Identify workers by the file names in the raylet's log folder.

        This finds a worker that hangs while it exits, and so has already closed its log.
        """
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        with contextlib.suppress(OSError), os.scandir(raylet.logs) as entries:
            for entry in entries:
                log = _WORKER_LOG.fullmatch(entry.name)
                if log and (process := unknown.get(int(log["pid"]))):
                    started = booted + process.start / os.sysconf("SC_CLK_TCK")
                    # Ignore the log of an earlier worker with the same pid. That log was last
                    # written before this process started. A log that vanishes is skipped.
                    with contextlib.suppress(OSError):
                        if entry.stat().st_mtime > started + 0.1:
                            self.workers[process] = log["id"]
