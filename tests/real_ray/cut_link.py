"""The body of a test that drops packets, and so runs in a network namespace of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.local_ray import alive, process_named, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

CUT = 25
SLOT = "num_gpus=0, num_cpus=0, resources={'slot': 1}"


def cut_between(gcs, raylet):
    """Drop what the raylet sends on the connections that the GCS opened: its replies."""
    listening = {c.laddr.port for c in raylet.net_connections() if c.status == psutil.CONN_LISTEN}
    links = [c for c in gcs.net_connections() if c.raddr and c.raddr.port in listening]
    assert links
    rules = "".join(f"tcp sport {c.raddr.port} tcp dport {c.laddr.port} drop\n" for c in links)
    table = f"table inet cut {{\nchain out {{\ntype filter hook input priority 0\n{rules}}}\n}}\n"
    subprocess.run(["nft", "--file", "-"], input=table, text=True, check=True)


def main(folder):
    assert set(psutil.net_if_addrs()) == {"lo"}, "this is not a namespace of our own"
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
            gcs = process_named(ray.cluster.head, "gcs_server")
            cut_between(gcs, process_named(ray.node, "raylet/raylet"))
            os.kill(holder, signal.SIGKILL)
            suspect = watch.finding(kind="stale-lease", outcome="suspect")
            # The length of the fault, not a wait for anything.
            time.sleep(CUT)
            assert alive(suspect["pid"])
            assert watch.metric("nodes", state="exposed") == 1
            subprocess.run(["nft", "delete", "table", "inet", "cut"], check=True)
            assert ray.driver.until("pid_of('live')", "the actor to start") == suspect["pid"]
        assert watch.killed_pids() == []


if __name__ == "__main__":
    main(Path(sys.argv[1]))
