"""The simulation's network links. With faults on, they are slow and lose requests and replies."""

import asyncio
import random

from lease_reaper.kube.api import LEASES, ApiError
from lease_reaper.model.errors import Cause, GcsError, ReadError
from tests.support.connection import Connection

API_TIMEOUT, RAY_TIMEOUT = 10, 5


class InjectedBug(Exception):
    """An exception that no handler expects."""


class Weather:
    """Decides at random when things go wrong. At a `roughness` of 0, nothing does."""

    def __init__(self, seed, roughness=0):
        self.chance = random.Random(seed)
        self.roughness = roughness

    def happens(self, chance):
        return self.roughness > 0 and self.chance.random() < chance * self.roughness

    async def delay(self, longest):
        await asyncio.sleep(self.chance.uniform(0, longest) if self.happens(0.05) else 0.002)


class ApiLink:
    """The link between one replica and the API server."""

    def __init__(self, weather):
        self._weather = weather
        self.chance, self.happens = weather.chance, weather.happens
        self.outages = 0
        # How long the next requests for the leader's Lease take.
        self.lease_delays = []
        # Called with each write, before it is sent and again once it is stored.
        self.at_write = lambda resource: None

    @property
    def is_down(self):
        return self.outages > 0

    async def carry(self, resource, request, writes=False):
        if resource is LEASES and self.lease_delays:
            await asyncio.sleep(self.lease_delays.pop(0))
        if self.happens(0.001):
            raise InjectedBug
        if writes:
            self.at_write(resource)
        await self._weather.delay(4)
        if self.is_down or self.happens(0.01):
            await self._time_out()
        if writes and self.happens(0.01):
            # This write arrives after its sender has timed out.
            late = self.chance.uniform(API_TIMEOUT, 3 * API_TIMEOUT)
            asyncio.get_running_loop().call_later(late, _unheard, request)
            await self._time_out()
        reply = request()
        if writes:
            self.at_write(resource)
        if self.happens(0.01):
            await self._time_out()
        await self._weather.delay(4)
        return reply

    async def _time_out(self):
        await asyncio.sleep(self.chance.choice([0.002, API_TIMEOUT]))
        raise ApiError(None, "The API server cannot be reached.")


def _unheard(request):
    try:
        request()
    except ApiError:
        return


class RayLink(Connection):
    """The link between one reaper and Ray. A sidecar's link reaches only its own node."""

    def __init__(self, platform, reaper, *, target=None, only=None):
        super().__init__(platform.ray)
        self._platform, self._weather = platform, platform.weather
        self._reaper, self._target, self._only = reaper, target, only

    async def __aenter__(self):
        if self._target and self._target.gcs.host != self.cluster.head.node.address:
            raise GcsError(Cause.UNREACHABLE, "Nothing answers at that address.")
        return await super().__aenter__()

    async def nodes(self):
        nodes = [node for node in await super().nodes() if self._only in (None, node.id)]
        if not nodes:
            raise GcsError(Cause.UNREACHABLE, "The GCS does not list this raylet as alive.")
        return nodes

    async def request(self, name, node=None):
        if node and self._target and not self._target.hosts.host_of(node):
            raise ReadError(Cause.NOT_OWNED, "It is not a pod of this cluster.")
        firewalled = node and self._target and self._platform.firewalls[node.id]
        await self._weather.delay(2)
        if firewalled or self._weather.happens(0.01):
            await self._time_out(ReadError if node else GcsError)

    async def reply(self, name, value):
        await self._weather.delay(2)
        if name == "get_stats" and self._weather.happens(0.02):
            # To the client, a lost reply from a worker is silence.
            await asyncio.sleep(RAY_TIMEOUT)
            return None
        return value

    async def kill(self, process, actor_id, cause):
        self._platform.kill_is_sent(self._reaper, process)
        await self.request("kill", process.raylet.node)
        if self.cluster.deliver_kill(process, actor_id, cause):
            self._platform.killed_by[process] = self._reaper
        if self._weather.happens(0.2):
            await self._time_out(ReadError)

    async def publish(self, worker_ids):
        self._platform.remedy_is_sent(self._reaper, worker_ids)
        self.cluster.notices.append(worker_ids)
        await self.request("publish")
        self._platform.ended_by_ray += self.cluster.deliver_notices(worker_ids)

    async def release(self, node, group_id):
        self._platform.remedy_is_sent(self._reaper, [])
        await self.request("release", node)
        raylet = self.cluster.raylets[node.id]
        self._platform.ended_by_ray += self.cluster.deliver_release(raylet, group_id)
        self.cluster.releases.append(group_id)

    async def _time_out(self, error):
        await asyncio.sleep(RAY_TIMEOUT)
        raise error(Cause.UNREACHABLE, "It did not answer in time.")
