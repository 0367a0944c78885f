"""Times the way from a stale grant to a free GPU, with the defaults of real Ray and the product.

Both ends are measured from outside the product. A request is granted once its resources are free
and it has a worker, so at the later of its holder's end and its worker's recorded start. The leak
is over when the orphan's process has gone.
"""

import contextlib
import statistics
import sys
import time
from dataclasses import dataclass

from benchmarks.matrix import MountedCluster
from benchmarks.measures import quietly, scratch, show
from lease_reaper.demo.cluster import LocalCluster
from tests.support.local_ray import (
    alive,
    freeze,
    old_ray_cluster,
    process_named,
    ray_cluster,
    tls_environment,
)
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
    # Whether a live replica waits behind each stale lease.
    waiter: bool = True
    # On an old Ray, an actor that gives up takes its stale request with it. So there the waiting
    # replicas are those that asked before the failover, and each failover leaves this many leaks.
    leaks_per_failover: int | None = None
    busy: bool = False
    requests: int = 1
    dump_period: float = 10
    # Seconds for which the GCS is frozen, just before each grant.
    gcs_pause: float = 0
    old_ray: str | None = None
    tls: bool = False
    event_stats: bool = True
    leaks: int = 12


CASES = {
    "quiet": Case("A quiet node", waiter=False),
    "waiter": Case("A replica of the same class waits"),
    "old": Case("A replica waits, on Ray 2.9.3", old_ray="2.9.3", leaks_per_failover=1, leaks=8),
    "crowd": Case("Up to 12 replicas wait, on Ray 2.9.3", old_ray="2.9.3", leaks_per_failover=12),
    "no-stats": Case("A replica waits, with RAY_event_stats=0", event_stats=False),
    "busy": Case("A replica waits, beside four actors that come and go", busy=True),
    "tls": Case("A replica waits, under TLS", tls=True, leaks=6),
    "pause": Case("A replica waits, and the GCS has just stood still", gcs_pause=4, leaks=6),
    "five": Case("Five stale requests on one GPU", requests=5, leaks=3),
    "fast": Case("A replica waits, and the raylet dumps every second", dump_period=1),
}


def seconds_to_reclaim(ray, reaper, slot, holder, requests):
    """Return the seconds from the grant to the free GPU, and the floor for that time.

    The floor ends at the first dump that lists the last of the slot's stale leases.
    """
    began, orphans = time.time(), []
    # On an old Ray, `ray.kill` after a failover can leave a zombie instead.
    ray.end(f"holds {slot}")
    for _ in range(requests):
        orphans.append(next_lease(ray, slot, {holder, *orphans}).pid)
        listed = time.time()
        until(lambda: not alive(orphans[-1]), "the reap", timeout=200, interval=0.05)
    freed = time.time()
    # The dump of Ray 2.9.3 has no worker ids.
    worker_id = {x["finding"]["pid"]: x["finding"]["worker_id"] for x in reaper.logged("kill")}
    row = until(lambda: ray.read(lambda client, _: client.worker_row(worker_id[orphans[0]])), "row")
    granted = max(began, row.started)
    return freed - granted, listed - granted


@contextlib.contextmanager
def cluster_for(case):
    """A head, and a node that has a GPU and a resource of its own for each leak."""
    with scratch() as folder:
        env = tls_environment(folder / "tls") if case.tls else {}
        env |= {} if case.event_stats else {"RAY_event_stats": "0"}
        slots = {f"slot{number}": 1 for number in range(case.leaks)}
        node = {"cpus": len(slots) + 4 * case.busy, "gpus": len(slots), **slots}
        config = {"debug_dump_period_milliseconds": int(case.dump_period * 1000)}
        if case.old_ray:
            started = old_ray_cluster(case.old_ray, node, config, MountedCluster, env=env)
        else:
            started = ray_cluster(node, config, LocalCluster, env=env)
        with started as ray:
            yield ray, list(slots)


def asking_for(slot):
    return f"resources={{{slot!r}: 1}}"


def leave_stale_requests(case, ray, reaper, slots):
    waiters = {f"wants {slot} {n}": slot for slot in slots for n in range(case.requests)}
    for slot in slots:
        ray.queue(*(name for name in waiters if waiters[name] == slot), options=asking_for(slot))
    ray.fail_over()
    if not case.leaks_per_failover:
        ray.give_up(*waiters)
    if case.busy:
        ray.driver.run(CHURN)
    reaper.until_inspected(2)
    # Until a dump has come after the requests of the new GCS.
    time.sleep(Case.dump_period)


def measure(case):
    with cluster_for(case) as (ray, slots):
        cluster, at_once = ray.cluster, case.leaks_per_failover or len(slots)
        holders = {slot: ray.occupy(f"holds {slot}", asking_for(slot)) for slot in slots}
        arguments = ("watch", "--address", cluster.address, "--enforce")
        with quietly(Service(cluster.folder, *arguments, env=cluster.env)) as reaper:
            for number, slot in enumerate(slots):
                if number % at_once == 0:
                    leave_stale_requests(case, ray, reaper, slots[number : number + at_once])
                if case.waiter and not case.leaks_per_failover:
                    ray.driver.run(f"start('replica {slot}', {asking_for(slot)})")
                # The leaks are spread evenly over the time between two dumps.
                moment = dump_file(ray).stat().st_mtime + case.dump_period * number / len(slots)
                time.sleep((moment - case.gcs_pause - time.time()) % case.dump_period)
                if case.gcs_pause:
                    freeze(process_named(cluster.head, "gcs_server"), case.gcs_pause)
                yield seconds_to_reclaim(ray, reaper, slot, holders[slot], case.requests)
                if case.leaks_per_failover:
                    # Otherwise the next failover would make this replica's request stale too.
                    ray.until_started(f"wants {slot} 0")
            assert len(reaper.killed_pids()) == len(slots) * case.requests


def summary(seconds):
    return f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"


def main(names):
    for case in map(CASES.get, names or CASES):
        seconds, floors = zip(*measure(case), strict=True)
        show(f"{case.name}, {case.leaks} leaks", f"{summary(seconds)}; floor: {summary(floors)}")


if __name__ == "__main__":
    main(sys.argv[1:])
