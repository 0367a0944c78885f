"""The body of a test that drops packets, and so runs in a network namespace of its own."""

import os
import signal
import sys
import time
from pathlib import Path

from tests.support.links import cut_between
from tests.support.local_ray import alive, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

CUT = 25
SLOT = "num_gpus=0, num_cpus=0, resources={'slot': 1}"


def main(folder):
    with ray_cluster({"slot": 1}) as ray:
        holder = ray.occupy("holder", SLOT)
        # A stale request that stays in the queue keeps the node exposed.
        ray.occupy("A")
        ray.queue("B")
        ray.fail_over()
        ray.queue("live", options=SLOT)

        arguments = ("watch", "--address", ray.cluster.address, "--enforce")
        with Service(folder, *arguments, env=ray.cluster.env) as watch:
            until(lambda: watch.metric("nodes", state="exposed"), "the node to be exposed")
            with cut_between(ray.cluster.head, ray.node):
                os.kill(holder, signal.SIGKILL)
                suspect = watch.finding(kind="stale-lease", outcome="suspect")
                # The length of the fault, not a wait for anything.
                time.sleep(CUT)
                assert alive(suspect["pid"])
                assert watch.metric("nodes", state="exposed") == 1
            assert ray.driver.until("pid_of('live')", "the actor to start") == suspect["pid"]
        assert watch.killed_pids() == []


if __name__ == "__main__":
    main(Path(sys.argv[1]))
