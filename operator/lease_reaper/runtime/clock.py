"""Provides the clocks that the product reads, so that tests can replace them with virtual time."""

import asyncio
import contextlib
import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Return the time in seconds, for measuring intervals.

    This is the event loop's monotonic clock, so it never jumps. It is shifted to match Unix time at
    the start of the process.
    """
    return asyncio.get_running_loop().time() + _EPOCH


def wall_time() -> float:
    """Return the system's Unix time, which may jump.

    Use this to compare with times that people or other machines have written.
    """
    return time.time()


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait for an event for up to `seconds` (None: for ever). Return whether the event is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
