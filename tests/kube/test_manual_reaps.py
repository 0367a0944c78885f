"""`scan --enforce` and `watch --enforce` by name obey the operator's stops, and leave a record."""

import asyncio
import contextlib
import json

import pytest

from lease_reaper.cli import by_name
from lease_reaper.cli.by_name import NamedCluster
from lease_reaper.controller.events import MANUAL_REAP
from lease_reaper.kinds.stale_lease import StaleLease
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.kube.api import Login, Resource
from lease_reaper.model.errors import UsageError
from lease_reaper.model.facts import Node
from lease_reaper.model.names import RayName
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import Finding, PendingKill
from lease_reaper.settings import Settings
from tests.kube.site import cluster_spec
from tests.pods.laptop import POST_EVENTS, READ_REPORTS, RULES, log_in
from tests.support import product
from tests.support.kubelet import kubelet
from tests.support.local_ray import QUICK, alive, leak
from tests.support.waiting import until

FAR_OFF = "2999-01-01T00:00:00Z"
EVIDENCE = Evidence(reason="It is stale.", grace=1, resources={"GPU": 1}, pid=7)
REAPED = Finding(
    StaleLease(), "ab", EVIDENCE, Node("cd", "127.0.0.9"), Outcome.REAPED, None, 1e9, 1e9
)
KILL = PendingKill(REAPED, "laptop/1", sent=False)


@pytest.fixture
def cluster(site):
    return site.create("RayCluster", "ray", cluster_spec())


@contextlib.asynccontextmanager
async def as_a_person(site, rights=(READ_REPORTS, POST_EVENTS), mode=Mode.ENFORCE):
    login = Login(kubeconfig=str(log_in(site.plane, site.namespace, "me", [*RULES, *rights])))
    async with NamedCluster.open(RayName("RayCluster", "ray"), login, Settings(mode=mode)) as named:
        yield named


async def hold_of(named):
    await named.refresh()
    return named.policy.hold


@pytest.mark.usefixtures("cluster")
class TestStops:
    async def test_dry_run_holds_while_the_operator_is_down_and_until_it_is_lifted(
        self, site, monkeypatch
    ):
        monkeypatch.setattr(by_name, "_HOLD_POLL_SECONDS", 0.1)
        with site.operator({"dryRun": True}):
            site.until_condition("ManualReapsHeld", "DryRun")
        async with as_a_person(site) as named:
            assert (named.policy.hold, await hold_of(named)) == (Hold.DRY_RUN, Hold.DRY_RUN)
            with site.operator():
                await asyncio.to_thread(until, lambda: not named.policy.hold, "the hold to end")

    async def test_the_breaker_and_a_pause_hold_a_manual_reap_but_audit_does_not(self, site):
        with site.operator():
            site.until_condition("ManualReapsHeld", "Allowed")
        site.kubectl("patch", "lr/ray", "--type=merge", '-p={"status":{"breaker":{"open":true}}}')
        with site.operator():
            site.until_condition("ManualReapsHeld", "BreakerOpen")
            async with as_a_person(site) as named:
                assert await hold_of(named) is Hold.BREAKER_OPEN
                site.annotate(reset_breaker="1", mode="audit")
                site.until_condition("ManualReapsHeld", "Allowed")
                assert await hold_of(named) is None
                # The person may not read the Namespace, so only the report can tell of this pause.
                site.annotate(f"namespace/{site.namespace}", paused_until=FAR_OFF)
                site.until_condition("ManualReapsHeld", "Paused")
                assert await hold_of(named) is Hold.PAUSED

    async def test_the_mode_off_holds_with_no_operator(self, site):
        site.annotate(mode="off")
        async with as_a_person(site) as named:
            assert await hold_of(named) is Hold.MODE_OFF

    async def test_only_enforce_needs_the_right_to_read_the_report(self, site):
        async with as_a_person(site, [], Mode.AUDIT) as named:
            assert await hold_of(named) is None
        with pytest.raises(UsageError, match='cannot get resource "leasereports"'):
            async with as_a_person(site, [POST_EVENTS]):
                pass

    async def test_a_report_without_the_manual_reaps_condition_holds_kills(self, site):
        async with as_a_person(site) as named:
            metadata = {"namespace": site.namespace, "name": "ray"}
            report = {"apiVersion": "leasereaper.dev/v1alpha1", "kind": "LeaseReport"}
            site.plane.apply({**report, "metadata": metadata, "status": {"mode": "audit"}})
            assert await hold_of(named) is Hold.POLICY_UNKNOWN
        with pytest.raises(UsageError, match="Upgrade the operator"):
            async with as_a_person(site):
                pass

    async def test_with_nothing_installed_no_further_right_is_needed(self, site, monkeypatch):
        monkeypatch.setattr(by_name, "REPORTS", Resource("leasereaper.dev/v0", "leasereports"))
        async with as_a_person(site, []) as named:
            assert (await named.announce(KILL), await hold_of(named)) == (True, None)


class TestRecord:
    async def test_no_kill_without_an_event_where_there_is_a_report(self, site, cluster, caplog):
        with site.operator():
            site.until_condition("ManualReapsHeld", "Allowed")
        async with as_a_person(site, [READ_REPORTS]) as named:
            assert not await named.announce(KILL)
        assert 'cannot create resource "events"' in caplog.text

    async def test_a_reap_is_counted_once_though_no_operator_ran_at_the_time(self, site, cluster):
        async with as_a_person(site) as named:
            assert [await named.announce(KILL) for _ in range(2)] == [True, True]
            named.record(events.FindingChanged(REAPED, Outcome.SUSPECT))
            named.record(events.Reclaimed({("stale-lease", "GPU"): 1}))
        assert sorted(site.event_reasons()) == ["LeakReaped", "ReapRequested", "ResourcesReclaimed"]
        for number, junk in enumerate(["{", '{"user": "x", "serial": 0, "finding": {"kind": 3}}']):
            metadata = {"namespace": site.namespace, "name": f"junk-{number}"}
            metadata |= {"labels": {MANUAL_REAP: "true"}, "annotations": {MANUAL_REAP: junk}}
            about = {"namespace": site.namespace, "uid": cluster["metadata"]["uid"]}
            event = {"apiVersion": "v1", "kind": "Event", "message": "Junk."}
            site.plane.apply({**event, "metadata": metadata, "involvedObject": about})

        with site.operator() as operator:
            status = site.until_status(reclaimedGPUs=1)
        assert len(operator.logged("manual-reap")) == 2
        [reap] = status["recentReaps"]
        assert (reap["seenBy"], reap["pid"], status["totals"]["reaps"]) == ("person", 7, 1)
        assert f"{site.namespace}:me" in reap["reason"]

        async with as_a_person(site) as named:
            named.record(events.KillUnverified(REAPED))
        with site.operator():
            totals = lambda: site.report()["status"]["totals"]  # noqa: E731
            until(lambda: totals().get("unverifiedReaps"), "the next operator to read the Events")
        assert (totals()["reaps"], totals()["reclaimed"]) == (1, {"GPU": 1})


@pytest.mark.long
def test_on_real_ray_dry_run_and_a_full_log_hold_and_then_the_reap_is_recorded(site, ray):
    def scan(redirection=""):
        shell = ("sh", "-c", f'exec "$@" {redirection}', "-", *product.COMMAND)
        arguments = ("scan", "raycluster/ray", "--enforce", "-o", "json", "--kubeconfig", me)
        done = product.run(*arguments, command=shell, **QUICK)
        print(done.stderr)
        [finding] = [x for x in json.loads(done.stdout)["findings"] if x["kind"] == "stale-lease"]
        return done.returncode, finding["held_because"], done.stderr

    orphan = leak(ray)
    me = log_in(site.plane, site.namespace, "me", [*RULES, READ_REPORTS, POST_EVENTS])
    with kubelet(site.plane, site.namespace):
        site.stand_for(ray, nodeName=site.namespace)
        with site.operator({"dryRun": True}):
            site.until_condition("ManualReapsHeld", "DryRun")
            code, hold, said = scan()
            assert (code, hold, "Helm value dryRun" in said) == (1, "dry-run", True)
        with site.operator() as operator:
            site.until_condition("ManualReapsHeld", "Allowed")
            operator.finding(outcome="would-reap")
            assert scan("2>/dev/full")[:2] == (1, "not-recorded")
            assert alive(orphan)
            assert scan()[:2] == (0, None)
            ray.until_started("B")
            status = site.until_status(reclaimedGPUs=1, leakedGPUs=0)
    assert [(x["pid"], x["seenBy"]) for x in status["recentReaps"]] == [(orphan, "person")]
    assert (status["totals"]["reaps"], status["pastFindings"]) == (1, [])
    assert site.event_reasons().count("LeakReaped") == 1
    assert f"Reaped stale-lease pid {orphan}" in operator.logged("manual-reap")[0]["message"]
    assert (operator.killed_pids(), "was no leak" in operator.output) == ([], False)
