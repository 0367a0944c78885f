"""Tests that a failed read is never reported as "no leak", or as the end of a finding."""

import asyncio
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from lease_reaper.cli import scan
from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import Bundle, PlacementGroup
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.reads.ports import Dormant
from lease_reaper.runtime import clock
from lease_reaper.scanner import events
from lease_reaper.views.documents import findings_document, status_document, total
from lease_reaper.views.metrics import Metrics
from lease_reaper.views.sentences import sentence
from tests.support.model import GPU
from tests.support.scan import scan_the_model

virtual = pytest.mark.looptime

UNLISTED = (Outcome.HELD, Hold.UNLISTED)
WOULD_REAP, UNCONFIRMED = (Outcome.WOULD_REAP, None), (Outcome.HELD, Hold.UNCONFIRMED)
GROUP = "a" * 36


def blip():
    raise ReadError(Cause.UNREACHABLE, "A blip.")


def miss_one_call(world, process, skip=0):
    def silence():
        process.answers = False
        world.after["get_stats"].append(lambda: setattr(process, "answers", True))

    world.in_the_last_check("get_stats", silence, skip)


class TestScan:
    @pytest.mark.parametrize("call", [0, 1], ids=["first", "second"])
    @pytest.mark.parametrize(("mode", "code"), [("audit", scan.LEAK), ("enforce", scan.NO_LEAK)])
    def test_a_missed_call_in_the_last_check_loses_no_finding(self, monkeypatch, mode, code, call):
        def arrange(world, node):
            world.process = world.orphan(node)
            miss_one_call(world, world.process, call)

        exit_code, world = scan_the_model(monkeypatch, arrange, mode=mode)
        assert (exit_code, world.process.alive) == (code, mode == "audit")
        assert world.heard(events.FindingCleared) == []

    @pytest.mark.parametrize("call", ["worker_row", "get_stats", "live_actors", "nodes"])
    def test_a_failed_read_in_the_last_check_is_tried_again(self, monkeypatch, call):
        def arrange(world, node):
            world.orphan(node)
            world.in_the_last_check(call, blip)

        assert scan_the_model(monkeypatch, arrange)[0] == scan.LEAK

    def test_a_worker_that_can_never_be_read_gives_exit_2(self, monkeypatch, capsys):
        def arrange(world, node):
            world.orphan(node)
            world.before["worker_row"] += [blip] * 100

        assert scan_the_model(monkeypatch, arrange)[0] == scan.INCOMPLETE
        output = capsys.readouterr()
        assert "No leak" not in output.out
        assert "was not inspected. A blip." in output.err

    def test_a_lease_of_a_worker_that_is_dead_in_the_gcs_is_a_leak(self, monkeypatch, capsys):
        def arrange(world, node):
            world.dead[world.orphan(node).id] = ""

        code, world = scan_the_model(monkeypatch, arrange, mode="enforce")
        assert (code, world.kills) == (scan.LEAK, [])
        assert (
            "the GCS says that the worker is dead. Not killed (dead-in-gcs)"
            in capsys.readouterr().out
        )

    def test_scan_waits_for_a_leak_that_an_earlier_dump_left_unlisted(self, monkeypatch):
        def arrange(world, node):
            world.orphan(node)
            exited = world.orphan(node)
            world.end(exited)
            node.in_dumps |= {"workers": 200, "leases": (exited.lease,)}
            world.after["worker_row"].append(node.in_dumps.clear)

        assert scan_the_model(monkeypatch, arrange)[0] == scan.LEAK

    def test_a_quiet_node_stays_inspected_during_a_long_wait_for_another_node(self, monkeypatch):
        def arrange(world, node):
            world.gcs = replace(world.gcs, graceful_shutdown=600)
            world.zombie(node)

        assert scan_the_model(monkeypatch, arrange)[0] == scan.LEAK

    def test_a_leak_is_reaped_beside_a_worker_that_cannot_be_judged(self, monkeypatch):
        def arrange(world, node):
            world.orphan(node, language="JAVA", function="Model.<init>").answers = False
            world.process = world.zombie(node)

        code, world = scan_the_model(monkeypatch, arrange, mode="enforce")
        assert (code, world.process.alive) == (scan.INCOMPLETE, False)

    def test_missing_advice_is_mentioned_and_changes_no_exit_code(self, monkeypatch, capsys):
        def arrange(world, node):
            world.before["loads"] += [blip] * 100

        assert scan_the_model(monkeypatch, arrange)[0] == scan.NO_LEAK
        assert "Some advice cannot be given" in capsys.readouterr().err


@virtual
class TestAReportedLeak:
    @pytest.fixture
    def node(self, world):
        """A node that is younger than the head, so that its leaks get the long grace period."""
        world.policy = Policy()
        return world.add_node(started=5000)

    @pytest.mark.parametrize(
        "interrupt",
        [
            lambda world, node, _: world.before[f"dump {node.node.id}"].append(blip),
            lambda world, *_: world.before["worker_row"].append(blip),
            lambda world, *_: world.fail_over(),
            lambda world, _, process: setattr(process, "answers", False),
        ],
        ids=["the dump", "the GCS's row", "a failover", "the worker"],
    )
    async def test_a_leak_stays_reported_after_a_failed_read_and_is_held_until_proven_again(
        self, world, node, interrupt
    ):
        process = world.orphan(node)
        await world.run(200)
        assert world.outcomes == [WOULD_REAP]
        interrupt(world, node, process)
        await world.run(12)
        process.answers = True
        for _ in range(100):
            status = await world.run(1)
            assert (world.outcomes, total(status.leaked)["GPU"]) == ([UNCONFIRMED], 1)
        await world.run(50)
        assert world.outcomes == [WOULD_REAP]
        assert world.heard(events.FindingCleared) == []

    async def test_a_failed_read_every_100_seconds_does_not_hide_a_leak(self, world, node):
        world.policy = Policy(Mode.ENFORCE)
        process = world.orphan(node)
        for stretch in range(18):
            status = await world.run(100)
            assert stretch == 0 or total(status.leaked)["GPU"] == 1
            world.before[f"dump {node.node.id}"].append(blip)
        assert (world.outcomes, process.alive) == ([UNCONFIRMED], True)

    async def test_a_leak_is_not_cleared_when_the_dump_stops_listing_its_worker(self, world, node):
        world.orphan(node)
        await world.run(200)
        node.cap = 0
        world.idle_worker(node)
        status = await world.run(400)
        assert (world.outcomes, world.heard(events.FindingCleared)) == ([UNLISTED], [])
        assert total(status.leaked)["GPU"] == 1

    async def test_a_sidecar_is_not_complete_if_the_operator_goes_just_as_it_hands_over(
        self, world, node
    ):
        def operator_goes(event):
            if isinstance(event, events.FindingUnwatched):
                world.policy = Policy()
                was_complete.append(world.scanner.status().complete)

        was_complete = []
        world.listeners.append(operator_goes)
        world.orphan(node)
        await world.run(200)
        world.policy = Policy(delegated=REMOTE_KINDS)
        await world.run(20)
        assert was_complete == [False]

    async def test_a_suspect_that_may_be_old_keeps_the_cluster_from_reading_complete(
        self, world, node
    ):
        world.orphan(node)
        status = await world.run(60)
        assert (status.inspected, status.complete, status.leaked) == (True, False, {})
        await world.run(100)
        world.orphan(node)
        status = await world.run(60)
        assert (world.outcomes, status.complete) == ([WOULD_REAP, (Outcome.SUSPECT, None)], True)

    async def test_a_suspect_that_may_be_old_keeps_the_scan_incomplete_until_its_kill_ends(
        self, world, node
    ):
        """A report omits a sidecar's suspects, so it would otherwise show nothing of this leak."""
        world.policy = Policy(Mode.ENFORCE)
        world.orphan(node).dies = False
        status = await world.run(125)
        assert len(world.kills) == 1
        assert (world.outcomes, status.complete) == ([(Outcome.SUSPECT, None)], False)
        status = await world.run(30)
        assert (world.outcomes, status.complete) == ([(Outcome.FAILED, None)], True)

    async def test_switching_the_mode_off_does_not_report_a_leak_as_ended(self, world, node):
        def off():
            raise Dormant("The mode is off.", nodes_remain=True)

        world.orphan(node)
        await world.run(200)
        world.connect = off
        world.scanner.prompt(reconnect=True)
        await world.run(10)
        assert world.heard(events.FindingCleared) == []
        assert sentence(world.events[-1]).startswith("No longer watching stale-lease")
        # The mode is back at enforce, and the GCS has not answered yet.
        assert not findings_document({("team", "ray"): world.scanner.status()})["complete"]


@virtual
class TestAFailedCheck:
    async def test_one_worker_that_cannot_be_read_does_not_delay_the_reap_of_another(
        self, world, node
    ):
        unreadable, other = world.orphan(node), world.orphan(node)
        rows = world.worker

        def worker(worker_id):
            return blip() if worker_id == unreadable.id else rows(worker_id)

        world.worker = worker
        status = await world.run(30)
        assert (unreadable.alive, other.alive, status.complete) == (True, False, False)

    async def test_a_silent_worker_of_another_language_is_unknown(self, world, node):
        world.orphan(node, language="JAVA", function="Model.<init>").answers = False
        status = await world.run(300)
        assert (status.complete, world.kills) == (False, [])

    async def test_slow_last_checks_on_one_node_keep_no_other_from_being_scanned(self, world, node):
        world.policy = Policy()
        for _ in range(40):
            world.orphan(node).answers = False
        world.after["get_stats"] += [lambda: asyncio.sleep(5)] * 10_000
        for _ in range(60):
            status = await world.run(25)
            assert status.complete == (len(world.changes_to(Outcome.HELD)) == 40)
        assert (status.complete, world.heard(events.NotInspected)) == (True, [])
        assert status.tally.scan_duration.count >= 10

    async def test_a_failed_read_in_the_last_check_restarts_the_grace_period(self, world, node):
        world.zombie(node)
        world.in_the_last_check("actor", blip)
        await world.run(300)
        assert world.seconds_to_kill() >= 2 * 60

    async def test_a_missed_call_in_the_last_check_restarts_the_grace_period(self, world, node):
        miss_one_call(world, world.zombie(node))
        await world.run(300)
        assert world.seconds_to_kill() >= 2 * 60

    async def test_a_check_that_never_ends_makes_the_scan_incomplete(self, world, node):
        assert (await world.run(30)).complete
        world.before[f"dump {node.node.id}"].append(asyncio.Event().wait)
        assert not (await world.run(400)).complete

    async def test_a_timeout_on_the_placement_groups_loses_only_the_advice_that_needs_them(
        self, world, node
    ):
        async def time_out():
            await asyncio.sleep(30)
            raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

        world.before["placement_groups"] += [time_out] * 100
        world.orphan(node)
        # Otherwise the request would fit on one of these nodes, and would not be starved.
        node.resources = world.head.resources = {"available": {}}
        starved = world.add_node()
        starved.resources = {"available": {"GPU": 1, f"GPU_group_{GROUP}": 1}}
        starved.live_requests.append(GPU)
        world.waiting_actor(starved)
        world.healthy_actor(starved, resources={"CPU": 1})
        status = await world.run(200)
        assert world.seconds_to_kill() < 15
        assert [x.kind.name for x in world.changes_to(Outcome.ADVICE)] == ["starved-gpu"]
        assert status.complete
        assert "did not answer in time" in status_document(status)["advice_missing"]
        assert len(world.heard(events.AdviceMissing)) == 1

    async def test_an_idle_placement_group_gets_advice_once_its_table_can_be_read(
        self, world, node
    ):
        free = {f"GPU_group_{GROUP}": 1, f"bundle_group_{GROUP}": 1000}
        node.resources = {"available": free, "total": free}
        world.groups = [PlacementGroup(GROUP, "idle", 3600, [Bundle(0, node.node.id, {"GPU": 1})])]
        world.before["placement_groups"].append(blip)
        assert (await world.run(30)).findings == []
        status = await world.run(60)
        assert (world.outcomes, status.advice_error) == ([(Outcome.ADVICE, None)], None)


@virtual
async def test_a_failed_read_does_not_restore_the_short_grace_period_after_an_empty_queue(
    world, node
):
    assert not any(each.exposed for each in (await world.run(30)).nodes)
    world.before[f"dump {node.node.id}"].append(blip)
    await world.run(35)
    world.break_connection()
    world.orphan(node)
    leaked = clock.now()
    await world.run(200)
    assert world.kills[0][1] - leaked >= 120


@virtual
async def test_a_failover_restores_the_short_grace_period_after_an_empty_queue(world, node):
    await world.run(39)
    world.orphan(node)
    await world.run(2)
    world.fail_over()
    await world.run(200)
    assert world.seconds_to_kill() < 41 + 25


@virtual
async def test_the_metrics_of_a_resource_end_with_the_only_node_that_has_it(world):
    def series():
        return generate_latest(Metrics(lambda: {("team", "ray"): world.scanner.status()})).decode()

    world.policy = Policy()
    node = world.add_node()
    node.node = replace(node.node, resources={"slice-7": 1})
    world.orphan(node, {"slice-7": 1})
    await world.run(30)
    assert "slice-7" in series()
    del world.raylets[node.node.id]
    await world.run(70)
    assert "slice-7" not in series()
