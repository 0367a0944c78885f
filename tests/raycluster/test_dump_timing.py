"""Tests that a raylet's real dump period is found, even if the GCS's config gives another."""

import asyncio

import pytest

from lease_reaper.model.dump import Dump
from lease_reaper.raycluster.dump_timing import DumpTiming
from lease_reaper.runtime import clock

pytestmark = pytest.mark.looptime

STARTED = 5000


def periods(*dumps):
    """Return the estimated period after each dump, given as (serial number, raylet's age)."""
    timing, stamps = DumpTiming(10, STARTED), [(n, STARTED + age) for n, age in dumps]
    return [timing.stamped(Dump("", "", serial=n), at, at).period for n, at in stamps]


@pytest.mark.parametrize("period", [0.5, 1, 60])
async def test_the_period_follows_from_one_dump_and_the_raylets_start_time(period):
    assert periods((100, 100 * period)) == [period]


async def test_the_period_allows_for_dumps_that_were_not_fetched():
    assert periods((1, 4), (61, 64)) == [10, 1]


async def test_a_stall_or_a_step_of_the_nodes_clock_does_not_change_the_period():
    assert periods((10, 20), (11, 22), (12, 90), (13, 92), (14, 50), (15, 52)) == [2] * 6
    assert periods((10, 20), (11, 22), (12, 22.01), (13, 24.01)) == [2] * 4


async def test_a_raylet_without_statistics_has_the_period_of_the_gcs():
    assert periods((None, 100), (None, 101)) == [10, 10]


async def test_the_next_dump_is_predicted_to_a_tenth_of_a_second_from_whole_second_dates():
    timing, began = DumpTiming(10, 0), clock.now()
    for stamp, read in ((0.5, 0.9), (10.5, 11.02), (20.5, 21.7)):
        await asyncio.sleep(began + read - clock.now())
        dump = timing.stamped(Dump("", ""), STARTED + stamp, STARTED + int(read))
    assert 30.5 < dump.next_due - began < 30.6
