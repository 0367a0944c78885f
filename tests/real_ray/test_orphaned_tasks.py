"""Tests of orphaned tasks beside a stopped worker, a busy owner and an unsubscribed raylet."""

import copy
import os
import signal
import subprocess
import sys

import psutil
import pytest

from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.driver import Driver
from lease_reaper.raycluster import rpc
from tests.support.links import PATIENT, require_own_network
from tests.support.local_ray import (
    alive,
    old_ray_cluster,
    process_named,
    ray_cluster,
    tls_environment,
    until_ended,
)
from tests.support.product import environment, outcomes, scan
from tests.support.recipes import SHORT, Tasks, until_dump
from tests.support.tiers import ROOT, program, require_root
from tests.support.waiting import until

pytestmark = pytest.mark.long

REAPED = ("orphaned-task", "reaped")


def tasks_of_another_job(tasks):
    ray = copy.copy(tasks.ray)
    ray.driver = Driver.on(ray.cluster, ray.node)
    return Tasks(ray, tasks.home)


def test_a_stopped_actor_of_a_third_job_holds_no_orphan_and_keeps_its_own_lease():
    with ray_cluster({"gpus": 3}) as ray:
        # A node with CPUs starts workers in advance, and their rows in the GCS name no job.
        first = Tasks(ray, ray.cluster.add_node(cpus=3, gpus=0, home=4))
        third = tasks_of_another_job(first)
        stopped = third.submit("stopped", "healthy")
        healthy = third.until_running("healthy")
        second = tasks_of_another_job(first)
        owner, other_owner = first.submit("doomed", "ended"), second.submit("doomed", "endless")
        orphans = [first.until_running("ended"), second.until_running("endless")]
        first.kill_in_a_failover(owner, and_also=[other_owner])
        first.let_go("ended")

        os.kill(stopped, signal.SIGSTOP)
        try:
            _, result = scan(ray.cluster, "--enforce", call_timeout_seconds=2, **SHORT)
        finally:
            os.kill(stopped, signal.SIGCONT)
        by_pid = {
            each["pid"]: each["held_because"] or each["outcome"] for each in result["findings"]
        }
        assert [by_pid[pid] for pid in orphans] == ["reaped"] * 2
        assert result["reclaimed"] == {"GPU": 2}
        until_ended(*orphans)
        third.let_go("healthy")
        assert third.ray.driver.run("ray.get(owners['stopped'].results.remote())") == [healthy]


def test_a_driver_with_60_000_waiting_tasks_is_healthy_and_hides_no_orphan(tmp_path, monkeypatch):
    """The driver's list is too large to read whole, so it is read in chunks, with TLS and auth."""
    with ray_cluster({"gpus": 5}, env=tls_environment(tmp_path)) as ray:
        tasks = Tasks(ray)
        owner = tasks.submit("doomed", "endless")
        orphan = tasks.until_running("endless")
        ray.occupy("earlier", "num_gpus=0")
        ray.driver.run("ray.kill(actors['earlier'])")
        ray.driver.run("running = [submit(f'long{number}') for number in range(4)]")
        healthy = [tasks.until_running(f"long{number}") for number in range(4)]
        ray.driver.run(
            "later = train.options(num_gpus=2, num_cpus=0)\n"
            "waiting = [later.remote('later') for _ in range(60_000)]"
        )
        tasks.kill_in_a_failover(owner)

        code, result = scan(ray.cluster, "--enforce", **SHORT)
        assert (code, outcomes(result["findings"])) == (0, [REAPED])
        until_ended(orphan)
        code, result = scan(ray.cluster, without=None, **SHORT)
        assert (code, result["findings"], result["advice_missing"]) == (0, [], None)
        assert all(map(alive, healthy))

        # The GCS's own tables give the same result whether they are read whole or in chunks.
        def dead_workers():
            return until(lambda: ray.read(lambda client, _: client.dead_workers([0], 2)), "deaths")

        whole = dead_workers()
        monkeypatch.setattr(rpc, "LARGEST_TABLE_READ_WHOLE_BYTES", 100)
        assert dead_workers() == whole


def test_a_raylet_that_missed_the_new_gcs_subscribes_again_and_healthy_work_goes_on():
    tier = "cut link"
    require_root(tier)
    program(tier, "nft")
    program("Ray 2.40.0", "python", "ray-2.40.0")
    inside = f"ip link set lo up && exec {sys.executable} -m {__name__}"
    env = environment()
    env["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["unshare", "--net", "sh", "-c", inside], cwd=ROOT, env=env, check=True)


def fail_over_unannounced(ray):
    """Fail over while the raylet refuses connections, so that it misses the new GCS's one call."""
    raylet = process_named(ray.node, "raylet/raylet")
    ports = {x.laddr.port for x in raylet.net_connections() if x.status == psutil.CONN_LISTEN}
    ray.cluster.head.kill()
    rules = "".join(f"tcp dport {port} tcp flags syn reject with tcp reset\n" for port in ports)
    table = (
        f"table inet refuse {{\nchain syn {{\ntype filter hook input priority 0\n{rules}}}\n}}\n"
    )
    require_own_network()
    subprocess.run(["nft", "--file", "-"], input=table, text=True, check=True)
    ray.cluster.start_head()
    subprocess.run(["nft", "delete", "table", "inet", "refuse"], check=True)
    ray.driver.until("any(not node['Alive'] for node in ray.nodes())", "the old head to go")
    ray.until_readable()


def unsubscribed_raylet_is_cured():
    # The owners are on the same node, since this Ray gives all worker nodes one temp dir.
    node = {"gpus": 4, "home": 4}
    with old_ray_cluster("2.40.0", node, env=PATIENT, kind=LocalCluster) as ray:
        tasks = Tasks(ray, ray.node)
        actor = ray.occupy("actor")
        tasks.submit("other", "healthy")
        healthy = tasks.until_running("healthy")
        owner = tasks.submit("doomed", "endless")
        orphan = tasks.until_running("endless")
        later_owner = tasks.submit("doomed later", "later")
        later = tasks.until_running("later")
        fail_over_unannounced(ray)
        assert scan(ray.cluster, "--enforce", **SHORT)[0] == 0
        os.kill(owner, signal.SIGKILL)
        until(lambda: not alive(owner), "the owner to end")

        code, result = scan(ray.cluster, **SHORT)
        assert (code, outcomes(result["findings"])) == (1, [("orphaned-task", "would-reap")])
        assert until(ray.dump, "a dump").gcs_restarts == 0

        code, result = scan(ray.cluster, "--enforce", **SHORT)
        assert (code, outcomes(result["findings"])) == (0, [REAPED]), result
        assert result["reclaimed"] == {"GPU": 1}
        until_ended(orphan)
        until_dump(ray, lambda dump: dump.gcs_restarts == 1, "the raylet to count the call")

        # From now on the raylet learns of a death without help.
        assert alive(later)
        os.kill(later_owner, signal.SIGKILL)
        until_ended(later)
        tasks.let_go("healthy")
        assert ray.driver.run("ray.get(owners['other'].results.remote())") == [healthy]
        assert ray.until_started("actor") == actor
        ray.occupy("new actor")


if __name__ == "__main__":
    unsubscribed_raylet_is_cured()
