"""The chaos soak. docs/benchmarks.md has the method."""

import argparse
import random
import sys
import time

from benchmarks.measures import show
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.killers import KILLERS
from benchmarks.soak.stage import BusyCluster, Stage
from tests.support.links import require_own_network
from tests.support.tiers import program


def soak(stage, seed, failovers):
    """Returns the leaks that were caused, and those that were reclaimed."""
    chance, leaks, reclaimed = random.Random(seed), 0, 0
    faults = [FAULTS[number % len(FAULTS)] for number in range(failovers)]
    chance.shuffle(faults)
    stage.driver.run(f"begin_jobs({seed})")
    for number, fault in enumerate(faults, 1):
        stage.leak_every_slot()
        leaks += len(stage.slots)
        time.sleep(chance.uniform(0, 12))
        fault(stage, chance.choice(stage.nodes), chance.uniform(5, 25))
        reclaimed += stage.reclaimed()
        killed = len(stage.killer.killed) - stage.zombies_killed()
        so_far = f"{reclaimed} of {leaks} reclaimed, {killed} killed"
        show(f"Failover {number}, {fault.__name__}", f"{so_far}, {stage.driver.run('broken')}")
        if reclaimed < leaks:
            # The next GCS would end the leak, and the killer would get the credit.
            break
    stage.driver.run("end_jobs(patience=150)")
    return leaks, reclaimed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("killer", choices=KILLERS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--failovers", type=int, default=30)
    options = parser.parse_args()
    require_own_network()

    began = time.monotonic()
    with BusyCluster(python=program("soak", "python", "ray-serve")) as cluster:
        stage = Stage(cluster, KILLERS[options.killer])
        try:
            leaks, reclaimed = soak(stage, options.seed, options.failovers)
        finally:
            stage.killer.stop()
        zombies = stage.zombies_killed()
        healthy = len(stage.killer.killed) - reclaimed - zombies
        finished, broken = stage.driver.run("finished, broken")
    show("Minutes", round((time.monotonic() - began) / 60))
    show("Leaks reclaimed", f"{reclaimed} of {leaks}")
    show("Zombies of dismissed actors killed", zombies)
    show("Healthy workers killed", healthy)
    show("Jobs finished", f"{sum(finished.values())} {finished}")
    show("Jobs broken", f"{sum(broken.values())} {broken}")
    if options.killer == "reaper" and (reclaimed < leaks or healthy or broken):
        sys.exit("The reaper failed the soak.")


main()
