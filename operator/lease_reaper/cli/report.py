"""`lease-reaper report` prints the operator's stored LeaseReports. It never calls Ray."""

import asyncio
import sys

from lease_reaper.kube.api import REPORTS, Api, Login
from lease_reaper.model.errors import UsageError
from lease_reaper.model.names import RayName
from lease_reaper.reports import audit_report
from lease_reaper.reports.display import Report
from lease_reaper.reports.usage_query import parse_since
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from lease_reaper.views import table
from lease_reaper.views.documents import timestamp


def run(
    settings: Settings, login: Login, name: str | None, since: str | None, *, everywhere: bool
) -> None:
    output = settings.output_format("table", "json", "csv", "markdown")
    wanted = None if name is None else RayName.parse(name)
    start = None if since is None else parse_since(since)
    reports, scope = asyncio.run(_fetch(settings, login, everywhere))
    hint = "Is the operator running?" if everywhere else "Try -A for every namespace."
    if wanted and not (reports := [each for each in reports if each.is_of(wanted)]):
        raise UsageError(f"There is no LeaseReport of {wanted} in {scope}. {hint}")
    if not reports:
        print(f"lease-reaper: No LeaseReports in {scope}. {hint}", file=sys.stderr)
    if start is not None:
        reports = [recent for each in reports if (recent := each.since(start))]
    if output == "json":
        sys.stdout.write(audit_report.as_json(reports))
    elif output == "csv":
        sys.stdout.write(audit_report.as_csv(reports))
    elif reports and output == "markdown":
        sys.stdout.write(audit_report.as_markdown(reports, timestamp(clock.wall_time())))
    elif reports:
        audit_report.print_table(reports, table.console())


async def _fetch(settings: Settings, login: Login, everywhere: bool) -> tuple[list[Report], str]:
    async with Api(login) as api:
        if not await api.serves(REPORTS):
            raise UsageError("This cluster has no LeaseReport CRD. Install the chart first.")
        namespace = None if everywhere else settings.namespace or login.namespace()
        reports = [Report.read(body, login) async for body in api.list(REPORTS, namespace)]
    return reports, f"the namespace {namespace}" if namespace else "any namespace"
