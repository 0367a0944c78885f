"""Tests of advice, and of what a finding says about the work that it blocks, on the model."""

import asyncio
import json
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from lease_reaper.model.autoscaler import Autoscaler
from lease_reaper.model.dump import Grant
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import Bundle, PlacementGroup, Task
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.model.resources import shape
from lease_reaper.scanner import events
from lease_reaper.views.documents import finding_document
from lease_reaper.views.metrics import Metrics
from lease_reaper.views.sentences import sentence
from tests.support.model import GPU
from tests.support.product import total
from tests.support.scan import scan_the_model

pytestmark = pytest.mark.looptime

CPU = {"CPU": 1}


@pytest.fixture
def new_node(world):
    """A node that has outlived no GCS, and is the only node with GPUs."""
    sized(world.head)
    return sized(world.add_node(started=10**6), GPU=2, CPU=4)


def sized(raylet, **resources):
    raylet.node = replace(raylet.node, resources=resources)
    return raylet


def wait(world, raylet, name, resources=GPU, since=None):
    actor_id = world.waiting_actor(raylet, resources)
    world.actors[actor_id] = replace(world.actors[actor_id], name=name)
    raylet.live_requests.append(resources)
    if since:
        event = Task("task", name, resources, since, actor_id=actor_id)
        world.task_events.setdefault("PENDING_NODE_ASSIGNMENT", []).append(event)


async def advice(world, seconds=90):
    findings = (await world.run(seconds)).findings
    return [each for each in findings if each.outcome is Outcome.ADVICE]


def named(findings):
    return [(each.kind.name, [x.name for x in each.blocks]) for each in findings]


def metric(world, name, **labels):
    exposition = generate_latest(Metrics(lambda: {("", ""): world.scanner.status()})).decode()
    return total(exposition, name, **labels)


class TestBlockedWork:
    async def test_a_reap_names_the_blocked_actor_its_wait_and_the_failover(self, world, node):
        world.orphan(node, function="OldExperiment.__init__")
        wait(world, node, "UrgentJob", since=1000)
        wait(world, node, "too large", {"GPU": 2})
        wait(world, node, "wants no GPU", {"licence": 1})
        await world.run(60)
        [kill], [reaped] = world.heard(events.KillSent), world.changes_to(Outcome.REAPED)
        document = finding_document(reaped)
        assert [(x["name"], x["since"]) for x in document["blocks"]] == [
            ("UrgentJob", "1970-01-01T00:16:40Z")
        ]
        assert (kill.finding.blocks, reaped.failover) == (reaped.blocks, world.head.node.started)
        assert "It blocked actor UrgentJob, waiting for" in sentence(
            events.FindingChanged(reaped, None)
        )
        assert metric(world, "blocked_requests", kind="stale-lease") == 0

    async def test_two_leaks_that_block_one_request_together_count_it_once(self, world, node):
        world.policy = Policy()
        sized(node, GPU=2, CPU=2)
        world.orphan(node), world.orphan(node)
        wait(world, node, "wide", {"GPU": 2})
        status = await world.run(60)
        assert named(status.findings) == [("stale-lease", ["wide"])] * 2
        assert metric(world, "blocked_requests", kind="stale-lease") == 1
        since = status.findings[0].blocks[0].since
        assert (await world.run(300)).findings[0].blocks[0].since == since

    async def test_a_leak_inside_a_placement_group_blocks_only_that_groups_work(self, world, node):
        world.policy = Policy()
        inside = world.group(node)[1]
        world.orphan(node, inside)
        wait(world, node, "inside", inside)
        wait(world, node, "outside")
        assert named((await world.run(60)).findings) == [("stale-lease", ["inside"])]

    async def test_the_second_failover_is_blamed_only_if_the_queue_was_empty_after_the_first(
        self, world
    ):
        world.policy = Policy()
        clear, queued = world.add_node(), world.add_node()
        clear.gcs_restarts = queued.gcs_restarts = 1
        wait(world, queued, "waits")
        await world.run(30)
        world.fail_over()
        for raylet in (clear, queued):
            raylet.gcs_restarts = 2
            raylet.write_dump()
            world.orphan(raylet)
            raylet.write_dump()
        status = await world.run(60)
        assert [each.failover for each in status.findings] == [world.head.node.started, None]

    @pytest.mark.parametrize("call", ["loads", "waiting_actors", "tasks"])
    async def test_a_leak_is_reaped_even_if_the_blocked_work_cannot_be_read(
        self, world, node, call
    ):
        def fail():
            raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

        world.before[call] += [fail] * 1000
        world.orphan(node)
        wait(world, world.add_node(started=10**6), "elsewhere", {"GPU": 1, "CPU": 2})
        status = await world.run(40)
        assert (world.reclaimed_gpus, status.complete) == (1, True)
        assert world.heard(events.AdviceMissing)


class TestStaleRequest:
    async def test_a_stale_request_gets_advice_before_it_becomes_a_leak(self, world, node):
        holder = world.healthy_actor(node)
        wait(world, node, "B")
        node.stale_requests.append(GPU)
        [finding] = await advice(world)
        assert (finding.kind.name, finding.evidence.resources) == ("stale-request", GPU)
        assert "ends every actor and task on it" in finding.evidence.reason
        world.calls.clear()
        await world.run(600)
        assert "worker_tasks" not in world.calls
        world.end(holder)
        assert (await advice(world), world.reclaimed_gpus) == ([], 1)

    async def test_an_actor_that_needs_a_cpu_only_to_be_placed_is_not_a_stale_request(
        self, world, node
    ):
        world.healthy_actor(node)
        world.waiting_actor(node, {})
        node.live_requests.append(CPU)
        assert await advice(world) == []

    @pytest.mark.parametrize("answers", [True, False])
    async def test_a_queued_task_of_a_live_owner_is_not_a_stale_request(self, world, node, answers):
        world.healthy_actor(node)
        owner = world.owner(world.add_node())
        owner.waits_for, owner.answers = [Task("id", "train", GPU)], answers
        node.live_requests.append(GPU)
        assert await advice(world) == []
        assert bool(world.scanner.status().advice_error) != answers


@pytest.mark.looptime(False)
@pytest.mark.parametrize("seconds", [0.02, 0.2, 2])
def test_one_scan_gives_cluster_wide_advice_however_late_the_heads_dump_comes(
    monkeypatch, capsys, seconds
):
    def arrange(world, node):
        sized(world.head)
        wait(world, sized(node, GPU=1, CPU=4), "wide", {"GPU": 2})
        world.before[f"dump {world.head.node.id}"].append(lambda: asyncio.sleep(seconds))

    scan_the_model(monkeypatch, arrange, output="json")
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [each["kind"] for each in findings] == ["unschedulable-request"]


class TestUnschedulableRequest:
    async def test_a_request_gets_advice_when_its_gpus_are_free_only_on_different_nodes(
        self, world, new_node
    ):
        other = sized(world.add_node(started=10**6), GPU=2, CPU=4)
        world.healthy_actor(new_node)
        full = [world.healthy_actor(other), world.healthy_actor(other)]
        wait(world, new_node, "wide", {"GPU": 2})
        assert await advice(world) == [], "merely full"
        world.end(full[0])
        [finding] = await advice(world)
        assert named([finding]) == [("unschedulable-request", ["wide"])]
        assert "enough is free in total, but not on one node" in finding.evidence.reason
        assert (finding.evidence.resources, finding.node.is_head) == ({}, True)

    @pytest.mark.parametrize(
        ("autoscaler", "count"),
        [
            (Autoscaler(), 1),
            (Autoscaler(is_adding_nodes=True), 0),
            (Autoscaler(True, frozenset([shape({"GPU": 8})])), 1),
        ],
    )
    async def test_a_request_gets_no_advice_while_the_autoscaler_adds_a_node_that_fits_it(
        self, world, new_node, autoscaler, count
    ):
        world.autoscaler = autoscaler
        world.groups.append(
            PlacementGroup("g" * 36, "", 0, [Bundle(0, None, {"GPU": 8})], "PENDING")
        )
        assert len(await advice(world)) == count


async def test_a_placement_group_that_has_lost_a_node_is_reported_as_idle(world, new_node):
    group_id, _ = world.group(new_node, {"GPU": 2}, state="RESCHEDULING")
    world.change_group(group_id, created=3600)
    wait(world, new_node, "urgent", {"GPU": 2})
    [finding] = await advice(world)
    assert named([finding]) == [("idle-placement-group", ["urgent"])]
    assert f"{group_id[:12]} of job {group_id[-8:]}" in finding.evidence.reason


@pytest.mark.parametrize("pinned_for", [None, "task", "constructor", "starting"])
async def test_pinned_arguments_get_advice_only_if_no_lease_on_the_node_could_own_them(
    world, new_node, pinned_for
):
    new_node.in_dumps |= {"waiting_for_memory": 1, "pinned_bytes": 60_000_000}
    owner = world.owner(new_node)
    if pinned_for == "task":
        world.task(new_node, owner)
    elif pinned_for == "constructor":
        world.orphan(new_node, tasks_running=1)
    elif pinned_for == "starting":
        new_node.starting.append(Grant("train", GPU))
    assert len(await advice(world)) == (pinned_for is None)


async def test_advice_on_the_head_says_that_every_job_could_be_lost(world):
    world.head.in_dumps |= {"waiting_for_memory": 1, "pinned_bytes": 60_000_000}
    [finding] = await advice(world)
    assert finding.evidence.reason.endswith("every job of the cluster.")


@pytest.mark.parametrize("cap", [129, 0])
async def test_the_metrics_account_for_every_gpu(world, node, cap):
    world.policy, node.cap = Policy(), cap
    sized(node, GPU=127, CPU=8)
    sized(world.head)
    world.healthy_actor(node, resources={"GPU": 1})
    world.task(node, world.owner(node), {"GPU": 2})
    world.healthy_actor(node, resources=world.group(node, {"GPU": 4})[1])
    world.orphan(node, {"GPU": 8})
    world.group(node, {"GPU": 16}, state="REMOVED")
    node.lost.append({"GPU": 32})
    await world.run(300)
    holders = ("actor", "task", "placement-group", "leak", "unaccounted")
    held = [metric(world, "allocated_resources", resource="GPU", holder=x) for x in holders]
    assert (held, metric(world, "free_resources", resource="GPU")) == ([1, 2, 4, 24, 32], 64)
