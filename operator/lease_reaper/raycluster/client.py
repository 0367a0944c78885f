"""The engine's `Ray` port, over gRPC and HTTP."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import aiohttp

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Actor, Dump, Gcs, Load, Node, PlacementGroup, Worker
from lease_reaper.core.proofs import may_be_for_an_actor
from lease_reaper.core.text import short
from lease_reaper.raycluster.address import Address, is_host
from lease_reaper.raycluster.agent import DumpReader, Fetched, Route, download
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.gcs import GcsClient
from lease_reaper.raycluster.raylet import RayletClient
from lease_reaper.raycluster.rpc import Caller
from lease_reaper.raycluster.worker import WorkerClient

_NO_ACTOR = b"\xff" * 16


@dataclass(frozen=True)
class Target:
    gcs: Address
    credentials: Credentials
    timeout: float = 5
    dashboard: Address | None = None
    # Safety rule 9: whether a host that the node table names belongs to this cluster.
    owns: Callable[[str], bool] = lambda _: True
    # Safety rule 6: whether the host is shutting down, though Ray may not know yet.
    leaving: Callable[[str], bool] = lambda _: False
    # A graceful-shutdown timeout that the GCS does not know of.
    graceful_shutdown: Callable[[], float] = lambda: 0


class RayClient:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._resources = contextlib.AsyncExitStack()
        self._caller = Caller(target.credentials, target.timeout)
        self._readers: dict[str, DumpReader] = {}
        self._raylets: dict[str, RayletClient] = {}
        self._identified: dict[str, Dump] = {}

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self._resources.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def _open(self) -> None:
        enter = self._resources.enter_async_context
        self._gcs = await enter(GcsClient(self._target.gcs, self._caller))
        self._introduction = await self._gcs.introduce()
        http = aiohttp.ClientSession(
            # The engine bounds how many nodes are read at once. Idle sockets would be one a node.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._target.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )
        self._http = await enter(http)
        self._resources.push_async_callback(self._forget_all_but, set())

    @property
    def gcs(self) -> Gcs:
        gcs, shutdown = self._introduction, self._target.graceful_shutdown()
        return replace(gcs, graceful_shutdown=shutdown) if shutdown > gcs.graceful_shutdown else gcs

    async def until_broken(self) -> NoReturn:
        await self._gcs.until_broken()

    async def nodes(self) -> Sequence[Node]:
        nodes = await self._read_nodes()
        await self._forget_all_but({node.id for node in nodes})
        leaving = self._target.leaving
        return [replace(node, draining=True) if leaving(node.address) else node for node in nodes]

    async def live_actors(self) -> Sequence[Actor]:
        return await self._gcs.live_actors()

    async def actor(self, actor_id: str) -> Actor | None:
        return await self._gcs.actor(actor_id)

    async def placement_groups(self) -> Sequence[PlacementGroup]:
        return await self._gcs.placement_groups()

    async def loads(self) -> Mapping[str, Load]:
        return await self._gcs.loads()

    async def load(self, node: Node) -> Load:
        return await self._raylet(node).load()

    async def raylet_kills(self, node: Node) -> bool:
        return await self._raylet(node).kills()

    async def dump(self, node: Node) -> Dump:
        # Not even through the dashboard, which would carry the token there for us.
        self._on(node, 0)
        if node.id not in self._readers:
            self._readers[node.id] = DumpReader(self._routes(node), self.gcs.dump_period)
        dump = await self._readers[node.id].read()
        return await self._with_worker_ids(node, dump) if _unidentified(dump) else dump

    async def _with_worker_ids(self, node: Node, dump: Dump) -> Dump:
        """Safety rule 4. Once for each dump, or a killed worker would seem to vanish from it."""
        last = self._identified.get(node.id)
        if last and last.digest == dump.digest:
            return last
        ids = await self._raylet(node).worker_ids()
        leases = (replace(lease, worker_id=ids.get(lease.pid)) for lease in dump.leases)
        dump = replace(dump, leases=tuple(leases))
        # A pid that has just left the raylet's list gets no id, and is not in the next dump.
        if last and (unknown := _unidentified(last) & _unidentified(dump)):
            message = f"Its raylet does not say which worker pid {min(unknown)} is. Check that pid."
            raise ReadError(Cause.PARTIAL, message)
        self._identified[node.id] = dump
        return dump

    @contextlib.asynccontextmanager
    async def worker(self, node: Node, worker_id: str) -> AsyncIterator["Line"]:
        row = await self._gcs.worker(worker_id)
        if row is None or (row.alive and row.node_id != node.id):
            message = f"The GCS has no row for its worker {short(worker_id)} on this node."
            raise ReadError(Cause.PARTIAL, message)
        # The host is the node's, whatever the row says.
        async with WorkerClient(self._on(node, row.port), self._caller) as client:
            yield Line(worker_id, not row.alive, client, lambda: self._raylet(node))

    async def _read_nodes(self) -> Sequence[Node]:
        return await self._gcs.nodes()

    def _on(self, node: Node, port: int) -> Address:
        if not (is_host(node.address) and self._target.owns(node.address)):
            message = f"Its address {node.address} is not that of a pod of this cluster."
            raise ReadError(Cause.NOT_OWNED, f"{message} Run the sidecar there to inspect it.")
        return Address(node.address, port)

    def _raylet(self, node: Node) -> RayletClient:
        address = self._on(node, node.raylet_port)
        if node.id not in self._raylets:
            self._raylets[node.id] = RayletClient(address, self._caller)
        return self._raylets[node.id]

    def _routes(self, node: Node) -> list[Route]:
        port = node.agent_port

        async def agent() -> Fetched:
            nonlocal port
            port = port if port > 0 else await self._gcs.agent_port(node) or 0
            if not port:
                message = "It has no dashboard agent. Install ray[default], or run the sidecar."
                raise ReadError(Cause.UNREACHABLE, message)
            return await self._get("Its agent", self._on(node, port), "/logs/debug_state.txt")

        async def dashboard() -> Fetched:
            address = self._target.dashboard
            if not address and (stored := await self._gcs.dashboard()):
                address = Address(self._target.gcs.host, stored.port)
            if not address:
                raise ReadError(Cause.UNREACHABLE, "The head runs no dashboard.")
            path = f"/api/v0/logs/file?node_id={node.id}&filename=debug_state.txt&lines=-1"
            return await self._get("The dashboard", address, path)

        return [agent, dashboard]

    async def _get(self, role: str, address: Address, path: str) -> Fetched:
        url, server = f"http://{address}{path}", f"{role} at {address}"
        return await download(self._http, url, server, self._target.credentials)

    async def _forget_all_but(self, node_ids: set[str]) -> None:
        self._readers = {key: value for key, value in self._readers.items() if key in node_ids}
        self._identified = {key: x for key, x in self._identified.items() if key in node_ids}
        for gone in [self._raylets.pop(key) for key in self._raylets.keys() - node_ids]:
            await gone.__aexit__()


def _unidentified(dump: Dump) -> set[int]:
    return {x.pid for x in dump.leases if not x.worker_id and may_be_for_an_actor(x)}


@dataclass(frozen=True)
class Line:
    worker_id: str
    written_off: bool
    _worker: WorkerClient
    _raylet: Callable[[], RayletClient]

    async def ask(self) -> Worker | None:
        return await self._worker.ask(self.worker_id)

    async def kill(self, actor_id: str | None) -> None:
        intended = bytes.fromhex(actor_id) if actor_id else _NO_ACTOR
        # Success looks like a broken connection and OK may mean nothing. Only a dump can tell.
        with contextlib.suppress(ReadError):
            if await self._raylet().kills():
                await self._raylet().kill(self.worker_id, intended)
            else:
                await self._worker.kill(intended)
