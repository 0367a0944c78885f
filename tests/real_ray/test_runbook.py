"""Runs the runbook's check of a stale lease, and the finding's own next step, on real Ray."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kube.test_on_call import command_in
from tests.support import product
from tests.support.local_ray import QUICK, alive, leak, ray_cluster
from tests.support.tiers import ROOT
from tests.support.waiting import until


@pytest.mark.long
def test_the_check_of_a_stale_lease_tells_a_healthy_worker_from_a_leak():
    [command] = re.findall(r"`ray (list actors .*?)`", (ROOT / "docs/runbook.md").read_text())
    shell = ["bash", "-c", f"{Path(sys.executable).with_name('ray')} {command}"]
    with ray_cluster({"cpus": 3, "gpus": 1}, dashboard=True) as ray:
        healthy = ray.occupy("healthy", "num_gpus=0")
        orphan = leak(ray)

        def listed():
            env = ray.cluster.env | {"RAY_ADDRESS": ray.cluster.address}
            done = subprocess.run(shell, env=env, capture_output=True, text=True, timeout=120)
            print(done.stdout, done.stderr)
            return done.returncode == 0 and done.stdout.split()

        words = until(listed, "the dashboard to list the actors")
        assert (str(healthy) in words, str(orphan) in words) == (True, False)

        [finding] = product.scan(ray.cluster, **QUICK)[1]["findings"]
        assert finding["node_id"] in words
        again = product.run(*command_in(finding["next_step"]), env=ray.cluster.env, **QUICK)
        assert (again.returncode, f"{orphan}" in again.stdout, alive(orphan)) == (1, True, True)
