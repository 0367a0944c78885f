"""Tests of how cards are read from an agent's report, and of pods that renumber their cards."""

import json

import pytest

from lease_reaper.kube.hosts import PodHosts
from lease_reaper.kube.objects import Pod
from lease_reaper.model.facts import Node
from lease_reaper.model.use import Card
from lease_reaper.raycluster.samples import read_cards

GPU = {"index": 0, "name": "H100", "uuid": "GPU-1", "utilizationGpu": 77, "memoryUsed": 300}


def report(gpus, **more):
    return json.dumps({"workers": [{"cmdline": ["ray::Model"]}], "gpus": gpus, **more})


def test_a_card_has_its_figures_and_its_processes():
    gpus = [GPU | {"processesPids": [{"pid": 12, "gpuMemoryUsage": 300}]}]
    assert read_cards(report(gpus)) == [Card(0, "H100", 77, 300, (12,))]


def test_a_command_line_that_looks_like_the_list_of_gpus_is_not_taken_for_it():
    lookalike = report([GPU | {"utilizationGpu": 0}])
    assert read_cards(report([GPU], cmdline=[lookalike])) == [Card(0, "H100", 77, 300)]


@pytest.mark.parametrize(
    "fields",
    [{"utilizationGpu": x} for x in (-1, None, False, "0", 255)]
    + [{"utilizationGpu": 0, "uuid": "MIG-1"}],
)
def test_a_figure_that_means_unknown_is_not_zero(fields):
    [card] = read_cards(report([GPU | fields]))
    assert card.utilization is None


@pytest.mark.parametrize(
    "text", ["", "{}", '{"gpus": [{"ind', *map(report, [None, 7, [7], [{}], [{"index": None}]])]
)
def test_a_report_in_an_unknown_form_has_no_cards(text):
    assert read_cards(text) == []


@pytest.mark.parametrize(
    ("container", "renumbers"),
    [
        ({}, False),
        ({"env": [{"name": "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "value": "1"}]}, False),
        ({"env": [{"name": "CUDA_VISIBLE_DEVICES", "valueFrom": {}}]}, True),
        ({"args": ["export CUDA_VISIBLE_DEVICES=1,0; ray start"]}, True),
        ({"env": [{"name": "ROCR_VISIBLE_DEVICES", "value": "1,0"}]}, True),
    ],
)
def test_a_node_knows_whether_its_pod_renumbers_the_cards(container, renumbers):
    body = {
        "metadata": {"uid": "1", "name": "gpu", "namespace": "team"},
        "spec": {"containers": [{"name": "ray", **container}]},
        "status": {"phase": "Running", "podIPs": [{"ip": "10.0.0.1"}]},
    }
    hosts = PodHosts()
    hosts.update([Pod.read(body)])
    assert hosts.describe(Node("a", "10.0.0.1")).renumbers_gpus is renumbers
