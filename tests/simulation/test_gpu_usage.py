"""The operator's GpuReport and GpuUsage in the simulation, checked against the true GPU-seconds."""

import asyncio
import itertools
import logging
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from kubernetes.aio import client

from lease_reaper.kube.api import CLUSTERS, GPU_REPORTS, GPU_USAGES, NAMESPACES, PODS, ApiError
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.jobs import Job
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.gpu_report import GpuReport, GpuReportStatus
from lease_reaper.reports.gpu_store import GpuReportStore
from lease_reaper.reports.gpu_usage import DAY_SECONDS, GpuUsage, day_of, merged, outside, start_of
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.accountant import Accountant
from lease_reaper.scanner.sampler import Sampler
from tests.simulation.faults import Faults
from tests.simulation.network import InjectedBug, RayLink
from tests.simulation.platform import PLACE, Platform, on_virtual_time
from tests.simulation.test_operator import Scenario, scenario
from tests.support.model import GPU, JOB
from tests.support.seeds import seeds

# The model's head has a GPU too.
GPUS = 2


def records_of(platform):
    return [GpuUsage.read(each) for each in platform.api.list(GPU_USAGES)]


def seconds_by(platform, field):
    sums = Counter()
    for record in records_of(platform):
        for row in record.status.rows:
            sums[getattr(row, field)] += row.gpu_seconds
    return sums


def counted_spans(platform):
    return merged([span for each in records_of(platform) for span in each.status.spans])


def length(spans):
    return sum(end - start for start, end in spans)


def give_the_pods_their_gpus(platform, count=1):
    for pod in platform.api.list(PODS):
        pod["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": count}}
        platform.api.replace(PODS, pod)


def storm_across_midnight(seed):
    """Run 25 minutes of faults. Returns the platform, and when no operator was running."""

    async def play():
        chance = random.Random(seed)
        await asyncio.sleep(start_of(day_of(clock.now())) + DAY_SECONDS - 700 - clock.now())
        async with Platform(seed, mode="audit") as platform:
            node, faults = platform.add_node(), Faults(platform)
            give_the_pods_their_gpus(platform)
            platform.ray.healthy_actor(node)
            for _ in range(2):
                platform.start_replica()
            platform.weather.roughness = chance.choice([0.5, 1, 3])

            async def later(fault, own):
                await asyncio.sleep(own.uniform(0, 1100))
                await fault(node, own)

            some = faults.crash, faults.crash_at_a_write, faults.rolling_restart, faults.partition
            plot = [*some, faults.api_outage, faults.slow_renewal, faults.firewall]
            await asyncio.gather(*(later(x, random.Random(chance.random())) for x in plot))
            platform.weather.roughness = 0
            for replica in platform.running_replicas:
                replica.crash()
            down = clock.now()
            await asyncio.sleep(200)
            nobody = down, clock.now()
            replica = platform.start_replica()
            await asyncio.sleep(400)
            replica.stopped.set()
            await replica.main
            return platform, nobody

    return on_virtual_time(play, seed)


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_through_faults_and_midnight_each_counted_second_is_counted_once(seed, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lease_reaper"), "propagate", False)
    platform, nobody = storm_across_midnight(seed)
    records = records_of(platform)
    assert len(records) == 2
    for record in records:
        midnight, spans = start_of(record.day), record.status.spans
        assert all(midnight <= a < b <= midnight + DAY_SECONDS for a, b in spans)
        assert sum(row.gpu_seconds for row in record.status.rows) == GPUS * length(spans) > 0
    assert outside(nobody, counted_spans(platform)) == [nobody]


class Fleet(Scenario):
    @property
    def report(self):
        body = self.platform.api.get(GPU_REPORTS, *PLACE)
        return body and ClusterReport(GpuReport.read(body), clock.now())

    @property
    def gpus(self):
        return {state: count for state, count in self.report.gpus.items() if count}

    async def stop(self, replica):
        replica.stopped.set()
        await replica.main
        replica.crash()

    def fail(self, replica, resources, fault):
        """Run `fault(request)` before the replica's writes, until `self.failing` is cleared."""
        carry, self.failing = replica.link.carry, True

        async def failing(resource, request, writes=False):
            if self.failing and resource in resources and writes:
                await fault(request)
            return await carry(resource, request, writes)

        replica.link.carry = failing


class TestUsage(Fleet):
    @scenario("audit")
    async def test_each_state_gets_its_true_seconds_and_the_metric_agrees(self):
        replica = self.platform.start_replica()
        self.ray.jobs[JOB] = Job(JOB, user="alice")
        await asyncio.sleep(100)
        actor = self.ray.healthy_actor(self.node, job_id=JOB)
        key = actor.says.actor_id
        self.ray.actors[key] = replace(self.ray.actors[key], resources=GPU)
        await asyncio.sleep(400)
        del self.ray.actors[key]
        self.ray.end(actor)
        await asyncio.sleep(100)
        self.ray.orphan(self.node)
        await self.until(lambda: replica.findings()["findings"])
        await asyncio.sleep(300)
        in_metric = self.metric(replica, "gpu_seconds_total", state="leaked", team="team")
        await self.stop(replica)
        assert seconds_by(self.platform, "user")["alice"] == pytest.approx(400, abs=10)
        assert seconds_by(self.platform, "state")["leaked"] == pytest.approx(300, abs=15)
        assert in_metric == pytest.approx(300, abs=15)

    @scenario()
    async def test_the_seconds_around_midnight_go_to_their_own_days(self):
        midnight = start_of(day_of(clock.now())) + DAY_SECONDS
        await asyncio.sleep(midnight - 102 - clock.now())
        replica = self.platform.start_replica()
        await asyncio.sleep(202)
        await self.stop(replica)
        before, after = (each.status for each in records_of(self.platform))
        assert (before.spans[-1][1], after.spans) == (midnight, [(midnight, midnight + 100)])
        assert sum(row.gpu_seconds for row in after.rows) == GPUS * 100

    @scenario()
    async def test_a_write_whose_reply_is_lost_is_not_counted_again(self):
        async def lose_the_reply(request):
            request()
            raise ApiError(None, "The API server cannot be reached.")

        replica = self.platform.start_replica()
        self.fail(replica, [GPU_USAGES], lose_the_reply)
        await asyncio.sleep(600)
        await self.stop(replica)
        [span] = counted_spans(self.platform)
        assert seconds_by(self.platform, "state").total() == GPUS * length([span])
        assert length([span]) > 580

    @scenario()
    async def test_the_hours_of_a_deleted_cluster_stay_and_the_time_after_it_is_not_missing(self):
        first = self.platform.start_replica()
        await asyncio.sleep(100)
        self.platform.api.delete(CLUSTERS, self.platform.api.get(CLUSTERS, *PLACE))
        await asyncio.sleep(100)
        assert self.report is None
        await self.stop(first)
        self.platform.start_replica()
        await asyncio.sleep(700)
        assert seconds_by(self.platform, "cluster") == {"ray": pytest.approx(GPUS * 100, abs=25)}
        assert length(counted_spans(self.platform)) > 780

    @scenario()
    async def test_the_hours_of_a_deleted_cluster_survive_a_refused_write(self):
        self.fail(self.platform.start_replica(), [GPU_USAGES], refuse)
        await asyncio.sleep(100)
        self.platform.api.delete(CLUSTERS, self.platform.api.get(CLUSTERS, *PLACE))
        await asyncio.sleep(200)
        self.failing = False
        await asyncio.sleep(70)
        assert seconds_by(self.platform, "cluster") == {"ray": pytest.approx(GPUS * 100, abs=25)}

    @scenario()
    async def test_gpus_are_uninspected_while_the_gcs_is_down_until_their_pod_goes(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(100)
        self.ray.gcs_is_up = False
        self.ray.break_connection()
        await asyncio.sleep(100)
        assert self.gpus == {"uninspected": GPUS}
        assert "GCS" in self.report.problem
        self.platform.delete_pod(self.node)
        await asyncio.sleep(100)
        await self.stop(replica)
        assert seconds_by(self.platform, "state")["uninspected"] == pytest.approx(300, abs=15)

    @scenario()
    async def test_gpus_that_a_pod_has_and_ray_does_not_list_are_uninspected(self):
        give_the_pods_their_gpus(self.platform, 4)
        replica = self.platform.start_replica()
        await asyncio.sleep(200)
        assert self.gpus == {"free": GPUS, "uninspected": 3 * GPUS}
        assert "has 4 GPUs, and Ray lists only 1" in self.report.problem
        await self.stop(replica)
        counted = length(counted_spans(self.platform))
        assert seconds_by(self.platform, "state").total() == 4 * GPUS * counted > 0

    @scenario()
    async def test_a_pods_gpus_count_once_while_ray_lists_its_old_node_beside_the_new(self):
        give_the_pods_their_gpus(self.platform)
        old = self.ray.add_node()
        old.node = replace(old.node, address=self.node.node.address)
        old.fault = ReadError(Cause.UNREACHABLE, "Its raylet has gone.")
        replica = self.platform.start_replica()
        await asyncio.sleep(200)
        assert self.gpus == {"free": GPUS}
        await self.stop(replica)
        assert seconds_by(self.platform, "state") == {
            "free": GPUS * length(counted_spans(self.platform))
        }

    @scenario()
    async def test_the_gpus_of_a_stuck_accountant_become_uninspected(self, monkeypatch):
        self.platform.start_replica()
        await asyncio.sleep(100)
        monkeypatch.setattr(Accountant, "_read", hang)
        await asyncio.sleep(450)
        assert (self.gpus, self.report.is_stale) == ({"uninspected": GPUS}, False)

    @scenario()
    async def test_a_node_whose_pod_has_gone_is_not_counted_while_ray_still_lists_it(self):
        self.platform.delete_pod(self.node)
        replica = self.platform.start_replica()
        await asyncio.sleep(200)
        await self.stop(replica)
        counted = length(counted_spans(self.platform))
        assert seconds_by(self.platform, "state").total() == counted > 0

    @scenario()
    async def test_nodes_that_were_read_all_count_although_their_pod_asks_for_fewer_gpus(self):
        give_the_pods_their_gpus(self.platform)
        second = self.ray.add_node()
        second.node = replace(second.node, address=self.node.node.address)
        self.platform.start_replica()
        await asyncio.sleep(200)
        assert self.gpus == {"free": GPUS + 1}

    @scenario()
    async def test_a_node_counts_once_although_two_pods_have_its_address(self):
        pod = self.platform.api.get(PODS, PLACE[0], self.node.node.id)
        same = {key: pod["metadata"][key] for key in ("namespace", "labels", "ownerReferences")}
        self.platform.api.create(PODS, pod | {"metadata": same | {"name": "twin"}})
        self.platform.start_replica()
        await asyncio.sleep(100)
        assert self.gpus == {"free": GPUS}
        self.ray.gcs_is_up = False
        self.ray.break_connection()
        await asyncio.sleep(100)
        assert self.gpus == {"uninspected": GPUS}

    @scenario()
    async def test_records_older_than_the_retention_are_deleted(self):
        days = [day_of(clock.now() - n * DAY_SECONDS).isoformat() for n in (92, 93)]
        for name in (*days, "notes"):
            self.platform.api.create(GPU_USAGES, {"metadata": {"namespace": "old", "name": name}})
        self.platform.start_replica()
        await asyncio.sleep(30)
        assert [each.place[1] for each in records_of(self.platform)] == [days[0], "notes"]


def test_report_writes_that_hang_leave_most_connections_to_the_api_server_free():
    class HangingApi:
        requests = 0

        async def get(self, *_):
            self.requests += 1
            await hang()

    async def play():
        api, cluster = HangingApi(), SimpleNamespace(uid="1", place=PLACE)
        stores = [GpuReportStore(api, cluster, lambda: True, 60) for _ in range(200)]
        writes = [asyncio.create_task(x.write(GpuReportStatus(), {}, clock.now())) for x in stores]
        await asyncio.sleep(5)
        await tasks.cancel(*writes)
        return api.requests

    assert 0 < on_virtual_time(play) < client.Configuration().connection_pool_maxsize / 2


class TestReport(Fleet):
    def count_writes(self):
        times = []

        def observe(resource, _):
            if resource is GPU_REPORTS:
                times.append(clock.now())

        self.platform.api.observers.append(observe)
        return times

    @scenario()
    async def test_a_quiet_report_stays_fresh_with_few_writes_and_is_stale_without_an_operator(
        self,
    ):
        writes, replica = self.count_writes(), self.platform.start_replica()
        await self.until(lambda: self.report)
        for _ in range(90):
            assert (self.report.problem, self.gpus) == (None, {"free": GPUS})
            await asyncio.sleep(10)
        assert len(writes) <= 6
        replica.crash()
        await asyncio.sleep(361)
        assert "stale" in self.report.problem

    @scenario()
    async def test_a_busy_cluster_is_written_once_a_minute(self):
        writes = self.count_writes()
        self.platform.start_replica()
        for number in range(100):
            self.ray.waiting_actor(self.node, class_name=f"Model{number}")
            self.node.ask()
            await asyncio.sleep(5)
        assert len(writes) > 5
        assert min(b - a for a, b in itertools.pairwise(writes)) > 59.9

    @scenario("off")
    async def test_under_the_mode_off_ray_is_not_read_and_the_pods_gpus_are_uninspected(
        self, monkeypatch
    ):
        calls = []
        monkeypatch.setattr(RayLink, "__init__", lambda *_, **__: calls.append(1))
        give_the_pods_their_gpus(self.platform)
        self.platform.start_replica()
        await asyncio.sleep(400)
        assert (calls, self.gpus) == ([], {"uninspected": GPUS})
        assert "The mode is off" in self.report.problem

    @scenario()
    async def test_the_team_is_the_nearest_label_and_the_report_can_be_selected_by_it(self):
        async def team():
            await asyncio.sleep(90)
            assert self.report.report.metadata["labels"]["team"] == self.report.status.team
            return self.report.status.team

        api = self.platform.api
        self.platform.start_replica()
        assert await team() == PLACE[0]
        metadata = {"namespace": None, "name": PLACE[0], "labels": {"team": "search"}}
        api.create(NAMESPACES, {"metadata": metadata})
        assert await team() == "search"
        cluster = api.get(CLUSTERS, *PLACE)
        cluster["metadata"]["labels"] = {"team": "ranking"}
        api.replace(CLUSTERS, cluster)
        assert await team() == "ranking"


async def refuse(_):
    raise ApiError(403, "It is forbidden.")


async def lack_the_crd(_):
    raise ApiError(404, "The server could not find the requested resource.")


async def hang(*_):
    await asyncio.Event().wait()


async def have_a_bug(*_):
    raise InjectedBug


class TestReapingGoesOn(Fleet):
    async def seconds_to_reap(self):
        """Make a stale lease on an exposed node, and time its kill."""
        self.node.live_requests.append(GPU)
        await asyncio.sleep(90)
        leak, began = self.ray.orphan(self.node), clock.now()
        await self.until(lambda: not leak.alive)
        return clock.now() - began

    @pytest.mark.parametrize("fault", [refuse, lack_the_crd, hang, have_a_bug])
    @scenario()
    async def test_while_the_reports_cannot_be_written(self, fault):
        self.fail(self.platform.start_replica(), [GPU_REPORTS, GPU_USAGES], fault)
        assert await self.seconds_to_reap() < 35
        assert self.report is None

    @pytest.mark.parametrize("fault", [hang, have_a_bug])
    @pytest.mark.parametrize("step", [(Accountant, "_read"), (Sampler, "_keep_collecting")])
    @scenario()
    async def test_while_the_account_or_the_samples_cannot_be_read(self, monkeypatch, step, fault):
        monkeypatch.setattr(*step, fault)
        give_the_pods_their_gpus(self.platform)
        self.platform.start_replica()
        assert await self.seconds_to_reap() < 35
        assert self.report.status.gpus.total == GPUS
        assert self.report.status.complete == (step[0] is Sampler)

    @scenario()
    async def test_a_missing_crd_is_logged_once_and_no_time_is_lost_once_it_is_applied(self):
        self.fail(self.platform.start_replica(), [GPU_REPORTS, GPU_USAGES], lack_the_crd)
        await asyncio.sleep(900)
        said = [each.getMessage() for each in self.platform.records]
        assert sum("Apply the chart's CRDs" in each for each in said) == 2
        self.failing = False
        await asyncio.sleep(70)
        assert self.report.problem is None
        assert length(counted_spans(self.platform)) > 880
