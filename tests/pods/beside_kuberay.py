"""What only KubeRay's own operator can set up. `make kuberay` runs this file, and CI does not."""

import pytest

from tests.pods.ray_pods import with_limits
from tests.pods.release import injected, install, operator_pods
from tests.support.kuberay import ray_object
from tests.support.waiting import until

# Neither runs anything of its own, so the test's driver has the GPU to itself.
OWNERS = {
    "RayJob": lambda cluster: {"rayClusterSpec": cluster, "submissionMode": "InteractiveMode"},
    "RayService": lambda cluster: {
        "rayClusterConfig": cluster,
        "serveConfigV2": "applications: []",
    },
}


@pytest.mark.parametrize("kind", OWNERS)
def test_an_owner_with_redis_the_autoscaler_and_the_sidecar(kube, start_ray, redis, kind):
    def owned(body):
        spec = with_limits(body["spec"])
        spec["gcsFaultToleranceOptions"] = {"redisAddress": redis}
        spec |= {"enableInTreeAutoscaling": True, "autoscalerOptions": {"version": "v2"}}
        for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
            [container] = group["template"]["spec"]["containers"]
            container["env"] = [e for e in container["env"] if "gcs_storage" not in e["name"]]
        return injected(ray_object(kind, body["metadata"]["name"], OWNERS[kind](spec)))

    install(kube)
    ray = start_ray(kind.lower(), edit=owned)
    ray.occupy("A")
    orphan = ray.leak("A", "B")
    ray.until_report(lambda status: status.get("leakedGPUs") == 1, "the leak to be reported")
    assert ray.alive(orphan)

    kube.kubectl("annotate", ray.applied, "leasereaper.dev/mode=enforce")
    ray.until_started("B")
    ray.until_report(lambda status: status["reclaimedGPUs"] == 1, "the count")
    assert [each["pid"] for each in ray.report()["status"]["recentReaps"]] == [orphan]

    # KubeRay's Redis cleanup runs in a copy of the head's pod, sidecar and all.
    kube.kubectl("delete", ray.applied)
    until(lambda: not kube.list("rayclusters,pods"), "all to go with it", timeout=240, interval=1)
    ray.until_report(lambda status: status["state"] == "Gone", "the report to be kept")
    [operator] = operator_pods(kube)
    assert [line for line in kube.logs(operator, "operator") if "with 404" in line] == []
