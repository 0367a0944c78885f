"""Tests of what the clients rely on in Ray, and of what a scan says when it cannot read Ray."""

import asyncio
import contextlib
import json
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import Cause, GcsError, KillRefused, ReadError
from lease_reaper.model.tuning import Tuning
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.death_cause import death_cause
from lease_reaper.raycluster.gcs import LIVE_STATES
from lease_reaper.reads.session import Session
from lease_reaper.remedies.kill_worker import KillWorker
from tests.support import product
from tests.support.local_ray import LeanCluster, alive, process_named, ray_cluster
from tests.support.recipes import until_dump
from tests.support.remedies import send
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one healthy cluster")


@pytest.fixture(scope="module")
def ray():
    with ray_cluster(dashboard=True) as scenario:
        scenario.pid = scenario.occupy("A")
        [scenario.lease] = until_dump(scenario, lambda dump: dump.leases, "the lease").leases
        yield scenario


def with_client(ray, work, **target):
    async def run():
        credentials = Credentials.from_environment(ray.cluster.env)
        async with RayClient(
            Target(gcs_address(ray.cluster.address), credentials, **target)
        ) as client:
            [node] = [node for node in await client.nodes() if node.address == ray.node.ip]
            return await work(client, node)

    return asyncio.run(run())


def one_line(ray, address=None, **env):
    arguments = ("scan", "--enforce", "--address", address or ray.cluster.address)
    done = product.run(*arguments, env=ray.cluster.env | env)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "No leak" not in done.stdout
    return done.stderr


@pytest.mark.parametrize("through_raylet", [True, False])
@pytest.mark.parametrize("intended", [None, "ab" * 16])
def test_rays_kill_spares_a_worker_that_is_another_actor(ray, through_raylet, intended):
    async def kill(client, node):
        remedy = KillWorker(ray.lease.worker_id, intended)
        await send(remedy, client, node, through_the_worker=not through_raylet)
        # The raylet SIGKILLs a worker that it has given up on after 5 s.
        await asyncio.sleep(6 if through_raylet else 0)

    with_client(ray, kill)
    assert ray.driver.until("pid_of('A')", "the actor") == ray.pid


@pytest.mark.parametrize("through_raylet", [True, False])
def test_a_kill_names_the_reaper_in_rays_own_record_of_the_death(ray, through_raylet):
    # An actor that asks for no resources may be placed on the head.
    pid = ray.occupy(f"victim-{through_raylet}", "num_gpus=0, num_cpus=0.1")
    dump = until_dump(ray, lambda dump: pid in (x.pid for x in dump.leases), "its lease")
    [lease] = [x for x in dump.leases if x.pid == pid]
    cause = death_cause("host/1f2e", "zombie-actor", "It was a test.")

    async def kill(client, node):
        async with client.worker(node, await client.worker_row(lease.worker_id)) as worker:
            remedy = KillWorker(lease.worker_id, (await worker.get_stats()).actor_id)
        await send(remedy, client, node, cause, through_the_worker=not through_raylet)

    def row():
        return with_client(ray, lambda client, _: client.worker_row(lease.worker_id))

    with_client(ray, kill)
    until(lambda: row().dead, "the GCS to record the death")
    assert row().reaped_by == "host/1f2e"
    dashboard = with_client(ray, lambda client, _: client._gcs.dashboard())
    listed = f"ray.util.state.get_worker({lease.worker_id!r}, 'http://{dashboard}').exit_detail"
    assert cause in ray.driver.until(f"import ray.util.state\n{listed}", "the State API")
    until_dump(ray, lambda dump: dump.leases == (ray.lease,), "the lease to be released")


def test_the_dead_workers_nearest_to_a_time_are_kept_and_none_is_listed_as_alive(ray):
    names = [f"mortal-{number}" for number in range(4)]
    for name in names:
        ray.occupy(name, "num_gpus=0, num_cpus=0.1")
        ray.end(name)

    def dead(near, most):
        return with_client(ray, lambda client, _: client.dead_workers([near], most))

    everyone = until(lambda: len(rows := dead(0, 1000)) >= len(names) and rows, "their deaths")
    for row in everyone:
        assert [each.ended for each in dead(row.ended, 1)] == [row.ended]
    living = {row.id for row in with_client(ray, lambda client, _: client.live_workers())}
    assert ray.lease.worker_id in living
    assert living.isdisjoint(row.id for row in everyone)
    until_dump(ray, lambda dump: dump.leases == (ray.lease,), "the leases to be released")


def test_a_kill_that_the_raylet_refuses_says_why(ray):
    async def kill(client, node):
        raylet = client.raylet(node)
        assert await raylet.supports_kill_local_actor()
        raylet.caller = replace(raylet.caller, credentials=Credentials("a-token-that-has-rotated"))
        await send(KillWorker(ray.lease.worker_id), client, node)

    with pytest.raises(KillRefused, match=r"The raylet at .* refused the token"):
        with_client(ray, kill)


def test_another_worker_on_the_same_port_is_not_taken_for_the_suspect(ray):
    async def ask(client, node, worker_id):
        row = replace(await client.worker_row(ray.lease.worker_id), id=worker_id)
        async with client.worker(node, row) as worker:
            return await worker.get_stats()

    itself = with_client(ray, partial(ask, worker_id=ray.lease.worker_id))
    stranger = with_client(ray, partial(ask, worker_id="00" * 28))
    assert (itself.id, itself.is_unused, stranger) == (ray.lease.worker_id, False, None)


def test_where_a_dump_has_no_worker_ids_the_raylet_gives_them_or_the_read_fails(ray):
    def identify(pid):
        async def twice(client, node):
            leases = (replace(ray.lease, worker_id=None, pid=pid),)
            dumps = (Dump(node.id, digest, leases) for digest in "ab")
            return [(await client._with_worker_ids(node, dump)).leases for dump in dumps]

        return with_client(ray, twice)

    assert identify(ray.pid) == [(ray.lease,)] * 2
    with pytest.raises(ReadError, match="which worker pid 1 is"):
        identify(1)


def test_a_worker_that_the_gcs_has_no_row_for_is_a_failed_read(ray):
    async def ask(client, node):
        snapshot = NodeSnapshot(Session(client, Tuning()), node, Dump(node.id, "digest"))
        await snapshot.worker_stats("00" * 28)

    with pytest.raises(ReadError) as refused:
        with_client(ray, ask)
    assert refused.value.cause is Cause.PARTIAL


@pytest.mark.parametrize(
    ("rows", "fields", "whole"),
    [
        (1200, {"total": 1205, "num_filtered": 5}, True),
        (1199, {"total": 1205, "num_filtered": 5}, False),
        (700, {}, False),
        (0, {"status": {"code": 17}}, False),
    ],
)
def test_an_actor_table_that_does_not_add_up_is_a_failed_read(ray, rows, fields, whole):
    async def read(client, _):
        name, alive = "ActorInfoGcsService/GetAllActorInfo", {"filters": {"state": "ALIVE"}}
        kind, request = await client._gcs._prepare(name, alive)
        real = await client._gcs._send(name, request, 1)
        table = kind(actor_table_data=[kind.FromString(real).actor_table_data[0]] * rows, **fields)
        client._gcs._send = lambda *_: asyncio.sleep(0, table.SerializeToString())
        return await client.live_actors()

    with contextlib.nullcontext() if whole else pytest.raises(GcsError):
        assert len(with_client(ray, read)) == rows * len(LIVE_STATES)


def test_reading_a_field_that_this_ray_lacks_is_an_error_and_gives_no_default(ray):
    def read(client, node):
        name = "NodeManagerService/GetResourceLoad"
        return client.raylet(node).call(name, lambda reply: reply.renamed_in_a_later_ray)

    with pytest.raises(ReadError, match="renamed_in_a_later_ray") as refused:
        with_client(ray, read)
    assert refused.value.cause is Cause.UNSUPPORTED


def test_the_dashboard_stands_in_for_an_agent_that_cannot_be_reached(ray):
    closed_port = 1
    dump = with_client(ray, lambda client, node: client.dump(replace(node, agent_port=closed_port)))
    assert dump.leases == (ray.lease,)


def test_a_node_that_is_not_a_pod_of_the_cluster_is_not_contacted(ray):
    for read in ("dump", "load"):
        with pytest.raises(ReadError) as refused:
            with_client(ray, lambda c, node, r=read: getattr(c, r)(node), hosts=PodHosts())
        assert refused.value.cause is Cause.NOT_OWNED


@pytest.mark.parametrize(
    ("redirection", "code", "said"),
    [("> /dev/full", 2, "No space left on device"), ("| true", 0, ""), ("2> /dev/full", 0, "")],
)
def test_output_that_cannot_be_written_is_not_taken_for_a_leak(ray, redirection, code, said):
    scan = [*product.COMMAND, "scan", "--address", ray.cluster.address]
    command = ["bash", "-c", f'set -o pipefail; "$@" {redirection}', "-", *scan]
    env = product.environment(ray.cluster.env)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (code, bool(said)), done.stderr
    assert said in done.stderr


def test_a_wrong_or_missing_token_is_explained_in_one_line(ray):
    wrong = one_line(ray, RAY_AUTH_TOKEN="open-sesame")
    assert "refused the token. Set RAY_AUTH_TOKEN" in wrong
    assert "sesame" not in wrong
    assert "wants a token" in one_line(ray, RAY_AUTH_MODE="disabled")


@pytest.mark.long
def test_a_token_for_a_cluster_with_auth_off_is_explained_in_one_line(ray):
    with LeanCluster(env={"RAY_AUTH_MODE": "disabled"}) as cluster:
        cluster.start_head()
        assert "has token auth off" in one_line(ray, cluster.address)


def test_an_address_with_another_of_rays_ports_is_explained_in_one_line(ray):
    node = with_client(ray, lambda _, node: asyncio.sleep(0, node))
    for port in (node.raylet_port, node.agent_port):
        assert "its GCS port" in one_line(ray, f"{node.address}:{port}")


def test_a_node_that_cannot_be_read_is_named_and_makes_the_scan_incomplete(ray):
    agent = process_named(ray.node, "DashboardAgent")
    agent.suspend()
    try:
        line = one_line(ray)
        result = json.loads(
            product.run(
                "scan", "-o", "json", env=ray.cluster.env, address=ray.cluster.address
            ).stdout
        )
    finally:
        agent.resume()
    assert f"Node {ray.node.ip}" in line
    assert "did not answer in time. Check" in line
    assert (result["complete"], result["nodes"]["inspected"]) == (False, 1)
    assert alive(ray.pid)
