"""Which failures make pytest run a test again, under this project's own pytest settings."""

import subprocess
import sys

from tests.support.tiers import ROOT

TESTS = """
import collections
import pytest
from lease_reaper.demo.cluster import DemoError
from tests.support.product import Service
from tests.support.setup_failures import setting_up
from tests.support.waiting import until

attempts = collections.Counter()

@pytest.fixture
def is_first(request):
    attempts[request.node.name] += 1
    return attempts[request.node.name] == 1

@pytest.fixture
def ray(is_first):
    with setting_up():
        if is_first:
            raise DemoError("Ray did not start")

def test_ray_starts_the_second_time(ray):
    pass

def test_ray_leaks_the_second_time(is_first):
    with setting_up():
        until(lambda: not is_first, "the leak", timeout=0)

def test_ray_never_leaks():
    with setting_up():
        until(lambda: False, "the leak", timeout=0)

def test_an_assertion_fails_once(is_first):
    with setting_up():
        assert not is_first, "SetupFailed: only its words"

def test_a_wait_for_the_product_runs_out_once(is_first):
    until(lambda: not is_first, "the reap", timeout=0)

def test_a_step_fails_once_beside_a_reaper(is_first, tmp_path):
    with Service(tmp_path, "sidecar", ray_temp_dir=tmp_path), setting_up():
        until(lambda: not is_first, "the leak", timeout=0)
"""


def test_only_a_failed_setup_is_tried_again_and_only_once(tmp_path):
    (tmp_path / "test_examples.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
    command += ["--config-file", ROOT / "pyproject.toml", "--rootdir", tmp_path, tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    progress = (line for line in output.splitlines() if line.endswith("%]"))
    assert [line.partition("::")[2].split()[:2] for line in progress] == [
        ["test_ray_starts_the_second_time", "RERUN"],
        ["test_ray_starts_the_second_time", "PASSED"],
        ["test_ray_leaks_the_second_time", "RERUN"],
        ["test_ray_leaks_the_second_time", "PASSED"],
        ["test_ray_never_leaks", "RERUN"],
        ["test_ray_never_leaks", "FAILED"],
        ["test_an_assertion_fails_once", "FAILED"],
        ["test_a_wait_for_the_product_runs_out_once", "FAILED"],
        ["test_a_step_fails_once_beside_a_reaper", "FAILED"],
    ], output
