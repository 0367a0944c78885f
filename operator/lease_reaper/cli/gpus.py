"""`lease-reaper gpus` says who holds a cluster's GPUs, and who waits for them. It only reads."""

import asyncio
import json
import math

from rich.console import Console

from lease_reaper.account.holders import Allocation
from lease_reaper.cli import wiring
from lease_reaper.cli.scan import INCOMPLETE, print_faults
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.settings import Settings
from lease_reaper.views import allocation_table, sentences, table
from lease_reaper.views.allocation_document import allocation_document

# When stderr is not a terminal, a line of progress is printed this often.
_PROGRESS_LINE_SECONDS = 3


def run(settings: Settings, where: wiring.Where, resource: str) -> int:
    output = settings.output_format("table", "json")
    # A table shows only a few nodes, so tasks are read only for that many.
    most_to_ask = math.inf if output == "json" else allocation_table.MOST_NODES
    allocation = asyncio.run(_read(settings, where, resource, most_to_ask))
    if output == "json":
        print(json.dumps(allocation_document(allocation), indent=2))
    elif allocation.nodes or allocation.other_resources:
        allocation_table.print_allocation(allocation, table.console(narrow=True), clock.wall_time())
    unread = [sentences.not_inspected(x.node, x.error) for x in allocation.nodes if x.error]
    print_faults([*map(str, allocation.errors), *unread])
    return 0 if allocation.complete else INCOMPLETE


async def _read(
    settings: Settings, where: wiring.Where, resource: str, most_to_ask: float
) -> Allocation:
    progress = _Progress(table.console(stderr=True))

    async def read() -> Allocation:
        async with wiring.way_to(settings, where) as way, way.connect() as ray:
            progress.reader = AllocationReader(Session(ray, way.tuning), resource, most_to_ask)
            return await progress.reader.read()

    reading, interrupted = asyncio.create_task(read()), asyncio.create_task(StopSignal().wait())
    showing = asyncio.create_task(progress.show())
    try:
        await asyncio.wait([reading, interrupted], return_when=asyncio.FIRST_COMPLETED)
        if not reading.done():
            raise ReadError(Cause.PARTIAL, "The command was interrupted.")
        return reading.result()
    except ReadError as error:
        return Allocation(resource, errors=[error])
    finally:
        await tasks.cancel(showing, reading)


class _Progress:
    """Shows progress on stderr: a spinner on a terminal, and otherwise a line every few seconds."""

    def __init__(self, console: Console) -> None:
        self.reader: AllocationReader | None = None
        self._console = console

    def __str__(self) -> str:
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
