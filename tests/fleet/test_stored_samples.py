"""Every later release must open these stored objects whole. Never change the two files."""

import json

import pytest

from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.reports.gpu_usage import GpuUsage
from lease_reaper.reports.stored import Stored
from lease_reaper.reports.usage_sums import sum_usage
from tests.fleet.samples import HOUR, MIDNIGHT
from tests.support.tiers import ROOT

REPORT, USAGE = (
    json.loads((ROOT / f"tests/data/{name}-v1alpha1.json").read_text())
    for name in ("gpureport", "gpuusage")
)


def unknown_fields(value):
    if isinstance(value, list):
        return [name for each in value for name in unknown_fields(each)]
    if isinstance(value, Stored):
        return [*value.model_extra, *unknown_fields(list(vars(value).values()))]
    return []


@pytest.mark.parametrize(("model", "stored"), [(GpuReport, REPORT), (GpuUsage, USAGE)])
def test_every_stored_field_is_known_and_is_written_back_as_it_was(model, stored):
    read = model.read(stored)
    assert unknown_fields(read) == []
    assert read.to_json() == stored


def test_the_stored_report_means_what_it_meant():
    report = ClusterReport(GpuReport.read(REPORT), MIDNIGHT + 2 * HOUR + 30)
    assert (report.age, report.is_stale, report.status.team) == (30, False, "search")
    assert list(report.gpus.values()) == [1, 2, 0.5, 2, 10.5, 4]
    [notebook] = [x for x in report.allocation.nodes[0].holders if x.name == "notebook"]
    assert (notebook.user, notebook.use.idle_seconds, notebook.since) == ("alice", 5400, MIDNIGHT)
    assert report.allocation.waiting[0].verdicts[0].count == 2


def test_the_stored_usage_means_what_it_meant():
    summary = sum_usage([GpuUsage.read(USAGE)], "user", MIDNIGHT, MIDNIGHT + 3 * HOUR)
    hours = {name: each.total for name, each in summary.groups.items()}
    assert hours == {"alice": 10, "unknown": 8, "nobody": 7, "bob": 1}
    assert summary.missing_seconds == HOUR
