"""Runs simulated clusters in a process of their own."""

import asyncio
import contextlib
import ipaddress
import multiprocessing
import random
import resource
import time
from email.utils import formatdate

from aiohttp import web

from benchmarks.simulator.nodes import AGENT_PORT, DEAD_WORKERS, Gcs, Node, serve_raylets
from benchmarks.simulator.replay import CROWDED, Replay


class Fleet:
    """A set of simulated clusters. Every public method can be called from the other process."""

    def __init__(self, replay):
        self._replay = replay
        self.agents = web.ServerRunner(web.Server(self._agent, access_log=None))
        self._addresses = map(str, ipaddress.ip_network("127.64.0.0/16").hosts())
        self._clusters = {}
        self._cluster_of = {}
        self._raylets = []

    async def add_cluster(self, workers, dead_actors=0, dead_workers=DEAD_WORKERS):
        """Add a cluster, and return the addresses of its head and its workers."""
        head = await self._new_address()
        gcs = Gcs(self._replay, head, dead_actors, dead_workers)
        self._clusters[head] = self._cluster_of[head] = gcs
        await gcs.start()
        for _ in range(workers):
            ip = await self._new_address()
            gcs.nodes[ip], self._cluster_of[ip] = Node(self._replay, ip), gcs
        self._raylets.append(await serve_raylets(self._replay, gcs))
        return list(gcs.nodes)

    async def fail_over(self, head):
        await self._clusters[head].start()

    async def worker_table_reads(self, head):
        return self._clusters[head].worker_table_reads

    async def run_only_tasks(self, ip, pids):
        """Replace the node's leases with tasks on these processes, and return the node's id."""
        self._node(ip).run_only_tasks(pids)
        return self._node(ip).id.hex()

    async def replace(self, ip):
        """Replace a node with a new node at the same address. Its actors start soon after."""
        await self._cluster_of[ip].remove(ip)
        self._cluster_of[ip].nodes[ip] = Node(self._replay, ip, empty_until=time.time() + 10)

    async def hang(self, ips):
        for ip in ips:
            self._node(ip).hangs = True

    async def leak(self, delays):
        for ip, delay in delays.items():
            await self._node(ip).leak(delay)

    async def seconds_to_kill(self, ips):
        return [self._node(ip).orphan.killed - self._node(ip).orphan.granted for ip in ips]

    def _node(self, ip):
        return self._cluster_of[ip].nodes[ip]

    async def _new_address(self):
        ip = next(self._addresses)
        await web.TCPSite(self.agents, ip, AGENT_PORT).start()
        return ip

    async def _agent(self, request):
        node = self._node(request.host.partition(":")[0])
        if node.hangs:
            await asyncio.sleep(60)
        content, written = node.dump()
        return web.Response(
            body=content, headers={"Last-Modified": formatdate(written, usegmt=True)}
        )


@contextlib.contextmanager
def simulated(recording, node_size=CROWDED):
    """Yields a function that calls a method of a `Fleet` by name."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(recording, node_size, theirs), daemon=True)
    process.start()
    theirs.close()

    def call(*request):
        ours.send(request)
        return ours.recv()

    try:
        yield call
    finally:
        process.kill()
        process.join()


def _main(recording, node_size, pipe):
    async def serve():
        fleet = Fleet(Replay(recording, node_size))
        await fleet.agents.setup()
        while True:
            name, *arguments = await asyncio.to_thread(pipe.recv)
            pipe.send(await getattr(fleet, name)(*arguments))

    random.seed(1)
    asyncio.run(serve())
