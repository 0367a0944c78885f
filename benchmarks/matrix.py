"""Runs the leaks and their look-alikes on each version of Ray, with one install of the product."""

import contextlib
import os
import signal
import sys
import traceback

from benchmarks.measures import scratch
from lease_reaper.account.balance import Balance
from lease_reaper.demo.scenario import Scenario
from tests.kube.site import ENFORCE, Site, control_plane
from tests.real_ray.cut_link import no_cut_harms_an_actor
from tests.real_ray.test_lookalikes import lookalikes_survive
from tests.sidecar.test_real_ray import EAGER
from tests.support.links import require_own_network
from tests.support.local_ray import QUICK, alive, leak, old_ray_cluster, process_named
from tests.support.mounted_cluster import MountedCluster
from tests.support.product import Service, scan
from tests.support.recipes import (
    SHORT,
    Tasks,
    add_capped_node,
    load_strays,
    orphan_tasks,
    removed_group,
    reserve_again,
    until_dump,
)
from tests.support.tiers import TOOLS

SHORT_GRACES = {
    "zombie_actor_grace_seconds": 3,
    "unresponsive_worker_grace_seconds": 2,
    "graceful_shutdown_seconds": 1,
}


def verdict(ray, *flags, **settings):
    """What a scan says, in a few words."""
    code, result = scan(ray.cluster, *flags, **QUICK | settings)
    if code == 2:
        error = result["error"] or result["nodes"]["uninspected"][0]
        return f"not inspected: {error['reason']}"
    words = [each["held_because"] or each["outcome"] for each in result["findings"]]
    return ", ".join(words) or "no leak"


def stale_lease(cluster):
    with cluster() as ray:
        orphan = leak(ray)
        audit = verdict(ray)
        assert alive(orphan)
        assert (audit, verdict(ray, "--enforce")) == ("would-reap", "reaped")
        assert ray.driver.until("pid_of('B')", "the waiting actor") != orphan
        return "reaped"


def frozen_orphan(cluster):
    with cluster() as ray:
        orphan = leak(ray)
        os.kill(orphan, signal.SIGSTOP)
        said = verdict(ray, "--enforce", reap_unresponsive_workers=True, **SHORT_GRACES)
        assert alive(orphan) == (said != "reaped")
        return said


def zombie_actor(cluster):
    with cluster() as ray:
        ray.occupy("A", "lifetime='detached'")
        ray.fail_over()
        ray.driver.run("ray.kill(actors['A'])")
        said = verdict(ray, "--enforce", **SHORT_GRACES)
        ray.occupy("B")
        return said


def cured(ray, kind, gpus, waiting=None):
    """Run an audit and then an enforcing scan. Returns the one result that all findings share."""
    for flags in ((), ("--enforce",)):
        code, result = scan(ray.cluster, *flags, **SHORT)
        assert {each["kind"] for each in result["findings"]} == {kind}, result
        assert sum(each["resources"]["GPU"] for each in result["findings"]) == gpus
    [said, *others] = {each["held_because"] or each["outcome"] for each in result["findings"]}
    assert not others, (ray.dump(), result)
    assert (code, result["reclaimed"].get("GPU")) == ((0, gpus) if said == "reaped" else (1, None))
    if said == "reaped" and waiting:
        ray.until_started(waiting)
    elif said == "reaped":
        ray.occupy("next", "num_cpus=0")
    return said


def orphaned_task(cluster):
    with cluster({"gpus": 3}) as ray:
        tasks = Tasks(ray)
        tasks.submit("other", "healthy")
        healthy = tasks.until_running("healthy")
        orphan_tasks(tasks)
        said = cured(ray, "orphaned-task", 2)
        tasks.let_go("healthy")
        assert ray.driver.run("ray.get(owners['other'].results.remote())") == [healthy]
        return said


def orphaned_task_beside_a_detached_constructor(cluster):
    """The dead owner has also made a detached actor, which is still starting."""
    with cluster({"gpus": 2}) as ray:
        tasks = Tasks(ray)
        child = tasks.adopt("doomed", "child")
        orphan_tasks(tasks)
        said = cured(ray, "orphaned-task", 2)
        assert alive(child)
        tasks.let_go("child")
        assert tasks.pid_of_child("child") == child
        return said if said == "reaped" else f"{said}, then {cured(ray, 'orphaned-task', 2)}"


def leaked_bundle(cluster):
    with cluster({"gpus": 3}) as ray:
        reserve_again(ray, removed_group(ray, [{"GPU": 1}] * 2))
        ray.driver.run("live = ray.util.placement_group([{'GPU': 1}])\nassert live.wait(60)")
        said = cured(ray, "leaked-bundle", 2)
        assert ray.driver.run("live.id.hex()") in Balance.of(ray.dump()).reservations
        return said


def unaccounted_resources(cluster):
    """A bundle that is prepared and never committed takes a GPU, and shows nowhere else."""
    with cluster() as ray:
        reserve_again(ray, removed_group(ray, [{"GPU": 1}]), commit=False)
        return cured(ray, "unaccounted-resources", 1)


def stale_lease_past_the_cap(cluster):
    """Two stale leases, because the dump lists one worker and could list one of them.

    Each lease has a slot of its own, so that no actor starts beside its own stale lease.
    """
    with cluster({"cpus": 0, "gpus": 0}) as first:
        ray = Scenario(first.cluster, add_capped_node(first.cluster, cpus=0, gpus=3, a=1, b=1))
        ray.occupy("healthy", "num_cpus=0")
        for slot in "ab":
            options = f"num_cpus=0, resources={{{slot!r}: 1}}"
            ray.occupy(f"holds {slot}", options)
            ray.queue(f"wants {slot}", options=options)
        ray.fail_over()
        ray.end("holds a")
        ray.end("holds b")
        until_dump(ray, lambda x: x.queued == 2 and not (x.starting or x.idle_workers), "grants")
        said = cured(ray, "stale-lease", 2, waiting="wants b")
        ray.until_started("healthy")
        return said


def stale_lease_past_the_cap_whose_actor_has_started(cluster):
    """An old raylet counts grants by task, and both requests of one actor belong to one task."""
    # The dump lists one lease, and we cannot choose which. If it lists the stale lease, start
    # again.
    for _ in range(5):
        with cluster({"cpus": 0, "gpus": 0}) as first:
            ray = Scenario(first.cluster, add_capped_node(first.cluster, cpus=0, gpus=2, small=9))
            small = "num_cpus=0, num_gpus=0, resources={'small': 1}"
            healthy = {ray.occupy(f"other{number}", small) for number in range(3)}
            ray.occupy("A", "num_cpus=0, num_gpus=2")
            ray.queue("B", options="num_cpus=0")
            ray.fail_over()
            ray.end("A")
            healthy.add(ray.until_started("B"))
            dump = until_dump(
                ray, lambda x: not (x.queued or x.starting or x.idle_workers), "both grants"
            )
            if {lease.pid for lease in dump.leases} <= healthy:
                said = verdict(ray, "--enforce", **SHORT)
                assert said in ("reaped", "holder-unknown"), said
                assert all(map(alive, healthy))
                return said
    raise AssertionError("Every dump listed the stale lease.")


def operator(cluster):
    with scratch() as folder, control_plane(folder) as plane, cluster() as ray:
        site = Site(plane, folder)
        ray_cluster = site.stand_for(ray, annotations=ENFORCE)
        with site.operator() as running:
            ray.occupy("A")
            ray.queue("B")
            site.replace_head(ray, ray_cluster)
            ray.end("A")
            ray.until_started("B")
            site.until_status(reclaimedGPUs=1, leakedGPUs=0)
            site.until_condition("Inspected", "AllNodesInspected")
        assert len(running.killed_pids()) == 1
        return "reaped"


def sidecar(cluster):
    """A stale lease, and a worker that hangs as it exits."""
    with scratch() as folder, cluster({"cpus": 3}) as ray:
        orphan = leak(ray)
        load_strays(ray.driver)
        hung = ray.driver.run("hung_worker(deaf=False)")
        # Both raylets share one temp dir, so hide the head's raylet. In a pod the sidecar would not
        # see it.
        hide = f"mount -t tmpfs none /proc/{process_named(ray.cluster.head, 'raylet/raylet').pid}"
        enter = ("unshare", "--mount", "sh", "-c", f'{hide} && exec "$@"', "-")
        settings = {**EAGER, "ray_temp_dir": ray.cluster.folder / "ray"}
        with Service(folder, "sidecar", "--enforce", enter=enter, **settings) as running:
            for pid in (orphan, hung):
                running.finding(pid=pid, outcome="reaped")
            ray.until_started("B")
        assert sorted(running.killed_pids()) == sorted([orphan, hung])
        return "reaped"


def lookalikes(cluster):
    with scratch() as folder:
        return f"{lookalikes_survive(cluster, folder)} survive"


def grants_behind_cuts(cluster):
    with scratch() as folder:
        return f"no harm, {no_cut_harms_an_actor(cluster, folder)} reaped"


CHECKS = (
    *(stale_lease, lookalikes, grants_behind_cuts, zombie_actor, frozen_orphan),
    *(orphaned_task, orphaned_task_beside_a_detached_constructor),
    *(leaked_bundle, unaccounted_resources, stale_lease_past_the_cap),
    stale_lease_past_the_cap_whose_actor_has_started,
    *(operator, sidecar),
)
# The variable CHECKS may list the names of the checks to run.
if only := os.environ.get("CHECKS"):
    CHECKS = [check for check in CHECKS if check.__name__ in only.split()]


def row(version):
    def cluster(*arguments, **options):
        return old_ray_cluster(version, *arguments, kind=MountedCluster, **options)

    for check in CHECKS:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                cell = check(cluster)
        except Exception:
            traceback.print_exc()
            cell = "FAILED"
        yield cell


def installed(version):
    return next(TOOLS.glob(f"ray-{version}/lib/*/*/ray-*.dist-info")).stem.removeprefix("ray-")


def main(versions):
    require_own_network()
    table = [["Ray", *(check.__name__.replace("_", " ") for check in CHECKS)]]
    print("|", " | ".join(table[0]), "|\n|" + " --- |" * len(table[0]), flush=True)
    for version in versions:
        table.append([installed(version), *row(version)])
        print("|", " | ".join(table[-1]), "|", flush=True)
    return any("FAILED" in cells for cells in table)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
