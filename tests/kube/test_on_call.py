"""The path from an alert to a fix, on real Ray, a real API server and a real Prometheus.

Each command is taken from the text that a person would read, and run as it is printed.
"""

import json
import re
import shlex

import pytest

from tests.monitoring.prometheus import prometheus
from tests.support import product
from tests.support.kubelet import kubelet
from tests.support.local_ray import QUICK, alive, leak, ray_cluster
from tests.support.recipes import until_dump
from tests.support.setup_failures import setting_up
from tests.support.waiting import until

H100 = {"accelerator_type:H100": 1}


def as_a_submitted_job(ray):
    """Connect the driver again, with the metadata that the Jobs API gives a job."""
    metadata = {"job_submission_id": "nightly-7", "user": "alice", "api_key": "s3cret"}
    with setting_up():
        ray.driver.run(
            f"ray.shutdown()\nconfig = ray.job_config.JobConfig(metadata={metadata})\n"
            "_ = ray.init(sys.argv[1], _node_ip_address=sys.argv[2], job_config=config)"
        )


def command_in(text):
    [command] = re.findall(r"`lease-reaper (.*?)`", text)
    return shlex.split(command)


def run(site, *arguments):
    return product.run(*arguments, env={"KUBECONFIG": str(site.plane.kubeconfig)}, **QUICK)


def row_of_kubectl_get(site):
    headings, cells = site.kubectl("get", "lr").stdout.splitlines()
    starts = {each[0]: each.start() for each in re.finditer(r"\S+( \S+)*", headings)}
    return {heading: cells[start:].partition(" ")[0] for heading, start in starts.items()}


def message_of(site, reason):
    site.until_event(reason)
    events = site.plane.list("events", site.namespace)
    return next(each["message"] for each in events if each["reason"] == reason)


@pytest.fixture
def ray():
    with ray_cluster(H100) as scenario:
        as_a_submitted_job(scenario)
        yield scenario


def test_a_leak_leads_from_its_alert_to_a_reap_and_to_its_ending_in_the_report(site, ray):
    orphan = leak(ray, "rollout")
    site.stand_for(ray, nodeName=site.namespace)
    site.kubectl("label", "raycluster/ray", "team=research")
    site.kubectl("label", "pods", "--selector=ray.io/node-type=worker", "ray.io/group=gpu")
    arguments = ["raycluster/ray", "-n", site.namespace]
    with (
        kubelet(site.plane, site.namespace),
        site.operator() as operator,
        prometheus(site.folder, reaper=[operator.listen]) as server,
    ):
        alert = server.until_alert("RayLeaseLeakBlocksWork", "firing")["annotations"]["summary"]
        assert "1 GPU leaked" in alert

        status = site.until_status(blockedRequests=1, leakedGPUs=1)
        stored, event = status["findings"][0], message_of(site, "LeakFound")
        names = [stored[key] for key in ("team", "workerGroup", "gpuModel")]
        assert names == ["research", "gpu", "H100"]
        assert f"on node {stored['pod']}" in event
        assert "team research. Its node has worker group gpu, GPU model H100." in event
        logged = next(x["finding"] for x in operator.logged("finding") if x["finding"]["pid"])
        assert (logged["team"], logged["gpu_model"]) == ("research", "H100")

        row = row_of_kubectl_get(site)
        assert (row["STATE"], row["BLOCKED"], row["LEAKED GPUS"]) == ("Leaking", "1", "1")
        described = site.kubectl("describe", "lr", "ray").stdout
        heading, first = described.partition("\nStatus:\n")[2].splitlines()[:2]
        assert heading.strip() == "Action Needed:"
        assert first.strip().startswith("Leak: stale-lease holds 1 GPU, 1 CPU on ray-worker-")
        assert "s3cret" not in operator.output + described

        warning = server.until_alert("RayLeaseLeak")["annotations"]["summary"]
        table = run(site, *command_in(warning)).stdout
        # The alert was pending for 15 s, so the actor has waited for longer than that.
        assert "It blocks actor rollout (job nightly-7, user alice)" in table
        waited = re.search(r"blocks actor rollout.*?, waiting for (at least )?(\d+)(s|m)", table)
        assert waited[3] == "m" or int(waited[2]) >= 15

        for text in (alert, event, first, table):
            assert command_in(text) == ["scan", *arguments]
        checked = run(site, *command_in(alert))
        assert (checked.returncode, alive(orphan)) == (1, True)
        assert "team research" in checked.stdout
        reaped = run(site, *command_in(alert), "--enforce")
        assert reaped.returncode == 0
        ray.until_started("rollout")

        def endings():
            return site.report()["status"]["totals"].get("wouldBeReaps")

        until(lambda: endings() == {"reaped-by-a-person": 1}, "the report to have the ending")
        [report] = json.loads(run(site, "report", *arguments, "-o", "json").stdout)["reports"]
    assert report["audit"]["wouldBeReaps"] == {"reaped-by-a-person": 1}
    assert report["audit"]["daysWatched"] > 0


@pytest.mark.long
def test_advice_that_blocks_work_has_an_alert_and_shows_in_kubectl_get(site, ray):
    with setting_up():
        ray.driver.run(
            "import time\n"
            "@ray.remote(num_cpus=0.1, max_retries=0)\n"
            "def train(argument): time.sleep(3600)\n"
            "@ray.remote(num_cpus=0.1)\n"
            "class Owner:\n"
            "    def submit(self):\n"
            "        self.task = train.remote(ray.put(bytes(30_000_000)))\n"
            "        return os.getpid()\n"
            "owners = [Owner.remote() for _ in range(2)]\n"
            "pids = ray.get([each.submit.remote() for each in owners])"
        )
        until_dump(ray, lambda dump: len(dump.leases) == 4, "two tasks to pin their arguments")
        ray.driver.run("waits = train.options(num_gpus=1).remote(ray.put(bytes(15_000_000)))")
        until_dump(ray, lambda dump: dump.waiting_for_memory, "a third task to wait")
        ray.driver.run("for pid in pids: os.kill(pid, 9)")
    site.stand_for(ray)
    with site.operator() as operator, prometheus(site.folder, reaper=[operator.listen]) as server:
        alert = server.until_alert("RayWorkBlocked")
        assert alert["labels"]["kind"] == "pinned-arguments"
        status = site.until_status(state="WorkBlocked")
        row = row_of_kubectl_get(site)
        assert (row["STATE"], row["BLOCKED"], row["LEAKED GPUS"]) == ("WorkBlocked", "1", "0")
        for text in (alert["annotations"]["summary"], *status["actionNeeded"]):
            printed = run(site, *command_in(text)).stdout
            assert "It blocks task" in printed
            assert "Only a new raylet frees them" in printed


@pytest.mark.long
def test_a_findings_submission_id_and_user_reach_the_report_the_log_and_the_event(site, ray):
    with setting_up():
        ray.driver.run("group = ray.util.placement_group([{'GPU': 1}])\nassert group.wait(60)")
    site.stand_for(ray)
    with site.operator(idle_placement_group_seconds=3) as operator:
        assert "It belongs to job nightly-7, user alice" in message_of(site, "GpuIdle")
        [stored] = until(lambda: site.report()["status"]["findings"], "the finding")
        [logged] = [each["finding"] for each in operator.logged("finding")]
    assert (stored["submissionID"], stored["user"]) == ("nightly-7", "alice")
    assert (logged["submission_id"], logged["user"]) == ("nightly-7", "alice")
    assert "s3cret" not in operator.output


@pytest.mark.parametrize("command", ["gpus", "scan", "watch", "report"])
def test_a_bare_name_is_a_rayclusters_name_in_every_command(site, command):
    done = run(site, command, "research", "-n", site.namespace)
    assert done.returncode == 2
    assert f"raycluster/research in the namespace {site.namespace}" in done.stderr
