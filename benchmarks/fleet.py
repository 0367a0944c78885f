"""The cost of the fleet's reports: for the operator, and for `gpus -A` and `usage`."""

import argparse
import asyncio
import itertools
import time
from collections import Counter

from benchmarks.measures import command_seconds, peak_mib, quietly, share_of_a_core, show
from benchmarks.operator_cost import DEFAULTS, add_cluster, stage
from benchmarks.simulator.recording import record
from benchmarks.simulator.replay import CROWDED, EIGHT_GPUS
from lease_reaper.kube.api import GPU_USAGES, Api
from lease_reaper.reports.gpu_usage import DAY_SECONDS, day_of, start_of
from lease_reaper.runtime.tasks import for_each
from lease_reaper.settings import Settings
from tests.fleet import samples
from tests.kube.site import Site
from tests.support import product
from tests.support.waiting import until

NODES_A_CLUSTER, CLUSTERS_A_TEAM = 20, 2
DAYS_KEPT = Settings.model_fields["usage_retention_days"].default
# Each team has 40 rows a day: two clusters, five users and four states.
ROWS = [
    {"cluster": f"ray-{cluster}", "user": f"user-{user}", "state": state, "gpuSeconds": 86400}
    for cluster, user, state in itertools.product(
        range(2), range(5), ("busy", "idle", "unmeasured", "leaked")
    )
]
COLUMNS = (
    *("NAMESPACE", "NAME", "TEAM", "GPUS", "BUSY", "IDLE", "UNMEASURED", "LEAKED", "FREE"),
    *("UNINSPECTED", "WAITING", "COMPLETE"),
)
MOST_CORES, MOST_MIB, MOST_WRITES_A_SECOND = 1, 450, 3
MOST_SECONDS = {("gpus", "-A"): 2, ("usage", "-A", "--since", "30d"): 5}


async def add_past_usage(sites):
    today = start_of(day_of(time.time()))

    async def add(place):
        start = today - place[1] * DAY_SECONDS
        day = samples.record(place[0].namespace, [(start, start + DAY_SECONDS)], ROWS, madeUp=True)
        header = {"apiVersion": GPU_USAGES.api_version, "kind": "GpuUsage"}
        await api.create(GPU_USAGES, header | day.to_json())

    async with Api() as api:
        await for_each(itertools.product(sites, range(1, DAYS_KEPT)), add, 8)


def writes_of(site):
    writes = (each for each in site.requests() if each["verb"] not in ("get", "list", "watch"))
    return Counter(each["objectRef"]["resource"] for each in writes)


def measure(recording, clusters, seconds, node_size):
    """Returns the figures that are over their limits."""
    name, over = f"{clusters * NODES_A_CLUSTER} GPU nodes in {clusters} clusters", []

    def check(figure, value, most, detail=""):
        show(f"{name}, {figure}", f"{value:.2f}, at most {most}{detail}")
        over.extend([f"{name}, {figure}"] * (value > most))

    with stage(recording, node_size) as (site, fleet):
        teams = [Site(site.plane, site.folder) for _ in range(clusters // CLUSTERS_A_TEAM)]
        for number, team in zip(range(clusters), itertools.cycle(teams)):
            asyncio.run(add_cluster(team, f"ray-{number}", fleet("add_cluster", NODES_A_CLUSTER)))
        asyncio.run(add_past_usage(teams))
        env = {"KUBECONFIG": str(site.plane.kubeconfig)}

        def is_measured():
            # A table is cheap, and so does not disturb the operator that is being measured.
            table = site.plane.kubectl("get", "gpureports", "-A", "--no-headers").stdout
            rows = [dict(zip(COLUMNS, line.split(), strict=False)) for line in table.splitlines()]
            return sum(x.get("COMPLETE") == "true" and x["BUSY"] != "0" for x in rows)

        everywhere = {"singleNamespaceInstall": False, "leaderElectionEnabled": True}
        with quietly(site.operator(everywhere, **DEFAULTS)) as operator:
            until(lambda: is_measured() == clusters, "every cluster's use", 900, 20)
            before = writes_of(site)
            cores = share_of_a_core(operator.process.pid, seconds)
            writes = writes_of(site) - before
            check("cores", cores, MOST_CORES)
            check("peak MiB", peak_mib(operator.process.pid), MOST_MIB)
            rate = writes.total() / seconds
            check("API writes a second", rate, MOST_WRITES_A_SECOND, f" ({dict(writes)})")
            assert is_measured() == clusters
        # The operator has stopped, so that it does not take the commands' CPU.
        for arguments, most in MOST_SECONDS.items():
            took = command_seconds([*product.COMMAND, *arguments], product.environment(env), 5)
            check(f"seconds for {' '.join(arguments)}", took, most)
    return over


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--seconds", type=int, default=600, help="how long the cost is measured")
    parser.add_argument("--crowded", action="store_true", help="32 GPUs on each node, and not 8")
    given, recorded = parser.parse_args(), record()
    size = CROWDED if given.crowded else EIGHT_GPUS
    missed = [x for count in given.clusters for x in measure(recorded, count, given.seconds, size)]
    assert not missed, f"Over the limit: {missed}"
