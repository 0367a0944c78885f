"""Tests of the whole operator in the simulation, with scripted faults instead of random ones."""

import asyncio
import functools
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from lease_reaper.controller import operator
from lease_reaper.controller.metrics import OperatorMetrics
from lease_reaper.kube.api import CLUSTERS, EVENTS, REPORTS, ApiError
from lease_reaper.reports.display import Report
from lease_reaper.views.metrics import Metrics, SidecarMetrics
from tests.simulation.network import InjectedBug
from tests.simulation.platform import PLACE, Platform, on_virtual_time
from tests.support.product import total


def scenario(mode="enforce"):
    """Decorate a test method, to run it on a platform with one worker node and no replica yet."""

    def decorate(test):
        @functools.wraps(test)
        def run(self, **arguments):
            async def main():
                async with Platform(mode=mode) as self.platform:
                    self.ray, self.node = self.platform.ray, self.platform.add_node()
                    await test(self, **arguments)

            on_virtual_time(main)

        return run

    return decorate


class Scenario:
    def metric(self, replica, name, **labels):
        collectors = Metrics(replica.operator.statuses), OperatorMetrics(replica.operator)
        return total(b"".join(map(generate_latest, collectors)).decode(), name, **labels)

    @property
    def inspected(self):
        return self.platform.condition("Inspected")["reason"]

    @property
    def reported(self):
        findings = self.platform.report["findings"]
        return [(each["outcome"], each.get("heldBecause"), each["seenBy"]) for each in findings]

    def fail_reports(self, replica, error, writes_only=True):
        """Make the replica's requests for reports fail, until `self.failing` is cleared."""
        carry, self.failing = replica.link.carry, True

        async def failing(resource, request, writes=False):
            if self.failing and resource is REPORTS and (writes or not writes_only):
                raise error
            return await carry(resource, request, writes)

        replica.link.carry = failing

    async def until(self, condition):
        async with asyncio.timeout(1000):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.05)


class TestLeadership(Scenario):
    @scenario()
    async def test_scanning_resumes_after_a_pod_changes_during_a_slow_renewal(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        replica.link.lease_delays = [6, 4]
        await self.until(lambda: not replica.leads)
        self.platform.touch_a_pod()
        await asyncio.sleep(30)
        assert not any("no longer" in record.getMessage() for record in self.platform.records)
        process = self.ray.orphan(self.node)
        await asyncio.sleep(250)
        assert (process.alive, self.platform.report["totals"]["reaps"]) == (False, 1)

    @scenario()
    async def test_a_standby_and_a_leader_that_cannot_list_are_not_complete(self):
        leader = self.platform.start_replica()
        await asyncio.sleep(10)
        standby = self.platform.start_replica()
        await asyncio.sleep(30)
        assert leader.findings()["complete"]
        assert not standby.findings()["complete"]
        assert "not the leader" in standby.findings()["not_scanning"]
        assert [self.metric(x, "unscanned_clusters") for x in (leader, standby)] == [0, None]

        leader.crash()
        standby.crash()
        unlisted = self.platform.start_replica()
        unlisted.operator.cache.pods.resync = lambda *_: asyncio.Event().wait()
        await self.until(lambda: unlisted.leads)
        assert (unlisted.findings()["complete"], self.metric(unlisted, "leader")) == (False, 1)
        assert self.metric(unlisted, "unscanned_clusters") is None

    @scenario()
    async def test_a_leader_whose_lists_have_begun_to_fail_is_not_complete(self):
        async def forbidden(*_):
            raise ApiError(403, "Forbidden.")

        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        replica.operator.cache.owners["RayJob"].resync = forbidden
        process = self.ray.orphan(self.node)
        await asyncio.sleep(300)
        assert "out of date. Forbidden." in replica.findings()["not_scanning"]
        assert (self.metric(replica, "unscanned_clusters"), process.alive) == (None, False)

    @scenario()
    async def test_a_cluster_that_is_not_scanned_says_so_in_its_metrics(self):
        replica = self.platform.start_replica()
        self.fail_reports(replica, ApiError(403, "Forbidden."), writes_only=False)
        await asyncio.sleep(60)
        assert self.metric(replica, "inspected", ray_io_cluster="ray") == 0
        assert self.metric(replica, "unscanned_clusters") == 1
        assert self.metric(replica, "uncovered_pods") == 2
        assert (
            "cannot be loaded. Forbidden." in replica.findings()["clusters"][0]["error"]["message"]
        )
        self.failing = False
        await asyncio.sleep(60)
        assert self.metric(replica, "inspected") == 1
        assert self.metric(replica, "unscanned_clusters") == 0
        assert self.metric(replica, "uncovered_pods") == 0

    @scenario()
    async def test_the_report_says_not_scanned_once_the_operator_has_stopped(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        assert self.inspected == "AllNodesInspected"
        replica.stopped.set()
        await replica.main
        assert (self.inspected, self.platform.report["nodesInspected"]) == ("NotScanned", 0)

    @scenario()
    async def test_the_report_that_a_crash_leaves_is_flagged_once_it_is_old(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(1000)
        assert Report.read(self.platform.api.get(REPORTS, *PLACE)).blind_spot is None
        replica.crash()
        await asyncio.sleep(1000)
        assert (
            "Is the operator running?"
            in Report.read(self.platform.api.get(REPORTS, *PLACE)).blind_spot
        )

    @scenario()
    async def test_liveness_fails_if_reconciling_stops(self, monkeypatch):
        replica = self.platform.start_replica()
        await asyncio.sleep(300)
        assert replica.operator.why_not_live() is None
        monkeypatch.setattr(operator.Cache, "pods_by_cluster", lambda _: 1 / 0)
        await asyncio.sleep(300)
        assert "stopped reconciling" in replica.operator.why_not_live()
        assert "'reconcile' failed" in self.platform.errors[0].getMessage()

    @scenario()
    async def test_a_controller_does_not_outlive_another_replicas_term(self):
        first = self.platform.start_replica()
        await asyncio.sleep(10)
        # The first replica acts as if it were frozen, and never sees that it has lost the Lease.
        reconcile, first.operator.reconcile = first.operator.reconcile, lambda: None
        first.link.outages = 1
        second = self.platform.start_replica()
        self.ray.orphan(self.node)
        await self.until(lambda: second.leads and self.platform.report["totals"]["reaps"])
        second.crash()
        first.link.outages = 0
        await self.until(lambda: first.leads)
        first.operator.reconcile = reconcile
        await asyncio.sleep(400)
        assert (self.inspected, self.platform.report["totals"]["reaps"]) == ("AllNodesInspected", 1)


class TestTheStoredReport(Scenario):
    @scenario()
    async def test_a_pause_counts_though_a_restore_of_etcd_has_lowered_the_versions(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        clusters = replica.operator.cache.clusters
        clusters.versions = dict.fromkeys(clusters.versions, 10**6)
        clusters.resync = lambda *_: asyncio.sleep(0)
        self.platform.annotate("paused-until", "2999-01-01T00:00:00Z")
        self.ray.orphan(self.node)
        await asyncio.sleep(250)
        assert (self.ray.kills, self.reported) == ([], [("held", "paused", "operator")])

    @scenario()
    async def test_a_kill_is_not_lost_when_its_cluster_is_recreated_under_the_same_name(self):
        api, replica = self.platform.api, self.platform.start_replica()
        self.platform.kill_observers.append(lambda *_: replica.crash())
        self.ray.orphan(self.node)
        await self.until(lambda: self.ray.kills)
        cluster = api.get(CLUSTERS, *PLACE)
        api.delete(CLUSTERS, cluster)
        api.create(CLUSTERS, cluster)
        self.platform.start_replica()
        await asyncio.sleep(60)
        assert self.platform.report["totals"]["unverifiedReaps"] == 1

    @pytest.mark.parametrize("error", [InjectedBug(), ApiError(500, "Oh dear.")], ids=repr)
    @scenario()
    async def test_no_kill_is_sent_while_the_report_cannot_be_written(self, error):
        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        self.fail_reports(replica, error)
        leaks = [self.ray.orphan(self.node) for _ in range(2)]
        await asyncio.sleep(400)
        assert self.ray.kills == []
        assert self.metric(replica, "leaked_resources", resource="GPU") == 2
        logged = " ".join(record.getMessage() for record in self.platform.records)
        assert ("'report of team/ray' failed" in logged) == isinstance(error, InjectedBug)
        assert ("was not written. Oh dear." in logged) == isinstance(error, ApiError)

        self.failing = False
        await asyncio.sleep(200)
        assert [process.alive for process in leaks] == [False, False]
        assert self.platform.report["totals"]["reaps"] == 2

    @scenario()
    async def test_kills_continue_if_the_crd_of_the_reports_is_not_installed(self):
        self.fail_reports(self.platform.start_replica(), ApiError(404, "No such resource."))
        process = self.ray.orphan(self.node)
        await asyncio.sleep(60)
        assert not process.alive

    @pytest.mark.parametrize("arrives", [True, False])
    @scenario()
    async def test_a_kill_is_counted_once_though_its_leader_dies_as_it_is_sent(self, arrives):
        first = self.platform.start_replica()
        process = self.ray.orphan(self.node)
        await self.until(lambda: self.platform.report.get("pendingKills"))
        first.crash()
        if arrives:
            [pending] = self.platform.report["pendingKills"]
            cause = f"Killed by ray-lease-reaper ({pending['reaper']}) as stale-lease."
            self.ray.deliver_kill(process, None, cause)
        elif not process.alive:
            self.node.processes[process.id] = process
            del self.ray.dead[process.id]
        self.platform.start_replica()
        await asyncio.sleep(100)
        report = self.platform.report
        assert (process.alive, report["reclaimedGPUs"], "pendingKills" in report) == (
            False,
            1,
            False,
        )
        assert (report["totals"]["reaps"], report["totals"]["failedReaps"]) == (1, 0)

    @scenario("audit")
    async def test_a_leak_stays_reported_through_a_change_of_leader(self):
        first = self.platform.start_replica()
        self.ray.orphan(self.node)
        await asyncio.sleep(60)
        [before], leaked = self.platform.report["findings"], set()
        self.platform.api.observers.append(
            lambda _, body: leaked.add(body.get("status", {}).get("leakedGPUs", 1))
        )
        first.crash()
        self.platform.start_replica()
        await asyncio.sleep(100)
        [after] = self.platform.report["findings"]
        assert (leaked, after["outcome"], after["firstSeen"]) == (
            {1},
            "would-reap",
            before["firstSeen"],
        )

    @scenario("audit")
    async def test_a_leak_is_recorded_as_unwatched_when_the_mode_is_set_to_off(self):
        self.platform.start_replica()
        self.ray.orphan(self.node)
        await asyncio.sleep(60)
        self.platform.annotate("mode", "off")
        await asyncio.sleep(30)
        assert [each["unwatched"] for each in self.platform.report["pastFindings"]] == [True]
        last = {each["reason"] for each in self.platform.api.list(EVENTS)[-2:]}
        assert last == {"ModeChanged", "NoLongerWatched"}
        document = self.platform.leader.findings()
        assert not document["complete"]
        assert "The mode is off" in document["clusters"][0]["dormant"]


class TestADamagedReport(Scenario):
    @pytest.mark.parametrize(
        "damage",
        [
            {"breaker": None},
            {"breaker": "open"},
            {"breaker": {"open": "no", "failures": 3, "lastReset": "1"}},
            {"breaker": {"open": True, "failures": "three", "lastReset": 7}},
            {"clusterUID": 7},
            {"conditions": "none", "findings": [7, {"pid": "one"}], "pendingKills": [{}]},
        ],
        ids=str,
    )
    @scenario()
    async def test_an_open_breaker_stays_open_and_the_totals_are_kept(self, damage):
        self.platform.annotate("reset-breaker", "1")
        api, first = self.platform.api, self.platform.start_replica()
        await asyncio.sleep(30)
        first.crash()
        report = api.get(REPORTS, *PLACE)
        report["status"]["breaker"]["open"] = True
        report["status"]["totals"]["reaps"] = 7
        report["status"] |= damage
        api.replace(REPORTS, report)
        self.platform.start_replica()
        self.ray.orphan(self.node)
        await asyncio.sleep(300)
        assert (self.ray.kills, self.reported) == ([], [("held", "breaker-open", "operator")])
        assert self.platform.report["totals"]["reaps"] == 7


class TestSidecars(Scenario):
    def sidecar(self):
        self.node = self.platform.add_node(sidecar=True)
        # A sidecar reads no head's row, and learns of a failover from its own dump.
        self.node.in_dumps["gcs_restarts"] = 1
        self.node.write_dump()
        return self.platform.sidecars[self.node.node.address]

    @scenario()
    async def test_a_sidecar_that_has_never_reached_the_operator_audits_and_says_why(self):
        sidecar = self.sidecar()
        process = self.ray.orphan(self.node)
        await asyncio.sleep(60)
        document = sidecar.findings()
        assert [each["outcome"] for each in document["findings"]] == ["would-reap"]
        assert "The operator does not answer" in document["clusters"][0]["audits_because"]
        metrics = SidecarMetrics(lambda: {PLACE: sidecar.scanner.status()}, alone=False)
        assert total(generate_latest(metrics).decode(), "leaked_resources", resource="GPU") == 1

        replica = self.platform.start_replica()
        await asyncio.sleep(100)
        assert (self.platform.killed_by, sidecar.findings()["findings"]) == ({process: replica}, [])
        assert sidecar.findings()["clusters"][0]["audits_because"] is None

    @scenario("audit")
    async def test_a_sidecar_that_loses_the_operator_audits_and_the_leak_is_reported_once(self):
        sidecar = self.sidecar()
        self.platform.start_replica()
        self.ray.orphan(self.node)
        await asyncio.sleep(100)
        assert sidecar.findings()["findings"] == []
        self.platform.firewalls["operator"] = 1
        await asyncio.sleep(300)
        assert len(sidecar.findings()["findings"]) == self.platform.report["leakedGPUs"] == 1

    @scenario("audit")
    async def test_a_silent_sidecar_is_named_and_its_findings_stay(self):
        sidecar = self.sidecar()
        # The real client adds this from the pod's label.
        self.node.node = replace(self.node.node, has_sidecar=True)
        self.platform.start_replica()
        ghost = self.ray.healthy_actor(self.node)
        ghost.answers = ghost.exists = False
        await asyncio.sleep(200)
        assert (self.inspected, self.reported) == (
            "AllNodesInspected",
            [("would-reap", None, "sidecar")],
        )
        sidecar.crash()
        await asyncio.sleep(100)
        assert (self.inspected, len(self.reported)) == ("SidecarNotInspecting", 1)
        message = self.platform.condition("SidecarsInspecting")["message"]
        assert f"The sidecar of {self.node.node.id} does not answer" in message
        assert self.metric(self.platform.leader, "sidecars", state="unconfirmed") == 1

    @scenario()
    async def test_one_worker_that_cannot_be_judged_does_not_give_a_node_two_reapers(self):
        sidecar, replica = self.sidecar(), self.platform.start_replica()
        self.ray.orphan(self.node, language="JAVA", function="Model.<init>").answers = False
        await asyncio.sleep(100)
        assert not sidecar.source.policy.delegated
        senders = []
        self.platform.kill_observers.append(lambda reaper, _: senders.append(reaper))
        self.ray.orphan(self.node).answers = False
        await asyncio.sleep(300)
        assert senders == [replica]

    @scenario("audit")
    async def test_a_leak_passes_to_the_sidecar_when_the_operator_is_locked_out(self):
        sidecar = self.sidecar()
        replica = self.platform.start_replica()
        process = self.ray.orphan(self.node)
        await asyncio.sleep(100)
        self.platform.firewalls[self.node.node.id] = 1
        await asyncio.sleep(300)
        assert self.reported == [("would-reap", None, "sidecar")]
        assert self.metric(replica, "leaked_resources") == 0
        self.platform.annotate("mode", "enforce")
        await asyncio.sleep(200)
        assert self.platform.killed_by == {process: sidecar}
        assert (self.reported, self.platform.report["reclaimedGPUs"]) == ([], 1)
