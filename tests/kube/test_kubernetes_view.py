"""The operator and a command by name get the same view of a cluster from a real API server."""

import pytest

from lease_reaper.cli.by_name import NamedCluster
from lease_reaper.controller.cache import Cache
from lease_reaper.controller.head import HeadConnector
from lease_reaper.kube.api import Api, Login
from lease_reaper.model.errors import ReadError
from lease_reaper.model.names import RayName
from lease_reaper.settings import Settings
from tests.kube.site import CONTAINER, cluster_spec
from tests.kube.test_by_name import refusal
from tests.pods.laptop import RULES, log_in
from tests.support import kuberay

NO_GPU = "0/1 nodes are available: 1 Insufficient nvidia.com/gpu"
TEMPLATE = {
    "metadata": {"labels": {"ray.io/group": "gpu"}},
    "spec": {
        "containers": [{**CONTAINER, "resources": {"limits": {"cpu": "2", "nvidia.com/gpu": 4}}}]
    },
}
GROUP = {
    "groupName": "gpu",
    "minReplicas": 1,
    "maxReplicas": 2**31 - 1,
    "rayStartParams": {},
    "template": TEMPLATE,
}
SPEC = cluster_spec(
    workerGroupSpecs=[GROUP],
    enableInTreeAutoscaling=True,
    autoscalerOptions={"idleTimeoutSeconds": 300},
)


def gpu_pod(site, cluster, *, is_placed, node_type="worker"):
    [pod] = site.plane.apply(kuberay.pod_of(cluster, node_type, TEMPLATE))
    unplaced = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": NO_GPU,
    }
    status = {"phase": "Running"} if is_placed else {"conditions": [unplaced]}
    site.plane.set_status("pod", pod["metadata"]["name"], status, site.namespace)
    return pod["metadata"]["name"]


def upgrading(site):
    """A RayService whose old cluster holds the GPUs. Returns the new cluster's Pending pod."""
    service = site.create("RayService", "chat", {"rayClusterConfig": SPEC})
    old, new = (site.create("RayCluster", name, SPEC, owner=service) for name in ("old", "new"))
    status = {
        "activeServiceStatus": {"rayClusterName": "old"},
        "pendingServiceStatus": {"rayClusterName": "new"},
    }
    site.plane.set_status("rayservice", "chat", status, site.namespace)
    gpu_pod(site, old, is_placed=True)
    return gpu_pod(site, new, is_placed=False)


async def by_name(site, kind, name, kubeconfig):
    async with Api(Login(kubeconfig=str(kubeconfig))) as api:
        named = NamedCluster(api, RayName(kind, name), site.namespace, Settings())
        await named._find()
        return await named._hosts.kubernetes()


async def both_views(site, api, kind, name):
    view, cache = await by_name(site, kind, name, site.plane.kubeconfig), Cache()
    for store in cache.stores:
        await store.resync(api, [site.namespace])
    cluster = cache.clusters_by_name()[site.namespace, view.cluster]
    connector = HeadConnector(cluster, api, None, None, Settings(), cache)
    connector.update(cluster, cache.pods_by_cluster().get(cluster.uid, []))
    assert await connector.hosts.kubernetes() == view
    return view


async def test_both_clusters_of_an_upgrade_see_its_blocked_pod(site, api):
    pending = upgrading(site)
    old = await both_views(site, api, "RayService", "chat")
    new = await both_views(site, api, "RayCluster", "new")
    assert (old.cluster, old.upgrade) == ("old", new.upgrade)
    [blocked] = old.upgrade.blocked_pods
    assert (blocked.name, blocked.gpus, blocked.problem) == (pending, 4, f"Unschedulable: {NO_GPU}")
    [group] = old.groups
    assert (old.autoscales, group.resources) == (True, {"CPU": 2, "GPU": 4})
    assert (group.min_replicas, group.max_replicas, group.idle_timeout_seconds) == (1, None, 300)


async def test_a_finished_rayjob_is_seen_with_its_end(site, api):
    job = site.create("RayJob", "nightly", {"rayClusterSpec": SPEC})
    site.create("RayCluster", "nightly-x", SPEC, owner=job)
    assert (await both_views(site, api, "RayJob", "nightly")).finished_job is None
    status = {"jobDeploymentStatus": "Complete", "endTime": "2001-09-09T01:46:40Z"}
    site.plane.set_status("rayjob", "nightly", status, site.namespace)
    finished = (await both_views(site, api, "RayJob", "nightly")).finished_job
    assert (finished.name, finished.ended, finished.cleanup) == ("nightly", 1e9, None)


async def test_an_upgrades_other_cluster_that_may_not_be_read_is_an_error_that_names_it(site):
    upgrading(site)
    rules = [RULES[0] | {"resourceNames": ["chat", "old"]}, *RULES[1:]]
    kubeconfig = log_in(site.plane, site.namespace, "alice", rules)
    with pytest.raises(ReadError, match=r"pods of raycluster/new.*not read.*403"):
        await by_name(site, "RayService", "chat", kubeconfig)


def test_a_command_says_why_the_head_pod_is_pending(site):
    head = gpu_pod(site, site.create("RayCluster", "ray", SPEC), is_placed=False, node_type="head")
    said = refusal(
        "gpus", "raycluster/ray", "--kubeconfig", site.plane.kubeconfig, "-n", site.namespace
    )
    assert f"no running head pod. Pod {head} cannot start: Unschedulable: {NO_GPU}." in said
