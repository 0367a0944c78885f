"""Tests of how a kill is recorded and reported, and of which reaper counts it."""

import re

import pytest

from lease_reaper.kinds.ghost_lease import GhostLease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.runtime import tasks
from lease_reaper.scanner import events
from lease_reaper.views.sentences import sentence
from tests.support.model import GPU
from tests.support.tiers import ROOT

virtual = pytest.mark.looptime


@virtual
@pytest.mark.parametrize("through_raylet", [True, False])
async def test_the_death_cause_names_the_reaper_and_gives_the_evidence(world, node, through_raylet):
    node.kills = through_raylet
    process = world.orphan(node)
    await world.run(30)
    cause = r"Killed by ray-lease-reaper \(\S+\) as stale-lease\. The raylet leases 1 GPU"
    assert re.match(cause, world.dead[process.id])


@virtual
@pytest.mark.parametrize(
    ("cause", "refusals"), [(Cause.UNAUTHENTICATED, 1), (Cause.UNREACHABLE, 0)]
)
async def test_a_kill_that_does_not_get_through_gives_the_cause(world, node, cause, refusals):
    def refuse():
        raise ReadError(cause, "The raylet says no.")

    world.orphan(node)
    world.before["kill"].append(refuse)
    await world.run(60)
    [failed] = world.changes_to(Outcome.FAILED)
    assert failed.evidence.reason.endswith("The kill did not get through: The raylet says no.")
    told = [sentence(each) for each in world.heard(events.KillRefused)]
    assert [each.endswith("refused. The raylet says no.") for each in told] == [True] * refusals


@virtual
async def test_a_leak_stays_reported_between_a_failed_kill_and_its_retry(world, node):
    world.orphan(node).dies = False
    await world.run(40)
    while len(world.kills) < 2:
        assert (await world.run(1)).leaked
    assert world.kills[1][1] - world.kills[0][1] > 300


@virtual
@pytest.mark.parametrize("head_start", [0, 0.0005, 3, 9])
async def test_two_reapers_on_a_chain_of_three_count_three_reaps_and_one_gpu(
    world, node, head_start
):
    world.orphan(node)
    node.stale_requests = [GPU, GPU]
    await world.run(head_start)
    first = world.scanner
    world.start()
    await world.run(300)
    tallies = [scanner.status().tally for scanner in (first, world.scanner)]
    assert node.processes == {}
    assert sum(tally.reaps.total() for tally in tallies) == 3
    assert (
        sum(x for tally in tallies for (_, name), x in tally.reclaimed.items() if name == "GPU")
        == 1
    )


@virtual
async def test_no_kill_is_sent_until_the_journal_has_recorded_it(world, node):
    stored, writable = [], False

    async def journal(kill):
        stored.append((kill.finding.evidence.worker_id, len(world.kills)))
        return writable

    process = world.orphan(node)
    await world.run(100, journal=journal)
    assert (world.outcomes, world.kills) == ([(Outcome.HELD, Hold.NOT_RECORDED)], [])
    writable = True
    await world.run(30)
    assert (process.alive, stored[-1]) == (False, (process.id, 0))


@virtual
async def test_a_listener_that_raises_does_not_keep_events_from_other_listeners(
    world, node, caplog
):
    world.listeners.insert(0, lambda event: 1 / 0)
    world.orphan(node)
    await world.run(30)
    assert (len(world.changes_to(Outcome.REAPED)), world.reclaimed_gpus) == (1, 1)
    assert "Could not report KillSent" in caplog.messages


@virtual
async def test_retries_back_off_with_jitter():
    first, second = tasks.Backoff(1, 8), tasks.Backoff(1, 8)
    pauses = [first.next() for _ in range(6)]
    assert all(x / 2 <= pause <= x for pause, x in zip(pauses, [1, 2, 4, 8, 8, 8], strict=True))
    assert pauses != [second.next() for _ in range(6)]


@virtual
@pytest.mark.parametrize("function", ["Model.__init__", "train"])
async def test_a_ghost_lease_stays_a_leak_after_the_gcs_marks_its_worker_dead(
    world, node, function
):
    world.kinds, world.processes = [GhostLease(), *world.kinds], node
    ghost = world.orphan(node, function=function)
    ghost.answers = ghost.exists = ghost.dies = False
    world.before["kill"].append(lambda: world.dead.update({ghost.id: ""}))
    await world.run(1000)
    assert (world.outcomes, len(world.kills)) == ([(Outcome.HELD, Hold.DEAD_IN_GCS)], 1)
    assert world.heard(events.FindingCleared) == []


def test_only_the_modules_that_the_import_contract_guards_can_kill():
    """`lint-imports` keeps the remedies to the scanner, and `release` to its own command."""
    call = re.compile(r'"\w+/Kill\w+"|send_signal|os\.kill|\.kill\(\)|\.terminate\(')
    source = ROOT / "operator/lease_reaper"
    found = {
        str(path.relative_to(source))
        for path in source.rglob("*.py")
        for line in path.read_text().splitlines()
        if call.search(line) and "offers(" not in line and path.parent.name != "demo"
    }
    assert found == {"release/ending.py", "remedies/kill_worker.py", "remedies/signal_process.py"}
