"""Tests of which seconds the counter takes as counted, and of how it stores them."""

import pytest

from lease_reaper.controller.usage import UsageCounter
from lease_reaper.kube.api import GPU_USAGES, ApiError
from lease_reaper.reports.gpu_usage import GpuUsage
from lease_reaper.reports.usage_ledger import RowKey, Stretch
from lease_reaper.reports.usage_store import store_usage
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from tests.fleet.samples import HOUR, MIDNIGHT
from tests.simulation.api_server import ApiServer

ONE_GPU = {RowKey("ray", None, "team", None, None, "busy"): 1}
NOON = MIDNIGHT + 12 * HOUR


class Stage:
    """A counter, with the API that it calls. Times are in seconds from noon."""

    def __init__(self):
        self.server, self.now, self.rates = ApiServer(), 0, {"team": [ONE_GPU]}
        self.counter = UsageCounter(self, Settings(), lambda: self.rates)
        # Coroutines to await between a read and its write, one for each read.
        self.meanwhile = []

    async def get(self, *arguments):
        stored = self.server.get(*arguments)
        if self.meanwhile:
            await self.meanwhile.pop()
        return stored

    async def create(self, *arguments):
        return self.server.create(*arguments)

    async def replace(self, *arguments):
        return self.server.replace(*arguments)

    def tick(self, *times):
        for self.now in times:
            self.counter.tick()

    async def stored(self):
        """Store what was counted, and return the counted periods and the GPU-seconds."""
        await self.counter.flush(5)
        [status] = (GpuUsage.read(each).status for each in self.server.list(GPU_USAGES))
        spans = [(start - NOON, end - NOON) for start, end in status.spans]
        return spans, sum(row.gpu_seconds for row in status.rows)


@pytest.fixture
def stage(monkeypatch):
    stage = Stage()
    monkeypatch.setattr(clock, "wall_time", lambda: NOON + stage.now)
    return stage


async def test_time_in_which_the_process_was_stopped_is_missing(stage):
    stage.tick(0, 5, 600, 605)
    assert await stage.stored() == ([(0, 5), (600, 605)], 10)


async def test_a_clock_that_goes_back_counts_no_second_twice_and_never_lowers_the_metric(stage):
    stage.tick(0, 5, 10, 2)
    assert stage.counter.totals["team", "unknown"]["busy"] == 10
    stage.tick(7, 12)
    assert await stage.stored() == ([(0, 12)], 12)


async def test_time_before_a_replica_leads_is_not_counted(stage):
    rates, stage.rates = stage.rates, None
    stage.tick(0)
    stage.rates = rates
    stage.tick(5, 10)
    assert await stage.stored() == ([(5, 10)], 5)
    assert stage.counter.totals["team", "unknown"]["busy"] == 5


async def test_time_in_which_a_clusters_first_read_is_awaited_is_missing(stage):
    stage.rates = {"team": [ONE_GPU, None]}
    stage.tick(0, 5)
    stage.rates = {"team": [ONE_GPU, ONE_GPU]}
    stage.tick(10)
    assert await stage.stored() == ([(5, 10)], 10)


async def test_a_new_namespace_had_no_gpus_only_for_as_long_as_this_replica_has_counted(stage):
    rates, stage.rates = stage.rates, {}
    stage.tick(0, 5)
    stage.rates = rates
    stage.tick(10)
    assert await stage.stored() == ([(0, 10)], 5)


async def test_a_period_that_spans_midnight_is_stored_on_both_days(stage):
    await store_usage(stage, "team", [Stretch(MIDNIGHT - 2, MIDNIGHT + 3, (ONE_GPU,))])
    records = map(GpuUsage.read, stage.server.list(GPU_USAGES))
    assert [row.gpu_seconds for each in records for row in each.status.rows] == [2, 3]


async def test_time_that_is_counted_during_a_write_is_stored_by_the_next(stage):
    async def tick():
        stage.tick(10)

    stage.tick(0, 5)
    stage.meanwhile = [tick()]
    assert await stage.stored() == ([(0, 5)], 5)
    assert await stage.stored() == ([(0, 10)], 10)


async def test_a_write_does_not_undo_what_another_operator_stored_since_its_read(stage):
    stage.tick(0, 5)
    await stage.stored()
    stage.tick(10)
    stage.meanwhile = [store_usage(stage, "team", [Stretch(NOON + 8, NOON + 20, (ONE_GPU,))])]
    assert await stage.stored() == ([(0, 5), (8, 20)], 17)
    assert await stage.stored() == ([(0, 20)], 20)


async def test_time_that_could_never_be_stored_does_not_become_zero_later(stage):
    async def refuse():
        raise ApiError(403, "It is forbidden.")

    stage.tick(0, 5)
    rates, stage.rates = stage.rates, {}
    stage.tick(*range(10, 3 * HOUR + 1, 5))
    stage.meanwhile = [refuse()]
    await stage.counter.flush(5)
    stage.rates = rates
    stage.tick(3 * HOUR + 5)
    assert await stage.stored() == ([(5, 3 * HOUR + 5)], 5)
