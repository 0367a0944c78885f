"""Tests that reaps by the operator and by a person's command are each counted exactly once."""

import itertools
from dataclasses import replace

import pytest

from lease_reaper.kinds.orphaned_task import OrphanedTask
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.endings import Ending
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Outcome
from lease_reaper.reports.history import History
from lease_reaper.reports.manual_reap import Posted, Result
from lease_reaper.reports.models import ReportStatus
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import Finding
from lease_reaper.views.documents import finding_document

EVIDENCE = Evidence(reason="Its owner died.", grace=1, resources={"GPU": 2})
REAPED = Finding(
    OrphanedTask(), "ab", EVIDENCE, Node("cd", "127.0.0.9"), Outcome.REAPED, None, 1e9, 1e9
)
OWN = [events.FindingChanged(REAPED, None), events.Reclaimed({("orphaned-task", "GPU"): 2})]


def manual(finding):
    results = [{"finding": finding_document(finding)}, {"reclaimed": {"GPU": 2}}]
    return [
        Posted(Result(user="me", serial=n, **each), f"uid-{n}", "ray", "2027-01-01T00:00:00Z", "")
        for n, each in enumerate(results)
    ]


def report_after(*steps):
    report = ReportStatus()
    history = History(report)
    for step in steps:
        if isinstance(step, Posted):
            history.record_manual_reaps([step])
        else:
            history.record(step)
    history.write_to(report, {})
    return report


def totals_after(*steps):
    fields = report_after(*steps).to_json()
    return fields["totals"]["reaps"], fields["reclaimedGPUs"], fields["pastFindings"]


@pytest.mark.parametrize("order", sorted(set(itertools.permutations("oomm"))), ids="".join)
@pytest.mark.parametrize(("subject", "expected"), [("ab", (1, 2, [])), ("other", (2, 4, []))])
def test_a_leak_that_both_reaped_counts_once_and_two_leaks_count_twice(order, subject, expected):
    theirs = manual(replace(REAPED, subject=subject))
    steps = {"o": iter(OWN), "m": iter(theirs)}
    assert totals_after(*(next(steps[each]) for each in order)) == expected


def test_a_manual_reap_is_not_also_listed_as_a_leak_that_ended_by_itself():
    cleared = events.FindingCleared(replace(REAPED, outcome=Outcome.WOULD_REAP))
    assert len(totals_after(cleared)[2]) == 1
    assert totals_after(cleared, *manual(REAPED)) == (1, 2, [])
    assert totals_after(*manual(REAPED), cleared) == (1, 2, [])


@pytest.mark.parametrize("is_event_first", [False, True])
@pytest.mark.parametrize(
    ("seen", "counted"),
    [(Ending.WORKER_GONE, Ending.REAPED_BY_A_PERSON), (Ending.HEALTHY, Ending.HEALTHY)],
)
def test_a_would_be_reap_that_a_person_reaps_has_one_ending(seen, counted, is_event_first):
    audited = replace(REAPED, outcome=Outcome.WOULD_REAP, would_reap_since=1e9, ending=seen)
    steps = [events.FindingCleared(audited), manual(REAPED)[0]]
    report = report_after(*steps[:: -1 if is_event_first else 1])
    assert report.would_be_reaps == {counted: 1}
    assert [each.ending for each in report.recent_reaps] == [Ending.REAPED_BY_A_PERSON]
