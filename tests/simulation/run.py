"""Runs one seed: a storm of faults and leaks, and then calm until everything has converged."""

import asyncio
import random
from dataclasses import dataclass

from lease_reaper.runtime import clock, tasks
from tests.simulation.faults import Faults
from tests.simulation.invariants import Invariants
from tests.simulation.platform import Platform, on_virtual_time
from tests.support.gcs_link import Layout
from tests.support.model import GPU

STORM = 400
# Seconds for a failed kill's cool-off and the long grace period, plus a scan and a report.
LONGEST_CALM = 700
# Seconds for the sidecars' last reaps to reach the report.
LAST_POLL = 80


@dataclass(frozen=True)
class Result:
    violations: list
    leaks: int
    kills: int
    replicas: int
    chances_to_hide: int
    # The time of each kill, which distinguishes one run from another.
    trace: tuple


def simulate(seed):
    return on_virtual_time(lambda: _play(seed), seed)


async def _play(seed):
    chance = random.Random(seed)
    async with Platform(seed) as platform:
        nodes = [
            platform.add_node(),
            platform.add_node(sidecar=True),
            platform.add_node(sidecar=True, started=10**6),
        ]
        for node in nodes[:2]:
            # This request is never granted, so the node stays exposed. It has the same shape as the
            # live requests.
            node.live_requests.append(GPU)
        layout = chance.choice(list(Layout))
        for node in nodes:
            node.link.layout = layout
        # A low cap gives a node unlisted workers, as if it had hundreds of workers.
        chance.choice(nodes).cap = chance.choice([0, 2, 129])
        for _ in range(2):
            platform.start_replica()
        faults = Faults(platform)
        invariants = Invariants(platform, faults)
        checking = asyncio.create_task(invariants.keep_checking())

        platform.weather.roughness = chance.choice([0.1, 0.5, 1, 2])
        stories = platform.stories
        plot = [
            *chance.choices([*stories.leaks, *stories.leaks, *faults.leaks], k=5),
            *chance.choices(stories.other_leaks, k=2),
            *chance.choices(stories.lookalikes, k=5),
            *chance.choices(stories.other_lookalikes, k=3),
            *chance.choices([*faults.of_kubernetes, faults.stop], k=6),
            *chance.choices(faults.of_ray, k=3),
        ]

        async def tell(story, own_chance):
            await asyncio.sleep(own_chance.uniform(0, STORM))
            await story(own_chance.choice(nodes), own_chance)

        await asyncio.gather(*(tell(story, random.Random(chance.random())) for story in plot))
        platform.weather.roughness = 0
        await _calm(platform, invariants)
        invariants.require(not checking.done(), f"the checks stopped: {checking}")
        await tasks.cancel(checking)
        return Result(
            invariants.violations,
            leaks=len(stories.leaked_at),
            kills=len(platform.killed_by),
            replicas=len(platform.replicas),
            chances_to_hide=invariants.chances,
            trace=tuple(time for _, time in platform.ray.kills),
        )


async def _calm(platform, invariants):
    # Only a person can end a worker that is both silent and unlisted.
    for raylet in platform.ray.raylets.values():
        for process in list(raylet.processes.values())[raylet.cap :]:
            if not process.answers:
                platform.ray.end(process)
    deadline = clock.now() + LONGEST_CALM
    while clock.now() < deadline and not invariants.has_converged:
        await asyncio.sleep(5)
        # A person is also needed for a stale lease that could be a task that a dump still counts.
        for raylet in platform.ray.raylets.values():
            raylet.overcounted.clear()
        # A person resets the operator's open breaker, and restarts a sidecar whose breaker is open.
        if platform.report.get("breaker", {}).get("open"):
            platform.annotate("reset-breaker", str(clock.now()))
            await asyncio.sleep(30)
        for sidecar in list(platform.sidecars.values()):
            if sidecar.scanner.breaker.is_open:
                sidecar.crash()
                platform.start_sidecar(sidecar.raylet)
    await asyncio.sleep(LAST_POLL)
    invariants.check_at_the_end()
