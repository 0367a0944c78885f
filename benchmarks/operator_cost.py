"""The operator's memory and CPU, with a real API server and simulated Ray nodes."""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import time

import psutil

from benchmarks.measures import MIB, peak_mib, quietly, scratch, share_of_a_core, show
from benchmarks.simulator.fleet import simulated
from benchmarks.simulator.nodes import DEAD_WORKERS, GCS_PORT
from benchmarks.simulator.recording import record
from benchmarks.simulator.replay import CROWDED
from lease_reaper.kube.api import CLUSTERS, PODS, Api
from lease_reaper.runtime.tasks import for_each
from lease_reaper.settings import Settings
from tests.kube.site import CONTAINER, ENFORCE, Site, cluster_spec, control_plane
from tests.support import kuberay
from tests.support.waiting import until

# Seconds for four scans, and for two of the lists that back up the watches.
QUIET = 240
FAILED_OVER = 30
MOST_MIB_AFTER_FAILOVERS = 400
DEFAULTS = {
    name: Settings.model_fields[name].default
    for name in ("exposed_grace_seconds", "sweep_interval_seconds")
}
# These variables bring a pod to about 7 KB, the size of a pod that KubeRay makes.
ENV = [{"name": f"VARIABLE_{number}", "value": "x" * 60} for number in range(35)]


async def add_pod(api, cluster, node_type, ip):
    template = {"spec": {"containers": [{**CONTAINER, "env": ENV}]}}
    pod = kuberay.pod_of(cluster, node_type, template)
    # Among thousands of pods, the random part of a name would repeat.
    pod["metadata"]["name"] += ip.replace(".", "-")
    pod = await api.create(PODS, pod)
    pod["status"] = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}
    path = PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
    return await api._call("PUT", f"{path}/status", pod)


async def add_cluster(site, name, ips):
    """Returns the RayCluster, and its worker pods by address."""
    body = kuberay.ray_object("RayCluster", name, cluster_spec(GCS_PORT), site.namespace, ENFORCE)
    async with Api() as api:
        cluster = await api.create(CLUSTERS, body)
        await add_pod(api, cluster, "head", ips[0])
        pods = await for_each(ips[1:], lambda ip: add_pod(api, cluster, "worker", ip), 32)
    return cluster, dict(zip(ips[1:], pods, strict=True))


async def churn(fleet, head, cluster, pods, operator, minutes):
    """A node is replaced every 2 s, a GPU leaks every 30 s, and the GCS restarts every 10 min."""
    chance, process = random.Random(1), psutil.Process(operator.process.pid)
    ips, resident, began = list(pods), [], time.monotonic()
    leaking, passing = ips[:200], ips[200:]
    async with Api() as api:
        for tick in range(1, minutes * 30 + 1):
            await asyncio.sleep(began + 2 * tick - time.monotonic())
            ip = chance.choice(passing)
            await api.delete(PODS, pods[ip])
            fleet("replace", ip)
            pods[ip] = await add_pod(api, cluster, "worker", ip)
            if tick % 15 == 0:
                fleet("leak", {leaking[tick // 15 % len(leaking)]: 60})
            if tick % 300 == 150:
                fleet("fail_over", head)
            resident.append(process.memory_info().rss / MIB)
    return [statistics.mean(resident[at : at + 300]) for at in range(0, len(resident), 300)]


@contextlib.contextmanager
def stage(recording, node_size=CROWDED):
    with (
        scratch() as folder,
        control_plane(folder) as plane,
        simulated(recording, node_size) as fleet,
    ):
        os.environ["KUBECONFIG"] = str(plane.kubeconfig)
        yield Site(plane, folder), fleet


def when_quiet(name, operator, nodes):
    until(lambda: operator.metric("nodes", state="inspected") == nodes, "every node", 600, 3)
    share = share_of_a_core(operator.process.pid, QUIET)
    show(f"{name}, quiet", f"{share:.1%} of a core, peak {peak_mib(operator.process.pid):.0f} MiB")


def one_large_cluster(recording, minutes):
    with stage(recording) as (site, fleet):
        ips = fleet("add_cluster", 2000, 100_000)
        cluster, pods = asyncio.run(add_cluster(site, "large", ips))
        with quietly(site.operator(**DEFAULTS)) as operator:
            when_quiet("One cluster of 2000 nodes", operator, len(ips))
            means = asyncio.run(churn(fleet, ips[0], cluster, pods, operator, minutes))
            show("Under churn, MiB by ten minutes", ", ".join(f"{mean:.0f}" for mean in means))
            show("Under churn, peak", f"{peak_mib(operator.process.pid):.0f} MiB")
            show("Under churn, reaps", f"{operator.metric('reaps_total', result='reaped'):.0f}")


def many_small_clusters(recording):
    with stage(recording) as (site, fleet):
        for number in range(200):
            asyncio.run(add_cluster(site, f"small-{number}", fleet("add_cluster", 3)))
        with quietly(site.operator(**DEFAULTS)) as operator:
            when_quiet("200 clusters of 4 nodes", operator, 800)


def many_clusters_after_a_failover(recording):
    """Start the operator beside failed-over clusters, so that it reads all dead workers at once."""
    with stage(recording) as (site, fleet):
        heads = []
        for number in range(FAILED_OVER):
            ips = fleet("add_cluster", 3)
            asyncio.run(add_cluster(site, f"failed-over-{number}", ips))
            fleet("fail_over", ips[0])
            heads.append(ips[0])
        began = time.monotonic()
        # One process plays every GCS, and answers no call while it copies a table.
        with quietly(site.operator(**DEFAULTS, call_timeout_seconds=30)) as operator:
            inspected = lambda: operator.metric("nodes", state="inspected")  # noqa: E731
            until(lambda: inspected() == 4 * FAILED_OVER, "every node", 600, 3)
            seconds, peak = time.monotonic() - began, peak_mib(operator.process.pid)
        assert all(fleet("worker_table_reads", head) for head in heads)
    name = f"{FAILED_OVER} clusters after a failover, with {DEAD_WORKERS:,} dead workers each"
    show(name, f"peak {peak:.0f} MiB, all inspected {seconds:.0f} s after the start")
    assert peak <= MOST_MIB_AFTER_FAILOVERS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="how long the churn lasts")
    parser.add_argument("--only-failovers", action="store_true", help="stop after the first figure")
    arguments = parser.parse_args()
    recorded = record()
    many_clusters_after_a_failover(recorded)
    if not arguments.only_failovers:
        one_large_cluster(recorded, arguments.minutes)
        many_small_clusters(recorded)
