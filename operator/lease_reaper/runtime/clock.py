"""Every reading of the time goes through here, so that tests can make it virtual."""

import asyncio
import contextlib
import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """For spans of time. It follows the event loop, never jumps, and reads as Unix time."""
    return asyncio.get_running_loop().time() + _EPOCH


def wall_time() -> float:
    """For times that people or other machines have written. It may jump."""
    return time.time()


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether the event came within that time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
