"""Tests that a kind is one file, and that no mistake in it can hide a leak or cause a kill."""

import re

import pytest

from lease_reaper.kinds.kind import LeakKind
from lease_reaper.kinds.registry import KINDS
from lease_reaper.kinds.verdicts import Evidence, Leak
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.views.documents import finding_document
from tests.support.tiers import ROOT

SOURCE = ROOT / "operator/lease_reaper"
LARGE = {"GPU": 9}


@pytest.fixture
def example_from_the_docs():
    """The example kind from docs/development.md, which uses a worker's id as its subject."""
    page = (ROOT / "docs/development.md").read_text().partition("## Add a kind")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    names = {}
    exec(code, names)
    return names["GreedyActor"]()


@pytest.mark.looptime
async def test_the_example_kind_gives_advice_in_json_and_kills_nothing(
    world, node, example_from_the_docs
):
    world.kinds.append(example_from_the_docs)
    for _ in range(5):
        world.healthy_actor(node, resources=LARGE)
    status = await world.run(600)
    documents = [finding_document(each) for each in status.findings]
    assert [(x["kind"], x["outcome"]) for x in documents] == [("greedy-actor", "advice")] * 5
    assert (world.kills, status.breaker_open, status.complete) == ([], False, True)


@pytest.mark.looptime
async def test_advice_on_a_workers_id_does_not_hide_a_leak_of_that_worker(
    world, node, example_from_the_docs
):
    world.policy, world.kinds = Policy(), [example_from_the_docs, *world.kinds]
    world.orphan(node, LARGE)
    findings = (await world.run(600)).findings
    assert {(each.kind.name, each.outcome) for each in findings} == {
        ("greedy-actor", Outcome.ADVICE),
        ("stale-lease", Outcome.WOULD_REAP),
    }
    assert len({each.subject for each in findings}) == 2


class LeakWithNoRemedy(LeakKind):
    name = "no-cure"

    async def subjects(self, snapshot):
        return snapshot.leases

    async def judge(self, snapshot, subject, earlier):
        return Leak(Evidence(reason="It is large.", grace=0))


@pytest.mark.looptime
async def test_a_leak_that_names_no_remedy_is_held_and_does_not_open_the_breaker(world, node):
    world.kinds.append(LeakWithNoRemedy())
    for _ in range(5):
        world.healthy_actor(node)
    status = await world.run(600)
    assert (world.outcomes, status.breaker_open) == ([(Outcome.HELD, Hold.NO_REMEDY)] * 5, False)


def test_every_kind_has_a_file_of_its_own_name():
    files = [kind.__module__.rpartition(".")[2] for kind in KINDS]
    assert files == [kind.name.replace("-", "_") for kind in KINDS]


def test_only_the_reaper_prepares_a_remedy():
    """A remedy needs the connection from `prepare` to send anything."""
    files = (
        path
        for path in SOURCE.rglob("*.py")
        if re.search(r"remedy\.(prepare|send)\(", path.read_text())
    )
    assert [str(path.relative_to(SOURCE)) for path in files] == ["scanner/reap.py"]


@pytest.mark.parametrize("package", ["kinds", "account"])
def test_the_code_that_judges_cannot_name_a_call_that_changes_a_cluster(package):
    """This code gets a read-only type for Ray, so a write passes mypy only by a pattern below."""
    ways_round = re.compile(r"RayControl|\bRpc\b|call_once|terminate|type: ignore|cast\(")
    files = list((SOURCE / package).glob("*.py"))
    assert files
    assert [path.name for path in files if ways_round.search(path.read_text())] == []
