"""Why work waits and why a pod stays, beside KubeRay and its autoscaler. See `make kuberay`."""

import json

import pytest

from tests.pods.kuberay_incident import MANIFEST, Chat, give_the_node_gpus
from tests.pods.laptop import RULES, Laptop, log_in
from tests.pods.ray_pods import manifest, with_limits
from tests.support.kuberay import ray_object
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(3600)

READ_JOBS = {"apiGroups": ["ray.io"], "resources": ["rayjobs"], "verbs": ["get"]}
# Keeps a new pod from starting while the file /store/hold exists.
GATE = {
    "name": "gate",
    "image": "localhost/ray:test",
    "command": ["sh", "-c", "while test -e /store/hold; do sleep 1; done"],
    "volumeMounts": [{"name": "store", "mountPath": "/store"}],
}


class Person:
    """Runs `gpus` by a cluster's name, with only the rights that the docs list."""

    def __init__(self, kube):
        self._laptop = Laptop(kube.enter, log_in(kube, "default", "alice", [*RULES, READ_JOBS]))

    def table(self, name):
        """The table of `gpus`, as one line."""
        return " ".join(self._laptop.run("gpus", name).stdout.split())

    def until(self, name, find, what):
        """Ask until `find` makes something of the JSON, and return that."""

        def found():
            done = self._laptop.run("gpus", name, "--output", "json")
            return done.returncode == 0 and find(json.loads(done.stdout))

        return until(found, what, timeout=400, interval=3)

    def until_waiting(self, name, actor, cause, words=""):
        def find(answer):
            alike = (x for x in answer["waiting"] if actor in x["name"] and x["cause"] == cause)
            alike = (each for each in alike if words in each["reason"])
            return next(((each["reason"], answer["notices"]) for each in alike), None)

        return self.until(name, find, f"{actor} to wait as {cause}")

    def until_kept(self, name, *causes):
        def find(answer):
            alike = (x for x in answer["nodes"] if [k["cause"] for k in x["kept_by"]] == [*causes])
            return next(alike, None)

        return self.until(name, find, f"a node that is kept by {causes}")


def patch(kube, name, path, value):
    change = [{"op": "add", "path": path, "value": value}]
    kube.kubectl("patch", name, "--type=json", f"--patch={json.dumps(change)}")


@pytest.mark.parametrize("version", ["v2", "v1"])
def test_work_is_followed_through_the_autoscaler_to_its_pod(kube, start_ray, tmp_path, version):
    def autoscaling(body):
        small = {"requests": {"cpu": "10m", "memory": "100Mi"}}
        options = {"version": version, "idleTimeoutSeconds": 3600, "resources": small}
        spec = with_limits(body["spec"], gpus=1)
        spec |= {"enableInTreeAutoscaling": True, "autoscalerOptions": options}
        spec["workerGroupSpecs"][0]["maxReplicas"] = 2
        spec["workerGroupSpecs"][0]["template"]["spec"]["initContainers"] = [GATE]
        return body

    give_the_node_gpus(kube, 2)
    ray, alice = start_ray(f"grows-{version}", edit=autoscaling), Person(kube)
    name = f"raycluster/{ray.name}"
    assert alice.until_kept(name, "min-replicas")["pod"] == ray.worker["metadata"]["name"]

    (hold := tmp_path / "store/hold").touch()
    ray.occupy("first")
    ray.driver.run("start('second')\nstart('wide', num_gpus=8)")
    # For a moment, only the autoscaler knows of the new node, and there is no pod to speak of.
    adding = "the autoscaler is adding 1 pod to worker group gpu"
    alice.until_waiting(name, "second", "autoscaler-launching", adding)
    reason, _ = alice.until_waiting(name, "wide", "no-group-fits")
    assert "a pod of gpu has 1 GPU, 2 CPU" in reason
    hold.unlink()
    ray.until_started("second")

    ray.driver.run("ray.kill(actors['wide'])\nstart('third')")
    reason, _ = alice.until_waiting(name, "third", "max-replicas")
    assert reason.endswith("worker group gpu is at maxReplicas: 2")

    kube.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=2")
    try:
        until(lambda: kube.get("quota", "gpus")["status"].get("used"), "the quota to count")
        patch(kube, name, "/spec/workerGroupSpecs/0/maxReplicas", 3)
        reason, _ = alice.until_waiting(name, "third", "pod-not-created")
        assert "exceeded quota: gpus" in reason
    finally:
        kube.kubectl("delete", "quota", "gpus")
    kube.kubectl("annotate", name, "retry=now")
    reason, notices = alice.until_waiting(name, "third", "pod-pending")
    [pending] = kube.list("pods", "default", "--field-selector=status.phase=Pending")
    for text in (reason, *(x for x in notices if x.startswith("Pod"))):
        assert pending["metadata"]["name"] in text
        assert "1 Insufficient nvidia.com/gpu" in text
    assert notices
    assert reason in alice.table(name)

    ray.driver.run("ray.kill(actors['third'])\nray.kill(actors['second'])")
    spare = alice.until_kept(name, "idle-timer")["pod"]
    ray.driver.run("from ray.autoscaler.sdk import request_resources")
    ray.driver.run("request_resources(bundles=[{'GPU': 1}] * 2)")
    assert alice.until_kept(name, "request-resources")["pod"] == spare
    assert "request_resources() asks for 2 GPU" in alice.table(name)
    # Once the keepers that were named have gone, the autoscaler does remove the pod.
    ray.driver.run("request_resources(bundles=[])")
    patch(kube, name, "/spec/autoscalerOptions/idleTimeoutSeconds", 1)
    until(lambda: not kube.get("pod", spare), "the pod to go", timeout=300, interval=2)


def test_a_finished_rayjob_keeps_its_pod_and_ray_lacks_one_of_the_pods_gpus(kube, tmp_path):
    tmp_path.chmod(0o777)
    spec = with_limits(manifest("unused", tmp_path)["spec"], gpus=2)
    spec["headGroupSpec"]["rayStartParams"]["include-dashboard"] = "true"
    job = {"rayClusterSpec": spec, "submissionMode": "HTTPMode", "entrypoint": "true"}
    give_the_node_gpus(kube, 2)
    kube.apply(ray_object("RayJob", "nightly", job))
    try:
        alice = Person(kube)
        node = alice.until_kept("rayjob/nightly", "finished-rayjob", "fixed-replicas")
        assert node["kept_by"][0]["since"] == kube.get("rayjob", "nightly")["status"]["endTime"]
        [notice] = alice.until("rayjob/nightly", lambda x: x["notices"], "a notice")
        assert notice.startswith(f"Pod {node['pod']} has nvidia.com/gpu: 2, and Ray knows of 1")
        assert notice in alice.table("rayjob/nightly")
    finally:
        kube.kubectl("delete", "rayjob/nightly")
        until(lambda: not kube.list("pods"), "its pods to go", timeout=300, interval=2)


def test_an_upgrade_is_stuck_while_the_old_cluster_holds_the_only_gpu(kube, redis):
    give_the_node_gpus(kube, 1)
    kube.kubectl("apply", "--server-side", "--filename", MANIFEST)
    try:
        chat, alice = Chat(kube), Person(kube)
        until(chat.ask, "the service to answer", timeout=600, interval=2)
        path = "/spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-"
        patch(kube, "rayservice/chat", path, {"name": "VERSION", "value": "2"})
        notices = alice.until(
            "rayservice/chat", lambda x: "stuck" in str(x["notices"]) and x["notices"], "a notice"
        )
        new = chat.status["pendingServiceStatus"]["rayClusterName"]
        stuck = (
            f"upgrade of rayservice/chat is stuck: its new cluster {new} has 1 pod Pending for "
            f"lack of nvidia.com/gpu, while its old cluster {chat.cluster} holds 1"
        )
        assert stuck in notices[0]
        assert stuck in alice.table("rayservice/chat")
        assert any(each.startswith(f"The new cluster's pod {new}-gpu-") for each in notices)
        reason, _ = alice.until_waiting(f"raycluster/{new}", "Llama", "upgrade-stuck")
        assert stuck in reason
    finally:
        kube.kubectl("delete", "rayservice/chat")
        until(lambda: not kube.list("pods"), "its pods to go", timeout=600, interval=2)
