"""Tests of each GPU's state, and of the GpuReport's content and size."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_reaper.account.holders import Allocation, Holder, Keeper, NodeAllocation
from lease_reaper.account.states import cards_of, gpus_by_state
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.use import Use
from lease_reaper.model.waiting import NodeVerdict, Waiting
from lease_reaper.reports import gpu_report as stored
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.fleet_display import fleet_lines
from lease_reaper.reports.gpu_convert import MOST_BYTES, allocation_of, status_of
from lease_reaper.views.allocation_document import allocation_document
from tests.fleet.samples import BUSY, IDLE, MIDNIGHT, account, actor, leak, node, waiting

ERROR = ReadError(Cause.UNREACHABLE, "It cannot be reached.")


def stored_and_read(allocation):
    text = json.dumps(status_of(allocation).to_json(), separators=(",", ":"), ensure_ascii=False)
    assert len(text.replace("<", r"\u003c").encode()) < MOST_BYTES + 1000
    return stored.GpuReport.read({"status": json.loads(text)}).status


def test_each_gpu_has_one_state():
    first, unread, empty = account().nodes
    counts = {"busy": 1, "idle": 2, "unmeasured": 0.5, "leaked": 2, "free": 2.5, "uninspected": 0}
    assert gpus_by_state([first]) == counts
    assert " ".join(cards_of(first)) == "idle idle unmeasured leaked busy leaked free free"
    assert cards_of(unread) == ["uninspected"] * 4
    assert cards_of(empty) == ["free"] * 8


def test_a_node_with_a_failed_read_keeps_its_leak_and_nothing_on_it_is_free_or_idle():
    counts = gpus_by_state([node(1, [leak([0]), actor("a", [1], IDLE)], error=ERROR)])
    assert {k: x for k, x in counts.items() if x} == {"leaked": 1, "uninspected": 7}


@pytest.mark.parametrize(("is_a_leak", "state"), [(True, "leaked"), (False, "unmeasured")])
def test_unaccounted_gpus_are_leaked_only_once_a_finding_says_so(is_a_leak, state):
    each = node(1, total=2, unaccounted=1, unaccounted_is_a_leak=is_a_leak, unclaimed={1: 1})
    assert gpus_by_state([each])[state] == 1
    assert cards_of(each) == ["free", state]


@given(
    st.lists(st.tuples(st.integers(1, 30000), st.sampled_from([BUSY, IDLE, Use()])), max_size=9),
    st.sampled_from([None, ERROR]),
)
def test_the_states_add_up_even_if_the_holders_claim_more_than_the_node_has(claims, error):
    holders = [actor("a", [], use, amount=amount / 10000) for amount, use in claims]
    counts = gpus_by_state([node(1, holders, error=error)])
    assert sum(counts.values()) == pytest.approx(8)
    assert min(counts.values()) >= 0


def test_an_account_comes_back_from_its_report_whole():
    before = account()
    after = allocation_of(stored_and_read(before))
    assert allocation_document(after) == allocation_document(before)
    assert after.waiting[0].verdicts == before.waiting[0].verdicts


@pytest.mark.parametrize(
    ("plain", "model", "stored_otherwise"),
    [
        (Holder, stored.StoredHolder, set()),
        (Keeper, stored.StoredKeeper, set()),
        (Use, stored.StoredUse, set()),
        (NodeVerdict, stored.StoredVerdict, set()),
        (Waiting, stored.StoredWaiting, {"asked"}),
        (NodeAllocation, stored.StoredNode, {"node", "device_count", "may_ask_raylet"}),
    ],
)
def test_a_report_stores_every_field_of_the_account(plain, model, stored_otherwise):
    names = {each.name for each in dataclasses.fields(plain)}
    assert names - set(model.model_fields) == stored_otherwise


def test_a_report_of_2000_nodes_has_every_card_and_exact_totals_and_names_its_leak():
    full = [actor(f"<actor-{n}>", [n]) for n in range(8)]
    nodes = [*(node(n, full) for n in range(1999)), node(1999, [actor("a", [0], IDLE), leak([1])])]
    queue = [*(waiting("same", job_id="1") for _ in range(21_000)), waiting("different")]
    status = stored_and_read(Allocation("GPU", nodes, queue))
    assert (status.gpus.total, status.gpus.busy, status.gpus.leaked) == (16000, 15992, 1)
    assert sum(len(each.cards) for each in status.nodes) == 16000
    assert [each.type for each in status.nodes[0].holders] == ["leak", "actor"]
    assert sum(len(x.holders) + x.holders_omitted for x in status.nodes) == 15994
    assert status.waiting_count == 21_001
    assert "different" in [each.name for each in status.waiting]
    back = allocation_of(status)
    assert "omits" in back.notices[0]
    assert len(back.nodes[-1].unclaimed) == 8


def test_a_report_that_cannot_list_every_node_says_so():
    status = stored_and_read(Allocation("GPU", [node(n, error=ERROR) for n in range(4000)]))
    assert status.nodes_omitted + len(status.nodes) == 4000
    assert status.gpus.uninspected == 32000
    assert f"omits {status.nodes_omitted} more nodes" in allocation_of(status).notices[0]
    status.stale_after = "2999-01-01T00:00:00Z"
    report = stored.GpuReport(metadata={"namespace": "team", "name": "ray"}, status=status)
    said = "".join(fleet_lines([ClusterReport(report, MIDNIGHT)]))
    assert f"omit {status.nodes_omitted} nodes" in said


def test_a_name_that_is_not_valid_unicode_or_is_huge_does_not_stop_the_report():
    holders = [actor("a", [0], user="\udcff"), actor("b", [1], user="x" * 10**7)]
    status = stored_and_read(Allocation("GPU", [node(1, holders)]))
    assert len(status.nodes[0].holders) == 2


def test_codes_of_a_later_release_and_damaged_values_do_not_stop_a_reader():
    body = status_of(account()).to_json()
    holder = body["nodes"][0]["holders"][2]
    holder |= {"type": "fiber", "since": "yesterday", "use": {"state": "dozing"}, "new": 1}
    body["complete"] = "maybe"
    allocation = allocation_of(stored.GpuReport.read({"status": body}).status)
    assert allocation.nodes[0].holders[2].name == "notebook"
    assert allocation.nodes[0].holders[2].use == Use()
    assert not allocation.complete


@pytest.mark.parametrize("change", [{"busy": -1}, {"busy": 0, "dozing": 1}])
def test_gpus_whose_state_cannot_be_read_from_a_report_are_uninspected(change):
    allocation = Allocation("GPU", [node(1, [actor("a", [0])])])
    body = ClusterReport.of_live(allocation, "team", "ray", MIDNIGHT).report.to_json()
    body["status"]["gpus"] |= change
    report = ClusterReport(stored.GpuReport.read(body), MIDNIGHT)
    assert {k: x for k, x in report.gpus.items() if x} == {"free": 7, "uninspected": 1}
    assert ("damaged" in (report.problem or "")) == (change["busy"] < 0)


def test_a_cluster_that_was_not_read_does_not_say_that_nothing_waits():
    assert status_of(Allocation("GPU")).to_json()["waitingCount"] == 0
    unread = status_of(Allocation("GPU", errors=[ERROR])).to_json()
    assert not unread.keys() & {"waitingCount", "otherWaitingCount"}


def test_long_errors_do_not_make_a_report_too_large():
    errors = [ReadError(Cause.UNREACHABLE, "<" * 10**5 + "\udcff")] * 30
    assert stored_and_read(Allocation("GPU", [node(1)], errors=errors)).nodes


def test_a_stale_report_says_so_and_none_of_its_gpus_count_as_free():
    fresh = ClusterReport.of_live(Allocation("GPU", [node(1)]), "team", "ray", MIDNIGHT)
    assert (fresh.problem, fresh.gpus["free"]) == (None, 8)
    stale = ClusterReport(fresh.report, MIDNIGHT + 600)
    assert "stale: it is 10m old" in stale.problem
    assert (stale.gpus["free"], stale.gpus["uninspected"]) == (0, 8)
    assert ClusterReport(stored.GpuReport(), MIDNIGHT).is_stale
