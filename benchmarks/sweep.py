"""Times a scan of simulated nodes against a bare fetch of dumps, and reaps while nodes hang."""

import asyncio
import itertools
import random
import statistics
import time

import aiohttp

from benchmarks.measures import command_seconds, quietly, scratch, show, sweep_seconds
from benchmarks.simulator.fleet import simulated
from benchmarks.simulator.nodes import AGENT_PORT, GCS_PORT, PERIOD
from benchmarks.simulator.recording import record
from tests.support.product import COMMAND, Service, environment
from tests.support.waiting import until

DEAD_ACTORS = 100_000
ROUNDS = 7
LEAKS = 40


async def bare_fetch(ips):
    """Time a fetch of every dump, with as many connections at once as the product makes."""

    async def fetch(ip):
        async with http.get(f"http://{ip}:{AGENT_PORT}/logs/debug_state.txt") as reply:
            assert await reply.read()

    began = time.perf_counter()
    connector = aiohttp.TCPConnector(limit=64, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        await asyncio.gather(*map(fetch, ips))
    return time.perf_counter() - began


def watch(folder, head, **settings):
    return quietly(Service(folder, "watch", "--address", f"{head}:{GCS_PORT}", **settings))


def sweep(fleet, folder, size):
    ips = fleet("add_cluster", size, DEAD_ACTORS)
    floor = statistics.mean(asyncio.run(bare_fetch(ips)) for _ in range(ROUNDS))
    with watch(folder, ips[0], sweep_interval_seconds=2) as reaper:
        seconds = sweep_seconds(reaper, ROUNDS)
        assert reaper.metric("nodes", state="inspected") == size + 1
        assert (reaper.document()["complete"], reaper.findings()) == (True, [])
    show(
        f"Sweep of {size} nodes",
        f"{seconds:.2f} s, {seconds / floor:.2f} x the floor of {floor:.2f} s",
    )
    for name, output in itertools.product(("gpus", "why"), ("table", "json")):
        command = [*COMMAND, name, "--address", f"{ips[0]}:{GCS_PORT}", "--output", output]
        answer = command_seconds(command, environment(), ROUNDS)
        show(
            f"{name} as {output}, {size} nodes", f"{answer:.2f} s, {answer / floor:.2f} x the floor"
        )
    return seconds


def reap_while_hanging(fleet, folder, share):
    head, *workers = fleet("add_cluster", 2000, DEAD_ACTORS)
    chance = random.Random(1)
    chance.shuffle(workers)
    leaking, hanging = workers[:LEAKS], workers[LEAKS:][: round(share * len(workers))]
    fleet("hang", hanging)
    fleet("leak", dict.fromkeys(leaking, 3600))
    with watch(folder, head, mode="enforce") as reaper:
        reaper.until_inspected(len(workers) + 1 - len(hanging))
        fleet("leak", {ip: chance.uniform(0, PERIOD) for ip in leaking})
        until(lambda: reaper.metric("reaps_total") == LEAKS, "the reaps", timeout=300, interval=2)
    seconds = fleet("seconds_to_kill", leaking)
    summary = f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"
    show(f"Grant to kill with {share:.0%} of 2000 nodes hanging", summary)


def main(recording):
    with scratch() as folder:
        with simulated(recording) as fleet:
            small, large = sweep(fleet, folder, 200), sweep(fleet, folder, 2000)
        show("2000 nodes against 200", f"{large / small:.1f} x")
        for share in (0, 0.05):
            with simulated(recording) as fleet:
                reap_while_hanging(fleet, folder, share)


if __name__ == "__main__":
    main(record())
