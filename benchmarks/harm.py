"""Shows on real Ray that a wrong kill opens the breaker (safety rule 8).

The product makes no such kill, so this script runs it with a broken proof, which assumes that every
reply has reached the GCS. The product then kills the worker of a live grant behind a cut link.
"""

import os
import signal
import sys

from benchmarks.measures import quietly, scratch, show
from tests.real_ray.cut_link import asking_for
from tests.support import links
from tests.support.local_ray import alive, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

BROKEN = """
from lease_reaper.cli.app import main
from lease_reaper.model.replies import ReplyWatch

ReplyWatch.earlier_replies_have_arrived = True
main()
"""


def wrong_kill(folder, restarts):
    with ray_cluster({"slot": 1}, env=links.PATIENT) as ray:
        holder = ray.occupy("holder", asking_for("slot"))
        ray.queue("live", options=f"{asking_for('slot')}, max_restarts={restarts}")
        actor_id = ray.driver.run("actors['live']._actor_id.hex()")
        arguments = ("watch", "--address", ray.cluster.address, "--enforce")
        broken = {"command": (sys.executable, "-c", BROKEN), "stale_lease_grace_seconds": 3}
        broken |= {"sweep_interval_seconds": 2}
        with quietly(Service(folder, *arguments, env=ray.cluster.env, **broken)) as watch:
            watch.until_inspected(2)
            watch.until_swept(2)
            with links.cut_replies_to_grants(ray.cluster.head, ray.node):
                os.kill(holder, signal.SIGKILL)
                [victim] = until(watch.killed_pids, "the wrong kill")
                until(lambda: not alive(victim), "the worker to end")
            [opened] = until(lambda: watch.logged("breaker-opened"), "the breaker", timeout=180)
            assert (opened["harmed_actor_id"], opened["finding"]["pid"]) == (actor_id, victim)
    show(f"A wrong kill, with max_restarts={restarts}", "the breaker opened, and named the actor")


if __name__ == "__main__":
    with scratch() as scratch_folder:
        for each in (0, -1):
            wrong_kill(scratch_folder, each)
