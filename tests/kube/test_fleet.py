"""The fleet's reports and commands on a real API server, for a user with only the role `view`."""

import csv
import io
import json
import time

import pytest

from lease_reaper.account.holders import Allocation
from lease_reaper.reports.gpu_convert import status_of
from lease_reaper.reports.gpu_usage import day_of, start_of
from lease_reaper.views.documents import timestamp
from tests.fleet import samples
from tests.fleet.test_stored_samples import REPORT, USAGE
from tests.kube.site import REPORTS_API, Site, cluster_spec
from tests.support import chart, product
from tests.support.control_plane import MINIMAL_RAY_CRDS, ControlPlane
from tests.support.tiers import released_files
from tests.support.waiting import until

HEADER = {"apiVersion": "leasereaper.dev/v1alpha1"}
OFTEN = {"gpu_report_interval_seconds": 1, "usage_interval_seconds": 1}


class WithControllers(ControlPlane):
    """A control plane that fills in the role `view`, and deletes objects whose owner has gone."""

    def _start(self):
        super()._start()
        self._spawn(
            "kube-controller-manager",
            *(f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"),
            "--controllers=clusterrole-aggregation-controller,garbage-collector-controller",
        )


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """A cluster that had the last release, and has then been upgraded as the manual says."""
    folder = tmp_path_factory.mktemp("fleet")
    with WithControllers(folder, ray_crds=MINIMAL_RAY_CRDS) as plane:
        where = ("--namespace", chart.NAMESPACE, "--create-namespace")
        plane.helm("install", chart.NAME, released_files(folder, f"charts/{chart.NAME}"), *where)
        plane.helm("upgrade", chart.NAME, chart.CHART, *where)
        for command in ("gpus", "usage"):
            done = product.run(command, "-A", "--kubeconfig", plane.kubeconfig)
            assert (done.returncode, done.stdout) == (2, "")
            assert "apply its CRDs after an upgrade" in done.stderr
        crds = chart.CHART / "crds"
        plane.kubectl("apply", "--server-side", "--force-conflicts", "--filename", crds)
        plane.install_crds(crds)
        yield plane


def viewer(site):
    """Returns a function that runs a command as a user with the role `view` in one namespace."""
    site.kubectl("create", "serviceaccount", "viewer")
    account = f"{site.namespace}:viewer"
    site.kubectl("create", "rolebinding", "v", "--clusterrole=view", f"--serviceaccount={account}")
    asked = ("auth", "can-i", "list", "gpuusages", f"--as=system:serviceaccount:{account}")
    until(lambda: site.kubectl(*asked, check=False).returncode == 0, "the role view")
    env = {"KUBECONFIG": str(site.plane.service_account_kubeconfig(site.namespace, "viewer"))}

    def run(*arguments, **settings):
        done = product.run(*arguments, env=env, **settings)
        print("$", *arguments, f"\n{done.stdout}{done.stderr}")
        return done

    return run


def grant(site, resources):
    """Let the viewer read more resources."""
    name, account = resources.partition(",")[0], f"{site.namespace}:viewer"
    site.kubectl("create", "role", name, "--verb=get,list", f"--resource={resources}")
    site.kubectl("create", "rolebinding", name, f"--role={name}", f"--serviceaccount={account}")
    asked = ("auth", "can-i", "list", name, f"--as=system:serviceaccount:{account}")
    until(lambda: site.kubectl(*asked, check=False).returncode == 0, f"the right to read {name}")


def store(site, name, allocation, age=0, labels=None, **status):
    read = time.time() - age
    status |= {"observedAt": timestamp(read), "staleAfter": timestamp(read + 3000), "team": "t"}
    metadata = {"namespace": site.namespace, "name": name, "labels": labels or {}}
    status = status_of(allocation).to_json() | status
    body = {**HEADER, "kind": "GpuReport", "metadata": metadata, "status": status}
    stored = site.kubectl("create", "--filename=-", "--output=json", stdin=json.dumps(body))
    # The CRD must declare every field, or the API server drops it.
    assert json.loads(stored.stdout)["status"] == status


def test_a_viewer_sees_the_holders_and_the_waiting_work_of_a_real_cluster(site, ray):
    job = site.create("RayJob", "train", {"rayClusterSpec": cluster_spec()})
    site.kubectl("label", "rayjob/train", "team=search")
    site.stand_for(ray, owner=job)
    run = viewer(site)
    ray.occupy("trainer")
    ray.queue("rollout")

    def reported():
        report = site.plane.read(f"{REPORTS_API}/namespaces/{site.namespace}/gpureports/ray")
        status = report["status"] if report else {}
        return status.get("complete") and status["waitingCount"] and status["gpus"]["unmeasured"]

    with site.operator(**OFTEN) as operator:
        until(reported, "a complete GpuReport")
        for arguments in (["gpus"], ["gpus", "rayjob/train"], ["why", "raycluster/ray"]):
            done = run(*arguments)
            assert all(name in done.stdout for name in ("trainer", "rollout"))
            assert ("GpuReport" in done.stdout) == (arguments != ["gpus"])
        [cluster] = json.loads(run("gpus", "-l", "team=search", "-o", "json").stdout)["clusters"]
        assert (cluster["team"], cluster["owner"]) == ("search", "rayjob/train")
        assert operator.metric("gpu_seconds_total", team="search", state="unmeasured") > 0
        headings, row = site.kubectl("get", "gpureports").stdout.splitlines()
        columns = dict(zip(headings.split(), row.split(), strict=True))
        assert (columns["TEAM"], columns["WAITING"], columns["COMPLETE"]) == ("search", "1", "true")
        requests = site.plane.requests_by(site.namespace, "viewer")
        allowed = [each for each in requests if each["responseStatus"]["code"] < 300]
        read = {each["objectRef"]["resource"] for each in allowed}
        assert read == {"gpureports", "leasereports"}

        # Many teams may also read their RayClusters, and some their Secrets, but forward no port.
        for resources in ("rayclusters,rayjobs", "secrets"):
            grant(site, resources)
            done = run("gpus", "raycluster/ray")
            assert (done.returncode, "from the operator's GpuReport" in done.stdout) == (0, True)

    # Kubernetes deletes the report with its cluster, even while no operator runs.
    site.kubectl("delete", "rayjob/train", "raycluster/ray", "--ignore-not-found")
    until(lambda: not site.plane.list("gpureports", site.namespace), "the report to go")
    [group] = json.loads(run("usage", "--by", "cluster", "-o", "json").stdout)["groups"]
    assert group["name"] == f"{site.namespace}/rayjob/train"
    assert group["gpu_hours"]["unmeasured"] > 0


def test_a_viewer_sees_nothing_of_another_team(site, tmp_path):
    other, run = Site(site.plane, tmp_path), viewer(site)
    store(other, "theirs", samples.account())
    elsewhere = ("-n", other.namespace)
    for arguments in (("gpus", "-A"), ("usage", *elsewhere), ("gpus", "theirs", *elsewhere)):
        done = run(*arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert "You may not list" in done.stderr or "forbidden" in done.stderr
    done = run("gpus")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"No GpuReports in the namespace {site.namespace}" in done.stderr
    assert "No GpuReport of the cluster can be read either" in run("gpus", "theirs").stderr


def test_a_cluster_with_no_report_makes_the_fleet_incomplete(site):
    def without_a_report():
        done = run("gpus", "-o", "json")
        names = [x["name"] for x in json.loads(done.stdout)["clusters"] if x["gpus"] is None]
        assert (done.returncode, done.stderr.count("has no GpuReport")) == (2, len(names))
        return names

    run = viewer(site)
    store(site, "good", Allocation("GPU", [samples.node(1)]))
    for name, status in (("refused", {}), ("deleted", {"goneSince": timestamp(time.time())})):
        metadata = {"namespace": site.namespace, "name": name}
        site.plane.apply({**HEADER, "kind": "LeaseReport", "metadata": metadata, "status": status})
    assert without_a_report() == ["refused"]
    for name in ("good", "refused", "unwatched"):
        site.create("RayCluster", name, cluster_spec())
    grant(site, "rayclusters")
    assert without_a_report() == ["refused", "unwatched"]


def test_a_stale_or_incomplete_report_says_so(site):
    run, idle = viewer(site), samples.node(1, [samples.actor("notebook", [0], samples.IDLE)])
    store(site, "good", Allocation("GPU", [idle]), labels={"tier": "prod"})
    store(site, "old", Allocation("GPU", [idle]), age=10_000)
    store(site, "partial", samples.account())
    done = run("gpus")
    assert done.returncode == 2
    assert all(word in done.stdout for word in ("(stale)", "(incomplete)", "12 uninspected"))
    assert "old: The report is stale: it is 2h old" in done.stderr
    assert run("gpus", "-l", "tier=prod", address="127.0.0.1:1").returncode == 0
    assert "is not a label selector" in run("gpus", "-l", "a b").stderr
    done = run("gpus", "raycluster/old", "-o", "json")
    [node] = json.loads(done.stdout)["nodes"]
    assert (done.returncode, node["holders"][0]["use"]["state"]) == (2, "unknown")


def test_the_crds_keep_every_field_of_the_stored_samples(site):
    for sample in (REPORT, USAGE):
        metadata = {"namespace": site.namespace, "name": sample["metadata"]["name"]}
        [stored] = site.plane.apply(sample | {"metadata": metadata})
        assert stored["status"] == sample["status"]


def test_the_report_of_2000_nodes_fits_in_etcd(site):
    full = [samples.actor(f"<actor-{n}>", [n]) for n in range(8)]
    waiting = [samples.waiting(f"w{n}") for n in range(300)]
    store(site, "huge", Allocation("GPU", [samples.node(n, full) for n in range(2000)], waiting))


def test_usage_is_summed_priced_and_exported(site):
    today = start_of(day_of(time.time()))
    rows = [{"gpuSeconds": 7200, "user": "=SUM(A1)"}, {"gpuSeconds": 3600, "state": "idle"}]
    for days in (2, 20):
        start = today - days * samples.DAY
        record = samples.record(site.namespace, [(start, start + samples.DAY)], rows, madeUp=True)
        site.plane.apply({**HEADER, "kind": "GpuUsage", **record.to_json()})
    run = viewer(site)
    table = run("usage", "--price", "h100=2").stdout
    assert all(text in table for text in ("6.00", "IDLE COST", "made up", "Missing: "))
    exported = run("usage", "--by", "user", "--since", "30d", "-o", "csv").stdout
    hours = {x["user"]: x["gpu_hours"] for x in csv.DictReader(io.StringIO(exported))}
    assert hours == {"'=SUM(A1)": "4", "alice": "2"}
    assert run("usage", "--since", "1h").returncode == 2
