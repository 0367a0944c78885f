"""The chaos soak. docs/benchmarks.md has the method."""

import argparse
import contextlib
import random
import sys
import time

from benchmarks.measures import show
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.killers import KILLERS
from benchmarks.soak.leaks import OrphanedTasks
from benchmarks.soak.stage import MISSED_AFTER, BusyCluster, Stage
from tests.support.links import PATIENT, require_own_network
from tests.support.tiers import program
from tests.support.waiting import until


def fail_over(killer, leaks, chance):
    stage = killer.stage

    def just_before():
        killer.head_lost()
        stage.driver.run("actors_as_the_head_dies()")
        time.sleep(chance.choice([0, 0.02, 0.2, 1]))

    if owners := [each.owner_pid for each in leaks if isinstance(each, OrphanedTasks)]:
        stage.tasks.kill_in_a_failover(*owners, just_before)
    else:
        just_before()
        stage.cluster.fail_over()
    killer.node_joined(stage.cluster.head, "head")


def play_a_round(killer, fault, chance):
    """Play one round, and return how many leaks it set up. It fails unless all ends up free."""
    stage = killer.stage
    stage.driver.run(f"begin_jobs({chance.random()})")
    leaks = [kind(stage) for kind in killer.cures]
    fail_over(killer, leaks, chance)
    for each in reversed(leaks):
        each.spring()
    time.sleep(chance.uniform(0, 12))
    fault(killer, chance.choice(stage.nodes), chance.uniform(5, 25))

    for each in leaks:
        until(each.is_over, f"the end of the {type(each).__name__}", MISSED_AFTER, interval=2)
        each.clear()
    with contextlib.suppress(AssertionError):
        until(lambda: not stage.driver.run("unfinished_jobs()"), "the jobs", 240, interval=1)
    stage.driver.run("end_jobs()")
    until(lambda: not stage.still_taken(), "all resources", MISSED_AFTER, interval=2)
    return sum(each.count for each in leaks)


def soak(killer, seed, failovers):
    """Play the rounds, and return whether each ended with every resource free.

    The soak stops at the first failure, because the next GCS might end a leak by itself.
    """
    chance, stage, leaks = random.Random(seed), killer.stage, 0
    faults = chance.sample(FAULTS, len(FAULTS))
    for number in range(failovers):
        fault = faults[number % len(faults)]
        try:
            leaks += play_a_round(killer, fault, chance)
        except AssertionError as failure:
            show(f"Failover {number + 1}, {fault.__name__}", f"{failure}: {stage.still_taken()}")
            return False
        so_far = f"{leaks} leaks set up and gone, {killer.reaps.total()} reaps"
        show(f"Failover {number + 1}, {fault.__name__}", f"{so_far}, {stage.driver.run('broken')}")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("killer", choices=KILLERS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--failovers", type=int, default=len(FAULTS))
    options = parser.parse_args()
    require_own_network()

    began, python = time.monotonic(), program("soak", "python", "ray-libraries")
    with BusyCluster(python=python, env=PATIENT) as cluster:
        stage = Stage(cluster)
        with KILLERS[options.killer](stage) as killer:
            all_came_back = soak(killer, options.seed, options.failovers)
        healthy = killer.killed & stage.needed_pids
        finished, broken = stage.driver.run("finished, broken")
        breakers = killer.breakers_opened
        show("Minutes", round((time.monotonic() - began) / 60))
        show("Reaps", f"{killer.reaps.total()} {dict(killer.reaps)}")
    show("All resources came back after every round", all_came_back)
    show("Healthy workers killed", len(healthy))
    show("Breakers opened", breakers)
    show("Jobs finished", f"{sum(finished.values())} {finished}")
    show("Jobs broken", f"{sum(broken.values())} {broken}")
    if options.killer != "workaround" and (healthy or broken or breakers or not all_came_back):
        sys.exit("The reaper failed the soak.")


main()
