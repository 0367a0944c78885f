"""Tests of how the work of many clusters is spread out."""

import asyncio

import pytest

from lease_reaper.runtime import clock
from lease_reaper.runtime.pace import Pace

pytestmark = pytest.mark.looptime


async def test_the_first_begins_at_once_and_each_other_after_the_time_of_those_before_it():
    pace, began = Pace(), clock.now()

    async def begin(seconds):
        await pace.wait_and_spend(seconds)
        return round(clock.now() - began, 3)

    assert await asyncio.gather(begin(0.5), begin(2), begin(1)) == [0, 0.5, 2.5]
    assert not pace.is_open
    # A quiet time is not saved up for a later burst.
    await asyncio.sleep(60)
    assert await asyncio.gather(begin(1), begin(1)) == [62.5, 63.5]
