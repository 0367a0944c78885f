"""Provides `RayClient`, through which the scanner makes every read from a Ray cluster.

The client combines the gRPC clients for the GCS, the raylets and the workers with the HTTP client
for dumps. A node's address is checked with `Hosts` before any call is sent to it, so the operator
never sends a cluster's token to a host outside that cluster.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import aiohttp

from lease_reaper.model.autoscaler import Activity, Autoscaler, OwnedObjects
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.facts import (
    Actor,
    ActorState,
    Gcs,
    Load,
    Loads,
    Node,
    NodeStats,
    NodeTable,
    PlacementGroup,
    Task,
    WorkerRow,
    WorkerTasks,
)
from lease_reaper.model.jobs import Job, Submission
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.model.last_use import TaskRecord
from lease_reaper.model.replies import Link
from lease_reaper.raycluster.address import Address, is_host
from lease_reaper.raycluster.agent import DumpReader, FetchedDump, Route, download
from lease_reaper.raycluster.autoscaler import read_activity, read_autoscaler
from lease_reaper.raycluster.channelz import read_links
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.dump_timing import DumpTiming
from lease_reaper.raycluster.forwarded_port import refuse_a_forwarded_port
from lease_reaper.raycluster.gcs import LIVE_STATES, GcsClient
from lease_reaper.raycluster.jobs import read_jobs, read_submission
from lease_reaper.raycluster.objects import read_owned_objects
from lease_reaper.raycluster.raylet import RayletClient
from lease_reaper.raycluster.rpc import Caller, SizeLimits
from lease_reaper.raycluster.samples import Subscription
from lease_reaper.raycluster.task_record import read_task_record
from lease_reaper.raycluster.worker import WorkerClient


class Hosts:
    """Supplies what is known about a cluster's machines from outside Ray.

    This base class knows nothing, and trusts every address that Ray gives. In Kubernetes, a
    subclass checks the addresses against the cluster's pods.
    """

    async def refresh(self, nodes: Sequence[Node]) -> None:
        """Update what is known. The client calls this each time it has listed the live nodes."""

    def host_of(self, node: Node) -> str | None:
        """Return the host to connect to, or None if it is not this cluster's (safety rule 9)."""
        return node.address

    def describe(self, node: Node) -> Node:
        """Add the pod's name to a node, and mark it as draining if the pod is shutting down.

        Nothing is killed on a draining node (safety rule 6).
        """
        return node

    async def kubernetes(self) -> KubernetesView | None:
        """Return the cluster's worker groups and pods, if it is known to run in Kubernetes."""
        return None


@dataclass(frozen=True)
class Target:
    """The address of one Ray cluster, with the credentials and options for connecting to it."""

    gcs: Address
    credentials: Credentials
    timeout: float = 5
    dashboard: Address | None = None
    hosts: Hosts = field(default_factory=Hosts)
    # The URL of an HTTP proxy, such as a port-forwarding tunnel, that every connection goes
    # through.
    proxy: str | None = field(default=None, repr=False)
    # Returns the seconds that a dead actor may take to shut down, if that timeout is set somewhere
    # other than the GCS's system config.
    graceful_shutdown: Callable[[], float] = lambda: 0
    # These two are for a sidecar: the id of the only node to inspect, and a route that reads that
    # node's dump from its file. The file is tried before the dashboard agent.
    only_node: str | None = None
    dump_file: Route | None = None
    limits: SizeLimits = field(default_factory=SizeLimits)


class RayClient:
    """A client for one Ray cluster, for as long as its connection to one GCS lasts.

    Use the client as an async context manager. It implements the protocol `Ray`, which describes
    each read.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._exit_stack = contextlib.AsyncExitStack()
        self._caller = Caller(target.credentials, target.timeout, target.proxy, target.limits)
        self._readers: dict[str, DumpReader] = {}
        self._raylets: dict[str, RayletClient] = {}
        self._dumps_with_ids: dict[str, Dump] = {}
        self._reaches_nodes = False

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self._exit_stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def _open(self) -> None:
        enter = self._exit_stack.enter_async_context
        self._gcs = await enter(GcsClient(self._target.gcs, self._caller))
        self._gcs_info = await self._gcs.introduce()
        http = aiohttp.ClientSession(
            # The scanner already limits how many nodes are read at once. Connections are closed
            # after each request, or there would be an idle socket for every node.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._target.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            proxy=self._target.proxy,
            skip_auto_headers=["Accept-Encoding"],
        )
        self._http = await enter(http)
        self._exit_stack.push_async_callback(self._forget_all_but, set())

    @property
    def gcs(self) -> Gcs:
        gcs, shutdown = self._gcs_info, self._target.graceful_shutdown()
        return replace(gcs, graceful_shutdown=shutdown) if shutdown > gcs.graceful_shutdown else gcs

    async def until_broken(self) -> NoReturn:
        await self._gcs.until_broken(self._gcs_info)

    async def nodes(self) -> Sequence[Node]:
        nodes = await self._gcs.nodes(only=self._target.only_node)
        if self._target.only_node and not nodes:
            raise GcsError(Cause.UNREACHABLE, "The GCS does not list this raylet as alive.")
        await self._forget_all_but({node.id for node in nodes})
        if not (self._target.proxy or self._target.only_node or self._reaches_nodes):
            await refuse_a_forwarded_port(self._target.gcs, nodes, self._target.timeout)
            self._reaches_nodes = bool(nodes)
        await self._target.hosts.refresh(nodes)
        return [self._target.hosts.describe(node) for node in nodes]

    async def node_table(self) -> NodeTable:
        return await self._gcs.node_table()

    async def live_actors(self, *, whole: bool = False) -> Sequence[Actor]:
        return await self._gcs.actors(LIVE_STATES, whole=whole)

    async def waiting_actors(self) -> Sequence[Actor]:
        actors = await self._gcs.actors((ActorState.PENDING_CREATION, ActorState.RESTARTING))
        return [actor for actor in actors if not actor.worker_id]

    async def tasks(self, state: str) -> Sequence[Task]:
        return await self._gcs.tasks(state)

    async def jobs(self, user_key: str) -> dict[str, Job]:
        return await read_jobs(self._gcs, user_key)

    async def submission(self, submission_id: str, user_key: str) -> Submission | None:
        return await read_submission(self._gcs, submission_id, user_key)

    async def task_record(self, actor_id: str | None = None) -> TaskRecord:
        return await read_task_record(self._gcs, actor_id)

    async def autoscaler(self) -> Autoscaler:
        return await read_autoscaler(self._gcs)

    async def activity(self) -> Activity:
        return await read_activity(self._gcs)

    async def owned_objects(self, node: Node, row: WorkerRow) -> OwnedObjects:
        address = self._address_on(node, row.port)
        async with WorkerClient(row.id, address, self._caller, shares_schema=True) as worker:
            return await read_owned_objects(worker)

    async def kubernetes(self) -> KubernetesView | None:
        return await self._target.hosts.kubernetes()

    async def actor(self, actor_id: str) -> Actor | None:
        return await self._gcs.actor(actor_id)

    async def worker_row(self, worker_id: str) -> WorkerRow | None:
        return await self._gcs.worker(worker_id)

    async def live_workers(self) -> Sequence[WorkerRow]:
        return await self._gcs.live_workers()

    async def dead_workers(self, near: Sequence[float], most: int) -> Sequence[WorkerRow]:
        return await self._gcs.dead_workers(near, most)

    async def placement_group(self, group_id: str) -> PlacementGroup | None:
        return await self._gcs.placement_group(group_id)

    async def placement_groups(self) -> Sequence[PlacementGroup]:
        return await self._gcs.placement_groups()

    async def loads(self) -> Loads:
        return await self._gcs.loads()

    async def links(self) -> dict[str, Link]:
        return await read_links(self._gcs)

    def samples(self) -> Subscription:
        return Subscription(self._gcs)

    async def load(self, node: Node) -> Load:
        return await self.raylet(node).load()

    async def node_stats(self, node: Node) -> NodeStats:
        async with self._temporary_raylet(node) as raylet:
            return await raylet.node_stats()

    async def node_state(self, node: Node) -> tuple[Load, NodeStats]:
        async with self._temporary_raylet(node) as raylet:
            return await raylet.load(), await raylet.node_stats()

    def _temporary_raylet(self, node: Node) -> RayletClient:
        """Return a raylet client that the caller must close.

        Every node gets these reads in turn, and an open channel to each node would take much
        memory.
        """
        return RayletClient(
            self._address_on(node, node.raylet_port), self._caller, shares_schema=True
        )

    async def worker_tasks(self, node: Node, row: WorkerRow, most_owned: int) -> WorkerTasks | None:
        address = self._address_on(node, row.port)
        async with WorkerClient(row.id, address, self._caller, shares_schema=True) as worker:
            return await worker.get_tasks(most_owned)

    async def live_pids(self, node: Node) -> set[int] | None:
        return await self.raylet(node).live_pids()

    async def is_worker_dead(self, node: Node, worker_id: str) -> bool:
        return await self.raylet(node).is_worker_dead(worker_id)

    async def supports_kill_local_actor(self, node: Node) -> bool:
        return await self.raylet(node).supports_kill_local_actor()

    async def dump(self, node: Node) -> Dump:
        # Refuse a node outside the cluster before any route is tried. The dashboard's relay would
        # otherwise carry the token to that node.
        self._address_on(node, 0)
        if node.id not in self._readers:
            timing = DumpTiming(self.gcs.dump_period, node.started)
            self._readers[node.id] = DumpReader(self._routes(node), timing)
        dump = await self._readers[node.id].read()
        return await self._with_worker_ids(node, dump) if _pids_without_worker_id(dump) else dump

    async def _with_worker_ids(self, node: Node, dump: Dump) -> Dump:
        """Fill in the worker ids that the dump of an old Ray lacks, by asking the raylet.

        A worker must be known by its id and not by its pid (safety rule 4). The raylet is asked
        only once for each dump. If it were asked again after a kill, the killed worker would lose
        its id, and would seem to have left a dump that has not changed.
        """
        last = self._dumps_with_ids.get(node.id)
        if last and last.digest == dump.digest:
            return last
        ids = {each.pid: each.id for each in (await self.node_stats(node)).workers.values()}
        leases = (replace(lease, worker_id=ids.get(lease.pid)) for lease in dump.leases)
        dump = replace(dump, leases=tuple(leases))
        # A worker that has just exited gets no id, but is not in the next dump either. So only a
        # pid that has no id in two dumps in a row is an error.
        if last and (unknown := _pids_without_worker_id(last) & _pids_without_worker_id(dump)):
            message = (
                f"The raylet does not say which worker pid {min(unknown)} is, though that process "
                "has a lease. Check the process on the node."
            )
            raise ReadError(Cause.PARTIAL, message)
        self._dumps_with_ids[node.id] = dump
        return dump

    def worker(self, node: Node, row: WorkerRow) -> WorkerClient:
        # Connect to the node's checked address, whichever host the worker's row names.
        return WorkerClient(row.id, self._address_on(node, row.port), self._caller)

    @property
    def gcs_rpc(self) -> GcsClient:
        return self._gcs

    def raylet(self, node: Node) -> RayletClient:
        address = self._address_on(node, node.raylet_port)
        if node.id not in self._raylets:
            self._raylets[node.id] = RayletClient(address, self._caller)
        return self._raylets[node.id]

    def _address_on(self, node: Node, port: int) -> Address:
        """Return the address of a port on a node. Raises ReadError if it is not the cluster's."""
        if not (is_host(node.address) and (host := self._target.hosts.host_of(node))):
            message = f"The address {node.address} is not that of a running pod of this cluster."
            cure = (
                "If the node's pod has ended, Ray will soon drop the node. "
                "A node outside the cluster's pods needs the sidecar."
            )
            raise ReadError(Cause.NOT_OWNED, f"{message} {cure}")
        return Address(host, port, node.address if host != node.address else None)

    def _routes(self, node: Node) -> list[Route]:
        """Return the ways to fetch a node's dump, in the order in which to try them."""
        port = node.agent_port

        async def agent() -> FetchedDump:
            nonlocal port
            port = port if port > 0 else await self._gcs.agent_port(node) or 0
            if not port:
                message = (
                    "The node has no dashboard agent. Install ray[default], or run the sidecar."
                )
                raise ReadError(Cause.UNREACHABLE, message)
            return await self._get(
                "The node's agent", self._address_on(node, port), "/logs/debug_state.txt"
            )

        async def dashboard() -> FetchedDump:
            address = self._target.dashboard
            if not address and (stored := await self._gcs.dashboard()):
                address = Address(self._target.gcs.host, stored.port)
            if not address:
                raise ReadError(Cause.UNREACHABLE, "The head runs no dashboard.")
            path = f"/api/v0/logs/file?node_id={node.id}&filename=debug_state.txt&lines=-1"
            return await self._get("The dashboard", address, path)

        file = self._target.dump_file
        return [file, agent] if file else [agent, dashboard]

    async def _get(self, role: str, address: Address, path: str) -> FetchedDump:
        url, server = f"http://{address}{path}", f"{role} at {address}"
        return await download(self._http, url, server, self._target.credentials, address.authority)

    async def _forget_all_but(self, node_ids: set[str]) -> None:
        """Drop the cached dumps of all other nodes, and close the channels to their raylets."""
        self._readers = {key: value for key, value in self._readers.items() if key in node_ids}
        self._dumps_with_ids = {
            key: x for key, x in self._dumps_with_ids.items() if key in node_ids
        }
        for gone in [self._raylets.pop(key) for key in self._raylets.keys() - node_ids]:
            await gone.__aexit__()


def _pids_without_worker_id(dump: Dump) -> set[int]:
    return {lease.pid for lease in dump.leases if not lease.worker_id}
