"""From a stale grant to a free GPU, on real Ray, with the defaults of both Ray and the product."""

import random
import statistics
import time

from benchmarks.measures import quietly, show
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from tests.support.product import Service

SLOTS = [f"slot{number}" for number in range(12)]
DUMP_PERIOD = 10


def seconds_to_reclaim(ray, slot):
    """The grant follows the holder's end, and the GPU is free before the waiting actor starts."""
    began = time.monotonic()
    ray.driver.run(f"ray.kill(actors['holds {slot}'])")
    ray.driver.until(f"pid_of('wants {slot}')", "the waiting actor")
    return time.monotonic() - began


def main():
    with LocalCluster() as cluster:
        cluster.start_head()
        node = cluster.add_node(len(SLOTS), len(SLOTS), **dict.fromkeys(SLOTS, 1))
        ray, chance, seconds = Scenario(cluster, node), random.Random(1), []
        for slot in SLOTS:
            ray.occupy(f"holds {slot}", f"resources={{{slot!r}: 1}}")
            ray.queue(f"wants {slot}", options=f"resources={{{slot!r}: 1}}")
        arguments = ("watch", "--address", cluster.address, "--enforce")
        with quietly(Service(cluster.folder, *arguments, env=cluster.env)) as reaper:
            ray.fail_over()
            for slot in SLOTS:
                # Or every grant would come at the same point between two dumps.
                time.sleep(chance.uniform(0, DUMP_PERIOD))
                seconds.append(seconds_to_reclaim(ray, slot))
            assert len(reaper.killed_pids()) == len(SLOTS)
    summary = f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"
    show(f"Stale grant to a running actor, {len(seconds)} leaks", summary)


if __name__ == "__main__":
    main()
