"""Reads the operator's reports for the page, with the user's own Kubernetes rights.

It only lists. A request for the page never waits for the API server, except for the first read.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from lease_reaper.kube.api import CLUSTERS, REPORTS, Api, Login
from lease_reaper.model.errors import ReaperError
from lease_reaper.page import problems
from lease_reaper.page.snapshot import Cluster, History, Scope, Snapshot
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.display import Report
from lease_reaper.reports.fleet import list_if_possible, list_reports, list_usage, with_unreported
from lease_reaper.runtime import clock, tasks
from lease_reaper.settings import Settings

Read = TypeVar("Read", Snapshot, History)

_REPORT_SECONDS = 10
_USAGE_SECONDS = 60
# A large fleet is read less often, so that reading does not take most of the time.
_PAUSE_PER_SECOND_OF_READING = 10
_LONGEST_PAUSE_FACTOR = 5


async def read_snapshot(api: Api, scope: Scope, earlier: Sequence[Cluster] = ()) -> Snapshot:
    """Read the clusters of a scope. The work on a report is reused from `earlier` if it can be."""
    reports = await list_reports(api, scope.namespace, scope.selector)
    return await snapshot_of(reports, api, scope, earlier)


async def snapshot_of(
    reports: Sequence[ClusterReport], api: Api, scope: Scope, earlier: Sequence[Cluster] = ()
) -> Snapshot:
    """Add the findings to a scope's GpuReports, and the clusters that have no GpuReport."""
    reports = await with_unreported(api, reports, scope.namespace, scope.selector)
    stored = await list_if_possible(api, REPORTS, scope.namespace)
    leases = {(x.namespace, x.name): x for x in map(Report.read, stored or ())}
    if scope.name:
        reports = [each for each in reports if each.is_of(scope.name)]
        leases = {place: each for place, each in leases.items() if each.is_of(scope.name)}

    known = {_version(each.report): each for each in earlier}

    def cluster_of(report: ClusterReport) -> Cluster:
        cluster = known.get(_version(report)) or Cluster.of(report)
        return replace(cluster, leases=leases.get(report.report.place))

    # In a thread, so that a large fleet does not hold up the requests for the page.
    clusters = await asyncio.to_thread(lambda: [cluster_of(each) for each in reports])
    problem = None
    if not clusters:
        existing = await list_if_possible(api, CLUSTERS, scope.namespace, scope.selector)
        problem = problems.no_clusters(scope, is_certain=existing is not None)
    elif all(each.is_stale for each in reports):
        problem = problems.no_operator(scope)
    known_leases = None if stored is None else [*leases.values()]
    return Snapshot(scope, clock.wall_time(), clusters, known_leases, problem)


async def read_history(api: Api, scope: Scope, since: float = 0) -> History:
    records = await list_usage(api, scope.namespace, since)
    if name := scope.name:
        is_cluster = name.kind == "RayCluster"
        for record in records:
            record.status.rows = [
                row
                for row in record.status.rows
                if (row.cluster == name.name if is_cluster else row.owner == str(name))
            ]
    history = History.of(records, clock.wall_time())
    return history if records else replace(history, problem=problems.no_history(scope))


def _version(report: ClusterReport) -> object:
    return report.report.place, report.report.metadata.get("resourceVersion")


@dataclass
class _Poller(Generic[Read]):
    """Repeats one read. A failure keeps the last result only if the API server is merely away."""

    read: Callable[[Api, Read], Awaitable[Read]]
    # The result before any read has succeeded.
    nothing: Read
    scope: Scope
    plural: str
    seconds: float
    _latest: Read | None = None
    _has_tried: asyncio.Event = field(default_factory=asyncio.Event)

    async def latest(self) -> Read:
        await self._has_tried.wait()
        return self._latest or self.nothing

    async def run(self) -> None:
        """Log in again after each failure, since the user may have renewed their login."""
        while True:
            try:
                async with Api(Login(self.scope.context, self.scope.kubeconfig)) as api:
                    await self._repeat(api)
            except ReaperError as error:
                problem = problems.of_error(error, self.scope, self.plural)
                kept = self._latest if problem.is_passing else None
                self._latest = replace(kept or self.nothing, problem=problem)
                self._has_tried.set()
            await asyncio.sleep(min(self.seconds, _REPORT_SECONDS))

    async def _repeat(self, api: Api) -> None:
        while True:
            began = clock.now()
            self._latest = await self.read(api, self._latest or self.nothing)
            self._has_tried.set()
            pause = max(self.seconds, (clock.now() - began) * _PAUSE_PER_SECOND_OF_READING)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_FACTOR * self.seconds))


class StoredSource:
    """The page's source for clusters that have an operator."""

    def __init__(self, scope: Scope, settings: Settings) -> None:
        """The reads keep up with an operator that has been set to write very often."""
        self._snapshots = _Poller(
            lambda api, last: read_snapshot(api, scope, last.clusters),
            Snapshot(scope),
            scope,
            plural="gpureports",
            seconds=min(_REPORT_SECONDS, settings.gpu_report_interval_seconds),
        )
        self._histories = _Poller(
            lambda api, _: read_history(api, scope),
            History(),
            scope,
            plural="gpuusages",
            seconds=min(_USAGE_SECONDS, settings.usage_interval_seconds),
        )

    async def run(self) -> None:
        await tasks.for_each([self._snapshots.run, self._histories.run], lambda run: run(), 2)

    async def snapshot(self) -> Snapshot:
        return await self._snapshots.latest()

    async def history(self) -> History:
        return await self._histories.latest()
