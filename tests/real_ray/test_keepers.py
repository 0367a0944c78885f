"""Tests on real Ray of what keeps a node that uses no GPU, and of an autoscaler that adds one."""

import contextlib
from pathlib import Path

import pytest

from lease_reaper.demo.driver import Driver
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session
from lease_reaper.scanner.allocation import AllocationReader
from tests.support import product
from tests.support.local_ray import old_ray_cluster, ray_cluster
from tests.support.mounted_cluster import MountedCluster
from tests.support.waiting import until

PRELUDE = """
import time
from ray.autoscaler.sdk import request_resources

@ray.remote
def nap():
    time.sleep(3600)

@ray.remote
def make():
    return bytes(20 << 20)
"""
CASES = [
    pytest.param(("newest", "v2"), id="newest-v2"),
    *(
        pytest.param(case, id="-".join(case), marks=pytest.mark.long)
        for case in [("newest", "v1"), ("2.40.0", "v1"), ("2.40.0", "v2")]
    ),
]


class WithoutMonitor(MountedCluster):
    """An old Ray without the head's own monitor, which would overwrite an autoscaler's report."""

    def _command(self, node):
        return [*super()._command(node), "--no-monitor"]


@pytest.fixture(scope="module", params=CASES)
def cluster(request):
    version, autoscaler = request.param
    options = {"env": {"RAY_enable_autoscaler_v2": str(int(autoscaler == "v2"))}}
    old = old_ray_cluster(version, kind=WithoutMonitor, **options)
    start = ray_cluster(**options) if version == "newest" else old
    with start as ray:
        ray.autoscaler, ray.is_old = autoscaler, version != "newest"
        ray.job_id = ray.driver.run(f"{PRELUDE}\nray.get_runtime_context().get_job_id()")
        yield ray


def allocation(ray):
    return ray.read(lambda client, _: AllocationReader(Session(client, Tuning()), "GPU", 9).read())


def kept_by(ray, *causes, that=lambda keepers: True):
    """Wait until exactly these causes keep the worker node, and return its keepers."""
    seen = []

    def found():
        if answer := allocation(ray):
            keepers = answer.nodes[0].kept_by
            seen[:] = answer.errors, keepers
            is_it = tuple(each.cause for each in keepers) == causes and that(keepers)
            return answer.complete and is_it and [keepers]
        return None

    try:
        return until(found, f"the keepers {causes}", interval=0.5)[0]
    finally:
        print(*seen)


@contextlib.contextmanager
def staged(ray, setup, cleanup):
    """Start from an idle node. By address, nothing says why such a node stays."""
    kept_by(ray, "unknown", that=lambda keepers: "it is idle" in keepers[0].reason)
    ray.driver.run(setup)
    try:
        yield
    finally:
        ray.driver.run(cleanup)


def test_a_detached_actor_with_no_resources_keeps_a_node(cluster):
    pinned = f"resources={{'node:{cluster.node.ip}': 0.001}}"
    start = f"start('cache', num_gpus=0, num_cpus=0, lifetime='detached', {pinned})"
    with staged(cluster, start, "ray.kill(actors['cache'])"):
        [actor] = kept_by(cluster, "actor")
        assert (actor.name, actor.job_id) == ("cache", cluster.job_id)
        assert actor.since == pytest.approx(cluster.driver.run("time.time()"), abs=600)
        done = product.run("gpus", "--address", cluster.cluster.address, env=cluster.cluster.env)
        print(done.stdout)
        assert f"detached actor cache runs here (job {cluster.job_id}, for " in done.stdout


def test_a_task_on_a_cpu_keeps_a_node(cluster):
    with staged(cluster, "task = nap.remote()", "ray.cancel(task, force=True)"):
        # An old Ray cannot list task events by state. Only its next dump names the task.
        known = "name" if cluster.is_old else "since"
        [task] = kept_by(cluster, "task", that=lambda keepers: getattr(keepers[0], known))
        assert (task.name, task.job_id) == ("nap", cluster.job_id)


@pytest.mark.parametrize("bundle", ["CPU", "GPU"])
def test_an_empty_bundle_keeps_a_node(cluster, bundle):
    create = f"group = ray.util.placement_group([{{{bundle!r}: 1}}], name='spare {bundle}')"
    with staged(cluster, create, "ray.util.remove_placement_group(group)"):
        [kept] = kept_by(cluster, "bundle")
        assert kept.reason == f"placement group spare {bundle} reserves 1 {bundle} here"
        assert (kept.job_id, bool(kept.since)) == (cluster.job_id, True)


def test_an_object_keeps_a_node_and_its_owner_is_named(cluster):
    with staged(cluster, "result = make.remote()\nray.wait([result])[1]", "del result"):
        [kept] = kept_by(cluster, "object", that=lambda keepers: keepers[0].job_id)
        assert kept.reason == "a driver owns 20.0 MiB of objects that are stored here"
        assert kept.job_id == cluster.job_id


def test_request_resources_keeps_a_node_after_its_job_has_ended(cluster):
    with staged(cluster, "None", "request_resources(bundles=[])"):
        other = Driver.on(cluster.cluster, cluster.node)
        other.run(f"{PRELUDE}\nrequest_resources(bundles=[{{'GPU': 1}}])\nray.shutdown()")
        [kept] = kept_by(cluster, "request-resources")
        assert kept.reason.startswith("request_resources() asks for 1 GPU.")
        # The newest Ray writes this key only for v1, so each version's path is tested.
        stored = "ray.experimental.internal_kv._internal_kv_exists('autoscaler_resource_request')"
        assert cluster.driver.run(stored) == (cluster.autoscaler == "v1" or cluster.is_old)


def test_a_node_that_uses_a_gpu_has_no_keepers(cluster):
    with staged(cluster, "start('model')", "ray.kill(actors['model'])"):
        cluster.until_started("model")
        kept_by(cluster)


@pytest.mark.long
@pytest.mark.parametrize("cluster", [("newest", "v1"), ("2.40.0", "v1")], indirect=True, ids=str)
def test_waiting_work_names_the_group_that_the_real_autoscaler_is_growing(cluster):
    """Version 2 of the autoscaler needs a real provider, so `make kuberay` tests that one."""
    local, script = cluster.cluster, str(Path(__file__).with_name("stalled_autoscaler.py"))

    def waiting():
        answer = allocation(cluster)
        return answer.waiting[0] if answer and answer.waiting else None

    def is_launching():
        assert autoscaler.poll() is None
        each = waiting()
        return each and "1 node to worker group large" in each.reason and each

    with staged(cluster, "start('wide', num_gpus=4)", "ray.kill(actors['wide'])"):
        assert "autoscaler" not in until(waiting, "the actor to wait").reason
        arguments = local.address, str(local.folder)
        autoscaler = local.spawn(local.head, [local.python, "-P", script, *arguments])
        try:
            assert until(is_launching, "a launch").cause == "autoscaler-launching"
        finally:
            autoscaler.kill()
            print(*(log.read_text()[-3000:] for log in local.folder.glob("monitor.*")))
            print((local.head.folder / "output.log").read_text()[-2000:])
