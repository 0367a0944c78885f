"""Tests the page of a cluster that has no operator, and is reached through Kubernetes.

It uses no browser, because the stand-in kubelet's event loop cannot start beside Playwright's.
"""

import pytest

from tests.kube.site import Site, cluster_spec
from tests.page.command import running_ui
from tests.page.markup import commands, figures
from tests.support import product
from tests.support.control_plane import MINIMAL_RAY_CRDS, ControlPlane
from tests.support.kubelet import kubelet
from tests.support.waiting import eventually


@pytest.fixture
def site(tmp_path):
    with ControlPlane(tmp_path, ray_crds=MINIMAL_RAY_CRDS) as plane:
        yield Site(plane, tmp_path)


@pytest.mark.long
def test_a_named_cluster_with_no_report_is_read_through_port_forwarding(site, ray):
    ray.occupy("model")
    ray.queue("next")
    env = {"KUBECONFIG": str(site.plane.kubeconfig)}
    name = "rayservice/chat", "-n", site.namespace

    def check(page):
        assert "<b>model</b>" in page
        assert any(f"why {' '.join(name)}" in each for each in commands(page))
        assert figures(page)["leaked"] == "0"

    with kubelet(site.plane, site.namespace):
        service = site.create("RayService", "chat", {"rayClusterConfig": cluster_spec()})
        site.stand_for(ray, "chat-x7k2p", owner=service, nodeName=site.namespace)
        active = {"activeServiceStatus": {"rayClusterName": "chat-x7k2p"}}
        site.plane.set_status("rayservice", "chat", active, site.namespace)
        with running_ui(*name, env=env) as link:
            eventually(lambda: check(product.get(link)[1]))
        file = product.run("gpus", *name, "--output=html", env=env).stdout
    check(file)
    # One read proves no leak, and rules none out.
    assert "No leaks" not in file
