"""`helm upgrade` from the last release, with its values, its reports and its sidecars."""

import json

import pytest

from tests.pods.release import IMAGE, install
from tests.support import product
from tests.support.chart import CHART, NAME, NAMESPACE
from tests.support.recipes import load_strays
from tests.support.tiers import released_environment, released_files

pytestmark = pytest.mark.timeout(1800)

RELEASED = "localhost/released:test"


@pytest.mark.parametrize("major", [3, 4])
def test_an_upgrade_loses_nothing(kube, start_ray, tmp_path, major):
    def with_its_sidecar(body):
        env = released_environment(tmp_path)
        done = product.run("inject", "--image", RELEASED, stdin=json.dumps(body), env=env)
        body = json.loads(done.stdout)
        [sidecar] = body["spec"]["workerGroupSpecs"][0]["template"]["spec"]["initContainers"]
        sidecar["env"].append({"name": "LEASE_REAPER_PROCESS_GRACE_SECONDS", "value": "2"})
        return body

    def is_from_this_operator(status):
        return any(each["type"] == "ManualReapsHeld" for each in status["conditions"])

    def apply_crds(chart):
        kube.kubectl("apply", "--server-side", "--force-conflicts", "--filename", chart / "crds")

    chart = released_files(tmp_path, "charts") / NAME
    kube.helm("uninstall", NAME, "--namespace", NAMESPACE, "--wait", "--ignore-not-found")
    apply_crds(chart)
    values = ("mode=enforce", "replicas=2", "settings.sweepIntervalSeconds=5")
    install(kube, *values, chart=chart, image=RELEASED, major=major)
    ray = start_ray(f"helm-{major}", edit=with_its_sidecar)
    ray.occupy("A")
    ray.leak("A", "B")
    ray.until_started("B")
    ray.until_report(lambda status: status["reclaimedGPUs"] == 1, "the count")
    before = ray.report()
    assert not is_from_this_operator(before["status"])

    apply_crds(CHART)
    image = f"--set=image.repository={IMAGE.partition(':')[0]}"
    flags = ("--namespace", NAMESPACE, "--reuse-values", "--wait", image)
    kube.helm("upgrade", NAME, CHART, *flags, major=major)
    ray.until_report(is_from_this_operator, "the new operator")
    ray.until_report(lambda status: status.get("sidecars", {}).get("inspecting") == 2, "sidecars")
    after = ray.report()
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    for field in ("mode", "recentReaps", "reclaimedGPUs", "breaker"):
        assert after["status"][field] == before["status"][field]

    load_strays(ray.driver)
    orphan = ray.leak("B", "C")
    ray.until_started("C")
    hung = ray.driver.run("hung_worker(deaf=False)")
    ray.until_report(lambda status: status["totals"]["reaps"] == 3, "both reaps")
    reaps = ray.report()["status"]["recentReaps"][:2]
    assert {(x["seenBy"], x["pid"]) for x in reaps} == {("sidecar", hung), ("operator", orphan)}
    assert ray.running("worker")["status"]["initContainerStatuses"][0]["restartCount"] == 0
