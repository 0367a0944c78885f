"""The path from an alert to a fix, on real Ray, a real API server and a real Prometheus.

Each command is taken from the text that a person would read, and run as it is printed.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.monitoring.prometheus import prometheus
from tests.support import product
from tests.support.local_ray import alive, leak, ray_cluster
from tests.support.recipes import until_dump
from tests.support.setup_failures import setting_up
from tests.support.tiers import ROOT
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
    return product.run(*arguments, env={"KUBECONFIG": str(site.plane.kubeconfig)})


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


def test_the_alert_the_event_and_the_report_of_a_leak_say_whose_it_is_and_what_to_run(site, ray):
    orphan = leak(ray, "rollout")
    site.stand_for(ray)
    site.kubectl("label", "raycluster/ray", "team=research")
    site.kubectl("label", "pods", "--selector=ray.io/node-type=worker", "ray.io/group=gpu")
    arguments = ["raycluster/ray", "-n", site.namespace]
    with site.operator() as operator, prometheus(site.folder, reaper=[operator.listen]) as server:
        alert = server.until_alert("RayLeaseLeakBlocksWork", "firing")["annotations"]["summary"]
        assert "1 GPU leaked" in alert
        assert command_in(alert) == ["scan", *arguments]

        [stored] = [x for x in site.until_status(blockedRequests=1)["findings"] if x.get("pid")]
        event = message_of(site, "LeakFound")
        print(event, json.dumps(site.report()), sep="\n")
        assert command_in(event) == ["scan", *arguments]
        assert f"on node {stored['pod']}" in event
        assert "Its node has worker group gpu, GPU model H100." in event
        assert "team research." in event
        names = [stored[key] for key in ("team", "workerGroup", "gpuModel")]
        assert names == ["research", "gpu", "H100"]
        [logged] = [x for x in operator.logged("finding") if x["message"] == event]
        assert logged["finding"]["gpu_model"] == "H100"

        row = row_of_kubectl_get(site)
        assert (row["STATE"], row["BLOCKED"], row["LEAKED GPUS"]) == ("Leaking", "1", "1")
        described = site.kubectl("describe", "lr", "ray").stdout
        heading, first = described.partition("\nStatus:\n")[2].splitlines()[:2]
        assert heading.strip() == "Action Needed:"
        assert first.strip().startswith("Leak: stale-lease holds 1 GPU, 1 CPU on ray-worker-")

        table = run(site, *command_in(server.until_alert("RayLeaseLeak")["annotations"]["summary"]))
        print(described, site.kubectl("get", "lr").stdout, table.stdout)
        print(run(site, "report", *arguments, "-o", "markdown").stdout)
        # The alert has waited for 15 s before it fired, and so has the actor.
        waited = re.search(
            r"It blocks actor rollout.*, waiting for (at least )?(\d+)(s|m)", table.stdout
        )
        assert int(waited[2]) * (60 if waited[3] == "m" else 1) >= 15
        assert command_in(table.stdout) == ["scan", *arguments]
        assert "s3cret" not in operator.output + described
        assert alive(orphan)

        address = ("--address", ray.cluster.address)
        scanned = product.run("scan", *address, "-o", "json", env=ray.cluster.env).stdout
        [found] = [each for each in json.loads(scanned)["findings"] if each["pid"]]
        again = product.run(*command_in(found["next_step"]), env=ray.cluster.env)
        assert (again.returncode, alive(orphan)) == (1, True)
        reaping = product.run(*command_in(found["next_step"]), "--enforce", env=ray.cluster.env)
        print(again.stderr, again.stdout, reaping.stderr, reaping.stdout)
        ray.until_started("rollout")

        until(lambda: site.report()["status"]["pastFindings"], "the report to show the end")
        [report] = json.loads(run(site, "report", "ray", *arguments[1:], "-o", "json").stdout)[
            "reports"
        ]
        print(run(site, "report", *arguments).stdout)
        assert report["audit"]["wouldBeReaps"] == {"reaped": 1}
        assert report["audit"]["daysWatched"] > 0
        assert "actionNeeded" not in report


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
def test_the_runbooks_check_of_a_stale_lease_tells_a_healthy_worker_from_a_leak():
    runbook = (ROOT / "docs/runbook.md").read_text()
    [command] = re.findall(r"`ray (list actors .*?)`", runbook)
    with ray_cluster({"cpus": 3, "gpus": 1}, dashboard=True) as ray:
        healthy = ray.occupy("healthy", "num_gpus=0")
        orphan = leak(ray)

        def pids():
            program = Path(sys.executable).with_name("ray")
            env = ray.cluster.env | {"RAY_ADDRESS": ray.cluster.address}
            shell = ["bash", "-c", f"{program} {command}"]
            done = subprocess.run(shell, env=env, capture_output=True, text=True, timeout=120)
            print(done.stdout, done.stderr)
            return done.returncode == 0 and done.stdout.split()

        words = until(pids, "the dashboard to list the actors")
        assert (str(healthy) in words, str(orphan) in words) == (True, False)
        assert alive(orphan)


@pytest.mark.parametrize("command", ["gpus", "scan", "watch", "report"])
def test_a_bare_name_is_a_rayclusters_name_in_every_command(site, command):
    done = run(site, command, "research", "-n", site.namespace)
    assert done.returncode == 2
    assert f"raycluster/research in the namespace {site.namespace}" in done.stderr
