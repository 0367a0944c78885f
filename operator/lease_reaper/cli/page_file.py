"""`--output html` prints the page as one file, which has every view and loads nothing else.

A view that its command does not need, and that cannot be read, says so in the file.
"""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lease_reaper.account.holders import Allocation
from lease_reaper.cli import wiring
from lease_reaper.cli.ui import scope_of
from lease_reaper.kube.api import Api, ApiError, Login
from lease_reaper.page import problems
from lease_reaper.page.live_source import NO_HISTORY, live_cluster
from lease_reaper.page.render import render_file
from lease_reaper.page.snapshot import History, Scope, Snapshot
from lease_reaper.page.stored_source import read_history, read_snapshot, snapshot_of
from lease_reaper.page.usage_view import DEFAULT_PERIOD
from lease_reaper.page.view import View
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.usage_query import parse_since
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings


def print_cluster(allocation: Allocation, settings: Settings, where: wiring.Where) -> None:
    scope, now = scope_of(settings, where), clock.wall_time()
    _print(Snapshot(scope, now, [live_cluster(allocation, scope, now)]), NO_HISTORY, View())


def print_fleet(
    reports: Sequence[ClusterReport], login: Login, namespace: str | None, selector: str
) -> None:
    scope = Scope(namespace, selector=selector, context=login.context)

    async def read() -> tuple[Snapshot, History]:
        async with Api(login) as api:
            snapshot = await snapshot_of(reports, api, scope)
            if selector:
                return snapshot, History(problem=problems.NO_HISTORY_BY_LABEL)
            try:
                return snapshot, await read_history(api, scope, parse_since(DEFAULT_PERIOD))
            except ApiError as error:
                return snapshot, History(problem=problems.of_error(error, scope, "gpuusages"))

    _print(*asyncio.run(read()), View())


def print_usage(
    login: Login, namespace: str | None, since: str, by: str, prices: Mapping[str, float]
) -> None:
    scope = Scope(namespace, context=login.context)

    async def read() -> tuple[Snapshot, History]:
        async with Api(login) as api:
            history = await read_history(api, scope, parse_since(since))
            try:
                return await read_snapshot(api, scope), history
            except ApiError as error:
                problem = problems.of_error(error, scope, "gpureports")
                return Snapshot(scope, problem=problem), history

    price = {model: str(amount) for model, amount in prices.items()}
    _print(*asyncio.run(read()), View("usage", since=since, by=by, price=price))


def _print(snapshot: Snapshot, history: History, first: View) -> None:
    # The file is for other people, who have no use for a path on this machine.
    snapshot = replace(snapshot, scope=replace(snapshot.scope, kubeconfig=None))
    text = render_file(snapshot, history, first, clock.wall_time())
    # ASCII survives any encoding that the shell gives stdout.
    sys.stdout.write(text.encode("ascii", "xmlcharrefreplace").decode() + "\n")
