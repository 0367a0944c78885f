"""Three ways to lose a GPU that are hard to see. None of them may read as clean."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from lease_reaper.demo.scenario import Scenario
from tests.support import product
from tests.support.local_ray import QUICK, leak, process_named, ray_cluster
from tests.support.product import Service, scan
from tests.support.recipes import (
    SHORT,
    add_capped_node,
    until_dump,
    until_the_raylet_gives_up_on_a_worker,
)
from tests.support.setup_failures import setting_up
from tests.support.waiting import until

pytestmark = pytest.mark.long

ACTOR_WITH_A_PROCESS_POOL = """
import concurrent.futures, multiprocessing, os

@ray.remote(num_gpus=1)
class Loader:
    def pids(self):
        self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        return os.getpid(), self.pool.submit(os.getpid).result()

loader = Loader.remote()
ray.get(loader.pids.remote())
"""
BURSTS = """
import threading, time

@ray.remote(num_cpus=0, num_gpus=0.25)
def small():
    time.sleep(0.3)

def bursts():
    while True:
        ray.get([small.remote() for _ in range(4)])

threading.Thread(target=bursts, daemon=True).start()
"""


def test_a_dead_actor_whose_child_keeps_its_socket_open_is_found_without_a_sidecar():
    with ray_cluster({"gpus": 2}) as ray:
        ray.occupy("healthy")
        pid, child = ray.driver.run(ACTOR_WITH_A_PROCESS_POOL)
        until_dump(ray, lambda dump: pid in {x.pid for x in dump.leases}, "the lease")
        os.kill(pid, signal.SIGKILL)
        try:
            short = {**QUICK, "unresponsive_worker_grace_seconds": 2, "call_timeout_seconds": 2}
            assert scan(ray.cluster, **short)[0] != 0
            until_the_raylet_gives_up_on_a_worker(ray)
            code, result = scan(ray.cluster, "--enforce", **short)
            found = [(x["kind"], x["pid"], x["held_because"]) for x in result["findings"]]
            assert (code, found) == (1, [("unreachable-actor", pid, "needs-sidecar")])

            arguments = ("gpus", "--address", ray.cluster.address, "--output", "json")
            [node] = json.loads(product.run(*arguments, env=ray.cluster.env, **short).stdout)[
                "nodes"
            ]
            kinds = {each["kind"]: each["pid"] for each in node["holders"]}
            assert (kinds.keys(), kinds["unreachable-actor"]) == ({None, "unreachable-actor"}, pid)
        finally:
            os.kill(child, signal.SIGKILL)
        # The cure that the finding names.
        ray.occupy("next")


def test_a_stale_lease_on_a_node_past_its_cap_never_reads_as_clean_among_bursts(tmp_path):
    with ray_cluster({"cpus": 0, "gpus": 0}) as first:
        ray = Scenario(first.cluster, add_capped_node(first.cluster, cpus=0, gpus=4, slot=1))
        with setting_up():
            ray.occupy("neighbour", "num_cpus=0")
            options = "num_cpus=0, resources={'slot': 1}"
            ray.occupy("A", options)
            ray.queue("B", options=options)
            ray.fail_over()
            ray.end("A")
            until_dump(ray, lambda x: x.queued == 1 and not x.starting, "the stale grant")
        arguments = ("watch", "--address", ray.cluster.address)
        with Service(tmp_path, *arguments, env=ray.cluster.env, **SHORT) as watch:
            until(lambda: watch.metric("leaked_resources", resource="GPU"), "the leak")
            ray.driver.run(BURSTS)
            digests = set()

            def has_seen_enough_dumps():
                document = watch.document()
                outcomes = {each["outcome"] for each in document["findings"]}
                assert not document["complete"] or outcomes & {"would-reap", "held"}, document
                digests.add(until(ray.dump, "a dump").digest)
                return len(digests) >= 25

            until(has_seen_enough_dumps, "25 dumps", timeout=300)


def test_a_gpu_is_not_reclaimed_while_the_next_stale_requests_worker_does_not_start(ray, tmp_path):
    leak(ray, "B", "C")
    ray.give_up("B", "C")
    raylet = process_named(ray.node, "raylet/raylet")
    known = {child.pid for child in raylet.children()}
    arguments = ("watch", "--address", ray.cluster.address, "--enforce")
    with Service(tmp_path, *arguments, env=ray.cluster.env, **SHORT) as watch:

        def new_worker():
            return next((x for x in raylet.children() if x.pid not in known), None)

        # A worker that is stopped as it starts stands for one that cannot register.
        starting = until(new_worker, "the next worker", interval=0.01)
        starting.suspend()
        try:
            finding = watch.finding(kind="unaccounted-resources", outcome="held")
            assert finding["resources"]["GPU"] == 1
            assert not watch.metric("reclaimed_resources_total", resource="GPU")
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                starting.resume()
        ray.occupy("next")
        until(lambda: watch.metric("reclaimed_resources_total", resource="GPU") == 1, "the count")
