"""Safety rule 9, for nodes that Ray knows by a DNS name."""

from dataclasses import replace

import pytest

from lease_reaper.kube.hosts import PodHosts
from lease_reaper.model.facts import Node
from tests.support.kuberay import cached_pod

NODE = Node("a", "10-0-0-1.ray.team.svc")


class Hosts(PodHosts):
    def __init__(self, *answer):
        super().__init__()
        self.answer = answer
        self.update([cached_pod("one", "10.0.0.1", "fd00::1"), cached_pod("two", "10.0.0.2")])

    async def look_up(self, name):
        return self.answer


@pytest.mark.parametrize(
    ("answer", "host"),
    [
        (["10.0.0.1"], "10.0.0.1"),
        (["fd00::1", "10.0.0.1"], "fd00::1"),
        ([], None),
        (["10.9.9.9"], None),
        (["10.0.0.1", "10.9.9.9"], None),
        (["10.0.0.1", "10.0.0.2"], None),
    ],
)
async def test_a_name_must_give_one_pod_of_the_cluster_and_nothing_else(answer, host):
    hosts = Hosts(*answer)
    await hosts.refresh([NODE])
    assert (hosts.host_of(NODE), hosts.describe(NODE).pod) == (host, host and "one")


async def test_a_node_stays_with_its_pod_when_its_name_or_its_address_moves_on():
    hosts = Hosts("10.0.0.1")
    await hosts.refresh([NODE])
    hosts.answer, successor = ["10.0.0.2"], replace(NODE, id="b")
    await hosts.refresh([NODE, successor])
    assert (hosts.host_of(NODE), hosts.host_of(successor)) == ("10.0.0.1", "10.0.0.2")
    hosts.update([cached_pod("three", "10.0.0.1")])
    await hosts.refresh([NODE])
    assert hosts.host_of(NODE) is None


@pytest.mark.parametrize("has_sidecar", [False, True])
def test_a_node_has_a_sidecar_if_its_pod_does(has_sidecar):
    hosts = PodHosts()
    hosts.update([replace(cached_pod("one", "10.0.0.1"), has_sidecar=has_sidecar)])
    assert hosts.describe(Node("a", "10.0.0.1")).has_sidecar == has_sidecar
