"""Tests that a name from a cluster stays plain text in every output, whatever it contains."""

import asyncio
import csv
import io
import json
import logging
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
from markdown_it import MarkdownIt
from prometheus_client import generate_latest

from lease_reaper.controller.events import EventRecorder
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.reports import audit_report
from lease_reaper.reports.build import current_status
from lease_reaper.scanner.events import FindingChanged
from lease_reaper.views import log, table
from lease_reaper.views.metrics import Metrics
from tests.support.product import total

pytestmark = pytest.mark.looptime

ODD = '=1+"a",b\r\n\x1b[2J\u202e[bold]:smile:|<img src=x> [l](u) *e* `c` &lt; \\'
SHOWN = r'=1+"a",b\r\n\x1b[2J\u202e[bold]:smile:|<img src=x> [l](u) *e* `c` &lt; ' + "\\"


@pytest.fixture
async def status(world, node):
    world.policy = Policy()
    node.node = replace(node.node, resources={"GPU": 1, ODD: 1})
    world.orphan(node, {"GPU": 1, ODD: 1}, function=f"{ODD}.__init__")
    # The `looptime` mark does not apply to fixtures, which would run on the real clock.
    with asyncio.get_running_loop().looptime_enabled():
        status = await world.run(30)
    assert world.outcomes == [(Outcome.WOULD_REAP, None)]
    return status


@pytest.fixture
def reports(status):
    return [audit_report.Report("team", "ray", current_status(status, []))]


def printed(show):
    out = table.console()
    with out.capture() as captured:
        show(out)
    return captured.get()


async def test_an_odd_name_is_escaped_in_the_tables(status, reports):
    scan = printed(lambda out: table.print_findings(status, out, complete=True))
    report = printed(lambda out: audit_report.print_table(reports, out))
    for text in (scan, report):
        assert f"for {SHOWN}.__init__;" in text
        assert text.replace("\n", "").isprintable()


async def test_an_odd_name_is_escaped_in_the_log(world, status, caplog):
    with caplog.at_level(logging.INFO):
        log.audit_trail({})(world.heard(FindingChanged)[-1])
    line = log.JsonFormatter().format(caplog.records[0])
    assert line.isprintable()
    assert json.loads(line)["finding"]["class_name"] == ODD
    assert SHOWN in json.loads(line)["message"]


async def test_an_odd_name_is_escaped_in_a_metrics_label(status):
    exposition = generate_latest(Metrics(lambda: {("team", "ray"): status})).decode()
    assert total(exposition, "leaked_resources", resource=SHOWN) == 1


async def test_an_odd_name_is_escaped_in_a_kubernetes_event(world, status):
    api, cluster = AsyncMock(), Cluster("uid", "team", "ray", {}, None, "6379", False)
    recorder = EventRecorder(api)
    recorder.record(cluster, world.heard(FindingChanged)[-1])
    running = asyncio.create_task(recorder.run())
    await recorder.flush(1)
    running.cancel()
    message = api.create.call_args.args[1]["message"]
    assert SHOWN in message
    assert message.isprintable()


async def test_an_odd_name_cannot_become_a_formula_in_csv(reports):
    [row] = csv.DictReader(io.StringIO(audit_report.as_csv(reports)))
    assert row["className"] == f"'{SHOWN}"


async def test_an_odd_name_cannot_become_markup_in_markdown(reports):
    tokens = MarkdownIt().enable("table").parse(audit_report.as_markdown(reports, "now"))
    [cell] = [token for token in tokens if "The raylet leases" in token.content]
    [text] = cell.children
    assert text.type == "text"
    assert f"for {SHOWN}.__init__; the GCS has no live actor" in text.content
