"""An upgrade from the last release, whose operator and sidecar come from the git history."""

import pytest

from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_PORT
from tests.kube.site import ENFORCE, cluster_spec
from tests.support.local_ray import leak
from tests.support.product import Service
from tests.support.recipes import load_strays
from tests.support.tiers import released_environment
from tests.support.waiting import until

PAUSED = {"leasereaper.dev/paused-until": "2999-01-01T00:00:00Z", **ENFORCE}


@pytest.fixture
def released(tmp_path):
    return released_environment(tmp_path)


def test_a_breaker_that_the_released_operator_kept_open_stays_open(site, released):
    site.create("RayCluster", "ray", cluster_spec(), ENFORCE)
    with site.operator(env=released):
        site.until_condition("Inspected", "Dormant")
    opened = '--patch={"status": {"breaker": {"open": true}, "totals": {"reaps": 7}}}'
    site.kubectl("patch", "leasereport/ray", "--type=merge", opened)
    with site.operator(env=released):
        site.until_condition("KillsHeld", "BreakerOpen")
    before = site.report()["status"]

    with site.operator():
        # The released operator does not write this condition.
        site.until_condition("ManualReapsHeld", "BreakerOpen")
    after = site.report()["status"]
    assert after["totals"]["reaps"] == 7
    del before["conditions"]
    assert {field: after[field] for field in before} == before


@pytest.mark.long
def test_the_released_report_is_continued_and_the_released_sidecar_still_works(
    site, ray, released, tmp_path
):
    load_strays(ray.driver)
    hung, orphan = ray.driver.run("hung_worker(deaf=False)"), leak(ray)
    site.stand_for(ray, annotations=PAUSED)
    site.kubectl("label", "pods", "--selector=ray.io/node-type=worker", f"{SIDECAR_LABEL}=true")
    with site.operator(env=released):
        before = site.until_status(leakedGPUs=1)
    [held] = [each for each in before["findings"] if each.get("pid") == orphan]

    settings = {"namespace": site.namespace, "cluster": "ray", "ray_temp_dir": ray.node.folder}
    settings |= {"process_grace_seconds": 2, "graceful_shutdown_seconds": 1}
    settings |= {"exposed_grace_seconds": 1, "look_interval_seconds": 1}
    settings |= {"listen": f"{ray.node.ip}:{SIDECAR_PORT}", "env": released}
    with (
        site.operator() as operator,
        Service(tmp_path, "sidecar", operator_url=operator.url, **settings) as sidecar,
    ):
        operator.finding(pid=orphan, held_because="paused", first_seen=held["firstSeen"])
        sidecar.finding(pid=hung, held_because="paused")
        site.until_condition("SidecarsInspecting", "AllSidecarsInspecting")

        site.annotate(paused_until=None)
        ray.until_started("B")
        until(lambda: site.report()["status"]["totals"]["reaps"] == 2, "both reaps", interval=0.5)
        after = site.until_status(reclaimedGPUs=1, leakedGPUs=0)
        assert (operator.killed_pids(), sidecar.killed_pids()) == ([orphan], [hung])
    reaps = {each["seenBy"]: each for each in after["recentReaps"]}
    assert (reaps["operator"]["firstSeen"], reaps["sidecar"]["pid"]) == (held["firstSeen"], hung)

    async def reaper_on_record(client, _):
        return (await client.worker_row(held["workerID"])).reaped_by

    until(lambda: ray.read(reaper_on_record), "the GCS to record who ended the worker")
