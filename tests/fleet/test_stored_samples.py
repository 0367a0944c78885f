"""Every later release must open these stored objects whole. Never change the two files."""

import copy
import io
import json

import pytest
from rich.console import Console

from lease_reaper.reports import fleet_display, usage_display
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.reports.gpu_usage import GpuUsage
from lease_reaper.reports.stored import Stored
from lease_reaper.reports.usage_sums import sum_usage
from lease_reaper.views.allocation_table import print_allocation
from lease_reaper.views.why import answer_for, print_answer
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


def with_one_value_replaced(value, by_type):
    """Every copy of a JSON value in which one leaf has been replaced by another of its type."""
    if not isinstance(value, dict | list):
        yield from by_type.get(type(value), ())
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for changed in with_one_value_replaced(value[key], by_type):
            whole = copy.copy(value)
            whole[key] = changed
            yield whole


# The API server checks only the types.
ODD_VALUES = {
    str: ["", "\x1b[2J[/x]\u202e", "0001-01-02T00:00:00Z"],
    int: [-1, 2**62],
    float: [1e300],
}


def test_no_value_that_the_crd_accepts_stops_a_reader_of_reports_or_reaches_the_terminal():
    now = MIDNIGHT + 2 * HOUR
    for status in with_one_value_replaced(REPORT["status"], ODD_VALUES):
        report = ClusterReport(GpuReport.read(REPORT | {"status": status}), now)
        json.dumps(fleet_display.fleet_document([report]), allow_nan=False)
        console = Console(file=io.StringIO(), width=200)
        print_allocation(report.allocation, console, now)
        print_answer(answer_for(report.allocation, None), console, now)
        text = console.file.getvalue() + "".join(fleet_display.fleet_lines([report]))
        assert text.replace("\n", "").isprintable(), ascii(text)


@pytest.mark.parametrize("by", ["team", "user", "cluster", "model"])
def test_no_value_that_the_crd_accepts_stops_a_reader_of_usage_or_reaches_the_terminal(by):
    for status in with_one_value_replaced(USAGE["status"], ODD_VALUES):
        record = GpuUsage.read(USAGE | {"status": status})
        summary = sum_usage([record], by, MIDNIGHT, MIDNIGHT + 3 * HOUR, {"H100": 2})
        json.dumps(usage_display.usage_document(summary), allow_nan=False)
        lines = [*usage_display.usage_lines(summary), *usage_display.caveats(summary)]
        assert all(map(str.isprintable, [*lines, *usage_display.as_csv(summary).split("\r\n")]))
