"""Real Ray clusters for tests."""

import contextlib
import subprocess
import sys
import time

import psutil
import trustme

from lease_reaper.demo.cluster import LocalCluster, free_port, is_running
from lease_reaper.demo.scenario import Scenario
from tests.support.setup_failures import setting_up
from tests.support.tiers import program, unavailable
from tests.support.waiting import until

TIER = "real Ray"
# Tests run the same code with a dump every second, and grace periods to match. The demo's test uses
# the defaults.
QUICK_DUMPS = {"debug_dump_period_milliseconds": 1000}
QUICK = {"exposed_grace_seconds": 2, "sweep_interval_seconds": 2}
# `ray start` has no flag that leaves out the Ray Client server, and with the dashboard off it still
# starts that process, for usage statistics.
LEAN_START = """
import sys
from ray._private.node import Node
from ray.scripts.scripts import main
Node.start_ray_client_server = lambda *_, **__: None
if "--include-dashboard=false" in map(str.lower, sys.argv):
    Node.start_api_server = lambda *_, **__: None
main()
"""
LEAN_FLAGS = ["--include-log-monitor=false", "--no-monitor"]


class LeanCluster(LocalCluster):
    """A local cluster without the Ray processes that no scenario uses.

    Those processes take half of a head's start time. The demo and `make kuberay` run all of them.
    """

    def _command(self, node):
        python, _, _, *arguments = super()._command(node)
        return [python, "-c", LEAN_START, *arguments, *LEAN_FLAGS]

    @setting_up()
    def restart(self, node):
        """Start a node. Every start comes through here, including a new head's in a failover."""
        super().restart(node)


@contextlib.contextmanager
def ray_cluster(node=None, system_config=None, kind=LeanCluster, **options):
    """A head and one worker node, by default with two CPUs and a GPU."""
    if sys.platform != "linux":
        unavailable(TIER, "it needs Linux")
    with kind(system_config=QUICK_DUMPS | (system_config or {}), **options) as cluster:
        cluster.start_head()
        scenario = Scenario(cluster, cluster.add_node(**node or {}))
        with setting_up():
            scenario.driver.run("ray.is_initialized()")
        yield scenario


@contextlib.contextmanager
def old_ray_cluster(version, *arguments, env=None, **options):
    """A cluster of an older Ray, with the Redis that a GCS before 2.61 needs for a failover."""
    python = program(f"Ray {version}", "python", f"ray-{version}")
    port = free_port()
    redis = [program(f"Ray {version}", "redis-server"), "--bind", "127.0.0.1", "--save", ""]
    env = {"RAY_REDIS_ADDRESS": f"127.0.0.1:{port}", "RAY_AUTH_MODE": "disabled", **(env or {})}
    with subprocess.Popen([*redis, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        try:
            with ray_cluster(*arguments, python=python, env=env, **options) as scenario:
                yield scenario
        finally:
            server.kill()


@setting_up()
def leak(ray, *waiting, options=""):
    """Make a stale lease, and return the pid of its worker.

    Actor A holds the resources and other actors wait for them. Then the head fails over and A ends.
    """
    ray.occupy("A", options)
    ray.queue(*waiting or ["B"], options=options)
    ray.fail_over()
    return ray.release("A")


class Leaks:
    """A stock of stale requests from one failover, which several tests share.

    Each stale request waits for a resource of its own. A test therefore sees only the leak that it
    releases, which holds one GPU, and no GPU is ever idle.
    """

    @setting_up()
    def __init__(self, ray, slots):
        self.ray, self._unused = ray, list(slots)
        for slot in slots:
            ray.driver.run(f"start('{slot} holder', resources={{{slot!r}: 1}})")
        self._holders = {slot: ray.until_started(f"{slot} holder") for slot in slots}
        for slot in slots:
            ray.queue(f"{slot} waiter", options=f"resources={{{slot!r}: 1}}")
        ray.fail_over()
        self._orphan = None

    def release(self):
        """End the next holder, and return the pid of the worker that gets the stale lease."""
        if self._orphan:
            # An earlier test must not have left its leak.
            until_ended(self._orphan)
        self._slot = slot = self._unused.pop(0)
        self.ray.end(f"{slot} holder")

        def granted():
            leases = until(self.ray.dump, "a dump").leases
            return {each.pid for each in leases if slot in each.resources} - {self._holders[slot]}

        [self._orphan] = until(granted, "the raylet to grant the stale request")
        return self._orphan

    def until_waiter_starts(self):
        return self.ray.until_started(f"{self._slot} waiter")


@contextlib.contextmanager
def cluster_with_leaks(count):
    slots = {f"slot{number}": 1 for number in range(count)}
    # One CPU is left for other work.
    with ray_cluster({"cpus": count + 1, "gpus": count, **slots}) as ray:
        yield Leaks(ray, slots)


def alive(pid):
    try:
        return is_running(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def until_ended(*pids):
    """Wait for processes to end. Ray frees a lease a moment earlier, when its socket closes."""
    until(lambda: not any(map(alive, pids)), f"the end of {pids}", timeout=30)


def command_lines(processes):
    """Yield each process with its command line, skipping workers that have ended meanwhile."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield process, process.cmdline()


def process_named(node, word):
    def found():
        lines = command_lines(node.processes())
        return next((process for process, words in lines if word in " ".join(words[:3])), None)

    return until(found, f"a process named {word}")


def freeze(process, seconds):
    process.suspend()
    time.sleep(seconds)
    process.resume()


def tls_environment(folder):
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    hosts = ["localhost", "127.0.1.1", *(f"127.0.0.{n}" for n in range(1, 16))]
    leaf = authority.issue_cert(*hosts)
    files = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": leaf.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": leaf.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    return {"RAY_USE_TLS": "1", **{name: str(folder / name) for name in files}}
