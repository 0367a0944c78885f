"""Reads the processes of this PID namespace from /proc.

Linux reuses pids, so a process is always identified by its pid together with its start time (safety
rule 4).
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Process(NamedTuple):
    """The identity of one process. A later process that reuses the pid is not equal to it."""

    pid: int
    # The start time in clock ticks since boot, which a change of the wall clock does not affect.
    start: int

    def __str__(self) -> str:
        return f"{self.pid}@{self.start}"

    @classmethod
    def parse(cls, text: str) -> "Process":
        return cls(*map(int, text.split("@")))

    @property
    def folder(self) -> Path:
        return PROC / str(self.pid)

    def is_alive(self) -> bool:
        row = read_row(self.pid)
        return row is not None and row.process == self

    def open_files(self) -> set[str]:
        """Return the paths that the process has open. Empty if it is gone or may not be read."""
        found = set()
        with contextlib.suppress(OSError):
            for link in os.scandir(self.folder / "fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(link.path))  # noqa: PTH115
        return found if self.is_alive() else set()


class Row(NamedTuple):
    """The fields of /proc/PID/stat that the sidecar uses."""

    process: Process
    parent: int
    name: str


def read_row(pid: int) -> Row | None:
    """Read /proc/PID/stat. Returns None if the process is gone.

    A defunct (zombie) process holds no resources, so it counts as gone.
    """
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            stat = file.read(2048)
    except (FileNotFoundError, ProcessLookupError):
        return None
    # The process's name is in parentheses, and may itself contain parentheses and spaces.
    front, _, back = stat.rpartition(b") ")
    fields = back.split()
    # A process whose main thread has exited shows as defunct, though its other threads still hold
    # its files open. So also check the number of threads.
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    name = front.partition(b" (")[2].decode(errors="replace")
    return Row(Process(pid, int(fields[19])), int(fields[1]), name)


class Table:
    """A snapshot of all the processes in /proc, and of their parents."""

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}
        self._children: dict[int, list[Row]] = {}
        for entry in os.scandir(PROC):
            with contextlib.suppress(PermissionError):
                if entry.name.isdigit() and (row := read_row(int(entry.name))):
                    self.rows[row.process.pid] = row
                    self._children.setdefault(row.parent, []).append(row)

    def __contains__(self, process: Process) -> bool:
        return process.pid in self.rows and self.rows[process.pid].process == process

    def children(self, parent: Process) -> list[Process]:
        if parent not in self:
            return []
        # The snapshot is not atomic, so the parent's pid may have been reused while /proc was read.
        # A real child is never older than its parent.
        rows = self._children.get(parent.pid, ())
        return [row.process for row in rows if row.process.start >= parent.start]

    def descendants(self, ancestor: Process) -> Iterator[Process]:
        pending = self.children(ancestor)
        while pending:
            yield (process := pending.pop())
            pending += self.children(process)
