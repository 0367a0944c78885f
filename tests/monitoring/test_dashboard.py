"""A real Prometheus scrapes two replicas and a sidecar through a real leak. Every panel is read."""

import contextlib
import json
import re
import subprocess
import time
from datetime import datetime

import pytest

from lease_reaper.account.states import GpuState
from tests.kube.site import Site, control_plane
from tests.monitoring.prometheus import DASHBOARD, PRICE, prometheus
from tests.support.control_plane import MINIMAL_RAY_CRDS
from tests.support.product import Service
from tests.support.tiers import ROOT, program
from tests.support.waiting import eventually, until

REPLICAS = {"replicas": 2, "leaderElectionEnabled": True}
HOLDERS = {"Actors": "actor", "Tasks": "task", "Placement groups": "placement-group"}
HOLDERS |= {"Leaks": "leak", "Unaccounted": "unaccounted", "Free": "free"}


def gpu_with(holder):
    table = {f"GPUs of each cluster: {x}": {"ray": int(y == holder)} for x, y in HOLDERS.items()}
    return table | {"GPUs by holder": {each: int(each == holder) for each in HOLDERS.values()}}


QUIET = {
    **gpu_with("free"),
    "Blocked by leaks": {"": 0},
    "Blocked work": {},
    "GPU-seconds lost": {},
    "Clusters": {"": 1},
    "GCS restarts": {},
    "GPUs leaked now": {"": 0},
    "GPUs reclaimed": {"": 0},
    "GPU-hours lost to leaks": {"": 0},
    "Cost of those hours": {"": 0},
    "Time to reclaim": {},
    "Nodes not inspected": {"": 0},
    "Leaked GPUs": {"ray": 0},
    "Reaps": {},
    "By cluster: Enforcing": {"ray": 0},
    "By cluster: GPUs leaked": {"ray": 0},
    "By cluster: GPUs reclaimed": {"ray": 0},
    "By cluster: GPU-hours lost": {"ray": 0},
    "By cluster: Reaps": {"ray": 0},
    "By cluster: GCS restarts": {"ray": 0},
    "What audit mode would reap": {},
    "Leaks that are not killed, and why": {},
    "Advice": {},
    "Other resources leaked": {},
    "Other resources reclaimed": {},
    "Leaders": {"": 1},
    "Clusters not inspected": {"": 0},
    "Open breakers": {"": 0},
    "Sidecars not inspecting": {"": 0},
    "Nodes": {"inspected": 2, "exposed": 0, "uninspected": 0},
}
LEAKING = {
    **gpu_with("leak"),
    "Blocked by leaks": {"": 1},
    "Blocked work": {"stale-lease": 1},
    "Advice": {"stale-request ray": 1},
    "GCS restarts": {"ray": 1},
    "By cluster: GCS restarts": {"ray": 1},
    "GPUs leaked now": {"": 1},
    "Leaked GPUs": {"ray": 1},
    "By cluster: GPUs leaked": {"ray": 1},
    "Other resources leaked": {"CPU": 1},
    "Nodes": {"inspected": 2, "exposed": 1, "uninspected": 0},
}
REAPED = {
    "Leaked GPUs": {"ray": 1},
    "Blocked work": {"stale-lease": 1},
    "GCS restarts": {"ray": 1},
    "By cluster: GCS restarts": {"ray": 1},
    "By cluster: Enforcing": {"ray": 1},
    "GPUs reclaimed": {"": 1},
    "By cluster: GPUs reclaimed": {"ray": 1},
    "Other resources reclaimed": {"CPU": 1},
    "Reaps": {"stale-lease reaped": 3},
    "By cluster: Reaps": {"ray": 3},
}


class Between:
    def __init__(self, least, most):
        self.bounds = least, most

    def __eq__(self, value):
        return self.bounds[0] <= value <= self.bounds[1]

    def __repr__(self):
        return f"Between{self.bounds}"


def lost(least, most):
    hours = Between(least / 3600, most / 3600)
    return {
        "GPU-hours lost to leaks": {"": hours},
        "By cluster: GPU-hours lost": {"ray": hours},
        "GPU-seconds lost": {"ray": Between(least, most)},
        "Cost of those hours": {"": Between(*(PRICE * bound for bound in hours.bounds))},
    }


def seconds_to_kill(line):
    killed, seen = map(datetime.fromisoformat, (line["time"], line["finding"]["first_seen"]))
    return (killed - seen).total_seconds()


class Scene:
    def __init__(self, stack, ray, folder):
        self.began = time.time()
        plane = stack.enter_context(control_plane(folder, ray_crds=MINIMAL_RAY_CRDS))
        self.site = site = Site(plane, folder)
        self.cluster = site.stand_for(ray)
        # The long Lease keeps the leader in place, however busy the machine is.
        self.leader = stack.enter_context(site.operator(REPLICAS, leader_election_lease_seconds=60))
        self.leader.until_inspected(2)
        self.standby = stack.enter_context(site.operator(REPLICAS))
        here = {"namespace": site.namespace, "cluster": "ray", "ray_temp_dir": ray.node.folder}
        here |= {"operator_url": self.standby.url, "look_interval_seconds": 1}
        here |= {"sweep_interval_seconds": 4}
        self.sidecar = stack.enter_context(Service(folder, "sidecar", **here))
        self.running = [self.leader, self.standby, self.sidecar]
        jobs = {"operator": [self.leader.listen, self.standby.listen], "pod": [self.sidecar.listen]}
        self.prometheus = stack.enter_context(prometheus(folder, **jobs))

    def until_only_the_leader_judges(self, exposed):
        leader = self.running[0]
        until(lambda: self.sidecar.metric("sidecar_inspecting"), "the sidecar to see")
        leader.until_inspected(2)
        until(lambda: leader.metric("nodes", state="exposed") == exposed, "the exposure")
        # In a failover the sidecar takes over, until the report says that the operator is back.
        self.site.until_status(nodesInspected=2)
        until(lambda: not self.sidecar.findings(), "the sidecar to leave its findings")

    def shows(self, expected, exposed, leaking_since=None):
        """Check each panel against its exact value, or against bounds that the test works out."""
        self.until_only_the_leader_judges(exposed)
        self.running[0].until_swept(1)

        def check():
            self.prometheus.catch_up(len(self.running))
            panels = self.prometheus.dashboard()
            for title in ("Oldest complete scan", "Scan time"):
                assert panels.pop(title) == {"": Between(1e-6, time.time() - self.began)}
            self.failed_reads = panels.pop("Failed reads")
            self.check_gpu_hours(panels, has_leaked=bool(leaking_since))
            growing = lost(2, time.time() - leaking_since) if leaking_since else {}
            assert panels == expected | growing

        # A scrape that fails on a stalled machine removes its series until the next scrape.
        eventually(check, timeout=60)

    def check_gpu_hours(self, panels, has_leaked):
        """The one GPU's hours in the graph and in the table agree, and fit in the test's time."""
        by_state, team = panels.pop("GPU-hours by state"), self.site.namespace
        assert team in panels["GPU-hours by team: Total"], "the first account comes after a scan"
        total = panels.pop("GPU-hours by team: Total")[team]
        by_team = {x: panels.pop(f"GPU-hours by team: {x.capitalize()}")[team] for x in GpuState}
        # The queries run one after another, while the counter goes on.
        assert by_state == pytest.approx(by_team, abs=10 / 3600)
        assert total == pytest.approx(sum(by_team.values()), abs=10 / 3600)
        assert total == Between(1 / 3600, (time.time() - self.began) / 3600)
        assert by_team["free"] > 0 == by_team["busy"]
        assert by_team["leaked"] > 0 or not has_leaked


@pytest.fixture
def scene(ray, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Scene(stack, ray, tmp_path)


@pytest.mark.long
def test_every_panel_is_right_through_audit_a_pause_enforce_and_a_change_of_leader(ray, scene):
    site, leader = scene.site, scene.leader
    scene.shows(QUIET, exposed=0)

    ray.occupy("A")
    ray.queue("B", "C", "D")
    site.replace_head(ray, scene.cluster)
    ray.give_up("B", "C", "D")
    # A leak that the sidecar saw too would be in the metrics of both.
    leader.finding(kind="stale-request")
    until(lambda: site.until_status(nodesInspected=2)["totals"]["gcsRestarts"], "the report")
    policy = f"/policy?namespace={site.namespace}&cluster=ray&fresh=true"
    until(lambda: json.loads(scene.standby.get(policy)[1])["operator_inspects_node"], "the answer")
    scene.until_only_the_leader_judges(exposed=1)
    released = time.time()
    ray.release("A")
    ray.queue("urgent")
    until(lambda: leader.finding(outcome="would-reap")["blocks"], "the blocked actor")
    leader.finding(kind="stale-request")
    audited = {"What audit mode would reap": {"stale-lease ray": 1}}
    scene.shows(QUIET | LEAKING | audited, exposed=1, leaking_since=released)
    errors = [each.metric("scan_errors_total") or 0 for each in scene.running]
    assert sum(scene.failed_reads.values()) == Between(1, sum(errors))

    site.annotate(mode="enforce", paused_until="2999-01-01T00:00:00Z")
    leader.finding(held_because="paused")
    held = {"Leaks that are not killed, and why": {"stale-lease ray paused": 1}}
    held |= {"By cluster: Enforcing": {"ray": 1}}
    scene.shows(QUIET | LEAKING | held, exposed=1, leaking_since=released)
    check_metrics(scene.running)

    site.annotate(paused_until=None)
    ray.until_started("urgent")
    ray.driver.run("ray.kill(actors['urgent'])")
    site.until_status(reclaimedGPUs=1)
    until(lambda: leader.metric("free_resources", resource="GPU"), "the GPU to be free")
    # The log's times are whole seconds.
    waited = sum(map(seconds_to_kill, leader.logged("kill")))
    reaped = QUIET | REAPED | lost(waited - 3, waited + 3)
    reaped["Time to reclaim"] = {"": Between(waited / 3 - 1, waited / 3 + 1)}
    scene.shows(reaped, exposed=0)
    assert ray.driver.until("free('GPU')", "the GPU") == 1
    assert scene.prometheus.dashboard(cluster="another")["GPUs reclaimed"] == {}
    # Query again with the step that Grafana uses for a range of one week.
    week = scene.prometheus.dashboard(step=900)
    for title in ("Leaked GPUs", "GPU-seconds lost", "Blocked work"):
        assert week[title] == reaped[title]

    scene.running.remove(leader)
    leader.process.terminate()
    leader.process.wait()
    scene.shows(reaped, exposed=0)

    for name in ("first", "second"):
        ray.occupy(name, "num_gpus=0")
    ray.queue("starved")
    scene.standby.finding(kind="starved-gpu")
    advised = {"Advice": {"starved-gpu ray": 1}}
    advised |= {"Blocked work": {"stale-lease": 1, "starved-gpu": 1}}
    scene.shows(reaped | advised, exposed=0)

    ray.cluster.head.kill()
    until(lambda: scene.standby.metric("inspected") == 0, "the loss of the GCS")
    scene.prometheus.catch_up(len(scene.running))
    assert green_in_the_top_row(scene.prometheus.dashboard()) == []
    assert len(green_in_the_top_row(QUIET)) == 4


def green_in_the_top_row(shown):
    def colour(panel):
        first, *steps = panel["fieldConfig"]["defaults"]["thresholds"]["steps"]
        value = shown[panel["title"]].get("", -1)
        return [first, *(each for each in steps if value >= each["value"])][-1]["color"]

    top = (panel for panel in DASHBOARD["panels"] if panel["gridPos"]["y"] == 0)
    return [panel["title"] for panel in top if colour(panel) == "green"]


def check_metrics(services):
    """Check that promtool accepts the metrics, and that the manual lists exactly these metrics."""
    names = set()
    for service in services:
        text = service.get("/metrics")[1]
        promtool = [program("Prometheus", "promtool"), "check", "metrics"]
        subprocess.run(promtool, input=text, text=True, check=True)
        names |= set(re.findall(r"# TYPE lease_reaper_(\w+) (\w+)", text))
    page = (ROOT / "docs/monitoring.md").read_text()
    assert names == set(re.findall(r"^\| `(\w+)` \| (\w+) ", page, re.MULTILINE))
