"""Tests the findings that only a sidecar can see, on real Ray. A plain file stands in for a GPU."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.local_ray import QUICK, alive, leak, process_named, ray_cluster
from tests.support.product import Service
from tests.support.recipes import load_strays, until_the_raylet_gives_up_on_a_worker
from tests.support.waiting import until

EAGER = {
    **QUICK,
    "look_interval_seconds": 0.5,
    "ghost_lease_grace_seconds": 2,
    "process_grace_seconds": 2,
    "graceful_shutdown_seconds": 1,
}


@pytest.fixture
def device(ray, tmp_path):
    path = tmp_path / "accelerator0"
    path.touch()
    load_strays(ray.driver, path)
    return path


@pytest.fixture
def sidecar(ray, tmp_path):
    """Return a function that starts a sidecar, which is given no GCS address and no token."""

    def start(*flags, **settings):
        here = {"ray_temp_dir": ray.node.folder, "device_patterns": tmp_path / "accelerator[0-9]"}
        return Service(tmp_path, "sidecar", *flags, **EAGER | here | settings)

    return start


def kill_once_seen(running, pid):
    running.until_swept(2)
    os.kill(pid, signal.SIGKILL)


def error_reason(running):
    return (running.document()["clusters"][0]["error"] or {}).get("reason")


def test_a_ghost_lease_is_released(ray, device, sidecar):
    ghost, _ = ray.driver.run("forked_gpu_actor()")
    os.kill(ghost, signal.SIGKILL)
    until_the_raylet_gives_up_on_a_worker(ray)
    with sidecar("--enforce", call_timeout_seconds=2) as running:
        finding = running.finding(kind="ghost-lease", outcome="reaped")
        assert (finding["pid"], finding["resources"]["GPU"]) == (ghost, 1)
        ray.occupy("next")
        assert running.metric("reaps_total") == 1


@pytest.mark.xdist_group("one node with strays")
class TestOnOneNode:
    """Tests that share one Ray node.

    Each test has its own device file, so its sidecar ignores the processes that another test has
    left running.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def ray(cls):
        with ray_cluster() as scenario:
            yield scenario

    def test_hung_workers_get_sigterm_and_then_sigkill(self, ray, device, sidecar):
        # The first worker hangs before the sidecar starts. The second, which ignores SIGTERM, hangs
        # while a sidecar is running.
        polite = ray.driver.run("hung_worker(deaf=False)")
        with sidecar() as audit:
            assert audit.finding(kind="lingering-worker", outcome="would-reap")["pid"] == polite
        assert alive(polite)

        with sidecar("--enforce") as running:
            deaf = ray.driver.run("hung_worker(deaf=True)")
            running.finding(outcome="reaped", pid=polite)
            until(lambda: deaf in running.killed_pids(), "SIGTERM to be sent")
            running.finding(outcome="reaped", pid=deaf)
            assert not alive(polite)
            assert not alive(deaf)
            assert running.metric("reaps_total", kind="lingering-worker", result="reaped") == 2
            assert running.metric("reaps_total", result="failed") == 0

    @pytest.mark.parametrize("opted_in", [False, True])
    def test_an_orphan_child_with_a_device_is_reaped_only_if_opted_in(
        self, ray, device, sidecar, opted_in
    ):
        with sidecar("--enforce", reap_orphan_children=opted_in) as running:
            parent, child = ray.driver.run("parent_and_child(DEVICE)")
            kill_once_seen(running, parent)
            finding = running.finding(kind="orphan-child", outcome="reaped" if opted_in else "held")
            assert (finding["pid"], finding["evidence"]["devices"]) == (child, [str(device)])
            assert alive(child) != opted_in

    def test_healthy_processes_survive_and_a_pooled_device_holder_gets_advice(
        self, ray, device, sidecar
    ):
        wrapper = device.with_name("slow-python")
        wrapper.write_text(
            f"#!/bin/sh\necho $$ > {wrapper}.pid\nuntil [ -e {wrapper}.go ]; do sleep 0.1; done\n"
            f'exec {ray.cluster.python} "$@"\n'
        )
        wrapper.chmod(0o755)
        # The graceful-shutdown timeout has its default value here. The other waits are short.
        with sidecar(
            "--enforce", reap_orphan_children=True, graceful_shutdown_seconds=30
        ) as running:
            _, live_child = ray.driver.run("parent_and_child(DEVICE)")
            parent, daemon = ray.driver.run("parent_and_child()")
            pooled = ray.driver.run("pid, [owned] = ray.get(leave_device_open.remote())\npid")
            ray.driver.run(f"start('starting', runtime_env={{'py_executable': {str(wrapper)!r}}})")
            ray.driver.run("slow = SlowToShutDown.remote()\nray.get(slow.pid.remote())\ndel slow")
            kill_once_seen(running, parent)

            advice = running.finding(kind="idle-device-holder", outcome="advice")
            assert advice["pid"] == pooled
            assert "max_calls=1" in advice["reason"]
            until(Path(f"{device}.shut-down").exists, "the slow shutdown to finish")
            running.until_swept()
            Path(f"{wrapper}.go").touch()
            started = ray.driver.until("pid_of('starting')", "the slow worker")
            assert started == int(Path(f"{wrapper}.pid").read_text())
            assert ray.driver.run("ray.get(owned)") == "owned by a pooled worker"
            assert all(map(alive, (live_child, daemon, pooled)))
        assert running.killed_pids() == []


@pytest.mark.long
def test_a_standalone_sidecar_reaps_without_the_agent_and_finds_a_new_raylet(ray, sidecar):
    orphan = leak(ray)
    agent = process_named(ray.node, "DashboardAgent")
    agent.suspend()
    with sidecar("--enforce") as running:
        assert running.finding(kind="stale-lease", outcome="reaped")["pid"] == orphan
        ray.driver.until("pid_of('B')", "the waiting actor")

        ray.node.kill()
        # If the raylet dies in the middle of a check, the first error is `unreachable`.
        until(lambda: error_reason(running) == "no-processes", "the raylet to be missed")
        assert running.metric("sidecar_inspecting") == 0
        assert running.get("/readyz")[0] == running.get("/healthz")[0] == 200
        ray.cluster.restart(ray.node)
        until(lambda: running.metric("sidecar_inspecting") == 1, "the new raylet to be found")
    assert running.killed_pids() == [orphan]
