"""The incident that the product exists for, under KubeRay's own operator. See `make kuberay`."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.pods.release import install, logged, operator_pods
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(3600)

MANIFEST = Path(__file__).with_name("serving-rayservice.yaml")


class Chat:
    def __init__(self, kube):
        self.kube = kube

    @property
    def status(self):
        return self.kube.get("rayservice", "chat").get("status", {})

    @property
    def cluster(self):
        return self.status.get("activeServiceStatus", {}).get("rayClusterName")

    @property
    def report(self):
        return self.kube.get("leasereport", self.cluster)["status"]

    def pods(self, node_type):
        selector = f"--selector=ray.io/cluster={self.cluster},ray.io/node-type={node_type}"
        return self.kube.list("pods", "default", selector)

    def ask(self, query=""):
        """Through its Service. The pod and pid of the replica that answered, or None."""
        service = self.kube.get("service", "chat-serve-svc")
        url = service and f"http://{service['spec']['clusterIP']}:8000/?{query}"
        command = [*self.kube.enter, "curl", "--noproxy", "*", "--fail", "--max-time", "60", url]
        return (url and subprocess.run(command, capture_output=True, text=True).stdout) or None

    def findings(self, kind):
        return [each for each in self.report["findings"] if each["kind"] == kind]


def give_the_node_gpus(kube, count):
    kube.set_status("node", "node", {"capacity": {"nvidia.com/gpu": str(count)}})


def test_a_rayservice_loses_its_head_leaks_serves_again_and_upgrades(kube, redis):
    def kills():
        return [
            line for pod in operator_pods(kube) for line in logged(kube, pod, "operator", "kill")
        ]

    def patiently(condition, what):
        return until(condition, what, timeout=600, interval=2)

    install(kube, "mode=enforce", "webhook.enabled=true")
    give_the_node_gpus(kube, 1)
    kube.kubectl("label", "namespace", "default", "leasereaper.dev/inject=enabled")
    kube.kubectl("apply", "--server-side", "--filename", MANIFEST)
    chat, calm = Chat(kube), threading.Event()
    replica = patiently(chat.ask, "the service to answer")

    def keep_asking():
        while not calm.wait(0.1):
            chat.ask("s=5")

    with ThreadPoolExecutor(8) as users:
        try:
            for _ in range(8):
                users.submit(keep_asking)
            patiently(lambda: len(chat.pods("worker")) > 1, "the autoscaler to ask for a GPU")
            [head] = chat.pods("head")
            kube.kubectl("delete", "pod", head["metadata"]["name"])
            patiently(lambda: chat.report["totals"]["gcsRestarts"] == 1, "the new head")
            patiently(lambda: chat.findings("stale-request"), "the warning before the leak")
            # The live request may win the GPU. Then the replica is ended again.
            for _ in range(5):
                chat.ask("crash=1")
                replica = patiently(
                    lambda was=replica: (now := chat.ask()) != was and now, "a replica"
                )
                if kills():
                    break
        finally:
            calm.set()
    patiently(lambda: chat.report["reclaimedGPUs"] == 1, "the count")
    [reap] = chat.report["recentReaps"]
    print(json.dumps(reap, indent=1))
    assert (reap["kind"], reap["pod"]) == ("stale-lease", replica.split()[0])
    assert "Llama" in reap["blocks"][0]["name"]
    assert chat.report["sidecars"]["inspecting"] == 2

    # The nodes that the autoscaler asked for arrive, and it ends them once they have been idle.
    give_the_node_gpus(kube, 3)
    patiently(lambda: len(chat.pods("worker")) == 1, "the autoscaler to scale down")
    old, before = chat.cluster, kills()
    path = "/spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-"
    change = [{"op": "add", "path": path, "value": {"name": "VERSION", "value": "2"}}]
    kube.kubectl("patch", "rayservice/chat", "--type=json", f"--patch={json.dumps(change)}")
    patiently(lambda: chat.cluster != old and not kube.get("raycluster", old), "the upgrade")
    assert patiently(chat.ask, "the new cluster to answer").startswith(chat.cluster)
    assert (kills(), chat.report["totals"]["reaps"]) == (before, 0)
    assert kube.get("leasereport", old)["status"]["totals"]["reaps"] == 1

    events = kube.list("events", "default", "--field-selector=type=Warning,source=ray-lease-reaper")
    about_it = {each["reason"] for each in events if each["involvedObject"]["name"] == "chat"}
    assert about_it <= {"GcsRestarted", "LeakExpected", "LeakFound", "LeakReaped"}
    # Not its ConfigMap, which the pod that cleans up Redis mounts.
    kube.kubectl("delete", "rayservice/chat")
    kube.kubectl("label", "namespace", "default", "leasereaper.dev/inject-")
    patiently(lambda: not kube.list("pods"), "its pods to go")
