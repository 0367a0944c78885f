"""What the nodes of a cluster share for as long as one GCS lasts."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

from lease_reaper.core.facts import LiveActors, Node
from lease_reaper.engine import clock
from lease_reaper.engine.ports import Ray
from lease_reaper.engine.tuning import Tuning

T = TypeVar("T")

_LANES = 64
# A healthy node answers in milliseconds.
_PATIENCE = 0.25


class SharedRead(Generic[T]):
    """A bulk read of the GCS, made once for all the nodes that want it at the same time."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._lock = asyncio.Lock()
        self._begun = 0
        self._serial = 0
        self._time = -math.inf
        self._value: T

    async def fresh(self) -> T:
        """The result of a read that began after this call did."""
        too_early = self._begun
        return await self._unless(lambda: self._serial > too_early)

    async def recent(self, age: float = math.inf) -> T:
        """The last result, if there is one of at most that age."""
        if self._is_within(age):
            return self._value
        return await self._unless(lambda: self._is_within(age))

    def _is_within(self, age: float) -> bool:
        return self._serial > 0 and clock.now() - self._time <= age

    async def _unless(self, good_enough: Callable[[], bool]) -> T:
        async with self._lock:
            if not good_enough():
                self._begun += 1
                began = clock.now()
                self._value = await self._read()
                self._serial, self._time = self._begun, began
            return self._value


class Session:
    def __init__(self, ray: Ray, tuning: Tuning) -> None:
        self.ray = ray
        self.tuning = tuning
        self.started = clock.now()
        self.head: Node | None = None
        self.nodes = SharedRead(self._read_nodes)
        self.actors = SharedRead(self._read_actors)
        self.loads = SharedRead(ray.loads)
        self._lanes = asyncio.Semaphore(_LANES)

    def outlived_a_gcs(self, node: Node) -> bool:
        return self.head is not None and node.started < self.head.started

    @contextlib.asynccontextmanager
    async def lane(self) -> AsyncIterator[None]:
        """Bound how many nodes are read at once. A slow node gives its lane up and goes on."""
        await self._lanes.acquire()
        held = True

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._lanes.release()

        timer = asyncio.get_running_loop().call_later(_PATIENCE, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def _read_nodes(self) -> dict[str, Node]:
        nodes = await self.ray.nodes()
        heads = (node for node in nodes if node.is_head)
        self.head = max(heads, key=lambda node: node.started, default=None)
        return {node.id: node for node in nodes}

    async def _read_actors(self) -> LiveActors:
        return LiveActors(await self.ray.live_actors())
