"""Limits how many nodes are read at once, without letting nodes that hang delay the rest."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_LANES = 64


class Lanes:
    """A semaphore for reads of nodes. A read that is slow gives up its place, and continues.

    Slow means slower than the others. If all are slow because this process is busy, more at once
    would only make each slower still, until they all time out.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._free = asyncio.Semaphore(_LANES)
        self._finished = 0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        await self._free.acquire()
        loop, at_start, held = asyncio.get_running_loop(), self._finished, True
        timer: asyncio.TimerHandle

        def check(at_last_check: int) -> None:
            nonlocal timer, held
            is_overtaken = self._finished - at_start >= 2 * _LANES
            if is_overtaken or self._finished == at_last_check:
                held = False
                self._free.release()
            else:
                timer = loop.call_later(self._patience, check, self._finished)

        timer = loop.call_later(self._patience, check, at_start)
        try:
            yield
        finally:
            timer.cancel()
            if held:
                self._finished += 1
                self._free.release()
