"""Tests of the leaks that only a node's balance shows: tasks, bundles and unlisted leases."""

import json
import os
import signal
from pathlib import Path

import pytest

from lease_reaper.account.balance import Balance
from lease_reaper.demo.driver import Driver
from lease_reaper.demo.scenario import Scenario
from tests.real_ray.test_leak import SLOW_CONSTRUCTOR
from tests.support.local_ray import alive, ray_cluster, until_ended
from tests.support.product import Service, outcomes, scan
from tests.support.recipes import (
    SHORT,
    Tasks,
    add_capped_node,
    orphan_tasks,
    reserve_again,
    until_dump,
)
from tests.support.setup_failures import setting_up
from tests.support.waiting import until

DROP = {"req_failure_prob": 100, "resp_failure_prob": 0, "in_flight_failure_prob": 0}
REMOVALS = "NodeManagerService.grpc_client.RemovePlacementGroupBundles"
LOST_REMOVALS = {"RAY_testing_rpc_failure": json.dumps({REMOVALS: {"num_failures": -1, **DROP}})}


def test_a_dead_owners_tasks_are_named_and_then_ended_and_nothing_else_is():
    with ray_cluster({"gpus": 4}) as ray:
        tasks = Tasks(ray)
        holder = ray.occupy("holder", "num_cpus=0")
        tasks.submit("other", "healthy")
        healthy = tasks.until_running("healthy")
        tasks.submit("doomed", "ended")
        ended = tasks.until_running("ended")
        tasks.submit("doomed", "endless")
        endless = tasks.until_running("endless")
        child, starting = (tasks.adopt("doomed", name) for name in ("child", "starting"))
        tasks.let_go("child")
        assert tasks.pid_of_child("child") == child
        owner = tasks.submit("doomed", "queued")
        until(ray.queued, "the request to reach the raylet")
        tasks.kill_in_a_failover(owner)
        tasks.let_go("ended")
        ray.end("holder")
        known = {holder, healthy, ended, endless, child, starting}
        with setting_up():
            # If the raylet did learn of the death, it has dropped the queued request.
            dump = until_dump(ray, lambda dump: {x.pid for x in dump.leases} - known, "the grant")
        [granted_later] = {lease.pid for lease in dump.leases} - known
        orphans = {ended, endless, granted_later}
        tasks.submit("other", "waiting")

        code, result = scan(ray.cluster, **SHORT)
        assert (code, outcomes(result["findings"])) == (1, [("orphaned-task", "would-reap")] * 3)
        by_pid = {each["pid"]: each["evidence"] for each in result["findings"]}
        assert by_pid.keys() == orphans
        assert [bool(by_pid[pid]["task_id"]) for pid in (ended, endless)] == [False, True]
        assert all(map(alive, orphans))

        # As far as the reaper can see, a stopped worker may be the owner.
        stopped = tasks.submit("other", "waiting too")
        os.kill(stopped, signal.SIGSTOP)
        try:
            _, result = scan(ray.cluster, "--enforce", call_timeout_seconds=2, **SHORT)
        finally:
            os.kill(stopped, signal.SIGCONT)
        assert {each["held_because"] for each in result["findings"]} == {"owner-silent"}
        assert all(map(alive, orphans))

        code, result = scan(ray.cluster, "--enforce", **SHORT)
        assert (code, outcomes(result["findings"])) == (0, [("orphaned-task", "reaped")] * 3)
        assert result["reclaimed"] == {"GPU": 3}
        until_ended(*orphans)
        for name in ("healthy", "waiting", "waiting too", "starting"):
            tasks.let_go(name)
        assert ray.driver.run("ray.get(owners['other'].results.remote())")[0] == healthy
        assert [tasks.pid_of_child(name) for name in ("child", "starting")] == [child, starting]


def test_a_removed_groups_bundle_is_released_once_it_is_empty_and_a_live_group_stays():
    with ray_cluster({"gpus": 3}, env=LOST_REMOVALS) as ray:
        ray.driver.run(
            "Inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy\n"
            "live, removed = (ray.util.placement_group([{'GPU': 1}] * n) for n in (1, 2))\n"
            "assert live.wait(60) and removed.wait(60)"
        )
        neighbour = ray.occupy("neighbour", "num_cpus=0, scheduling_strategy=Inside(live)")
        tenant = ray.occupy("tenant", "num_cpus=0, scheduling_strategy=Inside(removed)")
        ray.driver.run("ray.util.remove_placement_group(removed)")
        ray.queue("waiting", options="num_cpus=0")

        code, result = scan(ray.cluster, "--enforce", **SHORT)
        [finding] = result["findings"]
        assert (code, finding["held_because"], alive(tenant)) == (1, "work-inside", True)

        ray.end("tenant")
        until_dump(ray, lambda dump: len(dump.leases) == 1, "the bundle to be empty")
        code, result = scan(ray.cluster, **SHORT)
        assert (code, outcomes(result["findings"])) == (1, [("leaked-bundle", "would-reap")])
        assert ray.driver.run("removed.id.hex()") in result["findings"][0]["reason"]
        assert len(Balance.of(until(ray.dump, "a dump")).reservations) == 2

        code, result = scan(ray.cluster, "--enforce", **SHORT)
        assert (code, outcomes(result["findings"])) == (0, [("leaked-bundle", "reaped")])
        assert result["reclaimed"] == {"GPU": 2}
        ray.until_started("waiting")
        assert ray.until_started("neighbour") == neighbour

        # A bundle that is prepared and never committed is a leak of no known kind.
        reserve_again(ray, ray.driver.run("removed.id.hex()"), commit=False, only=1)
        code, result = scan(ray.cluster, "--enforce", **SHORT)
        assert (code, outcomes(result["findings"])) == (1, [("unaccounted-resources", "held")])
        assert leaked_gpus(result) == 1


@pytest.mark.long
def test_unlisted_leaks_are_reported_and_are_all_reaped_once_no_worker_is_idle(tmp_path):
    with ray_cluster({"cpus": 0, "gpus": 0, "home": 4}) as first:
        # With no CPUs, Ray keeps a worker idle only if that worker owns an object.
        cluster = first.cluster
        ray = Scenario(cluster, add_capped_node(cluster, cpus=0, gpus=4, here=1))
        healthy = ray.occupy("healthy", "num_cpus=0")
        for name in ("first", "second"):
            ray.occupy(name, "num_cpus=0")
        ray.driver.run(
            f"{SLOW_CONSTRUCTOR.format(gate=tmp_path / 'gate')}\n"
            "put = ray.remote(num_cpus=0, resources={'here': 1})(lambda: [ray.put(1)])\n"
            "owned = ray.get(put.remote())"
        )
        until((tmp_path / "gate.reached").exists, "the constructor to run")
        code, result = scan(cluster, **SHORT)
        assert (code, result["findings"]) == (0, [])
        assert len(until(ray.dump, "a dump").leases) < 2

        ray.queue("waiting", "waiting too", options="num_cpus=0")
        cluster.system_config["worker_max_resource_analysis_iteration"] = 10_000
        ray.fail_over()
        ray.give_up("waiting", "waiting too")
        (tmp_path / "gate").touch()
        zombie = ray.driver.until("pid_of('A')", "the constructor to end")
        ray.driver.run("ray.kill(actors['A'])")
        ray.end("first")
        ray.end("second")
        until_dump(ray, lambda dump: not (dump.queued or dump.starting), "the stale grants")
        code, result = scan(cluster, **SHORT)
        kinds = {each["kind"] for each in result["findings"]}
        assert (code, leaked_gpus(result)) == (1, 3)
        # Whether a stale lease is named depends on which worker is listed, and on the idle pool.
        assert kinds - {"stale-lease", "unaccounted-resources"} == {"zombie-actor"}
        assert healthy not in {each["pid"] for each in result["findings"]}

        ray.driver.run("del owned")
        until_dump(ray, lambda dump: not dump.idle_workers, "the pool to empty")
        code, result = scan(cluster, "--enforce", **SHORT)
        reaped = [("stale-lease", "reaped")] * 2 + [("zombie-actor", "reaped")]
        assert (code, sorted(outcomes(result["findings"]))) == (0, reaped)
        assert result["reclaimed"] == {"GPU": 3}
        until_ended(zombie)

        orphans = orphan_tasks(Tasks(ray, first.node))
        code, result = scan(cluster, **SHORT)
        kinds = {each["kind"] for each in result["findings"]}
        assert (code, kinds, leaked_gpus(result)) == (1, {"orphaned-task"}, 2)
        code, result = scan(cluster, "--enforce", **SHORT)
        assert (code, result["reclaimed"]) == (0, {"GPU": 2})
        until_ended(*orphans)
        assert ray.until_started("healthy") == healthy


def leaked_gpus(result):
    return sum(each["resources"].get("GPU", 0) for each in result["findings"])


@pytest.mark.long
def test_healthy_work_gives_no_finding_in_a_failover_and_a_stopped_owner_loses_nothing(
    tmp_path,
):
    # After a failover on busy cores, a healthy node has had unexplained resources for 17 s.
    graces = {"orphaned_task_grace_seconds": 15, "unaccounted_grace_seconds": 30}
    patient_start = {"worker_register_timeout_seconds": 600}
    with ray_cluster({"cpus": 4, "gpus": 3, "plain": 1}, patient_start) as ray:
        cluster, gate = ray.cluster, tmp_path / "gate"
        home = add_capped_node(cluster, cpus=4, gpus=1, capped=1, home=4)
        tasks = Tasks(ray, home, "resources={'plain': 0.01}")
        arguments = ("watch", "--address", cluster.address, "--enforce")
        with Service(tmp_path, *arguments, env=cluster.env, **SHORT | graces) as watch:
            driver, places = Driver.on(cluster, ray.node), ["plain", "capped"]
            source = Path(__file__).with_name("workloads.py").read_text()
            driver.run(f"GATE = {str(gate)!r}\n{source}\nbefore_failover({places})")
            owner = tasks.submit("doomed", "endless")
            orphan = tasks.until_running("endless")
            driver.until(f"have_all_begun({places})", "the work to begin")

            # A real leak beside the healthy work shows that the reaper is judging these nodes.
            tasks.kill_in_a_failover(owner)
            driver.run(f"after_failover({places})")
            watch.finding(outcome="reaped", pid=orphan)
            watch.until_swept(10)
            until(lambda: watch.document()["complete"], "the cluster to be complete")

            owner = tasks.submit("stopped", "first")
            worker = tasks.until_running("first")
            os.kill(owner, signal.SIGSTOP)
            try:
                tasks.let_go("first")
                watch.finding(pid=worker, held_because="owner-silent")
            finally:
                os.kill(owner, signal.SIGCONT)
            assert ray.driver.run("ray.get(owners['stopped'].results.remote())") == [worker]
            gate.touch()
            assert driver.run("wrong_results()") == []
        proven = [x["finding"] for x in watch.logged("finding")]
        shown = {(x["kind"], x["pid"]) for x in proven if x["outcome"] != "suspect"}
        # A request that was queued as the head died is truly stale.
        shown -= {("stale-request", None)}
        assert shown == {("orphaned-task", orphan), ("orphaned-task", worker)}
        assert watch.killed_pids() == [orphan]
