"""Tests that no kill harms an actor whose grant is delayed between the raylet and the GCS."""

import subprocess
import sys

import pytest

from tests.support.product import environment
from tests.support.tiers import ROOT, program, require_root


@pytest.mark.parametrize("security", ["token", pytest.param("tls", marks=pytest.mark.long)])
def test_every_actor_starts_once_its_link_is_back(tmp_path, security):
    tier = "cut link"
    require_root(tier)
    program(tier, "nft")
    body = [sys.executable, "-m", "tests.real_ray.cut_link", tmp_path, security]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *body]
    env = environment()
    env["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(isolated, cwd=ROOT, env=env, check=True)
