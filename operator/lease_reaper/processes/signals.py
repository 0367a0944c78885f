"""Ends a process through a pidfd, so that no signal can reach another that reuses its pid.

Only `scanner/reap.py` may import this module.
"""

import asyncio
import contextlib
import logging
import os
import signal

from lease_reaper.model.errors import KillRefused
from lease_reaper.processes.table import Process
from lease_reaper.runtime import clock

log = logging.getLogger(__name__)

# Time to flush and close.
TERM_TO_KILL = 10

_escalations: set[asyncio.Task[None]] = set()


def terminate(process: Process, patience: float = TERM_TO_KILL) -> asyncio.Task[None] | None:
    """TERM now, and KILL if it is still there later. None if it was gone already."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return None
    except OSError as error:
        raise KillRefused(f"Pid {process.pid} cannot be opened: {error.strerror}.") from None
    with contextlib.ExitStack() as unless_escalating:
        unless_escalating.callback(os.close, pidfd)
        # Checked after opening: from then on the pidfd cannot come to mean another process.
        if not process.is_alive():
            return None
        _send(process, pidfd, signal.SIGTERM)
        unless_escalating.pop_all()
    task = asyncio.create_task(_escalate(process, pidfd, patience))
    _escalations.add(task)
    task.add_done_callback(_escalations.discard)
    return task


async def _escalate(process: Process, pidfd: int, patience: float) -> None:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, exited.set)
    try:
        if not await clock.wait(exited, patience):
            _send(process, pidfd, signal.SIGKILL)
    except KillRefused as refusal:
        log.warning("%s", refusal)
    finally:
        loop.remove_reader(pidfd)
        os.close(pidfd)


def _send(process: Process, pidfd: int, number: signal.Signals) -> None:
    try:
        signal.pidfd_send_signal(pidfd, number)
    except ProcessLookupError:
        return
    except OSError as error:
        fault = f"{number.name} cannot be sent to pid {process.pid}: {error.strerror}."
        raise KillRefused(f"{fault} Check that it runs as the sidecar's user.") from None
