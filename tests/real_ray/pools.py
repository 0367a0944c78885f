"""A real cluster with several labelled GPU nodes, for the tests of why work waits."""

import asyncio
import contextlib
import json

from lease_reaper.demo.driver import Driver
from lease_reaper.model.errors import ReadError
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from tests.support.local_ray import QUICK_DUMPS, LeanCluster
from tests.support.mounted_cluster import MountedCluster
from tests.support.setup_failures import setting_up
from tests.support.tiers import program
from tests.support.waiting import until

PRELUDE = """
import time
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    In,
    NodeAffinitySchedulingStrategy as On,
    NodeLabelSchedulingStrategy,
    PlacementGroupSchedulingStrategy as Inside,
)

@ray.remote(num_cpus=0)
def nap():
    time.sleep(3600)

@ray.remote(num_cpus=0)
def parent(**options):
    ray.get(nap.options(**options).remote())

@ray.remote(num_cpus=0)
class Worker:
    def pid(self):
        return os.getpid()

    def make_group(self, name, bundles):
        ray.get(ray.util.placement_group(bundles, name=name).ready())

groups, tasks = {}, []

def actor(name, **options):
    actors[name] = Worker.options(name=name, **options).remote()

def task(name, **options):
    tasks.append(nap.options(name=name, **options).remote())

def group(name, bundles, strategy="PACK", **options):
    groups[name] = ray.util.placement_group(bundles, strategy, name=name, **options)

def clear():
    while tasks:
        ray.cancel(tasks.pop(), force=True)
    while actors:
        ray.kill(actors.popitem()[1])
    groups.clear()
    # A group outlives the actor that made it.
    for key, row in ray.util.placement_group_table().items():
        if row["state"] != "REMOVED":
            group_id = ray.PlacementGroupID.from_hex(key)
            ray.util.remove_placement_group(PlacementGroup(group_id))
"""


class _OldCluster(MountedCluster):
    """An old GCS keeps its tables in memory, and does not know the store of a new one."""

    def _start(self, ip, flags, env):
        return super()._start(ip, flags, {} if "--head" in flags else env)


class Pools:
    """A cluster whose nodes have the names of pods. `ids` gives a node's id by that name."""

    def __init__(self, cluster, is_old):
        self.cluster, self._is_old = cluster, is_old
        self.ips = {}

    def add(self, name, labels, *flags, cpus=4, gpus=4, **resources):
        pairs = ",".join(f"{key}={value}" for key, value in labels.items())
        flags = [
            *flags,
            f"--address=127.0.1.1:{self.cluster.port}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources)}",
            f"--labels={json.dumps(labels) if self._is_old else pairs}",
        ]
        self.ips[name] = f"127.0.0.{len(self.cluster.nodes) + 2}"
        self.cluster._start(self.ips[name], flags, {"RAY_CLOUD_INSTANCE_ID": name})

    @setting_up()
    def connect(self):
        self.driver = Driver.on(self.cluster, self.cluster.head)
        nodes = self.driver.run("{x['NodeManagerAddress']: x['NodeID'] for x in ray.nodes()}")
        self.ids = {name: nodes[ip] for name, ip in self.ips.items()}
        self.driver.run(f"{PRELUDE}\nids = {self.ids}")

    def occupy(self, name, options):
        self.driver.run(f"actor({name!r}, {options})")
        self.driver.until(f"pid_of({name!r})", f"actor {name} to start")

    def read(self, read):
        """Run `read(client)` on a new connection. None if a read fails."""

        async def attempt():
            credentials = Credentials.from_environment(self.cluster.env)
            async with RayClient(Target(gcs_address(self.cluster.address), credentials)) as client:
                return await read(client)

        with contextlib.suppress(ReadError):
            return asyncio.run(attempt())

    def clear(self):
        async def is_empty(client):
            loads = await client.loads()
            return not loads.waiting_groups and all(
                not load.demands
                and all(load.available.get(x) == load.total.get(x) for x in ("GPU", "CPU"))
                for load in loads.values()
            )

        self.driver.run("clear()")
        until(lambda: self.read(is_empty), "all work to end")

    def drain(self, name):
        """Drain a node as for a preemption. It stays for as long as it has work."""
        call = "autoscaler.AutoscalerStateService/DrainNode"
        fields = {
            "node_id": bytes.fromhex(self.ids[name]),
            "reason": "DRAIN_NODE_REASON_PREEMPTION",
        }

        async def drain(client):
            await client.gcs_rpc.call(call, lambda _: None, **fields)
            return any(node.draining for node in await client.nodes())

        until(lambda: self.read(drain), f"{name} to drain")


@contextlib.contextmanager
def pools(version=None, **system_config):
    """A cluster with only a head so far. `version` names an environment with another Ray."""
    options = {"system_config": QUICK_DUMPS | system_config}
    is_old = bool(version) and version != "libraries"
    if version:
        options["python"] = program(f"Ray {version}", "python", f"ray-{version}")
    if is_old:
        options["env"] = {"RAY_AUTH_MODE": "disabled"}
    with (_OldCluster if is_old else LeanCluster)(**options) as cluster:
        cluster.start_head()
        yield Pools(cluster, is_old)
