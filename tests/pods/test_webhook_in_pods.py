"""The webhook, installed by Helm, with real controllers and a real kubelet behind it."""

import json

import pytest

from tests.pods.ray_pods import create
from tests.pods.release import install, operator_pods
from tests.support import kuberay
from tests.support.chart import NAME, NAMESPACE
from tests.support.recipes import load_strays
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("pods"), pytest.mark.timeout(1800)]

LABEL = "leasereaper.dev/inject"
QUICK = {"processGrace": 2, "gracefulShutdown": 1, "sweepInterval": 8, "lookInterval": 2}
VALUES = (
    *("webhook.enabled=true", "mode=enforce", "settings.sweepIntervalSeconds=5"),
    "settings.gracefulShutdownSeconds=1",
    *(f"webhook.sidecar.settings.{name}Seconds={value}" for name, value in QUICK.items()),
)


def guaranteed_pod(name):
    amounts = {"cpu": "100m", "memory": "64Mi"}
    context = {"runAsNonRoot": True, "allowPrivilegeEscalation": False}
    context |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"name": "ray", "image": "localhost/ray:test", "command": ["sleep", "infinity"]}
    container |= {"resources": {"requests": amounts, "limits": amounts}, "securityContext": context}
    metadata = {"name": name, "namespace": "strict", "labels": {"ray.io/node-type": "worker"}}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def starts(kube, name, *, with_sidecar):
    pod = create(kube, guaranteed_pod(name), with_sidecar=with_sidecar)
    kube.kubectl("wait", "--for=condition=Ready", "-n=strict", f"pod/{name}", "--timeout=180s")
    assert pod["status"]["qosClass"] == "Guaranteed"
    assert ("initContainers" in pod["spec"]) == with_sidecar
    kube.kubectl("delete", "-n=strict", f"pod/{name}", "--wait=false")


@pytest.fixture
def labelled(kube):
    kube.kubectl("create", "namespace", "strict")
    kube.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    kube.kubectl("create", "quota", "cpu", "-n=strict", "--hard=limits.cpu=1")
    kube.kubectl("label", "namespace", "default", "strict", f"{LABEL}=enabled")
    until(lambda: kube.get("quota", "cpu", "strict")["status"].get("used"), "the quota")
    until(lambda: kube.get("serviceaccount", "default", "strict"), "its ServiceAccount")
    yield
    kube.kubectl("label", "namespace", "default", "strict", f"{LABEL}-")


@pytest.mark.usefixtures("labelled")
@pytest.mark.long
def test_an_untouched_manifest_gets_sidecars_and_pods_start_whatever_becomes_of_it(kube, start_ray):
    def with_a_worker_that_is_root_and_known_by_name(body):
        [group] = body["spec"]["workerGroupSpecs"]
        group["template"]["spec"] |= {"hostname": "worker", "subdomain": "nodes"}
        group["template"]["spec"]["containers"][0]["securityContext"] = {"runAsUser": 0}
        group["rayStartParams"]["node-ip-address"] = "worker.nodes.default.svc.cluster.local"
        service = kuberay.head_service(body | {"metadata": body["metadata"] | {"uid": ""}})
        service["metadata"] = {"name": "nodes", "namespace": "default"}
        service["spec"]["selector"]["ray.io/node-type"] = "worker"
        kube.apply(service)
        return body

    install(kube, *VALUES, "replicas=2")
    for pod in operator_pods(kube):
        until(lambda p=pod: "webhook listens" in str(kube.logs(p, "operator")), "each replica")
    dry_run = ("create", "--dry-run=server", "--output=yaml", "--filename=-")
    pod = json.dumps(guaranteed_pod("dry"))
    until(lambda: "initContainers" in kube.kubectl(*dry_run, stdin=pod).stdout, "the webhook")
    starts(kube, "up", with_sidecar=True)

    ray = start_ray("fourth", edit=with_a_worker_that_is_root_and_known_by_name, with_sidecar=True)
    load_strays(ray.driver)
    hung = ray.driver.run("hung_worker(deaf=False)")
    ray.until_report(lambda status: status.get("totals", {}).get("reaps") == 1, "the reap")
    [reap] = ray.report()["status"]["recentReaps"]
    assert (reap["kind"], reap["pid"]) == ("lingering-worker", hung)
    until(lambda: not ray.alive(hung), "the hung worker's end")
    everywhere = {"pods": 2, "injected": 2, "inspecting": 2, "skipped": []}
    ray.until_report(lambda status: status["sidecars"] == everywhere, "both sidecars")
    ray.until_report(lambda status: status["nodesInspected"] == 2, "the node with a name")
    assert kube.get("raycluster", "fourth")["metadata"]["generation"] == 1

    # Kubernetes has added the chart's rule to its own role.
    kube.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer")
    kube.kubectl("get", "leasereport/fourth", "--as=viewer")
    assert kube.kubectl("get", "lr", "-n=strict", "--as=viewer", check=False).returncode

    certificate = kube.get("secret", f"{NAME}-webhook", NAMESPACE)["data"]
    install(kube, *VALUES, "replicas=0")
    until(lambda: not kube.list("pods", NAMESPACE), "the operator to go", interval=1)
    assert kube.get("secret", f"{NAME}-webhook", NAMESPACE)["data"] == certificate
    assert "caBundle" in str(kube.get("mutatingwebhookconfiguration", NAME))
    starts(kube, "down", with_sidecar=False)
    kube.helm("uninstall", NAME, "--namespace", NAMESPACE, "--wait")
    starts(kube, "uninstalled", with_sidecar=False)
