"""Reads the processes of this PID namespace from /proc.

Pids are reused, so a process is always a pid together with its start time (safety rule 4).
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Process(NamedTuple):
    """It stays the same process for as long as it lives, and is never another."""

    pid: int
    # In clock ticks since boot, which no change of the wall clock moves.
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
        """Nothing, if it is gone or is not ours to look at."""
        found = set()
        with contextlib.suppress(OSError):
            for link in os.scandir(self.folder / "fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(link.path))  # noqa: PTH115
        return found if self.is_alive() else set()


class Row(NamedTuple):
    """What /proc/PID/stat says of a process."""

    process: Process
    parent: int
    name: str


def read_row(pid: int) -> Row | None:
    """None for a process that is gone. A defunct one holds nothing, and counts as gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            stat = file.read(2048)
    except (FileNotFoundError, ProcessLookupError):
        return None
    # The name may hold anything, brackets included.
    front, _, back = stat.rpartition(b") ")
    fields = back.split()
    # A main thread that has exited shows as defunct while other threads still hold the files.
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    name = front.partition(b" (")[2].decode(errors="replace")
    return Row(Process(pid, int(fields[19])), int(fields[1]), name)


class Table:
    """A snapshot of /proc."""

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
        # The snapshot is not atomic. A child is never older than its parent.
        rows = self._children.get(parent.pid, ())
        return [row.process for row in rows if row.process.start >= parent.start]

    def descendants(self, ancestor: Process) -> Iterator[Process]:
        pending = self.children(ancestor)
        while pending:
            yield (process := pending.pop())
            pending += self.children(process)
