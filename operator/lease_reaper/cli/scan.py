"""`lease-reaper scan` checks one cluster once, and gives the result as its exit code.

It exits 0 only if it checked everything and no leak is left. If any part could not be checked, it
exits 2.
"""

import asyncio
import json

from lease_reaper.cli import wiring
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.text import counted
from lease_reaper.runtime.signals import StopSignal
from lease_reaper.scanner import events
from lease_reaper.scanner.status import Status
from lease_reaper.settings import Settings
from lease_reaper.views import sentences, table
from lease_reaper.views.documents import SCHEMA, status_document

NO_LEAK, LEAK, INCOMPLETE = 0, 1, 2
_MAX_PRINTED_ERRORS = 10
# How long a scan by name waits for the GCS to come back, if the head is replaced during the scan.
_WAIT_FOR_HEAD_SECONDS = 180


def run(settings: Settings, where: wiring.Where) -> int:
    output = settings.output_format("table", "json")
    status, cut_short = asyncio.run(_scan(settings, where))
    complete = status.complete and not cut_short
    if output == "json":
        document = {"schema": SCHEMA, **status_document(status), "complete": complete}
        print(json.dumps(document, indent=2))
    elif status.nodes:
        table.print_findings(status, table.console(), complete=complete)
    print_faults([cut_short] if cut_short else _faults(status))
    if not complete:
        return INCOMPLETE
    return LEAK if any(finding.outcome.is_leaking for finding in status.findings) else NO_LEAK


async def _scan(settings: Settings, where: wiring.Where) -> tuple[Status, str | None]:
    """Run the scan. Return its last status and, if it was cut short, the reason."""
    progress = table.console(stderr=True)

    def show(event: events.Event) -> None:
        # Errors and proven findings are printed once, at the end.
        if isinstance(event, events.FindingChanged):
            if event.finding.outcome is not Outcome.SUSPECT:
                return
        elif isinstance(event, events.NotInspected):
            return
        progress.print(sentences.sentence(event), soft_wrap=True, style="dim")

    async with wiring.way_to(settings, where) as way:
        cluster = wiring.scanner(way, show, once=True)
        if notice := way.held_notice:
            progress.print(notice, soft_wrap=True)
        interrupted = asyncio.create_task(StopSignal().wait())
        scanning = cluster.start(once=True, patience=_WAIT_FOR_HEAD_SECONDS if where.name else 0)
        with progress.status("Comparing the raylets' leases with their owners"):
            done, _ = await asyncio.wait(
                [scanning, interrupted],
                timeout=settings.scan_timeout_seconds,
                return_when=asyncio.FIRST_COMPLETED,
            )
            await cluster.stop()
    if scanning in done:
        return cluster.status(), None
    if interrupted in done:
        return cluster.status(), "The scan was interrupted."
    return cluster.status(), "The scan ran out of time. Raise LEASE_REAPER_SCAN_TIMEOUT_SECONDS."


def _faults(status: Status) -> list[str]:
    if status.error:
        return [str(status.error)]
    if not status.nodes:
        return ["The GCS lists no live node. Wait for the head to start."]
    return [sentences.not_inspected(each.node, each.error) for each in status.nodes if each.error]


def print_faults(faults: list[str]) -> None:
    if len(faults) > _MAX_PRINTED_ERRORS:
        rest = counted(len(faults) - _MAX_PRINTED_ERRORS, "more node")
        faults = [*faults[:_MAX_PRINTED_ERRORS], f"And {rest}. --output json lists them all."]
    for fault in faults:
        table.console(stderr=True).print(f"lease-reaper: {fault}", soft_wrap=True)
