"""YAML as people write it. kubectl is the judge of what goes in and what comes out."""

import json
import subprocess
from functools import partial

import pytest

from lease_reaper.inject.manifests import rewrite
from lease_reaper.inject.pod import Options
from lease_reaper.inject.resources import inject
from tests.support.product import environment
from tests.support.tiers import ROOT, program

CHANGE = partial(inject, options=Options("reaper:1", "http://operator:8080", "200m", "192Mi"))
FILES = sorted((ROOT / "tests/data/manifests").iterdir())
# The others have a list in flow style or an alias that must change, or an earlier sidecar.
ONLY_GAINS_LINES = ("cron-job", "merged-pod-spec", "mounts-shared-with-a-pod", "odd-layout")


def as_kubectl_reads(text):
    command = [program("Helm", "kubectl", "kube"), "patch", "--local", "--type=merge", "--patch={}"]
    flags = ["--filename=-", r"--output=jsonpath={@}{'\n'}"]
    done = subprocess.run(
        [*command, *flags], input=text, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr + text
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_pod_gets_its_own_sidecar_and_nothing_else_changes(file):
    text = file.read_text()
    wanted = as_kubectl_reads(text)
    templates = sum(map(CHANGE, wanted))
    result = rewrite(text.encode(), file.name, CHANGE)
    assert (as_kubectl_reads(result[0]), result[1]) == (wanted, templates)
    assert templates > 0
    assert rewrite(result[0].encode(), file.name, CHANGE) == result
    assert "lease-reaper-ray-tmp" not in result[0]
    lines = iter(result[0].splitlines())
    assert all(line in lines for line in text.splitlines()) == (file.stem in ONLY_GAINS_LINES)
