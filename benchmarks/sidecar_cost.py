"""The sidecar's memory and CPU beside 100 real workers, on default settings."""

from benchmarks.measures import peak_mib, quietly, share_of_a_core, show
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from tests.support.product import Service

WORKERS = 100
# Two sweeps.
SECONDS = 120


def main():
    with LocalCluster() as cluster:
        cluster.start_head()
        ray = Scenario(cluster, cluster.add_node())
        for number in range(WORKERS):
            ray.occupy(f"actor{number}", "num_gpus=0, num_cpus=0.01")
        # With no operator it has the most to do.
        with quietly(Service(cluster.folder, "sidecar", ray_temp_dir=ray.node.folder)) as sidecar:
            sidecar.until_inspected(1)
            share = share_of_a_core(sidecar.process.pid, SECONDS)
            summary = f"{share:.2%} of a core, peak {peak_mib(sidecar.process.pid):.1f} MiB"
            assert sidecar.document()["complete"]
    show(f"Sidecar beside {WORKERS} workers", summary)


if __name__ == "__main__":
    main()
