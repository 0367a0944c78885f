"""Tests of adding time to a day's GpuUsage: each second once, and a bounded number of rows."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_reaper.reports.gpu_usage import GpuUsageStatus, day_of
from lease_reaper.reports.usage_ledger import MOST_ROWS, RowKey, Stretch, add_to_day
from tests.fleet.samples import MIDNIGHT

KEY = RowKey("ray", None, "search", "alice", "H100", "busy")


def add(status, start, end, rates):
    add_to_day(status, day_of(MIDNIGHT), [Stretch(MIDNIGHT + start, MIDNIGHT + end, (rates,))])


def seconds_by(status, field):
    sums = Counter()
    for row in status.rows:
        sums[getattr(row, field)] += row.gpu_seconds
    return sums


@given(st.lists(st.tuples(st.integers(-50, 200), st.integers(1, 60)), max_size=12))
def test_periods_in_any_order_and_with_any_overlap_count_each_second_of_the_day_once(periods):
    status = GpuUsageStatus()
    for start, length in periods:
        add(status, start, start + length, {KEY: 2})
    seconds = {x for start, length in periods for x in range(max(0, start), start + length)}
    assert seconds_by(status, "state")["busy"] == 2 * len(seconds)
    assert sum(end - start for start, end in status.spans) == len(seconds)


def test_periods_that_overlap_within_one_write_count_once():
    status, periods = GpuUsageStatus(), [(MIDNIGHT, MIDNIGHT + 10), (MIDNIGHT + 5, MIDNIGHT + 20)]
    add_to_day(status, day_of(MIDNIGHT), [Stretch(a, b, ({KEY: 1},)) for a, b in periods])
    assert seconds_by(status, "state") == {"busy": 20}


def test_the_small_rows_become_other_and_keep_their_user_team_model_and_state():
    status = GpuUsageStatus()
    add(status, 0, 1, {KEY._replace(cluster=f"job-{n}"): n for n in range(1, 301)})
    assert len(status.rows) == MOST_ROWS + 1
    assert seconds_by(status, "cluster")["other"] == sum(range(101))
    assert seconds_by(status, "user") == {"alice": sum(range(301))}


@pytest.mark.parametrize("field", ["user", "team", "model"])
def test_the_rows_stay_few_and_the_states_exact_whatever_names_people_choose(field):
    status = GpuUsageStatus()
    add(status, 0, 1, {KEY._replace(**{field: str(n)}): 1 for n in range(5000)})
    assert len(status.rows) == MOST_ROWS + 1
    assert seconds_by(status, "state") == {"busy": 5000}


def test_a_large_job_that_starts_when_the_rows_are_full_gets_a_row_of_its_own():
    status = GpuUsageStatus()
    add(status, 0, 3600, {KEY._replace(cluster=f"job-{n}"): 1 for n in range(MOST_ROWS)})
    for start in range(3600, 7200, 300):
        add(status, start, start + 300, {KEY: 8})
    assert seconds_by(status, "cluster")["ray"] == 8 * 3600
