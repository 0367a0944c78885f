"""Tests on random histories of a cluster, whose reads are late, repeated, missing or torn."""

import asyncio
import random
from collections import Counter

import pytest

from lease_reaper.model.endings import Ending
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.scanner.events import FindingCleared
from tests.support.connection import Connection
from tests.support.model import GPU, World
from tests.support.seeds import seeds
from tests.support.stories import Stories

pytestmark = pytest.mark.looptime

STORM = 400
# Seconds without faults at the end. They cover the long grace period twice, because a stale request
# may follow a reap.
CALM = 450


class UnreliableWorld(World):
    """A world in which any read may be slow, fail or repeat an old dump, while `storms` is set."""

    def __init__(self, seed):
        super().__init__()
        self.storms = True
        self.noise = random.Random(seed)
        self.given = {}

    def happens(self, chance):
        return self.storms and self.noise.random() < chance

    def connect(self):
        return UnreliableConnection(self)


class UnreliableConnection(Connection):
    async def reply(self, name, value):
        if self.cluster.happens(0.1):
            await asyncio.sleep(self.cluster.noise.uniform(0, 4))
        return value

    async def dump(self, node):
        world, dump = self.cluster, await super().dump(node)
        if world.happens(0.02):
            raise ReadError(world.noise.choice([Cause.PARTIAL, Cause.UNREACHABLE]), "Bad luck.")
        if world.happens(0.02):
            # Another raylet has taken over the address.
            return world.noise.choice(list(world.raylets.values())).dump
        if not world.happens(0.1):
            world.given[node.id] = dump
        return world.given.get(node.id, dump)


class History:
    def __init__(self, seed, mode):
        self.world = UnreliableWorld(seed)
        self.world.policy = Policy(mode, reap_unresponsive_workers=True)
        self.stories = Stories(self.world)
        self._chance = random.Random(seed)
        self._nodes = [self.world.add_node(started=started) for started in (0, 0, 10**6)]
        for node in self._nodes[:2]:
            # This request is never granted, so the node stays exposed. It has the same shape as the
            # live requests.
            node.live_requests.append(GPU)

    async def play(self):
        stories = [self.failover, *self.stories.leaks, *self.stories.lookalikes * 3]
        self.world.start(reaps_per_minute=1000)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(30):
                chance = random.Random(self._chance.random())
                tasks.create_task(self._tell(chance.choice(stories), chance))
        self.world.storms = False
        await asyncio.sleep(CALM)

    async def _tell(self, story, chance):
        await asyncio.sleep(chance.uniform(0, STORM))
        await story(chance.choice(self._nodes), chance)

    async def failover(self, node, chance):
        self.world.fail_over()

    def judged(self, outcome):
        return {(x.evidence.worker_id, x.kind.name) for x in self.world.changes_to(outcome)}


@pytest.mark.parametrize("seed", seeds(8, 25))
async def test_every_leak_and_nothing_else_is_reaped_and_an_audit_says_the_same(seed):
    enforced, audited = History(seed, Mode.ENFORCE), History(seed, Mode.AUDIT)
    await asyncio.gather(enforced.play(), audited.play())
    leaks = enforced.stories.leaked_at
    # The compare-and-kill is lost on a worker that its raylet cannot reach. The raylet is then told
    # to drop that worker, which counts as a second kill.
    failed = {worker_id for worker_id, _ in enforced.judged(Outcome.FAILED)}
    dropped = [process for process in leaks if process.is_cut_off and process.id in failed]
    assert Counter(process for process, _ in enforced.world.kills) == Counter([*leaks, *dropped])
    assert not any(process.alive for process in leaks)
    assert audited.world.kills == []
    assert audited.judged(Outcome.WOULD_REAP) == enforced.judged(Outcome.REAPED)
    # No true leak is said to have been healthy, even as a person ends it.
    for process in audited.stories.leaked_at:
        audited.world.end(process)
    await audited.world.run(60)
    cleared = [each.finding for each in audited.world.heard(FindingCleared)]
    endings = {x.subject: x.ending for x in cleared if x.would_reap_since}
    assert endings == {process.id: Ending.WORKER_GONE for process in audited.stories.leaked_at}
    await asyncio.gather(enforced.world.close(), audited.world.close())
