"""KubeRay's own samples, read where Go has put them. See `make kuberay`."""

import json
from pathlib import Path

import pytest

from lease_reaper.inject.outline import load
from tests.kube.site import control_plane
from tests.support import product
from tests.support.control_plane import RAY_CRDS

SAMPLES = sorted(Path(RAY_CRDS).parents[1].glob("samples/**/*.yaml"))


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("samples")) as started:
        yield started


def dry_run(plane, text):
    """Of the Ray resources in it, and of a pod from each template. Returns those pods."""
    documents = map(load, text.split("\n---"))
    ours = [x for x in documents if x and str(x.get("apiVersion")).startswith("ray.io/")]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "a"}, "spec": spec}
        for spec in pod_specs(ours)
    ]
    for each in ours:
        each["metadata"].pop("namespace", None)
    if pods:
        flags = ("--dry-run=server", "--validate=strict", "--filename=-")
        plane.kubectl("create", *flags, stdin="\n".join(map(json.dumps, [*ours, *pods])))
    return pods


def pod_specs(value, is_a_group=False):
    if is_a_group and isinstance(value, dict):
        # One sample has a shell variable there.
        yield value["template"]["spec"] | {"serviceAccountName": "default"}
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from pod_specs(each, key in ("headGroupSpec", "workerGroupSpecs"))
    elif isinstance(value, list):
        for each in value:
            yield from pod_specs(each, is_a_group)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_sample_passes_inject_and_a_dry_run(plane, sample):
    done = product.run("inject", "--image=reaper:1", "--allow-recreate", sample)
    assert done.returncode == 0, done.stderr
    lines = iter(done.stdout.splitlines())
    # An empty mapping in flow style cannot gain a label and stay as it is.
    kept = [line for line in sample.read_text().splitlines() if line.strip() != "labels: {}"]
    assert [line for line in kept if line not in lines] == []

    pods = dry_run(plane, done.stdout)
    assert all(pod["spec"]["initContainers"][-1]["name"] == "lease-reaper" for pod in pods)
    assert bool(pods) == ("defines no Ray cluster" not in done.stderr)
