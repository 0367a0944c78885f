"""What goes wrong during a grace. Each fault lasts that many seconds, and is then mended."""

import subprocess
import time

from benchmarks.soak.killers import GROUP
from tests.support.links import cut_between, dropping
from tests.support.local_ray import process_named


def _freeze(process, seconds):
    process.suspend()
    time.sleep(seconds)
    process.resume()


def frozen_gcs(stage, node, seconds):
    _freeze(process_named(stage.cluster.head, "gcs_server"), seconds)


def frozen_agent(stage, node, seconds):
    _freeze(process_named(node, "DashboardAgent"), seconds)


def lost_grants(stage, node, seconds):
    with cut_between(stage.cluster.head, node):
        time.sleep(seconds)


def killer_cut_off(stage, node, seconds):
    with dropping([f"meta skgid {GROUP} ip daddr {node.ip}"]):
        time.sleep(seconds)


def killer_killed(stage, node, seconds):
    stage.killer.crash()


def draining_node(stage, node, seconds):
    """A third node joins, and drains while an actor is at work on it."""
    cluster, driver = stage.cluster, stage.driver
    spare = cluster.add_node(gpus=1, spare=1)
    stage.ask_for("guest", "spare")
    stage.until_started("guest", "spare")
    node_id = driver.run(
        f"next(n['NodeID'] for n in ray.nodes() if n['NodeManagerAddress'] == {spare.ip!r})"
    )
    command = [cluster.python, "-m", "ray.scripts.scripts", "drain-node", "--node-id", node_id]
    command += ["--address", cluster.address, "--reason-message", "soak"]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION"]
    subprocess.run(command, env=cluster.env, check=True, capture_output=True)
    time.sleep(seconds)
    driver.run("with recorded('draining_actor'): assert pid_of('guest', 60)")
    driver.run("ray.kill(actors['guest'])")
    spare.kill()


FAULTS = frozen_gcs, frozen_agent, lost_grants, killer_cut_off, killer_killed, draining_node
