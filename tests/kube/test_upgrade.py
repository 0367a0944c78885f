"""The released operator and sidecar, taken from this repository's history, and this operator."""

import pytest

from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_PORT
from tests.kube.site import ENFORCE
from tests.support.local_ray import leak
from tests.support.product import Service
from tests.support.recipes import load_strays
from tests.support.tiers import released_files
from tests.support.waiting import until

PAUSED = {"leasereaper.dev/paused-until": "2999-01-01T00:00:00Z", **ENFORCE}


@pytest.fixture(params=["a28f81f"])
def released(request, tmp_path):
    """The variables with which `python -m lease_reaper` is that release."""
    return {"PYTHONPATH": str(released_files(tmp_path, "operator", request.param))}


@pytest.mark.long
def test_its_report_carries_on_and_its_sidecar_works_with_this_operator(
    site, ray, released, tmp_path
):
    load_strays(ray.driver)
    hung, orphan = ray.driver.run("hung_worker(deaf=False)"), leak(ray)
    site.stand_for(ray, annotations=PAUSED)
    site.kubectl("label", "pods", "--selector=ray.io/node-type=worker", f"{SIDECAR_LABEL}=true")
    with site.operator(env=released) as old:
        assert "not_scanning" not in old.document(), "This is not the released code."
        before = site.until_status(leakedGPUs=1)
    [held] = before["findings"]

    settings = {"namespace": site.namespace, "cluster": "ray", "ray_temp_dir": ray.node.folder}
    settings |= {"process_grace_seconds": 2, "graceful_shutdown_seconds": 1}
    settings |= {"exposed_grace_seconds": 1, "look_interval_seconds": 1}
    settings |= {"listen": f"{ray.node.ip}:{SIDECAR_PORT}", "env": released}
    with (
        site.operator() as operator,
        Service(tmp_path, "sidecar", operator_url=operator.url, **settings) as sidecar,
    ):
        assert "not_scanning" not in sidecar.document(), "This is not the released code."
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
