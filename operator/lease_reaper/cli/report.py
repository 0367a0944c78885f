"""`lease-reaper report`."""

import asyncio
import sys
import time

from lease_reaper.core.errors import UsageError
from lease_reaper.kube.api import REPORTS, Api, default_namespace
from lease_reaper.reporting import audit_report, table
from lease_reaper.reporting.audit_report import Report
from lease_reaper.reporting.documents import timestamp
from lease_reaper.settings import Settings


def run(settings: Settings, *, everywhere: bool, context: str | None) -> None:
    output = settings.output_format("table", "json", "csv", "markdown")
    reports, scope = asyncio.run(_fetch(settings, everywhere, context))
    if not reports:
        hint = "Is the operator running?" if everywhere else "Try -A for every namespace."
        print(f"lease-reaper: No LeaseReports in {scope}. {hint}", file=sys.stderr)
    if output == "json":
        sys.stdout.write(audit_report.as_json(reports))
    elif output == "csv":
        sys.stdout.write(audit_report.as_csv(reports))
    elif reports and output == "markdown":
        sys.stdout.write(audit_report.as_markdown(reports, timestamp(time.time())))
    elif reports:
        audit_report.print_table(reports, table.console())


async def _fetch(
    settings: Settings, everywhere: bool, context: str | None
) -> tuple[list[Report], str]:
    async with Api(context) as api:
        if not await api.serves(REPORTS):
            raise UsageError("This cluster has no LeaseReport CRD. Install the chart first.")
        namespace = None if everywhere else settings.namespace or default_namespace(context)
        reports = [Report.read(body) async for body in api.list(REPORTS, namespace)]
    return reports, f"the namespace {namespace}" if namespace else "any namespace"
