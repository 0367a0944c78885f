"""The sidecar's memory and CPU: beside 100 real workers, and on simulated large tables."""

import contextlib
import shutil
import subprocess

from benchmarks.measures import peak_mib, quietly, scratch, share_of_a_core, show
from benchmarks.simulator.fleet import simulated
from benchmarks.simulator.nodes import GCS_PORT, TASK_WORKERS
from benchmarks.simulator.recording import record
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from tests.support.product import Service
from tests.support.waiting import until

WORKERS = 100
# Long enough for two scans.
SECONDS = 120
MOST_MIB = 120
# The most that a new Ray keeps, nearly the most that any Ray can send, and more than that.
DEAD_WORKER_COUNTS = (100_000, 1_000_000, 1_300_000)


def beside_real_workers():
    with LocalCluster() as cluster:
        cluster.start_head()
        ray = Scenario(cluster, cluster.add_node())
        for number in range(WORKERS):
            ray.occupy(f"actor{number}", "num_gpus=0, num_cpus=0.01")
        # A sidecar has the most to do when there is no operator.
        with quietly(Service(cluster.folder, "sidecar", ray_temp_dir=ray.node.folder)) as sidecar:
            sidecar.until_inspected(1)
            share = share_of_a_core(sidecar.process.pid, SECONDS)
            summary = f"{share:.2%} of a core, peak {peak_mib(sidecar.process.pid):.1f} MiB"
            assert sidecar.document()["complete"]
    show(f"Sidecar beside {WORKERS} workers", summary)


@contextlib.contextmanager
def process(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def stand_in_raylet(fleet, head, ip, folder):
    """A process with a raylet's name and flags. The sidecar gets its dump from the node's agent."""
    with contextlib.ExitStack() as stack:
        pids = [stack.enter_context(process("cat")).pid for _ in TASK_WORKERS]
        node_id = fleet("run_only_tasks", ip, pids)
        flags = f"--gcs_address={head}:{GCS_PORT}", f"--node_id={node_id}", f"--temp_dir={folder}"
        raylet = shutil.copy("/bin/sh", folder / "raylet")
        yield stack.enter_context(process(raylet, "-c", "read line", "raylet", *flags))


def after_a_failover(recording, dead_workers):
    """Tasks have run through the failover, so the sidecar reads the table of dead workers."""
    with scratch() as folder, simulated(recording) as fleet:
        head, ip = fleet("add_cluster", 1, 0, dead_workers)
        fleet("fail_over", head)
        with (
            stand_in_raylet(fleet, head, ip, folder),
            quietly(Service(folder, "sidecar", ray_temp_dir=folder)) as sidecar,
        ):

            def result():
                if sidecar.metric("scan_errors_total", reason="too-large"):
                    return "too-large"
                return sidecar.document()["complete"] and "complete"

            outcome, peak = until(result, "its verdict", 300, 1), peak_mib(sidecar.process.pid)
        assert fleet("worker_table_reads", head)
    name = f"Sidecar after a failover, with {dead_workers:,} dead workers"
    show(name, f"peak {peak:.0f} MiB, {outcome}")
    assert peak <= MOST_MIB


if __name__ == "__main__":
    recorded = record()
    for count in DEAD_WORKER_COUNTS:
        after_a_failover(recorded, count)
    beside_real_workers()
