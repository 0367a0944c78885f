"""Which clusters the operator finds, in which mode, and what it says where it cannot inspect."""

import json
import socket

import pytest

from lease_reaper.demo.cluster import free_port
from tests.kube.site import Site, cluster_spec, control_plane
from tests.support import chart, kuberay
from tests.support.control_plane import MINIMAL_RAY_CRDS
from tests.support.waiting import until


def test_clusters_with_nothing_to_inspect_say_why_and_a_deleted_one_leaves_nothing(site):
    suspended = site.create("RayCluster", "suspended", cluster_spec(suspend=True))
    site.pod(suspended, "head", "127.0.0.1")
    site.create("RayCluster", "off", cluster_spec(), {"LeaseReaper.dev/Mode": " OFF"})
    site.create("RayCluster", "empty", cluster_spec())
    queued = site.pod(site.create("RayCluster", "queued", cluster_spec()), "head", "127.0.0.1")
    site.plane.set_status("pod", queued["metadata"]["name"], {"phase": "Pending"}, site.namespace)
    port = free_port()
    site.pod(site.create("RayCluster", "down", cluster_spec(port)), "head", "127.0.0.1")
    with site.operator() as operator:
        dormant = {"suspended": "suspended", "off": "is off", "empty": "no pods", "queued": "yet"}
        for name, words in dormant.items():
            assert words in site.until_condition("Inspected", "Dormant", name)["message"]
            assert operator.metric("inspected", ray_io_cluster=name) is None
        message = site.until_condition("Inspected", "Unreachable", "down")["message"]
        assert f"127.0.0.1:{port}" in message
        assert operator.metric("inspected", ray_io_cluster="down") == 0

        site.kubectl("delete", "rayclusters", "--all")
        until(lambda: not site.plane.list("leasereports", site.namespace), "the reports to go")
        assert "ray_io_cluster" not in operator.get("/metrics")[1]


def test_a_cluster_that_takes_kubernetes_tokens_is_never_called(site):
    env = [{"name": "RAY_ENABLE_K8S_TOKEN_AUTH", "value": "true"}]
    with socket.create_server(("127.0.0.1", 0)) as gcs, site.operator() as operator:
        cluster = site.create("RayCluster", "ray", cluster_spec(gcs.getsockname()[1]))
        site.pod(cluster, "head", "127.0.0.1", env)
        condition = site.until_condition("NeedsSidecar", "NeedsSidecar")
        assert condition["status"] == "True"
        assert "lease-reaper inject" in condition["message"]
        question = f"/policy?namespace={site.namespace}&cluster=ray&node=any&fresh"
        assert json.loads(operator.get(question)[1])["operator_inspects_node"] is False
        assert operator.get("/policy?namespace=other&cluster=ray")[0] == 404
        gcs.setblocking(False)
        with pytest.raises(BlockingIOError):
            gcs.accept()


def test_a_sidecar_is_told_the_heads_graceful_shutdown_timeout(site):
    env = [{"name": "RAY_actor_graceful_shutdown_timeout_ms", "value": "600000"}]
    site.pod(site.create("RayCluster", "ray", cluster_spec(free_port())), "head", "127.0.0.1", env)
    with site.operator() as operator:
        site.until_condition("Inspected", "Unreachable")
        answer = operator.get(f"/policy?namespace={site.namespace}&cluster=ray&node=any&fresh")[1]
    assert json.loads(answer)["graceful_shutdown_seconds"] == 600


def test_a_namespaced_install_with_named_secrets(site):
    for name in ("allowed", "other"):
        site.secret(name, auth_token="token")
        cluster = site.create("RayCluster", name, cluster_spec(free_port()))
        site.pod(cluster, "head", "127.0.0.1", kuberay.token_from(name))
    values = {"rbac": {"secrets": {"names": ["allowed"]}}, "leaderElectionEnabled": True}
    with site.operator(values):
        site.until_condition("Inspected", "Unreachable", "allowed")
        refused = site.until_condition("NeedsSidecar", "NoCredentials", "other")
        assert "rbac.secrets" in refused["message"]
    forbidden = {x["requestURI"] for x in site.requests() if x["responseStatus"]["code"] == 403}
    assert forbidden == {f"/api/v1/namespaces/{site.namespace}/secrets/other"}
    # It has resigned, so the next leader need not wait.
    assert site.plane.get("lease", chart.NAME, site.namespace)["spec"]["holderIdentity"] == ""


def test_the_operator_keeps_working_when_its_token_rotates(site):
    with site.operator() as operator:
        until(lambda: operator.get("/readyz")[0] == 200, "the operator")
        # The tokens of a ServiceAccount end with it.
        site.kubectl("delete", "serviceaccount", chart.NAME)
        site.kubectl("create", "serviceaccount", chart.NAME)
        until(lambda: "401" in operator.output, "the old token to be refused")
        site.plane.service_account_kubeconfig(site.namespace, chart.NAME)
        site.create("RayCluster", "ray", cluster_spec())
        site.until_status(mode="audit")


def test_the_raycluster_crd_is_waited_for(tmp_path):
    with control_plane(tmp_path, ray_crds=None) as plane:
        site = Site(plane, tmp_path)
        with site.operator({"singleNamespaceInstall": False}) as operator:
            until(lambda: "Install KubeRay" in operator.get("/readyz")[1], "the message")
            assert "Install KubeRay" in operator.output
            assert (operator.get("/readyz")[0], operator.get("/healthz")[0]) == (503, 200)
            plane.install_crds(MINIMAL_RAY_CRDS)
            site.create("RayCluster", "ray", cluster_spec())
            site.until_status(mode="audit")
            assert operator.get("/readyz")[0] == 200


def test_a_watch_delivers_changes_without_waiting_for_a_list(site):
    with site.operator(sweep_interval_seconds=3600) as operator:
        until(lambda: operator.get("/readyz")[0] == 200, "the operator")
        site.create("RayCluster", "ray", cluster_spec())
        site.until_status(mode="audit")
        site.annotate(mode="enforce")
        site.until_status(mode="enforce")
