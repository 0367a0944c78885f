"""A stream that is closed, or on a full disk, never reads as a leak, and never hides a kill."""

import asyncio
import json
import logging
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lease_reaper.cli import wiring
from lease_reaper.demo.cluster import free_port
from lease_reaper.kube.api import ApiError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.tuning import Tuning
from lease_reaper.runtime import streams
from lease_reaper.views import log
from tests.simulation.test_operator import Scenario, scenario
from tests.support import product
from tests.support.waiting import until


def in_a_shell(redirection, *arguments, command=product.COMMAND):
    shell = ("sh", "-c", f'exec "$@" {redirection}', "-", *command)
    return product.run(*arguments, command=shell)


@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("command", ["scan", "gpus"])
def test_no_cluster_and_a_closed_stream_exits_2(command, redirection):
    done = in_a_shell(redirection, command, "--address", f"127.0.0.1:{free_port()}")
    assert done.returncode == 2
    assert ("refused the connection" in done.stderr) == ("2>" not in redirection)


@pytest.mark.parametrize("command", ["watch", "operator", "report", "inject", "--no-such-flag"])
def test_a_wrong_call_with_every_stream_closed_exits_2(command):
    assert in_a_shell("<&- >&- 2>&-", command).returncode == 2


def test_output_to_a_closed_stdout_is_an_error():
    done = in_a_shell(">&-", "--version")
    assert (done.returncode, "The output cannot be written" in done.stderr) == (2, True)


def test_input_from_a_closed_stdin_is_an_error():
    done = in_a_shell("<&-", "inject", "--image", "reaper")
    assert (done.returncode, "stdin cannot be read" in done.stderr) == (2, True)


def test_a_bug_exits_2():
    with_a_bug = "from lease_reaper.cli import app, scan; scan.run = None; app.main()"
    done = subprocess.run(
        [sys.executable, "-c", with_a_bug, "scan"], env=product.environment(), capture_output=True
    )
    assert (done.returncode, b"Please report it" in done.stderr) == (2, True)


def test_watch_is_unhealthy_while_its_log_is_full_and_recovers(tmp_path):
    """A limit on the size of files stands for the disk. It cuts the first line short."""
    listen, path = f"127.0.0.1:{free_port()}", tmp_path / "log"
    arguments = ("watch", "--address", f"127.0.0.1:{free_port()}", "--listen", listen)
    limited = ("prlimit", "--fsize=20:unlimited", *product.COMMAND, *arguments)
    env = product.environment({"PYTHONDONTWRITEBYTECODE": "1"})
    with path.open("w") as file, subprocess.Popen(limited, env=env, stderr=file) as watch:
        try:
            health = lambda: product.get(f"http://{listen}/healthz")  # noqa: E731
            until(lambda: health()[0] == 503, "the probe to fail")
            assert "The log cannot be written" in health()[1]
            resource.prlimit(watch.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            assert health()[0] == 200
        finally:
            watch.terminate()
    torn, *whole = path.read_text().splitlines()
    assert len(torn) == 20
    assert "some lines are missing" in " ".join(json.loads(line)["message"] for line in whole)


@pytest.fixture
def move_log_to(monkeypatch):
    """Sends the audit trail to a guarded stderr on a full disk. Returns a way to move it."""
    with Path("/dev/full").open("w") as full:
        stream, output = streams._guarded(full.fileno(), None)
        handler, audit = logging.StreamHandler(stream), logging.getLogger("lease_reaper.audit")
        handler.setFormatter(log.JsonFormatter())
        monkeypatch.setattr(streams, "_stderr", output)
        monkeypatch.setattr(audit, "handlers", [handler])
        level = audit.level
        audit.setLevel(logging.INFO)
        yield lambda file: os.dup2(file.fileno(), full.fileno())
        audit.setLevel(level)


@pytest.mark.looptime
async def test_no_kill_is_sent_until_the_log_has_room(world, node, move_log_to, tmp_path):
    leaked = world.orphan(node)
    way = wiring.Way(world.connect, world, Tuning(), ("", "ray"))
    status = await world.run(60, scanner=wiring.scanner(way, log.audit_trail({})))
    assert ([each.hold for each in status.findings], world.kills) == ([Hold.NOT_RECORDED], [])

    with (tmp_path / "log").open("w") as file:
        move_log_to(file)
    await asyncio.sleep(60)
    assert leaked.id in world.dead
    logged = [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]
    assert logged[:2] == ["kill-pending", "kill"]


class TestOperatorWithAFullLog(Scenario):
    @pytest.mark.usefixtures("move_log_to")
    @scenario()
    async def test_it_kills_only_once_the_crd_gives_it_another_record(self):
        replica = self.platform.start_replica()
        self.fail_reports(replica, ApiError(404, "There is no such resource."))
        self.ray.orphan(self.node)
        await asyncio.sleep(200)
        [finding] = replica.findings()["findings"]
        assert (finding["held_because"], self.ray.kills) == ("not-recorded", [])
        self.failing = False
        await self.until(lambda: self.ray.kills)
