"""`lease-reaper gpus` with no cluster, and `lease-reaper usage`. Neither calls Ray.

Both print what the operator has stored, and need only the role `view`.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from lease_reaper.kube.api import Api, Login
from lease_reaper.model.errors import UsageError
from lease_reaper.model.text import counted, printable
from lease_reaper.reports import fleet_display, usage_display
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.fleet import list_reports, list_usage, with_unreported
from lease_reaper.reports.usage_query import parse_key, parse_prices, parse_since
from lease_reaper.reports.usage_sums import UsageSummary, sum_usage
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings

_MOST_FAULTS = 5
# The exit code, as for `scan`, whose module would load the client for Ray.
_INCOMPLETE = 2


@dataclass(frozen=True)
class Scope:
    """The namespace that the flags name, or all of them."""

    settings: Settings
    login: Login
    everywhere: bool

    @property
    def namespace(self) -> str | None:
        return None if self.everywhere else self.settings.namespace or self.login.namespace()

    def __str__(self) -> str:
        return "any namespace" if self.everywhere else f"the namespace {self.namespace}"

    @property
    def hint(self) -> str:
        check = "Check that the operator runs, and read its log for refused writes."
        return check if self.everywhere else f"Try -n NAMESPACE or -A. {check}"


def show_gpus(scope: Scope, selector: str) -> int:
    output = scope.settings.output_format("table", "json", "html")
    reports = asyncio.run(_read_reports(scope, selector))
    if output == "json":
        print(json.dumps(fleet_display.fleet_document(reports), indent=2))
    elif output == "html":
        from lease_reaper.cli.page_file import print_fleet

        print_fleet(reports, scope.login, scope.namespace, selector)
    elif reports:
        print("\n".join(fleet_display.fleet_lines(reports)))
    faults = [f"{x.namespace}/{x.name}: {x.problem}" for x in reports if x.problem]
    if rest := faults[_MOST_FAULTS:]:
        more = counted(len(rest), "more report")
        faults[_MOST_FAULTS:] = [f"And {more} with a problem. --output json lists them all."]
    if not reports and selector:
        faults = [f"No GpuReport in {scope} matches -l {selector}."]
    elif not reports:
        faults = [f"No GpuReports in {scope}. {scope.hint}"]
    _warn(faults)
    return _INCOMPLETE if faults else 0


async def _read_reports(scope: Scope, selector: str) -> list[ClusterReport]:
    try:
        async with Api(scope.login) as api:
            reports = await list_reports(api, scope.namespace, selector)
            return await with_unreported(api, reports, scope.namespace, selector)
    except UsageError as error:
        one = "To read one Ray cluster without Kubernetes, give --address HOST:PORT or RAY_ADDRESS."
        raise UsageError(f"{error} {one}") from None


def show_usage(scope: Scope, since: str, by: str, prices: Sequence[str]) -> int:
    output = scope.settings.output_format("table", "json", "csv", "html")
    start, key, price_of = parse_since(since), parse_key(by), parse_prices(prices)
    if start > clock.wall_time():
        raise UsageError(f"--since {since!r} is in the future.")

    async def read() -> UsageSummary:
        async with Api(scope.login) as api:
            records = await list_usage(api, scope.namespace, start)
        return sum_usage(records, key, start, clock.wall_time(), price_of)

    summary = asyncio.run(read())
    is_counted, caveats = summary.counted_from is not None, list(usage_display.caveats(summary))
    if output == "json":
        print(json.dumps(usage_display.usage_document(summary), indent=2))
    elif output == "html":
        from lease_reaper.cli.page_file import print_usage

        print_usage(scope.login, scope.namespace, since, key, price_of)
    elif output == "csv":
        sys.stdout.write(usage_display.as_csv(summary))
        _warn(caveats if is_counted else [])
    elif is_counted:
        print("\n".join([*usage_display.usage_lines(summary), *[""] * bool(caveats), *caveats]))
    if not is_counted:
        _warn([f"No usage is recorded in {scope} since {summary.days[0].day}. {scope.hint}"])
    return 0 if is_counted else _INCOMPLETE


def _warn(faults: Sequence[str]) -> None:
    sys.stdout.flush()
    for fault in faults:
        print(f"lease-reaper: {printable(fault, 1000)}", file=sys.stderr)
