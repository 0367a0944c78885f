"""`LeaseReport`s in a real API server, and `lease-reaper report`."""

import csv
import json
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import ANY

import pytest

from lease_reaper.kube.api import Resource
from lease_reaper.kube.objects import Cluster
from lease_reaper.reports import store as report_store
from lease_reaper.reports.models import ReportStatus
from lease_reaper.reports.store import LeaseReportStore
from lease_reaper.views.documents import timestamp
from tests.kube.site import cluster_spec
from tests.support import product
from tests.support.tiers import ROOT

STORED = ROOT / "tests/data/reports"


def store(site, version="v1alpha1", name="ray", **changes):
    body = json.loads((STORED / f"{version}.json").read_text())
    body["metadata"] = {"namespace": site.namespace, "name": name}
    body["status"] |= changes
    site.kubectl("create", "--filename=-", stdin=json.dumps(body))
    return body["status"]


def report(site, *flags):
    return product.run("report", *flags, env={"KUBECONFIG": str(site.plane.kubeconfig)})


@pytest.mark.parametrize("version", [path.stem for path in STORED.iterdir()])
def test_a_stored_report_opens_whole_and_its_history_carries_on(site, version):
    stored = store(site, version)
    assert site.report()["status"] == stored
    [printed] = json.loads(report(site, "-n", site.namespace, "-o", "json").stdout)["reports"]
    assert printed["findings"] == stored["findings"]

    site.create("RayCluster", "ray", cluster_spec())
    with site.operator():
        site.until_condition("Inspected", "Dormant")
    history = ("totals", "reclaimedGPUs", "recentReaps", "countedSidecarReaps")
    after = site.report()["status"]
    would_reap = [each for each in stored["findings"] if each["outcome"] == "would-reap"]
    endings = Counter(stored["totals"].pop("wouldBeReaps", {}))
    endings["cluster-gone"] += len(would_reap)
    assert after["totals"].pop("wouldBeReaps", {}) == +endings
    assert [after[field] for field in history] == [stored[field] for field in history]
    # The report belonged to an earlier cluster, so its current leaks have become past findings.
    leaks = [each for each in stored["findings"] if each["outcome"] != "advice"]
    ended, earlier = after["pastFindings"][: len(leaks)], after["pastFindings"][len(leaks) :]
    assert earlier == stored["pastFindings"]
    closed = {"ended": ANY, "ending": "cluster-gone"}
    assert ended == [each | closed for each in leaks]


def test_the_four_formats_and_the_kubectl_plugin(site):
    store(site, lastScanTime=timestamp(time.time() - 150))
    here = ("-n", site.namespace)
    table = report(site, *here).stdout
    row = next(line for line in table.splitlines() if site.namespace in line).split()
    assert row[1:9] == ["ray", "RayService/serve", "audit", "2/3", "2", "2.50", "1.5", "3"]
    assert "Node 10.244.0.9 (7e7e7e7e7e7e) was not inspected." in table

    rows = csv.DictReader(report(site, *here, "--output", "csv").stdout.splitlines())
    assert [(row["state"], row["pid"], row["gpus"]) for row in rows] == [
        *(("current", "301", "1"), ("current", "302", "1")),
        *(("reaped", "259", "1"), ("ended", "120", "1")),
    ]
    everywhere = json.loads(report(site, "-A", "--output", "json").stdout)["reports"]
    assert site.namespace in [each["namespace"] for each in everywhere]

    markdown = report(site, *here, "--output", "markdown").stdout
    assert "**2 GPU leaked now**, 2.50 GPU-hours lost" in markdown
    assert "## What enforce would reap" in markdown
    site.create("RayService", "serve", {"rayClusterConfig": cluster_spec()})
    [command] = [line for line in markdown.splitlines() if line.startswith("kubectl ")]
    site.plane.kubectl(*command.split()[1:])
    service = site.plane.get("rayservice", "serve", site.namespace)
    assert service["metadata"]["annotations"] == {"leasereaper.dev/mode": "enforce"}

    kubectl = ROOT / ".tools/kube/bin/kubectl"
    path = f"PATH={Path(sys.executable).parent}"
    assert site.plane.run("env", path, kubectl, "lease-reaper", *here).stdout[:300] == table[:300]


def test_reports_can_be_filtered_by_name_and_by_time(site):
    stored = store(site)
    store(site, name="other", owner={"kind": "RayJob", "name": "nightly"})

    def shown(*arguments):
        done = report(site, "-n", site.namespace, "-o", "json", *arguments)
        return {each["name"]: each for each in json.loads(done.stdout)["reports"]}

    names = ("ray", "raycluster/ray", "serve", "RayService/serve", "rayjob/nightly")
    assert [list(shown(name)) for name in names] == [["ray"]] * 4 + [["other"]]
    [reap] = stored["recentReaps"]
    assert shown("ray", "--since", reap["changed"])["ray"]["recentReaps"] == [reap]
    recent = shown("ray", "--since", "1h30m")["ray"]
    assert (recent["recentReaps"], recent["findings"]) == ([], stored["findings"])
    for arguments, said in (["rya"], "no LeaseReport of raycluster/rya"), (["--since=3"], "7d"):
        done = report(site, "-n", site.namespace, *arguments)
        assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (2, 1, True)


def test_a_stale_report_is_flagged_and_no_word_is_broken_in_80_columns(site):
    store(site, lastScanTime=timestamp(time.time() - 3 * 3600))
    markdown = report(site, "-n", site.namespace, "-o", "markdown").stdout
    assert "**2 GPU leaked when last scanned, up to 3h ago**" in markdown
    env = {"KUBECONFIG": str(site.plane.kubeconfig), "COLUMNS": "80"}
    narrow = product.run("report", "-n", site.namespace, env=env).stdout
    tables = narrow.partition("\n1. ")[0]
    assert max(map(len, tables.splitlines())) <= 80
    words = report(site, "-n", site.namespace).stdout.replace("─", "").split()
    assert set(words) <= set(narrow.split())
    assert "3h ago (stale)" in tables


def test_no_reports_is_no_error(site):
    done = report(site)
    assert (done.returncode, done.stdout) == (0, "")
    assert "No LeaseReports in the namespace default. Try -A" in done.stderr


async def test_a_report_is_written_only_on_a_change_or_at_the_heartbeat(site, api, monkeypatch):
    file = LeaseReportStore(
        api, Cluster.read(site.create("RayCluster", "ray", cluster_spec())), lambda: True
    )

    async def writes_after(second, mode):
        totals = {"leakedSeconds": {"GPU": second}, "watchedSeconds": second}
        moving = {"lastScanTime": timestamp(second), "totals": totals}
        await file.write(ReportStatus(mode=mode, **moving))
        return site.report()["metadata"]["generation"]

    modes = ["audit", "audit", "enforce", "enforce"]
    assert [await writes_after(*each) for each in enumerate(modes)] == [1, 1, 2, 2]
    monkeypatch.setattr(report_store, "_HEARTBEAT_SECONDS", 0)
    assert await writes_after(9, "enforce") == 3


async def test_the_report_of_a_gone_cluster_goes_at_once_if_empty_and_else_in_30_days(site, api):
    def days_ago(days):
        return timestamp(time.time() - days * 86400)

    store(site, name="empty", findings=[], recentReaps=[], pastFindings=[], totals={})
    store(site, name="just-gone")
    store(site, name="recent", goneSince=days_ago(29))
    store(site, name="old", goneSince=days_ago(31))
    store(site, name="unnoticed")
    site.create("RayCluster", "unnoticed", cluster_spec())

    await report_store.tidy(api, [site.namespace], lambda _: False)
    reports = site.plane.list("leasereports", site.namespace)
    left = {each["metadata"]["name"]: each["status"] for each in reports}
    gone = {name: "goneSince" in status for name, status in left.items()}
    assert gone == {"just-gone": True, "recent": True, "unnoticed": False}
    assert [each["pid"] for each in left["just-gone"]["pastFindings"]] == [301, 302, 120]
    assert left["just-gone"]["leakedGPUs"] == 0
    for name in ("just-gone", "recent"):
        row = site.kubectl("get", "lr", name, "--no-headers").stdout.split()
        assert (row[1], row[-2:]) == ("gone", ["Gone", "serve"])


async def test_a_deleted_report_is_written_anew_and_only_a_missing_crd_is_blamed(
    site, api, caplog, monkeypatch
):
    file = LeaseReportStore(
        api, Cluster.read(site.create("RayCluster", "ray", cluster_spec())), lambda: True
    )
    await file.write(ReportStatus(mode="audit"))
    site.kubectl("delete", "leasereport/ray")
    for _ in range(2):
        await file.write(ReportStatus(mode="enforce"))
    assert site.report()["status"]["mode"] == "enforce"
    assert caplog.messages == []

    monkeypatch.setattr(report_store, "REPORTS", Resource("leasereaper.dev/v0", "leasereports"))
    for _ in range(3):
        await file.write(ReportStatus(mode="audit"))
    [warning] = caplog.messages
    assert warning.endswith("Is the LeaseReport CRD installed?")


@pytest.mark.parametrize("changes", [{}, {"goneSince": timestamp(0)}], ids=["kept", "expired"])
async def test_a_report_deleted_during_the_clean_up_does_not_block_the_others(site, api, changes):
    store(site, name="a", **changes)
    store(site, name="b")

    def in_use(place):
        if place[1] == "a":
            site.kubectl("delete", "leasereport/a")
        return False

    await report_store.tidy(api, [site.namespace], in_use)
    assert "goneSince" in site.plane.get("leasereport", "b", site.namespace)["status"]
