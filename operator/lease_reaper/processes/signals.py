"""Ends a process through a pidfd, so that no signal can reach another that reuses its pid."""

import asyncio
import contextlib
import os
import signal

from lease_reaper.processes.table import Process

# Time to flush and close.
TERM_TO_KILL = 10

_escalations: set[asyncio.Task[None]] = set()


def terminate(process: Process, patience: float = TERM_TO_KILL) -> asyncio.Task[None] | None:
    """TERM now, and KILL if it is still there later. None if it was gone already."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return None
    # Checked after opening: from then on the pidfd cannot come to mean another process.
    if not process.is_alive():
        os.close(pidfd)
        return None
    _send(pidfd, signal.SIGTERM)
    task = asyncio.create_task(_escalate(pidfd, patience))
    _escalations.add(task)
    task.add_done_callback(_escalations.discard)
    return task


async def _escalate(pidfd: int, patience: float) -> None:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, exited.set)
    try:
        await asyncio.wait_for(exited.wait(), patience)
    except TimeoutError:
        _send(pidfd, signal.SIGKILL)
    finally:
        loop.remove_reader(pidfd)
        os.close(pidfd)


def _send(pidfd: int, number: signal.Signals) -> None:
    # Whether it worked is seen at the next look.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        signal.pidfd_send_signal(pidfd, number)
