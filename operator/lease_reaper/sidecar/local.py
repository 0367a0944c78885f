"""The `Ray` port, narrowed to one raylet: a thousand sidecars may share one GCS."""

import os
import time
from collections.abc import Sequence

from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.facts import Dump, Node
from lease_reaper.processes.raylet import Raylet, blind
from lease_reaper.raycluster.agent import Fetched, Route, too_large
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.dump import LARGEST_DUMP, TornDump, parse_dump


class LocalRay(RayClient):
    def __init__(self, target: Target, raylet: Raylet) -> None:
        super().__init__(target)
        self.raylet = raylet
        self._node_id = raylet.flags.get("node_id")

    async def dump(self, node: Node) -> Dump:
        self.check_raylet()
        return await super().dump(node)

    def check_raylet(self) -> None:
        if not self.raylet.process.is_alive():
            raise blind("The raylet has exited. The sidecar waits for the next one.")

    async def live_pids(self, node: Node) -> set[int] | None:
        return await self._raylet(node).live_pids()

    async def own_node_id(self) -> str:
        """An old raylet makes up its id itself, and then only its dump tells."""
        self._node_id = self._node_id or parse_dump((await self._read_file()).content).node_id
        return self._node_id

    async def _read_nodes(self) -> Sequence[Node]:
        self.check_raylet()
        if nodes := await self._gcs.nodes(only=await self.own_node_id()):
            return nodes
        raise GcsError(Cause.UNREACHABLE, "The GCS does not list this raylet as alive.")

    def _routes(self, node: Node) -> list[Route]:
        agent, _ = super()._routes(node)
        return [self._read_file, agent]

    async def _read_file(self) -> Fetched:
        path = self.raylet.logs / "debug_state.txt"
        try:
            with path.open("rb") as file:
                written = os.fstat(file.fileno())
                if written.st_size > LARGEST_DUMP:
                    raise too_large()
                content = file.read(written.st_size)
                if os.fstat(file.fileno()).st_mtime != written.st_mtime:
                    raise TornDump
        except OSError as error:
            message = f"Its dump cannot be read from {path}: {error.strerror}."
            raise ReadError(Cause.UNREACHABLE, message) from None
        return Fetched(content, (written.st_mtime, time.time()))
