"""The chart and the image, beside real Ray in real pods. Token auth is on throughout."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from tests.kube.site import cluster_spec
from tests.pods.laptop import Laptop, laptop
from tests.pods.ray_pods import KUBERAY, container_id
from tests.pods.release import injected, install, leader, logged, metric, operator_pods
from tests.support.chart import NAME, NAMESPACE
from tests.support.kuberay import condition, event_reasons, ray_object
from tests.support.local_ray import QUICK
from tests.support.product import COMMAND, environment
from tests.support.recipes import load_strays
from tests.support.tiers import program
from tests.support.waiting import until

# They share a node, and the first may have to wait for the images.
pytestmark = [pytest.mark.xdist_group("pods"), pytest.mark.timeout(1800)]

ENFORCE = {"leasereaper.dev/mode": "enforce"}
PAUSE = "leasereaper.dev/paused-until"


def would_reap(status):
    return [each for each in status.get("findings", ()) if each["outcome"] == "would-reap"]


@pytest.mark.long
def test_by_name_from_a_laptop_with_nothing_installed(kube, start_ray, tmp_path):
    # Under KubeRay's own operator the service would make a cluster of its own.
    name = "raycluster/chat-1" if KUBERAY else "rayservice/chat"
    ray = start_ray("chat-1")
    if not KUBERAY:
        kube.apply(ray_object("RayService", "chat", {"rayClusterConfig": cluster_spec()}))
        kube.set_status("rayservice", "chat", {"activeServiceStatus": {"rayClusterName": "chat-1"}})
    ray.occupy("A")
    pod = ray.worker["metadata"]["name"]
    with laptop(kube) as me:
        # It starts on the first head, and has to find the second.
        with (tmp_path / "watch.log").open("w") as log:
            command = [*me.enter, *COMMAND, "watch", name]
            watch = subprocess.Popen(command, env=environment(me.env, **QUICK), stderr=log)
        try:
            assert f"{pod}  [A]" in me.run("gpus", name).stdout
            orphan = ray.leak("A", "B")
            until(
                lambda: f"Would reap stale-lease pid {orphan}" in Path(log.name).read_text(),
                "watch",
            )
        finally:
            watch.terminate()
            print(Path(log.name).read_text())
        assert watch.wait(60) == 0

        head = ray.running("head")["metadata"]["name"]
        kubectl = [*me.enter, program("real pods", "kubectl", "kube"), "port-forward", head, "6379"]
        token = base64.b64decode(kube.get("secret", "chat-1")["data"]["auth_token"]).decode()
        with subprocess.Popen(kubectl, env=me.env, stdout=subprocess.PIPE) as forwarding:
            try:
                forwarding.stdout.readline()
                forwarded = Laptop(me.enter, tmp_path / "no-kubeconfig")
                forwarded.env["RAY_AUTH_TOKEN"] = token
                done = forwarded.run("scan", "--address", "localhost:6379")
            finally:
                forwarding.kill()
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert "Instead of --address, give raycluster/NAME" in done.stderr

        done = me.run("scan", name, "--output", "json", **QUICK)
        [finding] = json.loads(done.stdout)["findings"]
        assert (done.returncode, finding["pid"], finding["pod"]) == (1, orphan, pod)
        assert [each["name"] for each in finding["blocks"]] == ["B"]

        kube.kubectl("annotate", "raycluster/chat-1", f"{PAUSE}=2999-01-01T00:00:00Z")
        assert "Not killed (paused)" in me.run("scan", name, "--enforce", **QUICK).stdout
        kube.kubectl("annotate", "--overwrite", "raycluster/chat-1", f"{PAUSE}=tomorrow")
        assert "killed (policy-unknown)" in me.run("scan", name, "--enforce", **QUICK).stdout
        kube.kubectl("annotate", "raycluster/chat-1", f"{PAUSE}-")
        assert me.run("scan", "raycluster/chat-1", "--enforce", **QUICK).returncode == 0
        assert ray.until_started("B") != orphan
    writes = [x for x in kube.requests_by("default", "on-call") if x["verb"] not in ("get", "list")]
    assert {each["objectRef"]["resource"] for each in writes} == {"events", "selfsubjectreviews"}
    kube.kubectl("delete", "rayservice/chat", "--ignore-not-found")


def test_audit_then_enforce_for_both_kinds_of_restart_then_upgrade_and_uninstall(kube, start_ray):
    install(kube)
    kube.helm("test", NAME, "--namespace", NAMESPACE)
    ray = start_ray("first")
    ray.occupy("A")

    for reaps, (holder, waiting, in_place) in enumerate([("A", "B", False), ("B", "C", True)], 1):
        orphan = ray.leak(holder, waiting, in_place=in_place)
        # If a read fails during its grace, it is shown as held first.
        [finding] = ray.until_report(would_reap, "the leak to be proven")
        assert (finding["pid"], ray.report()["status"]["leakedGPUs"]) == (orphan, 1)
        assert ray.alive(orphan)
        row = kube.kubectl("get", "leasereports", "-A", "--no-headers").stdout.split()
        assert row[:5] == ["default", "first", "audit", "1", str(reaps - 1)]
        assert (row[-1], finding["pod"]) == ("Leaking", ray.worker["metadata"]["name"])

        kube.kubectl("annotate", "raycluster/first", "leasereaper.dev/mode=enforce")
        ray.until_started(waiting)
        ray.until_report(lambda status, n=reaps: status["reclaimedGPUs"] == n, "the count")
        kube.kubectl("annotate", "raycluster/first", "leasereaper.dev/mode-")

    assert container_id(ray.running("worker"), "ray") == container_id(ray.worker, "ray")
    # Events are posted in order, but the report does not wait for them.
    until(lambda: event_reasons(kube, "first").count("LeakReaped") >= 2, "the last Event")
    reasons = event_reasons(kube, "first")
    assert reasons.count("GcsRestarted") == reasons.count("LeakReaped") == 2
    expected = {"GcsRestarted", "LeakExpected", "LeakFound", "LeakReaped", "ModeChanged"}
    assert set(reasons) <= expected

    before = ray.report()
    install(kube, "mode=enforce")
    ray.until_report(lambda status: status["mode"] == "enforce", "the new operator")
    after = ray.report()
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert after["status"]["recentReaps"] == before["status"]["recentReaps"]
    assert (after["status"]["reclaimedGPUs"], after["status"]["totals"]["reaps"]) == (2, 2)
    requests = kube.requests_by(NAMESPACE, NAME)
    assert [each["requestURI"] for each in requests if each["responseStatus"]["code"] == 403] == []

    kube.helm("uninstall", NAME, "--namespace", NAMESPACE, "--wait")
    kube.kubectl("delete", "raycluster/first", "--wait=false")
    assert kube.get("raycluster", "first") is None


@pytest.mark.long
def test_a_killed_leader_and_an_outage_of_the_api_server(kube, start_ray):
    # A grace that leaves time to strike in the middle of it.
    install(kube, "replicas=2", "settings.exposedGraceSeconds=15", major=3)
    ray = start_ray("second", ENFORCE)
    ray.occupy("A")
    first_leader = leader(kube)

    orphan = ray.leak("A", "B")
    findings = lambda: logged(kube, first_leader, "operator", "finding")  # noqa: E731
    until(lambda: any(x["finding"]["pid"] for x in findings()), "the grace to begin")
    kill = kube.ctr("tasks", "kill", "--signal=KILL", container_id(first_leader, "operator"))
    subprocess.run(kill, check=True)
    ray.until_started("B")
    ray.until_report(lambda status: status["reclaimedGPUs"] == 1, "the count")
    pods = operator_pods(kube)

    def kills():
        lines = [line for pod in pods for line in logged(kube, pod, "operator", "kill")]
        return [line["finding"]["pid"] for line in lines]

    assert kills() == [orphan]

    second_leader = leader(kube)
    second = ray.leak("B", "C")
    kube.stop_api_server()
    try:
        stood_down = lambda: "no longer the leader" in str(kube.logs(second_leader, "operator"))  # noqa: E731
        until(stood_down, "the leader to stand down")
        assert ray.alive(second)
        assert kills() == [orphan]
    finally:
        kube.start_api_server()
    ray.until_started("C")
    ray.until_report(lambda status: status["totals"]["reaps"] == 2, "the count")
    assert sorted(kills()) == sorted([orphan, second])


@pytest.mark.long
def test_an_injected_sidecar_with_the_operator_down_and_then_up(kube, start_ray):
    def with_sidecar(body):
        body = injected(body)
        quick = {
            "PROCESS_GRACE": 2,
            "GRACEFUL_SHUTDOWN": 1,
            "SWEEP_INTERVAL": 8,
            "LOOK_INTERVAL": 2,
        }
        sidecar = body["spec"]["workerGroupSpecs"][0]["template"]["spec"]["initContainers"][0]
        sidecar["env"] += [
            {"name": f"LEASE_REAPER_{name}_SECONDS", "value": str(seconds)}
            for name, seconds in quick.items()
        ]
        return body

    # Without Secrets the operator has no way in, so the stale lease is the sidecar's too.
    values = ("rbac.secrets.enabled=false", "settings.sweepIntervalSeconds=5")
    install(kube, *values, "replicas=0")
    ray = start_ray("third", ENFORCE, with_sidecar)
    load_strays(ray.driver)
    hung = ray.driver.run("hung_worker(deaf=False)")
    ray.occupy("A")
    orphan = ray.leak("A", "B")

    def outcomes():
        lines = logged(kube, ray.worker, "lease-reaper", "finding")
        return [(line["finding"]["pid"], line["finding"]["outcome"]) for line in lines]

    until(lambda: (hung, "would-reap") in outcomes(), "the sidecar's audit")
    assert ray.alive(hung)
    assert ray.alive(orphan)
    kube.kubectl("wait", "--for=condition=Ready", "pods", "--selector=ray.io/cluster=third")

    install(kube, *values)
    ray.until_started("B")
    ray.until_report(lambda status: status.get("totals", {}).get("reaps") == 2, "both reaps")
    report = ray.report()
    until(lambda: not ray.alive(hung), "the hung worker's end")
    assert condition(report, "NeedsSidecar")["status"] == "True"
    reaps = {
        (each["kind"], each["pid"], each["seenBy"]) for each in report["status"]["recentReaps"]
    }
    assert reaps == {("stale-lease", orphan, "sidecar"), ("lingering-worker", hung, "sidecar")}
    gpus = {"name": "reclaimed_resources_total", "resource": "GPU", "ray_io_cluster": "third"}
    # The sidecar counts it a dump later than the report does.
    until(lambda: metric(kube, ray.worker, port=8091, **gpus), "the sidecar's count")
    assert report["status"]["reclaimedGPUs"] == metric(kube, ray.worker, port=8091, **gpus) == 1
    assert metric(kube, leader(kube), **gpus) == 0
    assert ray.running("worker")["status"]["initContainerStatuses"][0]["restartCount"] == 0
