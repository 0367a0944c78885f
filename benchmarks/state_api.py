"""Times a scan of a real cluster, `gpus` and `why`, against scripts that use Ray's State API."""

import statistics

from benchmarks.measures import command_seconds, quietly, show, sweep_seconds
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from tests.support.product import COMMAND, Service

WORKER_NODES, ACTORS_A_NODE, ROUNDS = 7, 2, 15
SCRIPT = r"""
import re, time
from ray.util.state import get_log, list_actors, list_nodes

def audit(address):
    began, alive = time.perf_counter(), [("state", "=", "ALIVE")]
    bound = {(a.node_id, a.pid) for a in list_actors(address, filters=alive, limit=10_000)}
    leased = set()
    for node in list_nodes(address, filters=alive, limit=10_000):
        dump = "".join(get_log(address, node.node_id, filename="debug_state.txt", tail=-1))
        leased |= {(node.node_id, int(pid)) for pid in re.findall(r"__init__ pid=(\d+)", dump)}
    return time.perf_counter() - began, leased == bound
"""
LISTING = """
import sys
from ray.util.state import list_actors, list_placement_groups, list_tasks

for read in (list_actors, list_tasks, list_placement_groups):
    print(len(read(sys.argv[1], detail=True, limit=10_000)))
"""


def main():
    with LocalCluster(dashboard=True) as cluster:
        cluster.start_head()
        nodes = [cluster.add_node(ACTORS_A_NODE, ACTORS_A_NODE) for _ in range(WORKER_NODES)]
        ray, count = Scenario(cluster, nodes[0]), len(cluster.nodes)
        for number in range(WORKER_NODES * ACTORS_A_NODE):
            ray.occupy(f"actor{number}")

        ray.driver.run(SCRIPT)
        audit = f"audit({cluster.address!r})"
        ray.driver.until(f"{audit}[1]", "every lease to be in a dump")
        theirs = statistics.median(ray.driver.run(audit)[0] for _ in range(ROUNDS)) / count

        arguments = ("watch", "--address", cluster.address)
        watch = Service(cluster.folder, *arguments, env=cluster.env, sweep_interval_seconds=2)
        with quietly(watch):
            ours = sweep_seconds(watch, ROUNDS) / count
            assert watch.metric("nodes", state="inspected") == count

        gpus = [*COMMAND, "gpus", "--address", cluster.address]
        script = [cluster.python, "-c", LISTING, cluster.address]
        answer, listing = (command_seconds(each, cluster.env, ROUNDS) for each in (gpus, script))
        why = command_seconds([*COMMAND, "why", "--address", cluster.address], cluster.env, ROUNDS)
    show(f"gpus, {count} real nodes", f"{answer:.2f} s, against the script's {listing:.2f} s")
    show(f"why, {count} real nodes", f"{why:.2f} s")
    summary = f"{ours * 1000:.1f} ms, {ours / theirs:.2f} x the script's {theirs * 1000:.1f} ms"
    show(f"Cost per node, {count} real nodes", summary)


if __name__ == "__main__":
    main()
