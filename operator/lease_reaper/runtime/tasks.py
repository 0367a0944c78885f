"""Provides helpers that restart, cancel and limit asyncio tasks, and that space out retries.

A plain asyncio task that raises an exception stops without any notice. So every long-running loop
of the operator and the sidecar runs under `supervise`.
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
    """The delays between retries, in seconds, which double up to a limit.

    Each delay is shortened at random by up to half, so that many clients do not retry at the same
    moment.
    """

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
    """Run a job until it is cancelled. If the job raises or returns, log that and restart it."""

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
    """Run `work` on every item, at most `at_once` at a time, and return the results in order."""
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
