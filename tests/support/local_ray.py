"""Real Ray clusters for tests."""

import contextlib
import subprocess
import sys

import psutil
import trustme

from lease_reaper.demo.cluster import LocalCluster, free_port, is_running
from lease_reaper.demo.scenario import Scenario
from tests.support.tiers import program, unavailable

TIER = "real Ray"
# The same code runs with a dump every second and graces to match. The demo's test has the defaults.
QUICK_DUMPS = {"debug_dump_period_milliseconds": 1000}
QUICK = {"exposed_grace_seconds": 2, "sweep_interval_seconds": 2}


@contextlib.contextmanager
def ray_cluster(node=None, system_config=None, kind=LocalCluster, **options):
    """A head and one worker node, by default with two CPUs and a GPU."""
    if sys.platform != "linux":
        unavailable(TIER, "it needs Linux")
    with kind(system_config=QUICK_DUMPS | (system_config or {}), **options) as cluster:
        cluster.start_head()
        yield Scenario(cluster, cluster.add_node(**node or {}))


@contextlib.contextmanager
def old_ray_cluster(version, *arguments, **options):
    """Before 2.61 the GCS needs Redis to survive a failover."""
    python = program(f"Ray {version}", "python", f"ray-{version}")
    port = free_port()
    redis = [program(f"Ray {version}", "redis-server"), "--bind", "127.0.0.1", "--save", ""]
    env = {"RAY_REDIS_ADDRESS": f"127.0.0.1:{port}", "RAY_AUTH_MODE": "disabled"}
    with subprocess.Popen([*redis, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        try:
            with ray_cluster(*arguments, python=python, env=env, **options) as scenario:
                yield scenario
        finally:
            server.kill()


def leak(ray, *waiting, options=""):
    """A holds the resources, others wait, the head fails over and A ends. Returns the orphan."""
    ray.occupy("A", options)
    ray.queue(*waiting or ["B"], options=options)
    ray.fail_over()
    return ray.release("A")


def alive(pid):
    try:
        return is_running(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def process_named(node, word):
    return next(each for each in node.processes() if word in " ".join(each.cmdline()[:3]))


def tls_environment(folder):
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    hosts = ["localhost", "127.0.1.1", *(f"127.0.0.{n}" for n in range(1, 9))]
    leaf = authority.issue_cert(*hosts)
    files = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": leaf.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": leaf.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    return {"RAY_USE_TLS": "1", **{name: str(folder / name) for name in files}}
