"""The faults that happen while the leaks are being proven. Most last for `seconds`."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

from benchmarks.soak.killers import GROUP
from tests.support import links
from tests.support.local_ray import alive, freeze, process_named
from tests.support.recipes import next_lease
from tests.support.waiting import until

# Longer than the longest grace period plus a dump before it and a dump after it.
LONG_CUT = 150
# Longer than the wait for a reply of which the GCS's counters say nothing.
ONE_WAY_CUT = 75


def frozen_gcs(killer, ray, seconds):
    freeze(process_named(ray.cluster.head, "gcs_server"), seconds)


def frozen_agent(killer, ray, seconds):
    freeze(process_named(ray.node, "DashboardAgent"), seconds)


def _next_orphan(stage, ray):
    """Return the next stale lease's process. The slot's actors gave up, so its grants are stale."""
    slot = "slot0" if ray is stage.nodes[0] else "slot4"
    known = {lease.pid for lease in until(ray.dump, "a dump").leases}
    return psutil.Process(next_lease(ray, slot, known).pid)


def frozen_orphan(killer, ray, seconds):
    with contextlib.suppress(psutil.NoSuchProcess):
        freeze(_next_orphan(killer.stage, ray), seconds)


def hung_orphan(killer, ray, _):
    """Freeze a stale lease's worker for good, which makes it an `unresponsive-worker`."""
    with contextlib.suppress(psutil.NoSuchProcess):
        _next_orphan(killer.stage, ray).suspend()


def lost_grants(killer, ray, seconds):
    with links.cut_replies(ray.node):
        time.sleep(seconds)


def long_cut(killer, *_):
    _grant_behind_a_cut(killer, links.ALL_PACKETS, LONG_CUT)


def payload_cut(killer, *_):
    _grant_behind_a_cut(killer, links.ALL_PAYLOAD, ONE_WAY_CUT)


def large_packet_cut(killer, *_):
    """Drop large packets. The node's many resources make its replies to the GCS's polls large."""
    _grant_behind_a_cut(killer, links.LARGE_PACKETS, ONE_WAY_CUT)


def _grant_behind_a_cut(killer, packets, seconds):
    """A live request is granted behind the cut, and another takes its place in the queue."""
    stage, ray = killer.stage, killer.stage.nodes[1]
    holder = stage.until_started(stage.ask_for("cut"))
    live = stage.ask_for("cut")
    until(lambda: "cut" in str(stage.loads()[1].queued), "the live request", interval=1)
    with links.cut_replies(ray.node, packets):
        # A reply to a poll is then stuck in front of the grant's reply.
        time.sleep(2)
        os.kill(holder, signal.SIGKILL)
        granted = next_lease(ray, "cut", {holder}).pid
        (stage.cluster.folder / "needed" / str(granted)).touch()
        shape = "num_gpus=1, num_cpus=0.1, resources={'cut': 1}"
        stage.driver.run(f"stand_in = echo.options({shape}).remote(1)")
        time.sleep(seconds)
        survived = alive(granted)
    stage.driver.run(f"with recorded('grant_behind_a_cut'): assert {survived}")
    if survived:
        stage.driver.run(f"done_with({granted})")
        stage.until_started(live)
    stage.end(live)


def killer_cut_off(killer, ray, seconds):
    with links.dropping([f"meta skgid {GROUP} ip daddr {ray.node.ip}"]):
        time.sleep(seconds)


def killer_killed(killer, ray, seconds):
    killer.crash()


def draining_node(killer, ray, seconds):
    """A third node joins, and drains while an actor is at work on it."""
    stage, cluster = killer.stage, ray.cluster
    spare = cluster.add_node(gpus=1, spare=1)
    killer.node_joined(spare)
    raylet, guest = process_named(spare, "raylet/raylet"), stage.ask_for("spare")
    stage.until_started(guest)
    node_id = stage.driver.run(
        f"next(n['NodeID'] for n in ray.nodes() if n['NodeManagerAddress'] == {spare.ip!r})"
    )
    command = [cluster.python, "-m", "ray.scripts.scripts", "drain-node", "--node-id", node_id]
    command += ["--address", cluster.address, "--reason-message", "soak"]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION"]
    subprocess.run(command, env=cluster.env, check=True, capture_output=True)
    time.sleep(seconds)
    stage.end(guest, after_its_answer=True)
    # The raylet must leave by itself, because this GCS never marks a silent node dead.
    psutil.wait_procs([raylet], timeout=60)
    spare.kill()


FAULTS = (
    *(frozen_gcs, frozen_agent, frozen_orphan, hung_orphan, lost_grants),
    *(long_cut, payload_cut, large_packet_cut),
    *(killer_cut_off, killer_killed, draining_node),
)
