"""What managed Kubernetes and service meshes do around the product, on a real API server."""

import json

import pytest

from lease_reaper.kube.annotations import Annotations
from lease_reaper.kube.credentials import OPERATOR, HeadPod
from tests.kube.site import CONTAINER, cluster_spec
from tests.pods.release import injected
from tests.support import chart, kuberay
from tests.support.control_plane import MINIMAL_RAY_CRDS, ControlPlane
from tests.support.tiers import released_files

GPU, STORAGE = "nvidia.com/gpu", "ephemeral-storage"
CONFIGURATION = "mutatingwebhookconfiguration"
AKS_EXCLUSIONS = [
    {"key": "control-plane", "operator": "NotIn", "values": ["true"]},
    {"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]},
]


class Managed(ControlPlane):
    """GKE and EKS turn this admission plugin on."""

    api_server_flags = (
        *ControlPlane.api_server_flags,
        "--enable-admission-plugins=ExtendedResourceToleration",
    )


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Managed(tmp_path_factory.mktemp("managed"), ray_crds=MINIMAL_RAY_CRDS) as started:
        yield started


def injected_pod(site, **ray):
    spec = cluster_spec()
    spec["headGroupSpec"]["template"] = {"spec": {"containers": [CONTAINER | ray]}}
    spec = injected(kuberay.ray_object("RayCluster", "ray", spec))["spec"]
    cluster = site.create("RayCluster", "ray", spec)
    return site.plane.apply(kuberay.pod_of(cluster, "head", spec["headGroupSpec"]["template"]))[0]


def test_without_the_webhook_a_limitrange_reserves_nothing_for_an_injected_sidecar(site):
    most = {GPU: "8", "hugepages-2Mi": "4Gi", STORAGE: "500Gi"}
    metadata = {"name": "team", "namespace": site.namespace}
    spec = {"limits": [{"type": "Container", "max": most}]}
    site.plane.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": spec})
    pod = injected_pod(site, resources={"limits": {GPU: "1", "hugepages-2Mi": "0", "cpu": "1"}})
    [sidecar] = pod["spec"]["initContainers"]
    nothing = dict.fromkeys(most, "0")
    assert sidecar["resources"]["requests"] == {"cpu": "200m", "memory": "192Mi", **nothing}


def test_the_sidecar_does_not_let_a_pod_without_gpus_onto_gpu_nodes(site):
    def tolerates_gpu_nodes(**limits):
        pod = injected_pod(site, resources={"limits": limits})
        return GPU in [each["key"] for each in pod["spec"]["tolerations"]]

    assert tolerates_gpu_nodes(**{GPU: "0"}), "naming a GPU is enough, even with no amount"
    assert not tolerates_gpu_nodes(cpu="1")


def test_an_injected_sidecar_is_as_unconfined_as_a_privileged_ray(site):
    [sidecar] = injected_pod(site, securityContext={"privileged": True})["spec"]["initContainers"]
    assert sidecar["securityContext"]["appArmorProfile"] == {"type": "Unconfined"}


@pytest.mark.parametrize("variable", ["KUBERAY_GEN_RAY_START_CMD", "RAY_PORT"])
async def test_the_token_and_the_restarts_are_rays_when_a_meshs_proxy_comes_first(
    site, api, variable
):
    site.secret("token", auth_token="secret")
    ray = CONTAINER | {"env": [{"name": variable, "value": "1"}, *kuberay.token_from("token")]}
    template = {"spec": {"containers": [{"name": "istio-proxy", "image": "proxy"}, ray]}}
    cluster = site.create("RayCluster", "ray", cluster_spec())
    [pod] = site.plane.apply(kuberay.pod_of(cluster, "head", template))
    statuses = [{"name": name, "containerID": f"id://{name}"} for name in ("istio-proxy", "ray")]
    head = HeadPod(api, pod | {"status": {"containerStatuses": statuses}}, OPERATOR)
    assert (await head.credentials(Annotations())).token == "secret"
    assert head.pod.container_id == "id://ray"


@pytest.mark.parametrize("major", [pytest.param(3, marks=pytest.mark.long), 4])
def test_helm_upgrades_a_release_whose_selectors_aks_has_edited(site, tmp_path, major):
    def upgrade(folder, *flags):
        arguments = ("upgrade", "--install", chart.NAME, folder, "--namespace", site.namespace)
        site.plane.helm(*arguments, "--set=webhook.enabled=true", *flags, major=major)
        return site.plane.get(CONFIGURATION, chart.NAME)

    def selectors(configuration):
        return [x["namespaceSelector"]["matchExpressions"] for x in configuration["webhooks"]]

    before = upgrade(released_files(tmp_path, "charts") / chart.NAME)
    try:
        for expressions in selectors(before):
            expressions += AKS_EXCLUSIONS
        as_aks = ("--field-manager=admissionsenforcer", "--filename=-")
        site.kubectl("replace", *as_aks, stdin=json.dumps(before))
        after = upgrade(chart.CHART, "--reuse-values")
        assert after["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
        assert selectors(after) == selectors(before) == selectors(upgrade(chart.CHART))

        # Helm 4 has to take a selector back from AKS in order to change it. That is needed once.
        force = ["--force-conflicts"] if major == 4 else []
        narrowed = upgrade(chart.CHART, "--set=watchNamespace={default}", *force)
        assert [each[-1]["values"] for each in selectors(narrowed)] == [["default"]] * 2
        assert [len(each) for each in selectors(upgrade(chart.CHART, "--reset-values"))] == [1, 1]
    finally:
        site.plane.helm("uninstall", chart.NAME, "--namespace", site.namespace, major=major)
