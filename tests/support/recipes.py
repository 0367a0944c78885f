"""Recipes for the leaks of tasks, bundles and processes, on real Ray."""

import os
import signal
from pathlib import Path

from lease_reaper.raycluster.client import RayClient
from lease_reaper.raycluster.dump import TornDump, parse_dump
from tests.support.local_ray import QUICK, process_named
from tests.support.setup_failures import setting_up
from tests.support.tiers import ROOT
from tests.support.waiting import until

SHORT = {f"{kind}_grace_seconds": 3 for kind in ("orphaned_task", "leaked_bundle", "zombie_actor")}
SHORT |= {**QUICK, "unaccounted_grace_seconds": 6, "graceful_shutdown_seconds": 1}


def add_capped_node(cluster, **resources):
    """Add a node whose dump lists only one worker, to imitate a large node past the cap of 129."""
    cluster.env["RAY_worker_max_resource_analysis_iteration"] = "0"
    try:
        return cluster.add_node(**resources)
    finally:
        del cluster.env["RAY_worker_max_resource_analysis_iteration"]


def load_strays(driver, device=""):
    """Load the functions that leak a process into the driver. A plain file acts as the device."""
    driver.run(f"DEVICE = {str(device)!r}\n{(ROOT / 'tests/sidecar/strays.py').read_text()}")


def until_dump(ray, wanted, what):
    return until(lambda: (dump := ray.dump()) and wanted(dump) and dump, what)


def dump_file(ray):
    [file] = ray.node.folder.glob("session_2*/logs/debug_state.txt")
    return file


def next_lease(ray, resource, known):
    """Wait for the raylet's own dump file to list a lease of this resource to a pid not `known`."""

    def listed():
        try:
            leases = parse_dump(dump_file(ray).read_bytes()).leases
        except TornDump:
            return None
        return next((x for x in leases if resource in x.resources and x.pid not in known), None)

    return until(listed, "a dump to list the lease", timeout=200, interval=0.05)


def until_the_raylet_gives_up_on_a_worker(ray):
    """Wait until the raylet's connection to a silent worker has failed.

    The connection fails 20 s after a call for node stats, which Ray's dashboard makes too.
    """
    silent = lambda: (stats := ray.read(RayClient.node_stats)) and stats.silent  # noqa: E731
    until(silent, "the raylet's connection to the worker to fail")


class Tasks:
    """GPU tasks on the scenario's node, with owners on another node. Each runs until `let_go`."""

    def __init__(self, ray, home=None, options=""):
        self.ray, self._gate = ray, ray.cluster.folder / "gate"
        self.home = home or ray.cluster.add_node(cpus=0, gpus=0, home=4)
        source = (ROOT / "tests/real_ray/owners.py").read_text()
        ray.driver.run(
            f"GATE = {str(self._gate)!r}\nOPTIONS = dict({options})\n{source}\nowners = {{}}"
        )

    def submit(self, owner, name):
        """Submit a task and return its owner's pid. Owners are detached actors, made on demand."""
        return self._call(owner, "submit", name)

    def adopt(self, owner, name):
        """Start a detached child and return its pid. Its constructor runs until `let_go`."""
        self._call(owner, "adopt", name)
        return self.until_running(name)

    def pid_of_child(self, name):
        return self.ray.driver.run(f"child = ray.get_actor({name!r})\nray.get(child.pid.remote())")

    def _call(self, owner, method, name):
        if not self.ray.driver.run(f"{owner!r} in owners"):
            self.ray.driver.run(f"owners[{owner!r}] = Owner.options(lifetime='detached').remote()")
        return self.ray.driver.run(f"ray.get(owners[{owner!r}].{method}.remote({name!r}))")

    def until_running(self, name):
        file = Path(f"{self._gate}.{name}")
        return int(until(lambda: file.exists() and file.read_text(), f"the task {name} to run"))

    def let_go(self, name):
        Path(f"{self._gate}.{name}.go").touch()

    @setting_up()
    def kill_in_a_failover(self, owner_pid, just_before=lambda: None, *, and_also=()):
        """Kill the owner during a failover, so that the node's raylet misses the death.

        The raylet is frozen until the new GCS has published the death.
        """
        ray = self.ray
        raylet = process_named(ray.node, "raylet/raylet")

        async def stats_at_home(client, _):
            [home] = [node for node in await client.nodes() if node.address == self.home.ip]
            return await client.node_stats(home)

        workers = until(lambda: ray.read(stats_at_home), "the owner's id").workers.values()
        ids, owner_pids = {each.pid: each.id for each in workers}, (owner_pid, *and_also)

        def is_recorded(pid):
            row = ray.read(lambda client, _: client.worker_row(ids[pid]))
            return row and row.dead

        just_before()
        ray.cluster.head.kill()
        raylet.suspend()
        try:
            for pid in owner_pids:
                os.kill(pid, signal.SIGKILL)
            ray.cluster.start_head()
            until(lambda: all(map(is_recorded, owner_pids)), "the new GCS to record the deaths")
        finally:
            raylet.resume()
        until_dump(ray, lambda dump: dump.gcs_restarts, "the raylet to hear of the GCS")
        ray.driver.until("any(not node['Alive'] for node in ray.nodes())", "the old head to go")
        ray.until_readable()


def orphan_tasks(tasks):
    """Orphan two tasks, and return the pids of the ended task and of the running task.

    The node must have two free GPUs.
    """
    tasks.submit("doomed", "ended")
    ended = tasks.until_running("ended")
    owner = tasks.submit("doomed", "endless")
    endless = tasks.until_running("endless")
    tasks.kill_in_a_failover(owner)
    tasks.let_go("ended")
    return ended, endless


def removed_group(ray, bundles):
    """Create a placement group, remove it, and return its id."""
    group_id = ray.driver.run(
        f"group = ray.util.placement_group({bundles})\nassert group.wait(60)\ngroup.id.hex()"
    )
    until_dump(ray, lambda dump: group_id in str(dump.total), "the bundles")
    ray.driver.run("ray.util.remove_placement_group(group)")
    until_dump(ray, lambda dump: group_id not in str(dump.total), "the bundles to go")
    return group_id


def reserve_again(ray, group_id, commit=True, only=None):
    """Call `reserve`, and wait until a dump shows it. Nothing else on the node may take a GPU."""
    free = until(lambda: ray.read(RayClient.load), "the load").available.get("GPU")
    reserve(ray, group_id, commit, only)
    until_dump(ray, lambda dump: dump.free["GPU"] < free, "the reservation")


def reserve(ray, group_id, commit=True, only=None):
    """Put a removed placement group's bundles back on the raylet, as if the removal was lost.

    This is for the versions of Ray that cannot be told to drop the call that removes bundles.
    """

    async def call(client, node):
        group, raylet = await client.placement_group(group_id), client.raylet(node)
        ours = {"placement_group_id": bytes.fromhex(group_id)}
        specs = [
            {"bundle_id": {**ours, "bundle_index": each.index}, "unit_resources": each.resources}
            for each in group.bundles[:only]
        ]
        for step in ("Prepare", "Commit")[: 1 + commit]:
            await raylet.call(f"NodeManagerService/{step}BundleResources", str, bundle_specs=specs)
        return True

    assert ray.read(call)
