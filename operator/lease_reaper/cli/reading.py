"""Reads one cluster's `Allocation` for the commands that show it, with progress on stderr."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial

from rich.console import Console

from lease_reaper.account.holders import Allocation
from lease_reaper.cli import wiring
from lease_reaper.model.errors import Cause, ReadError, UsageError
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.ports import Ray
from lease_reaper.reads.session import Session
from lease_reaper.runtime import tasks
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.scanner.sampler import sample
from lease_reaper.settings import Settings
from lease_reaper.views import table

# When stderr is not a terminal, a line of progress is printed this often.
_PROGRESS_LINE_SECONDS = 3


async def read_allocation(
    settings: Settings,
    where: wiring.Where,
    resource: str = "GPU",
    most_to_ask: float = math.inf,
    *,
    quiet: bool = False,
    sample_seconds: float | None = None,
) -> Allocation:
    """Read the cluster once. A read that fails is among the errors of the result.

    A user who may not reach a named cluster gets the account in its GpuReport, with a notice.
    `most_to_ask` limits the raylets that are asked only for task names. With `quiet`, as for a
    server, no progress is shown and signals are left to the caller. With `sample_seconds`, the use
    of the GPUs is measured for that long.
    """
    if resource.lower() == "object_store_memory":
        raise UsageError(
            "--resource cannot be object_store_memory, because objects hold that, and no actor or "
            "task does. To see the objects, run `ray memory` in the head pod."
        )
    progress = _Progress(table.console(stderr=True))

    async def read_once(ray: Ray, tuning: Tuning) -> Allocation:
        progress.reader = AllocationReader(Session(ray, tuning), resource, most_to_ask)
        allocation = await progress.reader.read()
        progress.sample_seconds = sample_seconds
        return allocation

    async def read_live() -> Allocation:
        async with wiring.way_to(settings, where) as way, way.connect() as ray:
            once = partial(read_once, ray, way.tuning)
            return await (sample(ray, once, sample_seconds) if sample_seconds else once())

    async def read() -> Allocation:
        try:
            if where.name and resource.upper() == "GPU" and not sample_seconds:
                return await _read_beside_the_report(settings, where, read_live)
            return await read_live()
        except ReadError as error:
            return Allocation(resource, errors=[error])

    if quiet:
        return await read()
    reading, interrupted = asyncio.create_task(read()), asyncio.create_task(StopSignal().wait())
    showing = asyncio.create_task(progress.show())
    try:
        await asyncio.wait([reading, interrupted], return_when=asyncio.FIRST_COMPLETED)
        if reading.done():
            return reading.result()
        error = ReadError(Cause.PARTIAL, "The command was interrupted.")
        return Allocation(resource, errors=[error])
    finally:
        await tasks.cancel(showing, reading)


async def _read_beside_the_report(
    settings: Settings, where: wiring.Where, read_live: Callable[[], Awaitable[Allocation]]
) -> Allocation:
    """Take use from the cluster's GpuReport, and everything if the user may not reach Ray."""
    # These load the Kubernetes client, which a read by address does without.
    from lease_reaper.cli import from_report
    from lease_reaper.kube.api import ApiError

    finding = asyncio.create_task(from_report.find_reports(settings, where))
    try:
        return from_report.with_reported_use(await read_live(), await finding)
    except (ApiError, ReadError) as error:
        is_refused = (
            error.status == 403
            if isinstance(error, ApiError)
            else error.cause is Cause.NO_CREDENTIALS
        )
        if not is_refused:
            raise
        if reports := await finding:
            return from_report.instead_of_a_live_read(reports)
        fault = f"{str(error).rstrip('.')}. No GpuReport of the cluster can be read either."
        if isinstance(error, ApiError):
            raise ApiError(error.status, fault) from None
        raise ReadError(error.cause, fault) from None
    finally:
        await tasks.cancel(finding)


class _Progress:
    """Shows progress on stderr: a spinner on a terminal, and otherwise a line every few seconds."""

    def __init__(self, console: Console) -> None:
        self.reader: AllocationReader | None = None
        self.sample_seconds: float | None = None
        self._console = console

    def __str__(self) -> str:
        if self.sample_seconds:
            return f"Measuring the use of the GPUs for {self.sample_seconds:g} s"
        if not (self.reader and self.reader.nodes):
            return "Connecting to the GCS"
        return f"Read the dumps of {self.reader.done} of {len(self.reader.nodes)} nodes"

    async def show(self) -> None:
        while not self._console.is_terminal:
            await asyncio.sleep(_PROGRESS_LINE_SECONDS)
            self._console.print(f"{self}.")
        with self._console.status(str(self)) as spinner:
            while True:
                await asyncio.sleep(0.1)
                spinner.update(str(self))
