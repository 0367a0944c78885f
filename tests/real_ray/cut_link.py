"""The body of a test that drops packets, and so runs in a network namespace of its own."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from tests.support.links import PATIENT, cut_between
from tests.support.local_ray import alive, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

SLOT = "num_gpus=0, num_cpus=0, resources={'slot': 1}"


@contextlib.contextmanager
def grant_behind_a_cut(ray, holder, *, still_queued):
    """The holder's slot goes to the request that waits for it, and the GCS does not hear so."""
    with cut_between(ray.cluster.head, ray.node):
        os.kill(holder, signal.SIGKILL)
        until(lambda: ray.queued() == still_queued, "the live request to leave the queue")
        # A task takes the live request's place in the queue, so the GCS's view stays right.
        ray.driver.run(f"task = ray.remote(lambda: 1).options({SLOT}).remote()")
        yield


def live_grant_survives(cluster, folder):
    """The cut outlasts every grace, and the GCS does not give the node up."""
    with cluster({"slot": 1}, env=PATIENT) as ray:
        holder = ray.occupy("holder", SLOT)
        # A stale request that stays in the queue keeps the node exposed.
        ray.occupy("A")
        ray.queue("B")
        ray.fail_over()
        ray.queue("live", options=SLOT)

        arguments = ("watch", "--address", ray.cluster.address, "--enforce")
        with Service(folder, *arguments, env=ray.cluster.env, stale_lease_grace_seconds=8) as watch:
            until(lambda: watch.metric("nodes", state="exposed"), "the node to be exposed")
            with grant_behind_a_cut(ray, holder, still_queued=2):

                def is_decided():
                    # As `gpus` in a loop would, this asks for the load as often as the GCS did.
                    ray.queued()
                    return watch.killed_pids() or watch.findings(held_because="grant-in-doubt")

                until(is_decided, "the lease to be held", timeout=180, interval=0.7)
                assert watch.killed_pids() == []
                held = watch.finding(kind="stale-lease", held_because="grant-in-doubt")
                assert alive(held["pid"])
                assert watch.metric("nodes", state="exposed") == 1
            assert ray.driver.until("pid_of('live')", "the actor to start") == held["pid"]
        assert watch.killed_pids() == []


if __name__ == "__main__":
    live_grant_survives(ray_cluster, Path(sys.argv[1]))
