"""Runs `lease-reaper release` as a person would, and stages the holders that it is tried on."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import urllib.request

from lease_reaper.demo.driver import Driver
from lease_reaper.release.record import KV_NAMESPACE
from tests.support import product
from tests.support.local_ray import old_ray_cluster, ray_cluster
from tests.support.mounted_cluster import MountedCluster
from tests.support.setup_failures import setting_up
from tests.support.tiers import program
from tests.support.waiting import until

# The command as it runs on a laptop, where importing Ray fails.
WITHOUT_RAY = (
    *(sys.executable, "-c"),
    "import sys; sys.modules['ray'] = None; from lease_reaper.cli.app import main; main()",
)
PRELUDE = """
import time
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside

@ray.remote(num_cpus=0, max_retries=0)
def nap(seconds=3600):
    time.sleep(seconds)

@ray.remote(num_cpus=0)
class Sleeper:
    def nap(self, seconds=3600):
        time.sleep(seconds)

def state_of(handle):
    return ray._private.state.actors(handle._actor_id.hex())["State"]
"""


def cluster_with_serve(version, node):
    """A cluster of the oldest or the newest Ray, with Ray's libraries."""
    if version == "2.9.3":
        return old_ray_cluster("2.9.3-serve", node, kind=MountedCluster)
    return ray_cluster(node, python=program("Ray Serve", "python", "ray-libraries"))


def release(ray, *flags, **settings):
    """Run the command with no terminal. Returns its exit code, and all that it printed."""
    arguments = ("release", "--address", ray.cluster.address, *flags)
    done = product.run(*arguments, env=ray.cluster.env, command=WITHOUT_RAY, **settings)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout + done.stderr


def release_at_a_terminal(arguments, env, answer, meanwhile=lambda: None):
    """Wait for the command's question, call `meanwhile`, and then type the answer."""
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*WITHOUT_RAY, "release", *map(str, arguments)],
        env=product.environment(env),
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            shown = b""
            while not shown.endswith(b"[y/N] "):
                more = process.stdout.read1()
                assert more, f"It asked nothing: {shown.decode()}"
                shown += more
            meanwhile()
            os.write(keyboard, answer.encode())
            said = (shown + process.stdout.read()).decode()
            print(said)
            return process.wait(), said
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def records(ray):
    """The entries of the record in the GCS, read in the way that the manual gives."""
    return ray.driver.run(
        "from ray.experimental import internal_kv as kv\n"
        f"keys = sorted(kv._internal_kv_list(b'', namespace={KV_NAMESPACE!r}))\n"
        f"[json.loads(kv._internal_kv_get(key, namespace={KV_NAMESPACE!r})) for key in keys]"
    )


@contextlib.contextmanager
def job_that_finishes(ray):
    """Yield the driver of a new job. The job has finished once the block has."""
    driver = Driver.on(ray.cluster, ray.node)
    job_id = driver.run(f"{PRELUDE}\nray.get_runtime_context().get_job_id()")
    yield driver
    driver.run("ray.shutdown()")

    async def has_finished(client, _):
        return (await client.jobs("user"))[job_id].finished

    until(lambda: ray.read(has_finished), "the job to finish")


@setting_up()
def submit(ray, submission_id, entrypoint, **fields):
    """Submit a job for the user alice to the head's agent, and wait until the job runs."""

    async def agent_port(client, _):
        [head] = [node for node in await client.nodes() if node.is_head]
        return max(head.agent_port, 0) or await client.gcs_rpc.agent_port(head)

    async def is_running(client, _):
        job = await client.submission(submission_id, "user")
        return job and job.status == "RUNNING"

    ray.until_readable()
    port, env = until(lambda: ray.read(agent_port), "the head's agent"), ray.cluster.env
    body = {"submission_id": submission_id, "entrypoint": entrypoint, "metadata": {"user": "alice"}}
    request = urllib.request.Request(
        f"http://{ray.cluster.head.ip}:{port}/api/job_agent/jobs/",
        json.dumps(body | fields).encode(),
        {"Authorization": f"Bearer {env['RAY_AUTH_TOKEN']}"},
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).close()
    until(lambda: ray.read(is_running), f"the job {submission_id} to run")
