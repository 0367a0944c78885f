"""What the clients rely on in Ray, and what a scan says when it cannot see."""

import asyncio
import contextlib
import json
from dataclasses import replace

import pytest

from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.facts import Dump
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.gcs import _LIVE_STATES
from lease_reaper.raycluster.raylet import RayletClient
from tests.support import product
from tests.support.local_ray import alive, process_named, ray_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one healthy cluster")


@pytest.fixture(scope="module")
def ray():
    with ray_cluster(dashboard=True) as scenario:
        scenario.pid = scenario.occupy("A")
        [scenario.lease] = until(lambda: scenario.dump().leases, "the lease")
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
def test_rays_kill_spares_a_worker_that_is_another_actor(
    ray, monkeypatch, through_raylet, intended
):
    async def no(_):
        return False

    async def kill(client, node):
        async with client.worker(node, ray.lease.worker_id) as line:
            await line.kill(intended)
        # The raylet SIGKILLs a worker that it has given up on after 5 s.
        await asyncio.sleep(6 if through_raylet else 0)

    if not through_raylet:
        monkeypatch.setattr(RayletClient, "kills", no)
    with_client(ray, kill)
    assert ray.driver.until("pid_of('A')", "the actor") == ray.pid


def test_another_worker_on_the_same_port_is_not_taken_for_the_suspect(ray):
    async def ask(client, node):
        async with client.worker(node, ray.lease.worker_id) as line:
            return await line.ask(), await replace(line, worker_id="00" * 28).ask()

    itself, stranger = with_client(ray, ask)
    assert (itself.id, itself.pristine, stranger) == (ray.lease.worker_id, False, None)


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
        async with client.worker(node, "00" * 28):
            pass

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
        kind, real = await client._gcs._send(name, 1, alive)
        table = kind(actor_table_data=[kind.FromString(real).actor_table_data[0]] * rows, **fields)
        client._gcs._send = lambda *_: asyncio.sleep(0, (kind, table.SerializeToString()))
        return await client.live_actors()

    with contextlib.nullcontext() if whole else pytest.raises(GcsError):
        assert len(with_client(ray, read)) == rows * len(_LIVE_STATES)


def test_a_field_that_this_ray_lacks_is_an_error_and_no_default(ray):
    def read(client, node):
        name = "NodeManagerService/GetResourceLoad"
        return client._raylet(node).call(name, lambda reply: reply.renamed_in_a_later_ray)

    with pytest.raises(ReadError, match="renamed_in_a_later_ray") as refused:
        with_client(ray, read)
    assert refused.value.cause is Cause.UNSUPPORTED


def test_the_dashboard_stands_in_for_an_agent_that_cannot_be_reached(ray):
    closed_port = 1
    dump = with_client(ray, lambda client, node: client.dump(replace(node, agent_port=closed_port)))
    assert dump.leases == (ray.lease,)


def test_a_node_outside_the_cluster_is_not_followed(ray):
    for read in ("dump", "load"):
        with pytest.raises(ReadError) as refused:
            with_client(ray, lambda c, node, r=read: getattr(c, r)(node), owns=lambda _: False)
        assert refused.value.cause is Cause.NOT_OWNED


def test_a_wrong_or_missing_token(ray):
    wrong = one_line(ray, RAY_AUTH_TOKEN="open-sesame")
    assert "refused the token. Set RAY_AUTH_TOKEN" in wrong
    assert "sesame" not in wrong
    assert "wants a token" in one_line(ray, RAY_AUTH_MODE="disabled")


def test_rays_other_ports_are_not_the_gcs(ray):
    node = with_client(ray, lambda _, node: asyncio.sleep(0, node))
    for port in (node.raylet_port, node.agent_port):
        assert "its GCS port" in one_line(ray, f"{node.address}:{port}")


def test_a_node_that_cannot_be_read(ray):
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
