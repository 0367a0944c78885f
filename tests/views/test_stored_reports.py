"""Tests that the models of a LeaseReport open what each release stored, even if it is damaged."""

import copy
import functools
import json
import operator
import typing

import pytest
from pydantic import BaseModel
from ruamel.yaml import YAML

from lease_reaper.reports import audit_report, build
from lease_reaper.reports.display import Report
from lease_reaper.reports.history import History
from lease_reaper.reports.models import ReportStatus, upgrade
from lease_reaper.views import table
from tests.support.chart import CHART
from tests.support.tiers import ROOT

REPORTS = ROOT / "tests/data/reports"


def load(name):
    body = json.loads((REPORTS / name).read_text())
    body["metadata"]["namespace"] = "team"
    return body


@pytest.fixture(params=sorted(path.name for path in REPORTS.iterdir()))
def stored(request):
    return load(request.param)


def paths_in(value, path=()):
    """The path of every value in a status. A finding's evidence may hold anything."""
    if isinstance(value, dict | list) and "evidence" not in path:
        for step in value if isinstance(value, dict) else range(len(value)):
            yield (*path, step)
            yield from paths_in(value[step], (*path, step))


def value_at(body, path):
    return functools.reduce(operator.getitem, path, body)


def test_a_stored_report_is_written_back_unchanged(stored):
    written = upgrade(stored).to_json()
    assert json.dumps(written, sort_keys=True) == json.dumps(stored, sort_keys=True)


def test_a_field_of_a_later_release_is_kept(stored):
    stored["status"]["recentReaps"][0]["addedLater"] = {"by": "9.0"}
    assert upgrade(stored).to_json() == stored


@pytest.mark.parametrize("wrong", [float("nan"), [[]], {"GPU": []}], ids=str)
def test_a_damaged_value_loses_nothing_else_and_breaks_no_reader(stored, wrong):
    for *parent, step in paths_in(stored["status"], ("status",)):
        damaged, without = copy.deepcopy(stored), copy.deepcopy(stored)
        value_at(damaged, parent)[step] = wrong
        del value_at(without, parent)[step]
        written = upgrade(damaged).to_json()
        # A list or an object of the right type stays, with only its damaged content left out.
        is_right_type = type(wrong) is type(value_at(stored, parent)[step])
        if (is_right_type and isinstance(wrong, dict | list)) or step == "breaker":
            del value_at(written, parent)[step]
        assert written == without, (*parent, step)

        report = Report.read(damaged)
        History(report.status).write_to(ReportStatus(), {})
        list(build.stored_leaks(report.status))
        for render in (audit_report.as_json, audit_report.as_csv):
            render([report.since(0)])
        audit_report.as_markdown([report], "now")


def test_a_leak_with_a_damaged_time_is_still_shown_and_restored(stored, capsys):
    leak = stored["status"]["findings"][0]
    leak["firstSeen"] = "yesterday"
    report = Report.read(stored)
    audit_report.print_table([report], table.console())
    assert str(leak["pid"]) in capsys.readouterr().out
    restored, _ = next(build.stored_leaks(report.status))
    assert restored.subject == leak["workerID"]


@pytest.mark.parametrize("wrong", [None, 0, "", "false", [], {}], ids=repr)
def test_a_damaged_breaker_reads_as_open(stored, wrong):
    assert not upgrade(stored).status.breaker.open
    stored["status"]["breaker"]["open"] = wrong
    assert upgrade(stored).status.breaker.open
    stored["status"]["breaker"] = wrong
    assert upgrade(stored).status.breaker.open


def test_a_report_of_0_1_0_loses_its_owner_and_shows_a_deleted_cluster_as_gone():
    body = load("v1alpha1.json")
    body["metadata"]["ownerReferences"] = [{"kind": "RayService", "name": "serve"}]
    body["status"]["goneSince"] = "2026-12-01T10:00:00Z"
    report = upgrade(body)
    assert "ownerReferences" not in report.metadata
    assert (report.status.mode, report.status.state) == ("gone", "Gone")


def test_the_models_have_the_same_fields_as_the_crd():
    def in_models(annotation, path):
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            for field in annotation.model_fields.values():
                yield f"{path}.{field.alias}"
                yield from in_models(field.annotation, f"{path}.{field.alias}")
        for argument in typing.get_args(annotation):
            yield from in_models(argument, path)

    def in_crd(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield f"{path}.{name}"
            yield from in_crd(field, f"{path}.{name}")

    [version] = YAML(typ="safe").load(CHART / "crds/leasereports.yaml")["spec"]["versions"]
    status = version["schema"]["openAPIV3Schema"]["properties"]["status"]
    assert set(in_models(ReportStatus, "status")) == set(in_crd(status, "status"))
