"""From a stale grant to a free GPU, on real Ray, with the defaults of both Ray and the product.

Both ends are taken from outside the product. A request is granted once its resources are free and
it has a worker, so at the later of its holder's `ray.kill` and its worker's recorded start.
The leak is over when the orphan's process has gone.
"""

import statistics
import sys
import time
from dataclasses import dataclass

from benchmarks.measures import quietly, show
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from tests.support.local_ray import alive, freeze, process_named
from tests.support.product import Service
from tests.support.recipes import dump_file, next_lease
from tests.support.waiting import until

CHURN = """
import threading, time
def churn():
    while True:
        actor = RemoteModel.options(num_cpus=1).remote()
        ray.get(actor.pid.remote())
        time.sleep(4)
        ray.kill(actor)
for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
"""


@dataclass(frozen=True)
class Case:
    name: str
    # Whether the actors whose requests went stale still wait, under the new GCS.
    waiter: bool = True
    busy: bool = False
    requests: int = 1
    dump_period: float = 10
    # For how long the GCS stands still, just before each grant.
    gcs_pause: float = 0
    leaks: int = 12


CASES = {
    "quiet": Case("A quiet node", waiter=False),
    "waiter": Case("A replica of the same class waits"),
    "busy": Case("The same, beside four actors that come and go", busy=True),
    "pause": Case("A replica waits, and the GCS has just stood still", gcs_pause=4, leaks=6),
    "five": Case("Five stale requests on one GPU", requests=5, leaks=3),
    "fast": Case("A raylet that dumps every second", waiter=False, dump_period=1),
    "fast-waiter": Case("The same, and a replica of the same class waits", dump_period=1),
}


def seconds_to_reclaim(ray, slot, holder, requests):
    """Also the floor: until the first dump that lists the last of the slot's stale leases."""
    began, orphans = time.time(), []
    ray.driver.run(f"ray.kill(actors['holds {slot}'])")
    for _ in range(requests):
        orphans.append(next_lease(ray, slot, {holder, *(each.pid for each in orphans)}))
        listed = time.time()
        until(lambda: not alive(orphans[-1].pid), "the reap", timeout=200, interval=0.05)
    freed = time.time()
    row = until(
        lambda: ray.read(lambda client, _: client.worker_row(orphans[0].worker_id)), "a row"
    )
    granted = max(began, row.started)
    return freed - granted, listed - granted


def measure(case):
    slots = [f"slot{number}" for number in range(case.leaks)]
    with LocalCluster() as cluster:
        cluster.start_head()
        if case.dump_period != Case.dump_period:
            # In the raylet's own environment, so that the GCS does not know of it.
            cluster.env["RAY_debug_dump_period_milliseconds"] = str(case.dump_period * 1000)
        node = cluster.add_node(len(slots) + 4 * case.busy, len(slots), **dict.fromkeys(slots, 1))
        cluster.env.pop("RAY_debug_dump_period_milliseconds", None)
        ray, holders, waiters = Scenario(cluster, node), {}, []
        for slot in slots:
            names = [f"wants {slot} {number}" for number in range(case.requests)]
            holders[slot] = ray.occupy(f"holds {slot}", f"resources={{{slot!r}: 1}}")
            ray.queue(*names, options=f"resources={{{slot!r}: 1}}")
            waiters += names
        arguments = ("watch", "--address", cluster.address, "--enforce")
        with quietly(Service(cluster.folder, *arguments, env=cluster.env)) as reaper:
            ray.fail_over()
            if not case.waiter:
                ray.give_up(*waiters)
            if case.busy:
                ray.driver.run(CHURN)
            reaper.until_inspected(2)
            # Until a dump has come after the requests of the new GCS.
            time.sleep(Case.dump_period)
            for number, slot in enumerate(slots):
                # The leaks are spread evenly over the time between two dumps.
                moment = dump_file(ray).stat().st_mtime + case.dump_period * number / len(slots)
                time.sleep((moment - case.gcs_pause - time.time()) % case.dump_period)
                if case.gcs_pause:
                    freeze(process_named(cluster.head, "gcs_server"), case.gcs_pause)
                yield seconds_to_reclaim(ray, slot, holders[slot], case.requests)
            assert len(reaper.killed_pids()) == len(slots) * case.requests


def summary(seconds):
    return f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"


def main(names):
    for case in map(CASES.get, names or CASES):
        seconds, floors = zip(*measure(case), strict=True)
        show(f"{case.name}, {case.leaks} leaks", f"{summary(seconds)}; floor: {summary(floors)}")


if __name__ == "__main__":
    main(sys.argv[1:])
