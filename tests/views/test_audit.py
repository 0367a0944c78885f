"""Tests of what `report` tells a team that wants to move from `audit` to `enforce`.

They run the whole operator in the simulation, and read the report that it stores.
"""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from lease_reaper.kube.api import EVENTS, REPORTS, Login
from lease_reaper.kube.precedence import DRY_RUN, HELM
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.reports import audit_report
from lease_reaper.reports.display import Report
from lease_reaper.runtime import clock
from lease_reaper.views import table
from tests.simulation.platform import PLACE
from tests.simulation.test_operator import Scenario, scenario
from tests.support.model import GPU
from tests.views.test_stored_reports import load

# Enough time for a leak to be proven, or for its end to reach the report.
A_WHILE = 200
PROPOSAL = "leasereaper.dev/mode=enforce"


def as_table(*reports):
    out = table.console()
    with out.capture() as captured:
        audit_report.print_table(reports, out)
    return captured.get()


def audit_of(report):
    return json.loads(audit_report.as_json([report]))["reports"][0]["audit"]


class Audit(Scenario):
    @property
    def report(self):
        """The stored report, as if the mode `audit` were only the default."""
        report = Report.read(self.platform.api.get(REPORTS, *PLACE))
        report.status.mode_source = HELM
        return report

    @property
    def endings(self):
        return audit_of(self.report)["wouldBeReaps"]

    async def would_be_reap(self, node=None):
        if not self.platform.running_replicas:
            self.platform.start_replica()
        process = self.ray.orphan(node or self.node)
        await asyncio.sleep(A_WHILE)
        assert self.endings["still-leaking"] == 1
        return process

    async def replace_the_leader(self):
        self.platform.leader.crash()
        self.platform.start_replica()
        await asyncio.sleep(A_WHILE)


class TestEndings(Audit):
    @scenario("audit")
    async def test_each_ending_is_the_one_that_was_seen_and_enforce_is_proposed(self):
        self.ray.end(await self.would_be_reap())
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"worker-gone": 1}

        (await self.would_be_reap()).pooled = True
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"worker-gone": 1, "went-away": 1}

        other = self.platform.add_node()
        await self.would_be_reap(other)
        del self.ray.raylets[other.node.id]
        self.platform.delete_pod(other)
        await self.would_be_reap()
        seen = {"worker-gone": 1, "went-away": 1, "node-gone": 1}
        assert self.endings == seen | {"still-leaking": 1}
        assert audit_of(self.report)["proposesEnforce"]
        assert PROPOSAL in audit_report.as_markdown([self.report], "now")
        assert "would-reap: its node went away" in as_table(self.report)

        self.platform.annotate("mode", "enforce")
        await asyncio.sleep(A_WHILE)
        assert self.endings == seen | {"reaped": 1}

    @scenario("audit")
    async def test_a_leak_that_is_watched_again_after_off_counts_once(self):
        await self.would_be_reap()
        self.platform.annotate("mode", "off")
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"unwatched": 1}
        self.platform.annotate("mode", "audit")
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"still-leaking": 1}

    @scenario("audit")
    async def test_a_leak_that_enforce_would_have_spared_is_no_would_be_reap(self):
        self.platform.start_replica()
        process = self.ray.orphan(self.node, owned=1)
        await asyncio.sleep(A_WHILE)
        self.ray.start_actor_on(process)
        await asyncio.sleep(A_WHILE)
        assert [each.ending for each in self.report.status.past_findings] == ["healthy"]
        assert (self.endings, audit_of(self.report)["proposesEnforce"]) == ({}, True)


class TestOneThatWasHealthy(Audit):
    def assert_that_it_stands_out(self, report):
        warning = "1 would-be reap turned out to be healthy work. Do not turn on enforce"
        printed, markdown = as_table(report), audit_report.as_markdown([report], "now")
        assert printed.startswith(warning)
        assert re.search(r"^(# )?1 .*HEALTHY, was would-reap", printed, re.MULTILINE)
        assert f"> **{warning}" in markdown
        assert "## Would-be reaps that turned out to be healthy" in markdown
        assert PROPOSAL not in markdown
        assert json.loads(audit_report.as_json([report]))["turnedOutHealthy"] == 1
        assert not audit_of(report)["proposesEnforce"]
        assert "turned out to be healthy" in report.status.action_needed[0]

    @scenario("audit")
    async def test_it_stands_out_however_old_it_is_and_however_many_leaks_follow(self):
        self.ray.start_actor_on(await self.would_be_reap())
        await asyncio.sleep(A_WHILE)
        [event] = [x for x in self.platform.api.list(EVENTS) if "Healthy" in x["reason"]]
        assert (event["reason"], event["type"]) == ("WouldBeReapWasHealthy", "Warning")

        later = [self.ray.orphan(self.node) for _ in range(25)]
        await asyncio.sleep(A_WHILE)
        for process in later:
            self.ray.end(process)
        await self.replace_the_leader()
        assert self.endings == {"healthy": 1, "worker-gone": 25}
        self.assert_that_it_stands_out(self.report.since(clock.now()))

        another = Report.read(load("v1alpha1.json"))
        assert PROPOSAL in audit_report.as_markdown([another], "now")
        both = audit_report.as_markdown([another, self.report], "now")
        assert (PROPOSAL in both, "--enforce" in both) == (False, False)

    @scenario("audit")
    async def test_no_later_event_tells_a_person_to_reap(self):
        def steps():
            events = self.platform.api.list(EVENTS)
            return [x["message"] for x in events if x["message"].startswith("Would reap")]

        self.ray.start_actor_on(await self.would_be_reap())
        await asyncio.sleep(A_WHILE)
        [first] = steps()
        await self.would_be_reap()
        [second] = set(steps()) - {first}
        assert ("--enforce" in first, "--enforce" in second) == (True, False)
        assert "Do not reap it" in second

    @scenario("audit")
    async def test_it_is_noticed_after_a_failed_read_and_a_change_of_leader(self):
        process = await self.would_be_reap()
        self.node.fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")
        await asyncio.sleep(A_WHILE)
        assert self.reported == [("held", "unconfirmed", "operator")]
        await self.replace_the_leader()
        self.ray.start_actor_on(process)
        self.node.fault = None
        await asyncio.sleep(A_WHILE)
        self.assert_that_it_stands_out(self.report)

    @scenario("audit")
    async def test_a_worker_that_ran_a_task_between_two_checks_counts_even_once_it_exits(self):
        process = await self.would_be_reap()
        process.become(tasks_run=1)
        await asyncio.sleep(A_WHILE)
        self.assert_that_it_stands_out(self.report)
        self.ray.end(process)
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"healthy": 1}


class TestASidecarsWouldBeReap(Audit):
    async def on_a_node_that_only_its_sidecar_reaches(self):
        node = self.platform.add_node(sidecar=True)
        self.platform.firewalls[node.node.id] += 1
        self.platform.start_replica()
        await asyncio.sleep(A_WHILE)
        process = self.ray.orphan(node)
        await asyncio.sleep(2 * A_WHILE)
        assert self.reported == [("would-reap", None, "sidecar")]
        return process

    @scenario("audit")
    async def test_its_ending_reaches_the_report_once(self):
        self.ray.start_actor_on(await self.on_a_node_that_only_its_sidecar_reaches())
        await asyncio.sleep(A_WHILE)
        await self.replace_the_leader()
        assert self.endings == {"healthy": 1}
        assert len(self.report.status.past_findings) == 1

    @scenario("audit")
    async def test_no_ending_is_claimed_if_the_sidecar_restarts_meanwhile(self):
        process = await self.on_a_node_that_only_its_sidecar_reaches()
        self.platform.sidecars[process.raylet.node.address].crash()
        self.ray.end(process)
        self.platform.start_sidecar(process.raylet)
        await asyncio.sleep(A_WHILE)
        assert self.endings == {"unknown": 1}


class TestTimes(Audit):
    @scenario("audit")
    async def test_only_the_time_in_which_every_node_was_inspected_counts_as_watched(self):
        self.platform.start_replica()
        await asyncio.sleep(400)
        self.node.fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")
        await asyncio.sleep(400)
        self.platform.leader.crash()
        self.node.fault = None
        await asyncio.sleep(400)
        replica = self.platform.start_replica()
        await asyncio.sleep(A_WHILE)
        self.ray.restart_gcs(pid="2")
        await asyncio.sleep(A_WHILE)
        replica.stopped.set()
        await replica.main
        audit = audit_of(self.report)
        # A scan notices the fault within a minute, and a new leader first waits for the Lease.
        assert audit["daysWatched"] * 86400 == pytest.approx(800, abs=80)
        assert audit["failoversSeen"] == 1

    @scenario("audit")
    async def test_a_wait_is_counted_until_now_and_not_until_the_last_write(self):
        self.ray.waiting_actor(self.node)
        self.node.ask(GPU)
        await self.would_be_reap()
        since = self.report.status.findings[0].blocks[0].since
        report = self.report
        report.status.last_scan_time = since
        assert "waiting for at least 3m" in as_table(report)


def stored_with(**changes):
    body = load("v1alpha1.json")
    body["status"] |= changes
    return Report.read(body)


@pytest.mark.parametrize(
    "source", ["rayservice/serve", "raycluster/ray", "namespace/team", DRY_RUN]
)
def test_enforce_is_not_proposed_where_someone_has_chosen_audit(source):
    report = stored_with(modeSource=source)
    markdown = audit_report.as_markdown([report], "now")
    assert PROPOSAL not in markdown
    assert source in markdown.partition("## Clusters that stay in audit")[2]
    assert not audit_of(report)["proposesEnforce"]


def test_a_report_from_before_endings_were_stored_claims_no_ending_and_no_time():
    audit = audit_of(stored_with())
    assert audit["daysWatched"] is None
    assert audit["wouldBeReaps"] == {"still-leaking": 1, "unknown": 1}
    inspected = stored_with(conditions=[{"type": "Inspected", "status": "True"}], lastScanTime=None)
    assert "upgrade the operator and the LeaseReport CRD" in as_table(inspected)


def test_a_printed_command_reaches_the_same_kubernetes_cluster():
    report = replace(stored_with(), login=Login("prod west", "/etc/kube.conf"))
    flags = "-n team --context 'prod west' --kubeconfig /etc/kube.conf"
    assert f"`lease-reaper scan raycluster/{report.name} {flags}`" in as_table(report)


def test_enforce_is_turned_on_in_the_kubernetes_cluster_that_was_audited():
    report = replace(stored_with(), login=Login("prod west", "/etc/kube.conf"))
    markdown = audit_report.as_markdown([report], "now")
    [command] = [line for line in markdown.splitlines() if PROPOSAL in line]
    assert command.startswith("kubectl annotate --context 'prod west' --kubeconfig /etc/kube.conf")
