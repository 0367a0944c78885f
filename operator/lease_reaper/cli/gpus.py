"""`lease-reaper gpus` says who holds a cluster's GPUs, and who waits for them. It only reads."""

import asyncio
import json
import math

from lease_reaper.cli import wiring
from lease_reaper.cli.reading import read_allocation
from lease_reaper.cli.scan import INCOMPLETE, print_faults
from lease_reaper.model.errors import UsageError
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from lease_reaper.views import allocation_table, sentences, table
from lease_reaper.views.allocation_document import allocation_document


def run(settings: Settings, where: wiring.Where, resource: str, sample: float | None) -> int:
    output = settings.output_format("table", "json", "html")
    if output == "html" and resource.upper() != "GPU":
        raise UsageError(
            "--output html shows only GPUs. Leave out --resource, or use table or json."
        )
    # A table shows only a few nodes, so tasks are read only for that many.
    most_to_ask = allocation_table.MOST_NODES if output == "table" else math.inf
    reading = read_allocation(settings, where, resource, most_to_ask, sample_seconds=sample)
    allocation = asyncio.run(reading)
    if output == "json":
        print(json.dumps(allocation_document(allocation), indent=2))
    elif output == "html":
        from lease_reaper.cli.page_file import print_cluster

        print_cluster(allocation, settings, where)
    elif allocation.nodes or allocation.other_resources:
        allocation_table.print_allocation(allocation, table.console(narrow=True), clock.wall_time())
    else:
        print_faults(list(allocation.notices))
    unread = [sentences.not_inspected(x.node, x.error) for x in allocation.nodes if x.error]
    print_faults([*map(str, allocation.errors), *unread])
    return 0 if allocation.complete else INCOMPLETE
