"""Tests of what follows a kill: the raylet's confirmation, and the wrong-kill check."""

from dataclasses import replace

import pytest

from lease_reaper.model.facts import ActorState
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.scanner import events
from lease_reaper.views.sentences import sentence
from tests.support.model import GPU

pytestmark = pytest.mark.looptime


class TestConfirmingAKill:
    @pytest.mark.parametrize(("is_old", "seconds"), [(False, 1), (True, 10)])
    async def test_a_kill_is_confirmed_by_the_raylet_or_on_an_old_ray_by_the_next_dump(
        self, world, node, is_old, seconds
    ):
        world.is_old = is_old
        world.orphan(node)
        await world.run(100)
        [reaped], [(_, killed)] = world.changes_to(Outcome.REAPED), world.kills
        assert reaped.changed - killed == pytest.approx(seconds, abs=1)

    async def test_a_gpu_counts_as_reclaimed_once_a_later_dump_shows_no_next_stale_lease(
        self, world, node
    ):
        world.orphan(node)
        status = await world.run(15)
        assert (status.tally.reaps.total(), world.reclaimed_gpus) == (1, 0)
        await world.run(10)
        assert world.reclaimed_gpus == 1
        assert world.outcomes == [(Outcome.REAPED, None)]

    async def test_a_dead_row_in_the_gcs_does_not_confirm_a_kill(self, world, node):
        process = world.orphan(node)
        process.dies = False
        world.before["kill"].append(lambda: world.dead.update({process.id: ""}))
        await world.run(100)
        assert world.changes_to(Outcome.REAPED) == []


class TestTheWrongKillCheck:
    """The proof has ruled out the pending actor, so only a faulty proof could hurt that actor."""

    @pytest.fixture
    async def waiter(self, world, node):
        node.ask()
        return world.waiting_actor(node)

    def change(self, world, actor_id, **changes):
        world.actors[actor_id] = replace(world.actors[actor_id], **changes)

    @pytest.mark.parametrize("fate", ["dies", "restarts", "hangs"])
    async def test_a_wrong_kill_opens_the_breaker_at_once_and_names_the_actor(
        self, world, node, waiter, fate
    ):
        victim = world.orphan(node)
        node.stale_requests.append(GPU)
        changes = {
            "dies": {"state": ActorState.DEAD, "worker_id": victim.id},
            "restarts": {"state": ActorState.RESTARTING, "restarts": 1},
            "hangs": {"worker_id": victim.id},
        }
        world.before["kill"].append(lambda: self.change(world, waiter, **changes[fate]))
        assert (await world.run(12)).breaker_open
        await world.run(200)
        [opened] = world.heard(events.BreakerOpened)
        assert f"hit the live actor Model ({waiter})" in sentence(opened)
        assert (len(world.kills), (Outcome.HELD, Hold.BREAKER_OPEN) in world.outcomes) == (1, True)

    async def test_a_reply_that_reaches_the_gcs_minutes_after_the_kill_opens_the_breaker(
        self, world, node, waiter
    ):
        victim = world.orphan(node)
        assert not (await world.run(300)).breaker_open
        self.change(world, waiter, worker_id=victim.id)
        assert (await world.run(65)).breaker_open

    @pytest.mark.parametrize("state", list(ActorState))
    async def test_a_pending_actor_that_gets_another_worker_is_no_wrong_kill(
        self, world, node, waiter, state
    ):
        world.orphan(node)
        elsewhere = {"state": state, "worker_id": "another"}
        world.before["kill"].append(lambda: self.change(world, waiter, **elsewhere))
        status = await world.run(200)
        assert (status.breaker_open, world.reclaimed_gpus) == (False, 1)

    async def test_a_death_that_reaches_the_gcs_minutes_after_the_kill_opens_the_breaker(
        self, world, node, waiter
    ):
        victim = world.orphan(node)
        world.before["kill"].append(lambda: node.processes.pop(victim.id))
        await world.run(200)
        world.dead[victim.id] = ""
        self.change(world, waiter, state=ActorState.RESTARTING, restarts=1)
        assert (await world.run(65)).breaker_open

    async def test_the_restart_of_an_actor_of_another_class_is_no_wrong_kill(self, world, node):
        other = world.waiting_actor(node, class_name="Other")
        world.orphan(node)
        world.before["kill"].append(lambda: self.change(world, other, restarts=1))
        status = await world.run(200)
        assert (status.breaker_open, world.reclaimed_gpus) == (False, 1)

    async def test_a_later_restart_of_the_pending_actor_is_no_wrong_kill(self, world, node, waiter):
        world.orphan(node)
        await world.run(13)
        self.change(world, waiter, state=ActorState.RESTARTING, restarts=1)
        assert not (await world.run(200)).breaker_open
