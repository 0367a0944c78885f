"""The operator and a real API server, with pod objects that stand for real local Ray nodes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.kube.site import ENFORCE, Site, cluster_spec, control_plane
from tests.support import kuberay
from tests.support.control_plane import MINIMAL_RAY_CRDS
from tests.support.local_ray import alive, cluster_with_leaks, leak, ray_cluster, tls_environment
from tests.support.product import Service, environment
from tests.support.recipes import load_strays
from tests.support.tiers import ROOT, require_root
from tests.support.waiting import until

GPUS = {"name": "reclaimed_resources_total", "resource": "GPU"}
FAR_OFF = "2999-01-01T00:00:00Z"
SHUTDOWN = "RAY_actor_graceful_shutdown_timeout_ms"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kube"), ray_crds=MINIMAL_RAY_CRDS) as started:
        yield started


def test_the_head_is_replaced_the_gpu_returns_and_nothing_of_rays_is_written_to(site, ray):
    cluster = site.stand_for(ray, annotations=ENFORCE)
    everywhere = {"singleNamespaceInstall": False, "watchNamespace": [site.namespace]}
    with site.operator(everywhere, log_level="debug") as operator:
        site.until_condition("Inspected", "AllNodesInspected")
        assert operator.metric(**GPUS, namespace=site.namespace, ray_io_cluster="ray") == 0
        ray.occupy("A")
        ray.queue("B")
        site.replace_head(ray, cluster)
        ray.driver.run("ray.kill(actors['A'])")
        ray.until_started("B")

        status = site.until_status(reclaimedGPUs=1, leakedGPUs=0, nodesInspected=2)
        assert [each["pid"] for each in status["recentReaps"]] == operator.killed_pids()
        assert operator.metric(**GPUS) == operator.metric("gcs_restarts_total") == 1
        site.until_event("LeakReaped")
        # The stale request may or may not have been seen twice before it was granted.
        reasons = [each for each in site.event_reasons() if each != "LeakExpected"]
        assert sorted(reasons) == ["GcsRestarted", "LeakFound", "LeakReaped"]
        [reap] = status["recentReaps"]
        assert (reap["pod"][:11], reap["blocks"][0]["name"]) == ("ray-worker-", "B")

    requests = site.requests()
    writes = [each for each in requests if each["verb"] not in ("get", "list", "watch")]
    written = {each["objectRef"]["resource"] for each in writes}
    assert written - {"gpureports"} == {"events", "leasereports", "gpuusages"}
    assert [each["requestURI"] for each in requests if each["responseStatus"]["code"] == 403] == []
    assert ray.cluster.env["RAY_AUTH_TOKEN"] not in operator.output + json.dumps(site.report())


@pytest.mark.long
@pytest.mark.xdist_group("one failover")
class TestAfterOneFailover:
    """Each test releases a leak of its own, and has it reaped."""

    @pytest.fixture(scope="class")
    @classmethod
    def leaks(cls):
        with cluster_with_leaks(sum(name.startswith("test_") for name in vars(cls))) as leaks:
            yield leaks

    @pytest.fixture
    def ray(self, leaks):
        return leaks.ray

    def test_audit_dry_run_a_bad_annotation_a_pause_and_the_breaker_each_hold_the_kill(
        self, site, ray, leaks
    ):
        orphan = leaks.release()
        site.stand_for(ray)
        with site.operator() as operator:
            site.until_status(mode="audit", leakedGPUs=1)
            site.until_event("LeakFound")
            row = site.kubectl("get", "leasereports", "--no-headers").stdout.split()
            assert row[:6] == ["ray", "audit", "1", "0", "2", "2"]

            site.annotate(mode=" Enforce ", paused_until="tomorrow")
            assert "'tomorrow'" in site.until_condition("KillsHeld", "InvalidAnnotation")["message"]
            site.until_event("InvalidAnnotation")
            site.annotate(paused_until=FAR_OFF)
            operator.finding(outcome="held", held_because="paused")
            site.until_event("ReapHeld")

        site.annotate(paused_until=None)
        with site.operator({"dryRun": True}) as operator:
            operator.finding(outcome="would-reap")
            site.until_condition("KillsHeld", "DryRun")

        opened = {"status": {"breaker": {"open": True, "failures": 3}, "totals": {"reaps": 7}}}
        site.kubectl("patch", "leasereport/ray", "--type=merge", f"--patch={json.dumps(opened)}")
        with site.operator() as operator:
            operator.finding(outcome="held", held_because="breaker-open")
            site.until_condition("KillsHeld", "BreakerOpen")
            assert operator.metric("breaker_open") == 1
            assert alive(orphan)

            site.annotate(reset_breaker="1")
            leaks.until_waiter_starts()
            status = site.until_status(reclaimedGPUs=1)
            assert status["totals"]["reaps"] == 8
            assert status["breaker"] == {"open": False, "failures": 0, "lastReset": "1"}
            findings = [line["finding"] for line in operator.logged("finding")]
            outcomes = [each["outcome"] for each in findings if each["kind"] != "stale-request"]
            assert set(outcomes[:-1]) == {"held"}
            assert outcomes[-1] == "reaped"

    def test_no_kill_on_an_old_policy_while_the_api_server_is_down(self, tmp_path, ray, leaks):
        with control_plane(tmp_path, ray_crds=MINIMAL_RAY_CRDS) as plane:
            site = Site(plane, tmp_path)
            site.stand_for(ray, annotations=ENFORCE)
            # A connection to the GCS that timed out could not be made again in the outage.
            with site.operator(call_timeout_seconds=30) as operator:
                site.until_condition("Inspected", "AllNodesInspected")
                plane.stop_api_server()
                orphan = leaks.release()
                # `/findings` cannot check a token now, but the metrics need none.
                held = lambda: operator.metric("held_findings", reason="policy-unknown")  # noqa: E731
                until(held, "the leak to be held", timeout=180)
                assert alive(orphan)
                assert operator.get("/healthz")[0] == 200
                question = f"/policy?namespace={site.namespace}&cluster=ray&fresh"
                assert operator.get(question)[0] == 503

                plane.start_api_server()
                leaks.until_waiter_starts()
                site.until_status(reclaimedGPUs=1)
                site.until_event("LeakReaped")

    def test_of_two_replicas_one_acts_and_a_frozen_leader_wakes_up_harmless(self, site, ray, leaks):
        site.stand_for(ray, annotations={"leasereaper.dev/paused-until": FAR_OFF, **ENFORCE})
        orphan = leaks.release()
        values = {"leaderElectionEnabled": True, "replicas": 2}
        with site.operator(values, leader_election_lease_seconds=20) as first:
            first.finding(held_because="paused")
            with site.operator(values, leader_election_lease_seconds=20) as second:
                until(lambda: second.get("/readyz")[0] == 200, "the standby")
                assert (first.metric("leader"), second.metric("leader")) == (1, 0)
                assert second.metric("leaked_resources") is None

                first.process.send_signal(signal.SIGSTOP)
                try:
                    second.finding(held_because="paused")
                    site.annotate(paused_until=None)
                finally:
                    first.process.send_signal(signal.SIGCONT)
                leaks.until_waiter_starts()
                assert site.until_status(reclaimedGPUs=1)["totals"]["reaps"] == 1
                assert first.killed_pids() + second.killed_pids() == [orphan]

    def test_a_rayservice_with_two_clusters_on_the_hosts_network(self, site, ray, leaks):
        """The two share their addresses, and each has its own ports and token."""
        service = site.create("RayService", "serve", {"rayClusterConfig": cluster_spec()})
        orphan = leaks.release()
        with ray_cluster() as new, site.operator() as operator:
            # The copies of the owner's annotations are out of date.
            site.stand_for(ray, "serve-old", ENFORCE, service, hostNetwork=True)
            site.stand_for(
                new, "serve-new", {"leasereaper.dev/mode": "audit"}, service, hostNetwork=True
            )
            healthy = new.occupy("A")
            site.until_status("serve-old", mode="audit", leakedGPUs=1)
            site.until_status("serve-new", mode="audit", leakedGPUs=0, nodesInspected=2)

            site.annotate("raycluster/serve-old", mode="audit")
            site.annotate("rayservice/serve", mode="enforce")
            site.until_status("serve-new", mode="enforce")
            operator.until_swept(6)
            assert alive(orphan)
            site.annotate("raycluster/serve-old", mode=None)
            site.until_status("serve-old", reclaimedGPUs=1)
            [kill] = operator.logged("kill")
            assert (kill["finding"]["pid"], kill["cluster"]) == (orphan, "serve-old")
            assert kill["owner"] == {"kind": "RayService", "name": "serve"}
            assert alive(healthy)
            assert operator.metric("gcs_restarts_total") == 0

            site.kubectl("delete", "raycluster/serve-old")
            site.until_condition("Inspected", "ClusterGone", "serve-old")
            kept = site.report("serve-old")
            assert kept["status"]["reclaimedGPUs"] == 1
            assert "ownerReferences" not in kept["metadata"]
            about = ("--field-selector=involvedObject.kind=RayService,reason=LeakReaped",)
            [event] = until(lambda: site.plane.list("events", site.namespace, *about), "its Event")
            assert event["involvedObject"]["uid"] == service["metadata"]["uid"]
            until(lambda: "serve-old" not in operator.get("/metrics")[1], "its metrics to go")
            until(lambda: ray.cluster.port not in operator.peer_ports(), "its connection to close")
            assert new.cluster.port in operator.peer_ports()

    def test_a_pause_stops_the_sidecar_too_and_each_leak_has_one_reaper(
        self, site, ray, leaks, tmp_path
    ):
        load_strays(ray.driver)
        hung, orphan = ray.driver.run("hung_worker(deaf=False)"), leaks.release()
        site.stand_for(ray, annotations={"leasereaper.dev/paused-until": FAR_OFF, **ENFORCE})
        settings = {"namespace": site.namespace, "cluster": "ray", "ray_temp_dir": ray.node.folder}
        settings |= {"process_grace_seconds": 2, "graceful_shutdown_seconds": 1}
        settings |= {"exposed_grace_seconds": 1, "look_interval_seconds": 1}
        # A sidecar asks for its policy four times a sweep, and takes the operator's allowance for a
        # shutdown if that is the longer one.
        settings |= {"sweep_interval_seconds": 4}
        with (
            site.operator(graceful_shutdown_seconds=1) as operator,
            Service(tmp_path, "sidecar", operator_url=operator.url, **settings) as sidecar,
        ):
            operator.finding(pid=orphan, held_because="paused")
            sidecar.finding(pid=hung, held_because="paused")
            site.annotate(paused_until=None)
            operator.finding(pid=orphan, outcome="reaped")
            sidecar.finding(pid=hung, outcome="reaped")
            assert (operator.killed_pids(), sidecar.killed_pids()) == ([orphan], [hung])
            assert operator.metric("reaps_total") == sidecar.metric("reaps_total") == 1


@pytest.mark.long
def test_tls_from_a_secret_a_token_that_rotates_and_a_node_that_is_no_pod(site, tmp_path):
    tls = tls_environment(tmp_path / "tls")
    names = {"RAY_TLS_CA_CERT": "ca.crt", "RAY_TLS_SERVER_CERT": "tls.crt"}
    names |= {"RAY_TLS_SERVER_KEY": "tls.key"}
    site.secret(
        "tls", **{key: (tmp_path / "tls" / name).read_text() for name, key in names.items()}
    )
    site.secret("ray", auth_token="an-earlier-token")
    with ray_cluster(env=tls) as ray, site.operator():
        annotations = {"leasereaper.dev/tls-secret": "tls"}
        cluster = site.create("RayCluster", "ray", cluster_spec(ray.cluster.port), annotations)
        site.pod(cluster, "head", ray.cluster.head.ip, kuberay.token_from("ray"))
        site.until_condition("Inspected", "Unauthenticated")

        # It has the labels of a pod of the cluster, but another controller.
        site.pod(cluster | {"metadata": cluster["metadata"] | {"uid": "x"}}, "worker", ray.node.ip)
        site.secret("ray", auth_token=ray.cluster.env["RAY_AUTH_TOKEN"])
        assert ray.node.ip in site.until_condition("Inspected", "NotOwned")["message"]

        site.pod(cluster, "worker", ray.node.ip)
        site.until_condition("Inspected", "AllNodesInspected")


@pytest.mark.long
def test_a_grace_outlasts_the_longest_shutdown_that_its_reaper_knows_of(site, tmp_path):
    """The raylet's environment allows 300 s for a shutdown, and the head's pod 600 s."""

    def grace(reaper, pid):
        return reaper.finding(pid=pid, outcome="suspect")["evidence"]["grace_seconds"]

    with ray_cluster(env={SHUTDOWN: "300000"}) as ray:
        load_strays(ray.driver)
        hung, frozen = ray.driver.run("hung_worker(deaf=False)"), leak(ray)
        os.kill(frozen, signal.SIGSTOP)
        site.stand_for(ray, head_env=[{"name": SHUTDOWN, "value": "600000"}])
        here = {"ray_temp_dir": ray.node.folder, "look_interval_seconds": 1}
        here |= {"sweep_interval_seconds": 4}
        with site.operator() as operator:
            told = {"namespace": site.namespace, "cluster": "ray", "operator_url": operator.url}
            with (
                Service(tmp_path, "sidecar", **here) as alone,
                Service(tmp_path, "sidecar", **here | told) as sidecar,
            ):
                assert 600 < grace(operator, frozen) < 700
                assert 300 < grace(alone, hung) < 400
                until(lambda: 600 < grace(sidecar, hung) < 700, "the sidecar to be told")


@pytest.mark.long
def test_ipv6(tmp_path):
    require_root("IPv6")
    done = subprocess.run(
        ["unshare", "--net", sys.executable, "-m", "tests.kube.ipv6", tmp_path],
        env=environment(),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {"nodeAddress": "fd00::3", "gpus": 1}


@pytest.mark.long
def test_the_sidecar_uses_the_pods_own_token_where_ray_takes_kubernetes_tokens(tmp_path):
    require_root("Kubernetes tokens")
    command = ["unshare", "--mount", sys.executable, "-m", "tests.kube.kubernetes_tokens", tmp_path]
    subprocess.run(command, env=environment(), cwd=ROOT, check=True)
