"""The faults that happen around the operator. What happens to workers is in `Stories`.

Each fault takes a node, which it may ignore, and its own random generator. Each ends by itself.
"""

import asyncio
import contextlib

from lease_reaper.kube.api import LEASES
from lease_reaper.runtime import clock
from lease_reaper.views.documents import timestamp
from tests.support.model import GPU


class Faults:
    def __init__(self, platform):
        self.platform, self.ray, self.stories = platform, platform.ray, platform.stories
        # The spans of time in which a person has stopped the kills.
        self.stops = []
        # Set once something has happened that can legitimately hide the result of a kill.
        self.results_may_be_lost = False
        self._stopped = self._failing_over = False
        self.of_kubernetes = [
            *(self.crash, self.crash_at_a_write, self.crash_after_a_kill, self.rolling_restart),
            *(self.api_outage, self.partition, self.slow_renewal, self.stop, self.sidecar_crash),
        ]
        self.of_ray = [
            *(self.failover, self.firewall, self.operator_firewall, self.frequent_blips),
            *(self.frozen_raylet, self.node_comes_and_goes),
        ]
        self.leaks = [self.chain, self.ghost, self.leak_that_survives_a_kill]

    # The operator

    async def crash(self, node, chance, replica=None):
        replica = replica or self.platform.leader
        if replica and replica.running:
            replica.crash()
            await asyncio.sleep(chance.uniform(0, 40))
            self.platform.start_replica()

    async def crash_at_a_write(self, node, chance):
        """Crash the leader just before one of its writes is sent, or just after it is stored."""
        replica, left, reached = self.platform.leader, chance.randrange(8), asyncio.Event()
        if replica is None:
            return

        def at_write(resource):
            nonlocal left
            left -= resource is not LEASES
            if left < 0 and replica.running:
                replica.crash()
                reached.set()
                raise asyncio.CancelledError

        replica.link.at_write = at_write
        await clock.wait(reached, 120)
        replica.link.at_write = lambda resource: None
        if reached.is_set():
            await asyncio.sleep(chance.uniform(0, 40))
            self.platform.start_replica()

    async def crash_after_a_kill(self, node, chance):
        killers, killed = [], asyncio.Event()

        def observe(reaper, process):
            killers.append(reaper)
            killed.set()

        self.platform.kill_observers.append(observe)
        await self.stories.stale_grant(node, chance)
        await clock.wait(killed, 150)
        self.platform.kill_observers.remove(observe)
        if killers and killers[0] in self.platform.replicas:
            await asyncio.sleep(chance.choice([0, chance.uniform(0, 12)]))
            await self.crash(node, chance, killers[0])

    async def rolling_restart(self, node, chance):
        if (replica := self.platform.leader) and not replica.stopped.is_set():
            replica.stopped.set()
            await asyncio.wait([replica.main], timeout=30)
            await self.crash(node, chance, replica)

    async def api_outage(self, node, chance):
        await self._cut([each.link for each in self.platform.running_replicas], chance)

    async def partition(self, node, chance):
        if replica := self.platform.leader:
            await self._cut([replica.link], chance)

    async def _cut(self, links, chance):
        for link in links:
            link.outages += 1
        await asyncio.sleep(chance.uniform(5, 90))
        for link in links:
            link.outages -= 1

    async def slow_renewal(self, node, chance):
        """One renewal times out, the next is slow, and a pod changes while the Lease is expired."""
        if replica := self.platform.leader:
            replica.link.lease_delays = [6, 3]
            while replica.leads and (replica.link.lease_delays or chance.random() > 0.02):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            self.platform.touch_a_pod()

    async def stop(self, node, chance):
        """A person holds the kills for a while, which gives leaks the time to grow old."""
        if self._stopped:
            return
        self._stopped, seconds = True, chance.uniform(30, 400)
        how = chance.choice(["audit", "audit", "pause", "pause", "off"])
        self.results_may_be_lost |= how == "off"
        self.stops.append((clock.now(), clock.now() + seconds - 1))
        if how == "pause":
            self.platform.annotate("paused-until", timestamp(clock.now() + seconds))
        else:
            self.platform.annotate("mode", how)
        await asyncio.sleep(seconds)
        self.platform.annotate("mode", "enforce")
        self._stopped = False

    async def sidecar_crash(self, node, chance):
        sidecar = self.platform.sidecars.get(node.node.address)
        if sidecar and sidecar.running:
            sidecar.crash()
            await asyncio.sleep(chance.uniform(0, 120))
            self.platform.start_sidecar(node)

    # Ray and the network

    async def failover(self, node, chance):
        if self._failing_over:
            return
        self._failing_over, self.ray.gcs_is_up = True, False
        self.ray.break_connection()
        self.platform.delete_pod(self.ray.head)
        await asyncio.sleep(chance.uniform(3, 30))
        self.ray.replace_head()
        self.platform.add_pod(self.ray.head)
        self._failing_over, self.ray.gcs_is_up = False, True

    async def firewall(self, node, chance):
        with self._firewall(node.node.id):
            await asyncio.sleep(chance.uniform(10, 400))

    async def operator_firewall(self, node, chance):
        with self._firewall("operator"):
            await asyncio.sleep(chance.uniform(10, 400))

    async def frequent_blips(self, node, chance):
        """Cut off the node more often than the long grace period, so that no proof can finish."""
        for _ in range(4):
            with self._firewall(node.node.id):
                await asyncio.sleep(12)
            await asyncio.sleep(chance.uniform(60, 100))

    @contextlib.contextmanager
    def _firewall(self, key):
        self.platform.firewalls[key] += 1
        yield
        self.platform.firewalls[key] -= 1

    async def frozen_raylet(self, node, chance):
        node.frozen = True
        await asyncio.sleep(chance.uniform(5, 60))
        node.frozen = False

    async def node_comes_and_goes(self, _, chance):
        node = self.platform.add_node()
        await self.stories.stale_grant(node, chance)
        await asyncio.sleep(chance.uniform(0, 200))
        self.results_may_be_lost = True
        del self.ray.raylets[node.node.id]
        for process in list(node.processes.values()):
            self.ray.end(process)
        self.platform.delete_pod(node)

    # Leaks that take more than one kill, or a sidecar

    async def chain(self, node, chance):
        """Each reap hands the GPU to the next stale request."""
        for _ in range(chance.randint(2, 3)):
            process = self.stories.leak(self.stories.worker(node, resources=GPU))
            deadline = clock.now() + 150
            while process.alive and clock.now() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(1)

    async def ghost(self, node, chance):
        if node.node.address in self.platform.sidecars:
            process = self.stories.leak(self.stories.actor(node))
            process.answers = process.exists = False

    async def leak_that_survives_a_kill(self, node, chance):
        process = self.stories.leak(self.stories.worker(node))
        process.dies = False
        await asyncio.sleep(chance.uniform(0, 300))
        process.dies = True
