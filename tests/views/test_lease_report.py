"""Tests of the size and the counts of a LeaseReport, and of the parsing of annotations."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from lease_reaper.kube.annotations import PREFIX, Annotations, read_annotations
from lease_reaper.model.jobs import Job
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.waiting import Type, Waiting
from lease_reaper.reports import build
from lease_reaper.reports.action_needed import action_needed
from lease_reaper.reports.history import History
from lease_reaper.reports.models import ReportStatus, upgrade
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.views.documents import finding_document


def with_the_longest_names(finding, long):
    node = replace(finding.node, resources={f"accelerator_type:{long}": 1}, worker_group=long)
    waiting = Waiting(Type.ACTOR, "ab", long, [finding.evidence.resources], 1e9)
    blocks = [replace(waiting, submission_id=long, user=long, since_is_first_seen=True)] * 3
    job = Job("01000000", submission_id=long, user=long)
    return replace(finding, node=node, job=job, cluster=ClusterNames(long), blocks=blocks)


@pytest.mark.looptime
async def test_a_report_is_bounded_whatever_the_cluster_does(world, node):
    world.policy, long = Policy(), "\N{SNOWMAN}" * 500
    for _ in range(120):
        resources = {"GPU": 1} | {f"{number}{long}": 1 for number in range(30)}
        world.orphan(node, resources, function=f"{long}.__init__")
    status, history = await world.run(30), History(ReportStatus())
    findings = [with_the_longest_names(each, long) for each in status.findings]
    status = replace(status, findings=findings, names=findings[0].cluster)
    documents = [finding_document(finding) for finding in status.findings]
    history.remember(map(build.stored_finding, documents))
    history.record_sidecars(documents[0] | {"outcome": "reaped", "pid": pid} for pid in range(1200))
    pending = [PendingKill(finding, "r" * 72, sent=True) for finding in status.findings]
    status = replace(status, pending_kills=pending)

    report = build.current_status(status, [])
    history.write_to(report, {})
    report.action_needed = action_needed(report, long)
    fields = report.to_json()
    assert (fields["leakedGPUs"], fields["findingsOmitted"]) == (120, 70)
    fields["uninspectedNodes"] = ["f" * build.NODE_ID_DIGITS] * build.MAX_UNINSPECTED_NODES
    assert len(json.dumps(fields, ensure_ascii=False).encode()) < 768 << 10


@pytest.mark.looptime
async def test_a_sidecars_reaps_are_counted_once_across_restarts(world, node):
    world.orphan(node)
    node.stale_requests = [{"GPU": 1, "CPU": 1}] * 2
    reaps = [finding_document(finding) for finding in (await world.run(120)).findings]
    stored = {}
    for _ in range(2):
        report = upgrade({"status": stored}).status
        history = History(report)
        history.record_sidecars(reaps)
        history.write_to(report, {})
        stored = report.to_json()
    assert (stored["totals"]["reaps"], stored["reclaimedGPUs"]) == (3, 1)


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, Annotations()),
        ({"MODE": " Enforce\n"}, Annotations(Mode.ENFORCE)),
        ({"mode": "Dry-Run"}, Annotations(Mode.AUDIT)),
        (
            {"paused-until": " 2027-01-31t10:00:00+01:00 "},
            Annotations(paused_until=datetime(2027, 1, 31, 9, tzinfo=UTC).timestamp()),
        ),
    ],
)
def test_valid_annotations_are_parsed_whatever_their_case_and_spaces(annotations, expected):
    assert read_annotations({PREFIX + key: value for key, value in annotations.items()}) == expected


@pytest.mark.parametrize(
    ("annotations", "named"),
    [
        ({"mode": "enforced"}, "'enforced'"),
        ({"mode": ""}, "the modes are"),
        ({"Mode": "audit"}, "set twice"),
        ({"pause-until": "2999-01-01T00:00:00Z"}, f"use {PREFIX}paused-until"),
        ({"paused-until": "2027-01-31T09:00:00"}, "not like"),
        ({"paused-until": "2027-02-31T09:00:00Z"}, "not like"),
    ],
)
def test_an_invalid_annotation_sets_the_mode_to_audit(annotations, named):
    given = {"mode": "enforce"} | annotations
    read = read_annotations({PREFIX + key: value for key, value in given.items()})
    assert read.mode is Mode.AUDIT
    assert named in read.faults[0]
