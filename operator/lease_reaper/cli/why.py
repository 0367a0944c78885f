"""`lease-reaper why` says why work waits, node by node. It only reads."""

import asyncio
import json
import math

from lease_reaper.cli import wiring
from lease_reaper.cli.reading import read_allocation
from lease_reaper.cli.scan import INCOMPLETE, print_faults
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from lease_reaper.views import allocation_table, sentences, table
from lease_reaper.views.why import answer_document, answer_for, print_answer

NOT_FOUND = 1


def run(settings: Settings, where: wiring.Where, resource: str, name: str | None) -> int:
    output = settings.output_format("table", "json")
    # The raylets are asked only for the jobs of running tasks, which matter only with a name.
    most_to_ask = (
        0 if name is None else math.inf if output == "json" else allocation_table.MOST_NODES
    )
    allocation = asyncio.run(read_allocation(settings, where, resource, most_to_ask))
    answer = answer_for(allocation, name)
    if output == "json":
        print(json.dumps(answer_document(answer), indent=2))
    elif allocation.complete or allocation.nodes or allocation.other_resources or answer.waiting:
        print_answer(answer, table.console(narrow=True), clock.wall_time())
    unread = [sentences.not_inspected(x.node, x.error) for x in allocation.nodes if x.error]
    print_faults([*map(str, allocation.errors), *unread])
    if not allocation.complete:
        return INCOMPLETE
    return 0 if answer.is_found else NOT_FOUND
