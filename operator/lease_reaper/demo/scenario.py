"""Provides the steps that reproduce the lease leak (ray-project/ray#66199).

One actor takes a GPU, and a second actor's request waits in the raylet's queue. The head fails
over, and the new GCS sends that request again. When the first actor ends, the raylet grants the old
GCS's request. No actor ever starts on that worker, so the GPU is leaked.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from lease_reaper.demo.cluster import LocalCluster, LocalNode, until
from lease_reaper.demo.driver import Driver
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Node
from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials

T = TypeVar("T")


class Scenario:
    """Runs the steps of the leak on one worker node.

    Each step except `end` returns only once Ray shows its effect.
    """

    def __init__(
        self, cluster: LocalCluster, node: LocalNode, driver_env: Mapping[str, str] | None = None
    ) -> None:
        self.cluster = cluster
        self.node = node
        # The driver runs on the worker node, so that it survives a failover of the head.
        self.driver = Driver.on(cluster, node, driver_env)

    def occupy(self, name: str, options: str = "") -> int:
        """Start an actor, and return its pid."""
        self.driver.run(f"start({name!r}, {options})")
        return self.until_started(name)

    def until_started(self, name: str) -> int:
        """Wait for an actor to answer, and return its pid."""
        return int(self.driver.until(f"pid_of({name!r})", f"actor {name} to start"))

    def queue(self, *names: str, options: str = "") -> None:
        """Request actors that do not fit yet, and wait until the raylet has queued the requests."""
        expected = self.queued() + len(names)
        for name in names:
            self.driver.run(f"start({name!r}, {options})")
        until(lambda: self.queued() >= expected, "the requests to reach the raylet")

    def give_up(self, *names: str) -> None:
        """Kill actors that are still waiting. Ray cancels only the current GCS's requests."""
        expected = self.queued() - len(names)
        for name in names:
            self.driver.run(f"ray.kill(actors[{name!r}])")
        until(lambda: self.queued() <= expected, "the raylet to drop the requests")

    def fail_over(self) -> None:
        """Replace the head, and wait until the worker node and its driver find the new head."""
        waiting = self.queued()
        self.cluster.fail_over()
        self.until_readable()
        self.driver.until("any(not node['Alive'] for node in ray.nodes())", "the old head to go")
        until(lambda: self.queued() >= 2 * waiting, "the new GCS to repeat the old one's requests")

    def until_readable(self) -> None:
        """Wait until the worker node has joined the new head, and every node's dump can be read.

        A new head's dashboard agent starts some seconds after its GCS.
        """

        async def rejoined(ray: RayClient, node: Node) -> bool:
            dumps = [await ray.dump(each) for each in await ray.nodes()]
            return len(dumps) > 1 and node.id in await ray.loads()

        until(lambda: self.read(rejoined), "the worker node to join the new head")

    def end(self, name: str) -> None:
        """Ask an actor to exit.

        This avoids `ray.kill`. After a failover, on some versions of Ray, that call marks the actor
        as dead but leaves its worker running.
        """
        self.driver.run(f"actors[{name!r}].__ray_terminate__.remote()")

    def release(self, name: str) -> int:
        """End an actor, and return the pid of the worker that is then leased to a stale request."""
        before = {lease.pid for lease in until(self.dump, "a dump").leases}
        before.add(self.driver.until(f"pid_of({name!r})", f"actor {name} to answer"))
        self.end(name)

        def granted() -> int | None:
            dump = self.dump()
            return next((x.pid for x in dump.leases if x.pid not in before), None) if dump else None

        return until(granted, "the raylet to grant the stale request")

    def queued(self) -> int:
        """Return the number of requests in the raylet's queue."""
        load = until(lambda: self.read(RayClient.load), "the raylet to answer")
        return sum(load.queued.values())

    def dump(self) -> Dump | None:
        return self.read(RayClient.dump)

    def read(self, read: Callable[[RayClient, Node], Awaitable[T]]) -> T | None:
        """Run one read about the worker node on a new connection. None if the read fails."""

        async def attempt() -> T | None:
            credentials = Credentials.from_environment(self.cluster.env)
            async with RayClient(Target(gcs_address(self.cluster.address), credentials)) as ray:
                node = next((n for n in await ray.nodes() if n.address == self.node.ip), None)
                return await read(ray, node) if node else None

        try:
            return asyncio.run(attempt())
        except ReadError:
            return None
