"""Tests that whatever a release has offered to programs, every later release offers too.

`tests/kube/test_upgrade.py` does the same for a released operator's report, and its sidecar.
"""

import json
import subprocess
from pathlib import Path

import pytest
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import generate_latest

from lease_reaper.cli import scan
from lease_reaper.cli.operator import routes
from lease_reaper.controller.metrics import OperatorMetrics
from lease_reaper.model.errors import Cause, ReadError
from tests.interface.surface import surface
from tests.simulation.platform import Platform
from tests.support import product
from tests.support.scan import scan_the_model

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_name_that_a_release_offered_is_still_offered(release):
    offered = set(surface())
    assert [line for line in release.read_text().splitlines() if line not in offered] == []


def leak(world, node):
    world.orphan(node)


def leak_and_a_blind_spot(world, node):
    world.orphan(node)
    world.add_node().fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")


@pytest.mark.parametrize(
    ("arrange", "mode", "code"),
    [
        (lambda world, node: world.healthy_actor(node), "audit", 0),
        (leak, "enforce", 0),
        (leak, "audit", 1),
        (leak_and_a_blind_spot, "audit", 2),
    ],
)
def test_scan_keeps_its_released_exit_codes(monkeypatch, capsys, arrange, mode, code):
    assert scan_the_model(monkeypatch, arrange, mode=mode, output="json")[0] == code
    document = json.loads(capsys.readouterr().out)
    assert (document["schema"], document["complete"]) == (1, code != scan.INCOMPLETE)


async def test_the_operator_keeps_its_routes_and_the_policy_that_a_released_sidecar_needs():
    async with Platform() as platform:
        replica = platform.start_replica()
        await replica.operator.cache.changed.wait()
        async with TestClient(TestServer(routes(replica.operator), host="127.0.0.1")) as http:
            while (await http.get("/readyz")).status != 200:
                pass
            for route in ("/metrics", "/findings", "/healthz"):
                # The findings of every team now need a login. CHANGELOG.md has the upgrade step.
                assert (await http.get(route)).status == (401 if route == "/findings" else 200)
            answer = await (await http.get("/policy?namespace=team&cluster=ray&node=a")).json()
        assert b"lease_reaper_leader " in generate_latest(OperatorMetrics(replica.operator))
    released = {
        "mode": "enforce",
        "hold": None,
        "reap_unresponsive_workers": True,
        "reap_orphan_children": False,
        "graceful_shutdown_seconds": 30,
        "operator_inspects_node": True,
    }
    assert released.items() <= answer.items()


class TestOutputThatCannotBeWritten:
    """Tests with `--version` and `--help`.

    `tests/real_ray/test_clients.py` does the same with `scan`, whose exit 1 would mean a leak.
    """

    @pytest.fixture(params=["--version", "--help"])
    def run(self, request):
        def run(redirection):
            script = f'set -o pipefail; "$@" {redirection}'
            command = ["bash", "-c", script, "-", *product.COMMAND, request.param]
            done = subprocess.run(
                command, env=product.environment(), capture_output=True, text=True
            )
            return done.returncode, done.stderr

        return run

    def test_a_full_disk_is_an_error(self, run):
        message = "lease-reaper: The output cannot be written: No space left on device.\n"
        assert run("> /dev/full") == (2, message)

    def test_a_closed_pipe_is_not_an_error(self, run):
        assert run("| true") == (0, "")
