"""Ends a process that Ray no longer knows about, with SIGTERM and then SIGKILL.

The signals go through a pidfd, so they cannot reach another process that reuses the pid.
"""

import asyncio
import contextlib
import logging
import os
import signal
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.errors import KillRefused
from lease_reaper.model.outcomes import Hold
from lease_reaper.processes.table import Process
from lease_reaper.reads.ports import RayControl
from lease_reaper.remedies.remedy import Done, Remedy, Result, StillThere
from lease_reaper.runtime import clock

log = logging.getLogger(__name__)

# The time between SIGTERM and SIGKILL, in which the process can flush and close its files.
SECONDS_BEFORE_SIGKILL = 10

# The event loop keeps only weak references to its tasks.
_escalations: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class SignalProcess(Remedy[None]):
    """Sends SIGTERM to a process and, if it is still there 10 s later, SIGKILL."""

    process: Process

    # Time for both signals, and for a device driver to release the device.
    timeout_seconds = 18
    hold_after_failure = Hold.SURVIVED_SIGKILL

    def prepare(self, ray: RayControl, snapshot: NodeSnapshot) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def send(self, connection: None, cause: str) -> str | None:
        terminate(self.process)
        return None

    async def result(self, snapshot: NodeSnapshot) -> Result:
        return StillThere() if self.process.is_alive() else Done()


def terminate(process: Process, wait: float = SECONDS_BEFORE_SIGKILL) -> asyncio.Task[None] | None:
    """Send SIGTERM, and return the task that may send SIGKILL. None if the process has ended."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return None
    except OSError as error:
        raise KillRefused(f"Pid {process.pid} cannot be opened: {error.strerror}.") from None
    with contextlib.ExitStack() as unless_escalating:
        unless_escalating.callback(os.close, pidfd)
        # This is checked after opening, because an open pidfd always means the same process.
        if not process.is_alive():
            return None
        _send(process, pidfd, signal.SIGTERM)
        unless_escalating.pop_all()
    task = asyncio.create_task(_escalate(process, pidfd, wait))
    _escalations.add(task)
    task.add_done_callback(_escalations.discard)
    return task


async def _escalate(process: Process, pidfd: int, wait: float) -> None:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, exited.set)
    try:
        if not await clock.wait(exited, wait):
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
