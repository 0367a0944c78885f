"""The engine's time."""

import asyncio
import contextlib
import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Never jumps, and reads as Unix time. It follows the loop, so tests can make it virtual."""
    return asyncio.get_running_loop().time() + _EPOCH


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether the event came within that time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
