"""The leak on a Ray cluster that has IPv6 addresses. It runs in a network namespace of its own."""

import json
import subprocess
import sys
from pathlib import Path

from lease_reaper.demo.scenario import Scenario
from tests.kube.site import ENFORCE, Site, control_plane
from tests.support.links import require_own_network
from tests.support.local_ray import QUICK_DUMPS, LeanCluster, leak
from tests.support.tiers import program


class Ipv6Cluster(LeanCluster):
    def _start(self, ip, flags, env):
        self.address = f"[fd00::2]:{self.port}"
        flags = [flag.replace("127.0.1.1", "[fd00::9]") for flag in flags]
        return super()._start(ip.replace("127.0.0.", "fd00::"), flags, env)


def main(folder):
    require_own_network()
    ip = program("IPv6", "ip")
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    for number in (2, 3, 9):
        subprocess.run([ip, "address", "add", f"fd00::{number}/128", "dev", "lo"], check=True)
    with control_plane(folder) as plane, Ipv6Cluster(system_config=QUICK_DUMPS) as cluster:
        cluster.start_head()
        ray, site = Scenario(cluster, cluster.add_node()), Site(plane, folder)
        leak(ray)
        site.stand_for(ray, annotations=ENFORCE)
        with site.operator():
            status = site.until_status(reclaimedGPUs=1)
        ray.driver.until("pid_of('B')", "the waiting actor")
    [reap] = status["recentReaps"]
    print(json.dumps({"nodeAddress": reap["nodeAddress"], "gpus": reap["resources"]["GPU"]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
