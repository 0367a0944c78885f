"""Tests of the advice `idle-gpu`, with the scanner, the accountant and the sampler on the model."""

import asyncio
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lease_reaper.account.holders import Allocation, Holder, Keeper, NodeAllocation
from lease_reaper.controller.kinds import operator_kinds
from lease_reaper.kinds.idle_gpu import IdleGpu
from lease_reaper.kube.annotations import Annotations
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.jobs import Job
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.tuning import Tuning
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.accountant import Accountant
from tests.support.model import GPU, JOB
from tests.support.samples import cards

pytestmark = pytest.mark.looptime

MINUTE = 60


def feed(world, latest_account):
    world.kinds = [IdleGpu(latest_account) if x.name == IdleGpu.name else x for x in world.kinds]


async def advice_after(world, minutes):
    status = await world.run(minutes * MINUTE)
    return [x for x in status.findings if x.kind.name == IdleGpu.name]


@pytest.fixture
async def start(world):
    """Gives a function that starts the scanner and an accountant, and returns the accountant."""
    world.head.node = replace(world.head.node, resources={})
    accountant = Accountant(world.connect, Tuning(), MINUTE, lambda: world.scanner.status())
    feed(world, lambda: accountant.latest)
    running = []

    def start():
        world.start()
        running.append(asyncio.create_task(accountant.run()))
        return accountant

    yield start
    await tasks.cancel(*running)


def notebook(world, node):
    process = world.healthy_actor(node, job_id=JOB)
    key = process.says.actor_id
    row = {"name": "scratch", "resources": GPU, "devices": {"GPU": [0]}, "pid": process.lease.pid}
    world.actors[key] = replace(world.actors[key], **row)
    world.jobs[JOB] = Job(JOB, submission_id="notebook-7", user="alice")
    world.cards[node.node.id] = cards(0)
    return process


async def test_an_idle_actor_gets_advice_after_half_an_hour_and_is_never_ended(world, node, start):
    process = notebook(world, node)
    start()
    assert world.policy.mode is Mode.ENFORCE
    assert await advice_after(world, 29) == []
    [finding] = await advice_after(world, 7)
    assert (finding.outcome, finding.evidence.resources) == (Outcome.ADVICE, {"GPU": 1})
    assert re.match(
        rf"Actor scratch of job {JOB} \(submission notebook-7, user alice\) has held 1 GPU at 0% "
        r"for over 3\d minutes, with 29.3 GiB in use. It has had no call. .* would lose its state",
        finding.evidence.reason,
    )

    world.waiting_actor(node), node.ask()
    [finding] = await advice_after(world, 60)
    assert len(finding.blocks) == 1
    assert (process.alive, world.kills, world.notices, world.releases) == (True, [], [], [])

    world.cards[node.node.id] = cards(5)
    assert await advice_after(world, 3) == []


async def test_a_leak_is_reaped_though_the_samples_never_come(world, node, start):
    world.before["samples"] += [asyncio.Event().wait] * 100
    leak = world.orphan(node)
    start()
    await world.run(2 * MINUTE)
    assert not leak.alive


async def test_the_account_outlives_a_bug_in_the_sampler(world, node, start):
    notebook(world, node)
    world.before["samples"] += [lambda: 1 / 0] * 1000
    accountant = start()
    for _ in range(20):
        await world.run(10)
        assert not accountant.latest.errors
    [holder] = accountant.latest.nodes[0].holders
    assert holder.use.reason == "the samples cannot be read (internal)"


def account(raylets, **fields):
    fields = {"holders": [], **fields}
    return Allocation("GPU", [NodeAllocation(x.node, 1, 0, 0, **fields) for x in raylets])


async def test_a_placement_group_gets_one_finding_for_all_its_nodes(world, node):
    idle = Use(UseState.IDLE, 0, idle_seconds=31 * MINUTE, is_in_a_call=True)
    group = Holder(Type.PLACEMENT_GROUP, "trainer", 1, id="ab", job_id=JOB, use=idle)
    leak = Holder(Type.LEAK, "Model", 1, id="cd", use=idle)
    latest = account([node, world.add_node()], holders=[group, leak])
    feed(world, lambda: latest)
    [finding] = await advice_after(world, 3)
    assert (finding.node.id, finding.evidence.resources) == (node.node.id, {"GPU": 2})
    for words in ("one long call", "every actor and task inside it", "--group ab"):
        assert words in finding.evidence.reason


async def test_an_exemption_stops_the_operators_advice_until_it_expires(world, node, monkeypatch):
    idle = Use(UseState.IDLE, 0, idle_seconds=31 * MINUTE)
    latest = account([node], holders=[Holder(Type.ACTOR, "standby", 1, id="ab", use=idle)])
    policy = SimpleNamespace(annotations=Annotations(idle_exempt_until=1e9))
    world.kinds = operator_kinds(lambda: latest, policy)
    for now, count in ((1e9 - 1, 0), (1e9 + 1, 1)):
        monkeypatch.setattr(clock, "wall_time", lambda now=now: now)
        assert len(await advice_after(world, 3)) == count


@pytest.mark.parametrize("state", [UseState.BUSY, UseState.UNKNOWN])
async def test_only_an_idle_holder_gets_advice(world, node, state):
    holder = Holder(Type.ACTOR, "model", 1, id="ab", use=Use(state, idle_seconds=31 * MINUTE))
    latest = account([node], holders=[holder])
    feed(world, lambda: latest)
    assert await advice_after(world, 3) == []


async def test_advice_does_not_point_to_release_for_what_ray_manages(world, node):
    idle = Use(UseState.IDLE, 0, idle_seconds=31 * MINUTE)
    worker = Holder(Type.ACTOR, "MapWorker", 1, id="ab", use=idle, managed_by=Manager.DATA)
    latest = account([node], holders=[worker])
    feed(world, lambda: latest)
    [finding] = await advice_after(world, 3)
    assert "Ray Data manages it" in finding.evidence.reason
    assert "release" not in finding.evidence.reason


@pytest.mark.parametrize(("minutes_ago", "is_due"), [(5, False), (45, True), (None, False)])
async def test_a_finished_rayjob_gets_advice_half_an_hour_after_its_end(
    world, node, monkeypatch, minutes_ago, is_due
):
    monkeypatch.setattr(clock, "wall_time", lambda: 1e9)
    since = minutes_ago and clock.wall_time() - minutes_ago * MINUTE
    keeper = Keeper("finished-rayjob", "rayjob/train has finished", "train", since=since)
    latest = account([node, world.add_node()], kept_by=[keeper])
    feed(world, lambda: latest)
    found = [x for x in await advice_after(world, 3) if x.outcome is Outcome.ADVICE]
    assert len(found) == is_due
    # The accountant makes a new account at each read.
    monkeypatch.setattr(clock, "wall_time", lambda: 1e9 + 25 * MINUTE * (not is_due))
    latest = replace(latest)
    [finding] = await advice_after(world, 30)
    assert finding.outcome is Outcome.ADVICE
    minutes = 45 if is_due else 30
    assert f"For over {minutes} minutes it has kept 2 GPU in 2 pods" in finding.evidence.reason


@pytest.mark.parametrize(
    ("other_node", "count"),
    [
        ({"busy_without_a_holder": [0]}, 0),
        ({"holders": [Holder(Type.ACTOR, "model", 1, use=Use(UseState.BUSY))]}, 0),
        ({"holders": [Holder(Type.ACTOR, "model", 1)]}, 0),
        ({"kept_by": [Keeper("task", "a task runs here")]}, 0),
        ({"error": ReadError(Cause.UNREACHABLE, "No dump.")}, 0),
        ({"holders": [Holder(Type.ACTOR, "model", 1, use=Use(UseState.IDLE))]}, 1),
        ({"holders": [Holder(Type.LEAK, "Model", 1)]}, 1),
    ],
)
async def test_a_finished_rayjob_gets_no_advice_while_any_of_its_nodes_may_work(
    world, node, other_node, count
):
    keeper = Keeper("finished-rayjob", "rayjob/train has finished", "train", since=1)
    unused, other = account([node], kept_by=[keeper]), account([world.add_node()], **other_node)
    latest = Allocation("GPU", [*unused.nodes, *other.nodes])
    feed(world, lambda: latest)
    reasons = [each.evidence.reason for each in await advice_after(world, 3)]
    assert len(reasons) == sum("would end any other work" in each for each in reasons) == count
