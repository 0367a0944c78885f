"""Tests that a stopping leader gives up its Lease, even in the middle of a renewal."""

import asyncio

import pytest

from lease_reaper.controller.election import Election
from lease_reaper.kube.api import LEASES
from lease_reaper.runtime import tasks
from tests.simulation.api_server import ApiClient, ApiServer

pytestmark = pytest.mark.looptime

PLACE = ("system", "reaper")


class SlowLink:
    """A slow link to the API server, on which a request arrives even if its sender has gone.

    Writes take longer than reads.
    """

    def __init__(self):
        self.wrote = asyncio.Event()

    async def carry(self, resource, request, writes=False):
        async def arrive():
            await asyncio.sleep(0.4 if writes else 0.1)
            return request()

        if writes:
            self.wrote.set()
        reply = await asyncio.shield(arrive())
        await asyncio.sleep(0.1)
        return reply


def candidate(server, link):
    return Election(ApiClient(server, link), *PLACE, 15, lambda: None)


def holder(server):
    return server.get(LEASES, *PLACE)["spec"]["holderIdentity"]


@pytest.mark.parametrize("into_the_renewal", [0.05, 0.35, 0.45, 1])
async def test_a_leader_that_resigns_frees_its_lease_at_any_point_of_a_renewal(into_the_renewal):
    server, link = ApiServer(), SlowLink()
    leader = candidate(server, link)
    running = asyncio.create_task(leader.run())
    for _ in ("creation", "renewal"):
        await link.wrote.wait()
        link.wrote.clear()
    await asyncio.sleep(into_the_renewal)
    assert leader.leads()
    await tasks.cancel(running)
    await leader.resign()
    await asyncio.sleep(1)
    assert (leader.leads(), holder(server)) == (False, "")


async def test_a_standby_leaves_the_leaders_lease_alone():
    server = ApiServer()
    leader, standby = (candidate(server, SlowLink()) for _ in range(2))
    running = asyncio.create_task(leader.run())
    await asyncio.sleep(1)
    await standby.resign()
    await tasks.cancel(running)
    assert holder(server) == leader.identity
