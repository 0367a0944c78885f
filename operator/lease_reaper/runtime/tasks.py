"""Keeps long-running tasks alive, and spaces out retries.

A bare asyncio task that raises simply stops, and nobody hears of it. So every loop of the operator
and the sidecar runs under `supervise`.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn, TypeVar

from lease_reaper.runtime import clock

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class Backoff:
    """Pauses that double up to a limit. Each is cut by up to half, so peers fall out of step."""

    def __init__(self, first: float = 1, longest: float = 30) -> None:
        self._first = first
        self.longest = longest
        self._last = 0.0

    def next(self) -> float:
        self._last = min(max(self._first, 2 * self._last), self.longest)
        return self._last * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._last = 0


def supervise(name: str, job: Callable[[], Awaitable[object]]) -> asyncio.Task[NoReturn]:
    """Run a job until it is cancelled. Whenever it raises or returns, log that and run it again."""

    async def keep_running() -> NoReturn:
        backoff = Backoff()
        while True:
            started = clock.now()
            try:
                await job()
            except Exception:
                log.exception("The task %r failed, and will be restarted.", name)
            else:
                log.error("The task %r ended, and will be restarted.", name)
            if clock.now() - started > backoff.longest:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    return asyncio.create_task(keep_running(), name=name)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """The results in order, worked out so many at a time."""
    if not (items := list(items)):
        return []
    slots = asyncio.Semaphore(at_once)

    async def run(item: T) -> R:
        async with slots:
            return await work(item)

    tasks = [asyncio.create_task(run(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
