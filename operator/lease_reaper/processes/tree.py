"""Tells which processes are Ray workers, and which descend from one.

Titles say nothing: a forked child keeps its parent's. And an orphan's parent is forgotten the
moment it dies, so ancestry is recorded while the worker lives.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass

from lease_reaper.processes.raylet import Raylet
from lease_reaper.processes.table import Process, Table

# Only a worker that has started has this log. Drivers and I/O workers have other names.
_WORKER_LOG = re.compile(r"python-core-worker-(?P<id>[0-9a-f]{56})_(?P<pid>\d+)\.log$")


@dataclass(frozen=True)
class Origin:
    """The worker under which a process was first seen."""

    worker: Process
    worker_id: str


class WorkerProcessTree:
    """The workers and their descendants. It outlives a raylet, as that raylet's orphans do."""

    def __init__(self) -> None:
        self.workers: dict[Process, str] = {}
        self.origins: dict[Process, Origin] = {}
        self._searched: set[Process] = set()

    def update(self, raylet: Raylet, table: Table) -> None:
        self.workers = {key: value for key, value in self.workers.items() if key in table}
        self.origins = {key: value for key, value in self.origins.items() if key in table}
        self._identify_workers(raylet, table)
        # Not what an orphan starts later: that may be a person's work, under a daemon like tmux.
        for worker, worker_id in self.workers.items():
            for descendant in table.descendants(worker):
                self.origins.setdefault(descendant, Origin(worker, worker_id))

    def _identify_workers(self, raylet: Raylet, table: Table) -> None:
        unknown = set()
        # A runtime environment may put a wrapper between the raylet and a worker.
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
        """A worker that hangs on its way out has closed its log already."""
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        with contextlib.suppress(OSError), os.scandir(raylet.logs) as entries:
            for entry in entries:
                log = _WORKER_LOG.fullmatch(entry.name)
                if log and (process := unknown.get(int(log["pid"]))):
                    started = booted + process.start / os.sysconf("SC_CLK_TCK")
                    # An earlier worker with the same pid stopped writing before this one began.
                    if entry.stat().st_mtime > started + 0.1:
                        self.workers[process] = log["id"]
