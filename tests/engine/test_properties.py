"""Random histories of a cluster, read through late, repeated, missing and torn observations."""

import asyncio
import contextlib
import random
from dataclasses import replace

import pytest

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Actor, ActorState
from lease_reaper.core.findings import Outcome
from lease_reaper.core.policy import Mode, Policy
from tests.support.model import GPU, Line, World

pytestmark = pytest.mark.looptime

STORM = 400
# The long grace, twice over for a stale request that follows a reap.
CALM = 450
# What the default graces are meant to outlast: a cut link or a silence, and a shutdown.
LONGEST_CUT, LONGEST_SHUTDOWN = 100, 35


class UnreliableWorld(World):
    """While it storms, any read may be slow, or fail, or give a dump that was given before."""

    def __init__(self, seed):
        super().__init__()
        self.storms = True
        self._noise = random.Random(seed)
        self._given = {}

    def _happens(self, chance):
        return self.storms and self._noise.random() < chance

    async def _late(self, reply):
        if self._happens(0.1):
            await asyncio.sleep(self._noise.uniform(0, 4))
        return reply

    async def live_actors(self):
        return await self._late(await super().live_actors())

    async def actor(self, actor_id):
        return await self._late(await super().actor(actor_id))

    async def dump(self, node):
        dump = await self._late(await super().dump(node))
        if self._happens(0.02):
            raise ReadError(self._noise.choice([Cause.PARTIAL, Cause.UNREACHABLE]), "Bad luck.")
        if self._happens(0.02):
            # Another raylet has taken over the address.
            return self._noise.choice(list(self.raylets.values())).dump
        if not self._happens(0.1):
            self._given[node.id] = dump
        return self._given.get(node.id, dump)

    @contextlib.asynccontextmanager
    async def worker(self, node, worker_id):
        async with super().worker(node, worker_id) as line:
            yield LateLine(self, line.process)


class LateLine(Line):
    async def ask(self):
        return await self.world._late(await super().ask())


class History:
    """What really happens. It depends on the seed alone, never on what the reaper does."""

    def __init__(self, seed, mode):
        self.world = UnreliableWorld(seed)
        self.world.policy = Policy(mode, reap_unresponsive_workers=True)
        self.leaks = set()
        self._chance = random.Random(seed)
        self._nodes = [self.world.add_node(started=started) for started in (0, 0, 10**6)]
        for node in self._nodes[:2]:
            # It is never granted, so the node stays exposed, and is the same shape as live ones.
            node.live_requests.append(GPU)

    async def play(self):
        stories = [self.stale_grant, self.zombie, self.failover]
        stories += [self.slow_grant, self.slow_shutdown, self.silence, self.busy_worker] * 3
        self.world.start(reaps_per_minute=1000)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(30):
                chance = random.Random(self._chance.random())
                tasks.create_task(self._tell(chance.choice(stories), chance))
        self.world.storms = False
        await asyncio.sleep(CALM)
        await self.world.close()

    async def _tell(self, story, chance):
        await asyncio.sleep(chance.uniform(0, STORM))
        await story(chance.choice(self._nodes), chance)

    def _worker(self, node, **says):
        """It gets the lowest pid that is free, so pids are reused all the time."""
        process = self.world.orphan(node, **says)
        taken = {each.lease.pid for each in node.processes.values()}
        process.lease = replace(process.lease, pid=min(set(range(100)) - taken))
        return process

    def _actor(self, node):
        process = self._worker(node)
        process.become(actor_id=f"actor of {process.id}", tasks_run=1)
        self.world.bind(process, process.says.actor_id, ActorState.ALIVE)
        return process

    def _end(self, process):
        if process.alive:
            self.world.end(process)

    async def stale_grant(self, node, chance):
        process = self._worker(node)
        process.answers = chance.random() < 0.8
        self.leaks.add(process.id)

    async def zombie(self, node, chance):
        process = self._actor(node)
        await asyncio.sleep(chance.uniform(0, 30))
        self.world.bind(process, process.says.actor_id, ActorState.DEAD)
        self.leaks.add(process.id)

    async def failover(self, node, chance):
        self.world.fail_over()

    async def slow_grant(self, node, chance):
        """The raylet grants a live request, and the GCS hears nothing from it for a while."""
        world, node_id, name = self.world, node.node.id, f"actor{chance.random()}"
        world.actors[name] = Actor(name, ActorState.PENDING_CREATION, None, node_id, resources=GPU)
        node.live_requests.append(GPU)
        await asyncio.sleep(chance.uniform(0, 20))
        node.unheard += 1
        node.live_requests.pop()
        process = self._worker(node)
        await asyncio.sleep(chance.uniform(0, LONGEST_CUT))
        node.unheard -= 1
        world.bind(process, name, ActorState.PENDING_CREATION)
        await asyncio.sleep(chance.uniform(0, 200))
        process.become(actor_id=name, tasks_run=1)
        world.bind(process, name, ActorState.ALIVE)

    async def slow_shutdown(self, node, chance):
        process = self._actor(node)
        await asyncio.sleep(chance.uniform(0, 60))
        state = chance.choice([ActorState.DEAD, ActorState.RESTARTING])
        self.world.actors[process.says.actor_id] = Actor(process.says.actor_id, state)
        process.answers = chance.random() < 0.5
        await asyncio.sleep(chance.uniform(0, LONGEST_SHUTDOWN))
        self._end(process)

    async def silence(self, node, chance):
        process = self._actor(node)
        process.answers = False
        await asyncio.sleep(chance.uniform(0, 200))
        process.answers = True

    async def busy_worker(self, node, chance):
        says = chance.choice([{"tasks_running": 1}, {"owned": 1}, {"function": "__init__"}])
        process = self._worker(node, **says)
        await asyncio.sleep(chance.uniform(0, 200))
        self._end(process)

    def judged(self, outcome):
        return {(x.claim.worker_id, x.claim.kind) for x in self.world.changes_to(outcome)}


@pytest.mark.parametrize("seed", range(25))
async def test_every_leak_and_nothing_else_is_reaped_and_an_audit_says_the_same(seed):
    enforced, audited = History(seed, Mode.ENFORCE), History(seed, Mode.AUDIT)
    await asyncio.gather(enforced.play(), audited.play())
    assert sorted(process.id for process, _ in enforced.world.kills) == sorted(enforced.leaks)
    assert audited.world.kills == []
    assert audited.judged(Outcome.WOULD_REAP) == enforced.judged(Outcome.REAPED)
