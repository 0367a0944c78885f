"""Tests of leaks that a real failover causes. Clusters have token auth unless a test says not."""

import os
import signal

import pytest

from tests.support import product
from tests.support.local_ray import (
    QUICK,
    alive,
    leak,
    old_ray_cluster,
    ray_cluster,
    tls_environment,
    until_ended,
)
from tests.support.product import Service, outcomes, scan
from tests.support.recipes import next_lease, until_the_raylet_gives_up_on_a_worker
from tests.support.setup_failures import setting_up
from tests.support.waiting import until

REAPED = ("stale-lease", "reaped")
FOR_SILENCE = {
    **QUICK,
    "unresponsive_worker_grace_seconds": 2,
    "graceful_shutdown_seconds": 1,
    "call_timeout_seconds": 3,
}
SLOW_CONSTRUCTOR = """
import time
class Slow(Model):
    def __init__(self):
        open("{gate}.reached", "w").close()
        while not os.path.exists("{gate}"):
            time.sleep(0.1)
actors["A"] = ray.remote(num_gpus=1, num_cpus=0)(Slow).remote()
"""


def reaps(ray, orphan, resources, **settings):
    code, result = scan(ray.cluster, "--enforce", **QUICK, **settings)
    assert (code, outcomes(result["findings"])) == (0, [REAPED])
    assert (result["findings"][0]["pid"], result["reclaimed"]) == (orphan, resources)
    until_ended(orphan)
    return result["findings"][0]


def reaps_a_zombie(ray, zombie):
    graces = {"zombie_actor_grace_seconds": 3, "graceful_shutdown_seconds": 1}
    code, result = scan(ray.cluster, "--enforce", **graces)
    assert (code, outcomes(result["findings"])) == (0, [("zombie-actor", "reaped")])
    assert result["findings"][0]["evidence"]["gcs"]["state"] == "DEAD"
    until_ended(zombie)
    ray.occupy("B")


def test_an_audit_finds_a_stale_lease_and_changes_nothing_and_enforce_frees_the_gpu(ray):
    with setting_up():
        ray.occupy("A")
        ray.queue("B")
        ray.fail_over()
        ray.give_up("B")
        orphan = ray.release("A")

    code, result = scan(ray.cluster, **QUICK)
    assert (code, result["schema"], result["complete"], result["reclaimed"]) == (1, 1, True, {})
    [finding] = result["findings"]
    [lease] = until(ray.dump, "a dump").leases
    assert outcomes([finding]) == [("stale-lease", "would-reap")]
    assert (finding["pid"], finding["worker_id"]) == (orphan, lease.worker_id)
    assert finding["resources"] == {"GPU": 1, "CPU": 1}

    address = ("--address", ray.cluster.address)
    table = product.run("scan", *address, env=ray.cluster.env, mode="enforce", dry_run=1, **QUICK)
    assert f"stale-lease   would-reap   1 GPU, 1 CPU   {orphan}" in table.stdout
    assert "waiting out its grace" in table.stderr
    assert alive(orphan)
    assert ray.driver.run("free('GPU')") == 0

    reaps(ray, orphan, {"GPU": 1, "CPU": 1})
    ray.occupy("C")
    code, result = scan(ray.cluster, "--enforce", **QUICK)
    assert (code, result["findings"]) == (0, [])


@pytest.mark.long
def test_three_queued_requests_are_three_reaps_and_one_gpu(ray):
    leak(ray, "B", "C", "D")
    code, result = scan(ray.cluster, "--enforce", **QUICK)
    assert (code, outcomes(result["findings"])) == (0, [REAPED] * 3)
    assert result["reclaimed"] == {"GPU": 1, "CPU": 1}
    assert ray.driver.until("any(map(pid_of, 'BCD'))", "one of the waiting actors to start")


@pytest.mark.long
def test_watch_sees_the_failover_and_the_waiting_actor_starts(ray, tmp_path):
    arguments = ("watch", "--address", ray.cluster.address, "--enforce")
    with Service(tmp_path, *arguments, env=ray.cluster.env, **QUICK) as watch:
        watch.until_inspected(2)
        assert watch.get("/readyz")[0] == 200
        assert watch.metric("reclaimed_resources_total", resource="GPU") == 0
        ray.occupy("A")
        ray.queue("B")
        ray.fail_over()
        # The orphan may be reaped before this test has read a dump that lists it.
        ray.end("A")
        orphan = watch.finding(outcome="reaped")["pid"]
        assert ray.until_started("B") != orphan
        until(lambda: watch.metric("reclaimed_resources_total", resource="GPU"), "the count")
        assert watch.finding(outcome="reaped")["evidence"]["grace_seconds"] == 2
        assert watch.metric("gcs_restarts_total") == watch.metric("reaps_total") == 1
        assert watch.metric("leaked_resources") == 0
    assert watch.killed_pids() == [orphan]
    assert ray.cluster.env["RAY_AUTH_TOKEN"] not in watch.output


@pytest.mark.long
def test_a_stale_lease_of_only_cpus_is_reaped_with_auth_off():
    with ray_cluster({"gpus": 0}, env={"RAY_AUTH_MODE": "disabled"}) as ray:
        reaps(ray, leak(ray, options="num_gpus=0, num_cpus=2"), {"CPU": 2})
        ray.until_started("B")


@pytest.mark.long
def test_a_stale_lease_in_a_placement_group_is_reaped_under_mutual_tls(tmp_path):
    with ray_cluster(env=tls_environment(tmp_path / "ours")) as ray:
        ray.driver.run(
            "group = ray.util.placement_group([{'GPU': 1, 'CPU': 1}])\n"
            "inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)"
        )
        orphan = leak(ray, options="scheduling_strategy=inside")
        for wrong in ({"RAY_USE_TLS": "0"}, tls_environment(tmp_path / "theirs")):
            arguments = ("scan", "--address", ray.cluster.address, "--enforce")
            refused = product.run(*arguments, env=ray.cluster.env | wrong)
            assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
            assert "TLS" in refused.stderr
        reaps(ray, orphan, {"GPU": 1, "CPU": 1})
        ray.until_started("B")


def test_a_frozen_orphan_is_held_until_opted_in(ray):
    orphan = leak(ray)
    os.kill(orphan, signal.SIGSTOP)

    code, result = scan(ray.cluster, "--enforce", **FOR_SILENCE)
    assert (code, outcomes(result["findings"])) == (1, [("unresponsive-worker", "held")])
    assert (result["findings"][0]["held_because"], alive(orphan)) == ("not-enabled", True)

    code, result = scan(ray.cluster, "--enforce", reap_unresponsive_workers=True, **FOR_SILENCE)
    assert (code, outcomes(result["findings"])) == (0, [("unresponsive-worker", "reaped")])
    until_ended(orphan)
    ray.until_started("B")


@pytest.mark.long
def test_an_orphan_that_froze_before_its_raylet_had_connected_to_it_is_reaped(ray):
    """The raylet connected to the first orphan to announce the failover. The second is newer."""
    first = leak(ray, "B", "C")
    os.kill(first, signal.SIGKILL)
    orphan = next_lease(ray, "GPU", {first}).pid
    os.kill(orphan, signal.SIGSTOP)
    until_the_raylet_gives_up_on_a_worker(ray)

    code, result = scan(ray.cluster, "--enforce", reap_unresponsive_workers=True, **FOR_SILENCE)
    assert (code, outcomes(result["findings"])) == (0, [("unresponsive-worker", "reaped")])
    until_ended(orphan)


def test_an_actor_whose_constructor_ran_across_the_failover_becomes_a_zombie(ray, tmp_path):
    gate = tmp_path / "gate"
    with setting_up():
        ray.driver.run(SLOW_CONSTRUCTOR.format(gate=gate))
        until(gate.with_suffix(".reached").exists, "the constructor")
        ray.fail_over()
        gate.touch()
        zombie = ray.until_started("A")
        ray.driver.run("ray.kill(actors['A'])")
    reaps_a_zombie(ray, zombie)


@pytest.mark.long
def test_a_zombie_actor_is_reaped_on_ray_2_52():
    with old_ray_cluster("2.52.1") as ray:
        zombie = ray.occupy("A", "lifetime='detached'")
        ray.fail_over()
        ray.driver.run("ray.kill(actors['A'])")
        reaps_a_zombie(ray, zombie)


@pytest.mark.long
def test_a_waiting_replica_gets_its_gpu_where_the_raylet_keeps_no_event_statistics():
    with ray_cluster(env={"RAY_event_stats": "0"}) as ray:
        reaps(ray, leak(ray), {"GPU": 1, "CPU": 1})
        ray.until_started("B")
