"""Tests of what the rendered views say, with no browser."""

import re
import shlex
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest

from lease_reaper.account.holders import Allocation, Holder
from lease_reaper.account.states import GpuState
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.use import Use
from lease_reaper.model.waiting import Type
from lease_reaper.page.render import render_view
from lease_reaper.page.snapshot import Scope
from lease_reaper.page.view import View
from lease_reaper.reports.cluster_report import fleet_totals
from lease_reaper.runtime import clock
from tests.fleet.samples import DAY, HOUR, IDLE, MIDNIGHT, actor, leak, node, waiting
from tests.page import fleets
from tests.page.markup import commands, figures, text_of
from tests.views.test_no_harmful_commands import HARMFUL

NOW = MIDNIGHT + 12 * HOUR
CLUSTER = "view=cluster&cluster=team/ray"
UNREACHABLE = ReadError(Cause.UNREACHABLE, "It did not answer.")


@pytest.fixture(autouse=True)
def _fixed_time(monkeypatch):
    monkeypatch.setattr(clock, "wall_time", lambda: NOW)


def render(objects, query="", scope=None, now=NOW):
    view = View.parse(dict(parse_qsl(query)))
    return render_view(*fleets.as_read(objects, NOW, scope), view, now).partition("</style>")[2]


def cluster(*nodes, findings=(), **fields):
    report = fleets.gpu_report("team", "ray", Allocation("GPU", nodes, **fields), NOW)
    return [report, fleets.lease_report("team", "ray", NOW, findings)]


def test_the_tiles_have_the_totals_that_the_commands_print():
    objects = fleets.small_fleet(NOW)
    totals = fleet_totals(each.report for each in fleets.as_read(objects, NOW)[0].clusters)
    assert figures(render(objects)) == {state: str(x) for state, x in totals.items() if x}
    assert figures(render(objects, "namespace=research&model=A100"))["free"] == "8"


def test_the_holders_add_up_to_the_totals_and_a_group_is_one_holder():
    [shown] = fleets.as_read(fleets.small_fleet(NOW)[:1], NOW)[0].clusters
    for state in (GpuState.BUSY, GpuState.IDLE, GpuState.LEAKED):
        assert sum(x.amount for x in shown.holdings if x.state is state) == shown.report.gpus[state]
    assert [(x.amount, len(x.parts)) for x in shown.holdings if x.name == "sft"] == [(16, 2)]


@pytest.mark.parametrize("query", ["", CLUSTER])
@pytest.mark.parametrize(
    ("objects", "now", "unknown"),
    [
        (cluster(node(1, [actor("a", [0])])), NOW, set()),
        (cluster(node(1, [actor("a", [0], Use())])), NOW, {"busy", "idle"}),
        (cluster(node(1), node(2, error=UNREACHABLE)), NOW, {"busy", "idle", "leaked"}),
        (cluster(errors=[UNREACHABLE]), NOW, {"busy", "idle", "leaked", "free"}),
        (cluster(node(1, [actor("a", [0])])), NOW + DAY, {"busy", "idle", "leaked", "free"}),
        (
            cluster(node(1), findings=[fleets.stale_lease(NOW, "p")]),
            NOW,
            {"busy", "idle", "leaked"},
        ),
    ],
    ids=["known", "unmeasured", "a node unread", "the GCS unread", "stale", "a leak not counted"],
)
def test_an_unknown_figure_is_never_shown_as_zero(objects, now, unknown, query):
    shown = figures(render(objects, query, now=now))
    assert {state for state, figure in shown.items() if figure == "?"} == unknown


def test_only_a_cluster_that_was_read_in_full_is_said_to_be_clean():
    clean = ("No leaks, and no advice.", "No work waits for a GPU.")
    assert all(each in render(cluster(node(1)), CLUSTER) for each in clean)
    assert "No GPU has leaked" in render(cluster(node(1)))
    no_lease_report, suspect = cluster(node(1))[:1], cluster(node(1, [leak([0])]))
    for objects in (no_lease_report, suspect, cluster(errors=[UNREACHABLE])):
        assert clean[0] not in render(objects, CLUSTER)
        assert "No GPU has leaked" not in render(objects)
    assert clean[1] not in render(cluster(errors=[UNREACHABLE]), CLUSTER)


def test_a_leak_with_no_finding_is_not_called_proven():
    assert "1 GPU may have leaked" in render(cluster(node(1, [leak([0])])))


def test_a_finding_that_turned_out_to_be_healthy_is_not_shown_as_a_leak_to_reap():
    finding = fleets.stale_lease(NOW, "pod", ending="healthy")
    objects = cluster(node(1, [actor("a", [0])]), findings=[finding])
    assert "GPU leaked" not in render(objects)
    assert "Do not end it" in render(objects, CLUSTER)
    assert "--enforce" not in render(objects, CLUSTER)


def test_a_stale_report_calls_no_holder_idle_or_busy_and_offers_no_release():
    page = render(
        cluster(node(1, [actor("a", [0], IDLE), actor("b", [1])])), CLUSTER, now=NOW + DAY
    )
    assert "The report is stale: it is 24h old" in page
    assert not re.search(r"Idle for|Busy, |GPU \d: (idle|busy|free)", page)
    assert {each.split()[1] for each in commands(page)} == {"gpus"}


@pytest.mark.parametrize(
    ("holder", "flag"),
    [
        (actor("a", [0], IDLE), "--actor"),
        (Holder(Type.PLACEMENT_GROUP, "g", 1, [0], "cd" * 18, use=IDLE), "--group"),
        (actor("a", [0]), None),
        (actor("a", [0], Use(), job_finished=True), None),
        (actor("a", [0], replace(IDLE, is_in_a_call=True)), None),
        (actor("a", [0], IDLE, managed_by=Manager.TRAIN), None),
        (actor("a", [0], IDLE, id="--yes"), None),
        (Holder(Type.TASK, "t", 1, [0], "ab" * 28, use=IDLE), None),
        (leak([0]), None),
    ],
)
def test_release_is_offered_only_for_a_users_own_idle_actor_or_group(holder, flag):
    offered = [x for x in commands(render(cluster(node(1, [holder])), CLUSTER)) if "release" in x]
    expected = f"lease-reaper release raycluster/ray -n team {flag} {holder.id}"
    assert offered == ([expected] if flag else [])


def test_every_command_is_quoted_reaches_the_same_cluster_and_ends_nothing_unasked():
    scope = Scope(context="prod; echo $(id)", kubeconfig="/my files/config")
    page = render(fleets.small_fleet(NOW), "view=cluster&cluster=research/finetune", scope)
    found = [shlex.split(each) for each in commands(page)]
    assert {words[1] for words in found} == {"scan", "why", "release"}
    for words in found:
        assert words[-2:] == [f"--context={scope.context}", f"--kubeconfig={scope.kubeconfig}"]
        assert not {"--yes", "--enforce"} & set(words)
    assert not HARMFUL.search(text_of(page))


def test_a_link_to_a_holder_of_a_large_cluster_shows_the_page_that_has_it():
    objects = cluster(*fleets.ordinary_nodes("ray", 60, NOW))
    last = fleets.as_read(objects, NOW)[0].clusters[0].holdings[-1].anchor
    assert f'<details id="{last}"' not in render(objects, CLUSTER)
    assert re.search(f'<details id="{last}"[^>]* open', render(objects, f"{CLUSTER}&open={last}"))
    assert "49 to 60 of 60 pods" in render(objects, f"{CLUSTER}&page.pods=99")


def test_the_counts_of_what_needs_attention_are_of_leaks_and_requests_listed_or_not():
    findings = [fleets.stale_lease(NOW, "pod", subject=f"{n:056x}") for n in range(2)]
    requests = {"waiting": [waiting("embed")] * 3, "waiting_not_listed": 4}
    said = text_of(render(cluster(node(1, [leak([0, 1])]), findings=findings, **requests)))
    for count in ("7 requests waiting", "Leaks 2", "Blocked work 7", "4 more requests waiting"):
        assert count in said


@pytest.mark.parametrize(
    ("hours", "expected"),
    [
        ({("H100", "idle"): 2}, "6.00"),
        ({("H100", "idle"): 2, ("L4", "idle"): 1}, "≥ 6.00"),
        ({("H100", "busy"): 2, ("L4", "busy"): 1}, "0.00"),
        ({("H100", "busy"): 2, ("L4", "idle"): 1}, "?unknown"),
        ({("H100", "unmeasured"): 2}, "?unknown"),
        ({("H100", "busy"): 90, ("H100", "uninspected"): 10}, "?unknown"),
        ({("H100", "busy"): 1000, ("H100", "uninspected"): 1}, "0.00"),
    ],
)
def test_an_idle_cost_is_zero_only_if_nothing_was_idle(hours, expected):
    [record] = fleets.usage_records("team", [], NOW, 1)
    record["status"]["rows"] = [
        {"cluster": "ray", "model": model, "state": state, "gpuSeconds": amount * HOUR}
        for (model, state), amount in hours.items()
    ]
    assert f"idle cost {expected} " in text_of(render([record], "view=usage&price.H100=3"))


def test_a_day_that_nobody_counted_is_missing_and_not_zero():
    objects = fleets.usage_records("team", [("ray", "H100", 8)], NOW, 3)
    del objects[1]
    said = text_of(render(objects, "view=usage&since=2d"))
    assert "No operator was counting for 24h" in said
    assert "14 Jan" + " ?unknown" * 5 + " 24h" in said


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("view=usage&since=soon", "is not an age"),
        ("view=usage&price.H100=nan", "is not MODEL=PER_HOUR"),
        ("view=usage&by=colour", "is not one of"),
        ("view=usage&since=99999w", "GPU-hours a day"),
        ("view=usage&team=nobody", "No hours match"),
        ("view=cluster&cluster=no/such", "No such cluster"),
        ("namespace=nowhere", "No cluster matches"),
        ("view=x&state=x&sort=x&page.clusters=-1&theme=x", "Needs attention"),
        ("view=cluster&cluster=research/finetune&state=x&page.holders=²", "No pod matches"),
    ],
)
def test_a_wrong_address_gets_a_page_that_says_what_is_wrong(query, expected):
    assert expected in render(fleets.small_fleet(NOW), query)
