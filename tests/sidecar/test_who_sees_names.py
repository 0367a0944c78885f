"""Tests that a pod without the key gets no names of users' work from a sidecar or from metrics."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp.test_utils import TestServer
from prometheus_client import generate_latest

from lease_reaper.controller.sidecars import ask_sidecar
from lease_reaper.model.jobs import Job
from lease_reaper.model.policy import Policy
from lease_reaper.reports.build import fits_a_report
from lease_reaper.sidecar.findings_endpoint import FindingsEndpoint
from lease_reaper.sidecar_contract import key_digest
from lease_reaper.views import http
from lease_reaper.views.metrics import Metrics
from tests.sidecar.test_policy import ENFORCE, source_after
from tests.simulation.platform import on_virtual_time
from tests.simulation.test_operator import Scenario, scenario
from tests.support.model import GPU, JOB, World

NAMES = ("SecretModel", "secret-waiter", "secret-job", "secret-user", "EndedModel")


@pytest.fixture(scope="module")
def statuses():
    async def leak_that_blocks_an_actor():
        world = World()
        world.policy, node = Policy(), world.add_node()
        world.jobs = {JOB: Job(JOB, submission_id=NAMES[2], user=NAMES[3])}
        world.orphan(node, function=f"{NAMES[0]}.__init__", job_id=JOB)
        ends = world.orphan(node, function=f"{NAMES[4]}.__init__", job_id=JOB)
        waiter = world.waiting_actor(node, GPU)
        world.actors[waiter] = replace(world.actors[waiter], name=NAMES[1])
        node.live_requests.append(GPU)
        await world.run(60)
        world.end(ends)
        status = await world.run(60)
        await world.close()
        return status

    status = on_virtual_time(leak_that_blocks_an_actor)
    return lambda: {("team", "ray"): status}


@pytest.mark.parametrize(
    ("digest", "key", "is_private", "has_names"),
    [
        (key_digest("uid"), "uid", False, True),
        (key_digest("uid"), None, False, False),
        (key_digest("uid"), "another", False, False),
        (key_digest("uid"), key_digest("uid"), False, False),
        (None, None, False, False),
        (None, None, True, True),
    ],
    ids=["the key", "no key", "a wrong key", "the digest", "no report", "on loopback"],
)
async def test_findings_have_names_only_with_the_key_but_always_show_the_leak(
    statuses, digest, key, is_private, has_names
):
    source = await source_after(ENFORCE | {"findings_key_digest": digest})
    endpoint = FindingsEndpoint(statuses, source, is_private=is_private)
    app = http.application(Metrics(statuses), findings=endpoint.handle)
    async with TestServer(app, host="127.0.0.1") as server:
        text = (await ask_sidecar("127.0.0.1", key, server.port)).decode()
    assert [name in text for name in NAMES] == [has_names] * len(NAMES)
    [finding] = json.loads(text)["findings"]
    assert (finding["outcome"], fits_a_report(finding)) == ("would-reap", True)
    [ended] = json.loads(text)["ended"]
    assert (ended["ending"], fits_a_report(ended)) == ("worker-gone", True)


def test_the_metrics_have_no_actor_or_class_names(statuses):
    text = generate_latest(Metrics(statuses)).decode()
    assert 'ray_io_cluster="ray"' in text
    assert [name for name in NAMES if name in text] == []


class TestTheOperator(Scenario):
    @scenario()
    async def test_the_operator_sends_a_sidecar_the_key_whose_digest_is_in_its_policy(self):
        keys, ask = [], self.platform.ask_sidecar
        self.platform.ask_sidecar = lambda host, key: keys.append(key) or ask(host, key)
        sidecar = self.platform.sidecars[self.platform.add_node(sidecar=True).node.address]
        self.platform.start_replica()
        await asyncio.sleep(200)
        assert key_digest(keys[-1]) == sidecar.source.findings_key_digest
