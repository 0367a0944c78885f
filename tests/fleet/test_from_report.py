"""Tests of taking use from a GpuReport for a live account, and of the fleet's flags and text."""

from dataclasses import replace

import pytest

from lease_reaper.account.holders import Allocation
from lease_reaper.cli.from_report import with_reported_use
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.use import Use
from lease_reaper.model.waiting import Type
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.fleet_display import fleet_document, fleet_lines
from lease_reaper.reports.gpu_report import GpuReport
from tests.fleet.samples import BUSY, IDLE, MIDNIGHT, actor, node, waiting
from tests.support import product

NOTEBOOK = actor("notebook", [0], IDLE)
REPORT = ClusterReport.of_live(Allocation("GPU", [node(1, [NOTEBOOK])]), "team", "ray", MIDNIGHT)


def use_of(report, **changes):
    live = Allocation("GPU", [node(1, [replace(NOTEBOOK, use=Use(), **changes)])])
    allocation = with_reported_use(live, [report])
    return allocation.nodes[0].holders[0].use, len(allocation.notices)


def test_a_live_account_takes_use_from_a_fresh_report_and_says_so():
    assert use_of(REPORT) == (IDLE, 1)


def test_a_stale_report_calls_nobody_idle():
    assert use_of(replace(REPORT, now=MIDNIGHT + 600)) == (Use(), 0)


def test_a_use_that_was_measured_just_now_is_not_replaced_by_the_reports():
    live = Allocation("GPU", [node(1, [replace(NOTEBOOK, use=BUSY)])])
    assert with_reported_use(live, [REPORT]).nodes[0].holders[0].use == BUSY


def test_the_fleets_table_calls_no_holder_idle_from_a_stale_report_or_an_unread_node():
    error = ReadError(Cause.UNREACHABLE, "No dump.")
    unread = Allocation("GPU", [node(1, [NOTEBOOK], error=error)])
    reports = REPORT, replace(REPORT, now=MIDNIGHT + 600)
    reports += (ClusterReport.of_live(unread, "team", "ray", MIDNIGHT),)
    assert ["idle" in "".join(fleet_lines([each])) for each in reports] == [True, False, False]


@pytest.mark.parametrize(
    "change",
    [{"id": "ff"}, {"since": MIDNIGHT + 9}, {"devices": [1]}, {"inside": [actor("new", [0])]}],
)
def test_another_holder_does_not_inherit_the_idleness_of_the_one_in_the_report(change):
    assert use_of(REPORT, **change) == (Use(), 0)


def test_a_task_with_no_known_start_does_not_inherit_the_idleness_of_its_workers_last_task():
    task = {"type": Type.TASK, "since": None}
    before = Allocation("GPU", [node(1, [replace(NOTEBOOK, **task)])])
    assert use_of(ClusterReport.of_live(before, "team", "ray", MIDNIGHT), **task) == (Use(), 0)


def test_the_fleets_json_calls_nobody_idle_in_a_stale_report():
    for now, state in ((MIDNIGHT, "idle"), (MIDNIGHT + 600, "unknown")):
        [cluster] = fleet_document([replace(REPORT, now=now)])["clusters"]
        assert cluster["nodes"][0]["holders"][0]["use"]["state"] == state


def test_a_cluster_with_no_report_has_unknown_gpus_and_not_zero():
    missing = ClusterReport(GpuReport(metadata={"namespace": "team", "name": "new"}), MIDNIGHT)
    document = fleet_document([REPORT, missing])
    assert (document["complete"], document["clusters"][1]["gpus"]) == (False, None)
    assert "has no GpuReport" in missing.problem
    assert "0" not in "".join(fleet_lines([missing]))


def test_names_from_a_cluster_stay_text_in_the_fleets_table():
    odd = "\x1b[2J\nfake line\u202e"
    holders, queue = [actor(odd, [0], user=odd)], [waiting(odd, reason=odd, user=odd)]
    report = ClusterReport.of_live(Allocation("GPU", [node(1, holders)], queue), "a", "b", MIDNIGHT)
    lines = [each.removeprefix("\n") for each in fleet_lines([report])]
    assert all(each.isprintable() for each in lines)
    assert sum("fake line" in each for each in lines) == 3


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("gpus", "-A", "raycluster/ray"), "Give no name or --address"),
        (("gpus", "-A", "-n", "team"), "contradict"),
        (("gpus", "-A", "--resource", "TPU"), "need one cluster"),
        (("gpus",), "give --address HOST:PORT or RAY_ADDRESS"),
        (("usage", "--since", "2999-01-01"), "in the future"),
    ],
)
def test_wrong_flags_get_one_line(arguments, said):
    done = product.run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr
