"""Tests of the sums of GpuUsage records: by key, by day, with prices, and with missing time."""

import pytest

from lease_reaper.model.errors import UsageError
from lease_reaper.reports.usage_display import caveats
from lease_reaper.reports.usage_query import parse_key, parse_prices, parse_since
from lease_reaper.reports.usage_sums import sum_usage
from tests.fleet.samples import DAY, HOUR, MIDNIGHT, record

ROWS = [
    {"gpuSeconds": 4 * HOUR},
    {"gpuSeconds": 2 * HOUR, "state": "idle", "user": "bob", "owner": "rayjob/tune"},
    {"gpuSeconds": HOUR, "state": "free", "user": None, "model": "T4"},
]
RECORDS = [
    record("a", [(MIDNIGHT, MIDNIGHT + DAY)], ROWS),
    record("b", [(MIDNIGHT, MIDNIGHT + DAY)], [{"gpuSeconds": HOUR, "team": "a", "user": None}]),
]


@pytest.mark.parametrize(
    ("by", "hours"),
    [
        ("team", {"a": 8}),
        ("namespace", {"a": 7, "b": 1}),
        ("user", {"alice": 4, "bob": 2, "nobody": 1, "unknown": 1}),
        ("model", {"H100": 7, "T4": 1}),
        ("cluster", {"a/ray": 5, "a/rayjob/tune": 2, "b/ray": 1}),
    ],
)
def test_hours_are_summed_by_each_key(by, hours):
    summary = sum_usage(RECORDS, by, MIDNIGHT + HOUR, MIDNIGHT + DAY - 1)
    assert [(key, x.total) for key, x in summary.groups.items()] == list(hours.items())
    assert summary.missing_seconds == 0


def test_a_model_with_no_price_is_named_and_left_out_of_the_cost():
    summary = sum_usage(RECORDS, "team", MIDNIGHT, MIDNIGHT + DAY, {"h100": 3}, {"namespace": "a"})
    assert (summary.total.cost, summary.total.idle_cost, summary.total.unpriced) == (18, 6, 1)
    assert summary.unpriced_models == ["T4"]


def test_time_with_no_operator_is_missing_and_the_last_few_minutes_are_not():
    today = MIDNIGHT + 2 * DAY
    records = [
        record("a", [(MIDNIGHT, MIDNIGHT + HOUR), (MIDNIGHT + 3 * HOUR, MIDNIGHT + DAY)]),
        record("a", [(today, today + 2 * HOUR)]),
        # This namespace had no cluster before, which is not missing time.
        record("new", [(today + HOUR, today + 2 * HOUR)], ROWS),
    ]
    days = sum_usage(records, "team", MIDNIGHT, today + 2 * HOUR + 200).days
    assert [(x.missing_seconds, x.is_counted) for x in days] == [
        (2 * HOUR, True),
        (DAY, False),
        (0, True),
    ]
    assert sum_usage(records, "team", today, today + 5 * HOUR).missing_seconds == 3 * HOUR


def test_time_that_one_namespace_lacks_is_missing_although_another_has_it():
    records = [RECORDS[0], record("b", [(MIDNIGHT, MIDNIGHT + HOUR)], ROWS)]
    assert sum_usage(records, "team", MIDNIGHT, MIDNIGHT + 4 * HOUR).missing_seconds == 3 * HOUR


def test_the_day_of_a_damaged_record_is_missing_and_the_record_is_named():
    damaged = record("b", [(MIDNIGHT, MIDNIGHT + DAY)], [{"gpuSeconds": -1}])
    summary = sum_usage([RECORDS[0], damaged], "team", MIDNIGHT, MIDNIGHT + 4 * HOUR)
    assert (summary.total.total, summary.missing_seconds) == (7, 4 * HOUR)
    assert "b/2027-01-15" in "".join(caveats(summary))


def test_a_record_does_not_vouch_for_other_days_than_its_own():
    records = [record("a", [(MIDNIGHT, MIDNIGHT + 9 * DAY)], ROWS)]
    assert sum_usage(records, "team", MIDNIGHT, MIDNIGHT + 2 * DAY).missing_seconds == DAY


def test_with_no_record_the_whole_period_is_missing():
    assert sum_usage([], "team", MIDNIGHT, MIDNIGHT + HOUR).missing_seconds == HOUR


@pytest.mark.parametrize(
    "text", ["H100", "=3", "H100=", "H100=-1", "H100=nan", "H100=inf", "a=$3", "H100=3,T4=1"]
)
def test_a_wrong_price_is_refused(text):
    with pytest.raises(UsageError, match="MODEL=PER_HOUR"):
        parse_prices([text])


def test_the_other_parts_of_a_query_are_checked():
    assert parse_since("2027-01-15") == MIDNIGHT
    with pytest.raises(UsageError, match="given twice"):
        parse_prices(["T4=1", "t4=2"])
    with pytest.raises(UsageError, match="team, user"):
        parse_key("job")
