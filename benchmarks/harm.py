"""Shows on real Ray that a wrong kill opens the breaker (safety rule 8).

The product makes no such kill, so this runs it with a proof broken: it takes every GCS to have
heard its raylet. It then kills the worker of a live grant behind a cut link.
"""

import sys

from benchmarks.measures import quietly, scratch, show
from tests.real_ray.cut_link import SLOT, grant_behind_a_cut
from tests.real_ray.test_advice import seen_by_the_gcs
from tests.support.links import PATIENT
from tests.support.local_ray import alive, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

BROKEN = """
from lease_reaper.checks import live_grant
from lease_reaper.cli.app import main

async def heard(*_):
    return live_grant.Hearing.POLLS

live_grant._hearing = heard
main()
"""


def wrong_kill(folder, restarts):
    with ray_cluster({"slot": 1}, env=PATIENT) as ray:
        holder = ray.occupy("holder", SLOT)
        ray.queue("live", options=f"{SLOT}, max_restarts={restarts}")
        seen_by_the_gcs(ray, lambda load: load.queued)
        actor_id = ray.driver.run("actors['live']._actor_id.hex()")
        arguments = ("watch", "--address", ray.cluster.address, "--enforce")
        broken = {"command": (sys.executable, "-c", BROKEN), "stale_lease_grace_seconds": 8}
        broken |= {"sweep_interval_seconds": 2}
        with quietly(Service(folder, *arguments, env=ray.cluster.env, **broken)) as watch:
            watch.until_inspected(2)
            with grant_behind_a_cut(ray, holder, still_queued=0):
                [victim] = until(watch.killed_pids, "the wrong kill")
                until(lambda: not alive(victim), "the worker to end")
            [opened] = until(lambda: watch.logged("breaker-opened"), "the breaker", timeout=180)
            assert (opened["harmed_actor_id"], opened["finding"]["pid"]) == (actor_id, victim)
    show(f"A wrong kill, with max_restarts={restarts}", "the breaker opened, and named the actor")


if __name__ == "__main__":
    with scratch() as scratch_folder:
        for each in (0, -1):
            wrong_kill(scratch_folder, each)
