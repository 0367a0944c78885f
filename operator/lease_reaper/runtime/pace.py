"""Spreads work out in time, when many clusters would otherwise do it all at once."""

import asyncio

from lease_reaper.runtime import clock


class Pace:
    """Lets pieces of work begin one after another. Each says how long the next must wait."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_open(self) -> bool:
        return clock.now() >= self._next

    def spend(self, seconds: float) -> None:
        self._next = max(self._next, clock.now()) + seconds

    async def wait_and_spend(self, seconds: float) -> None:
        pause = self._next - clock.now()
        self.spend(seconds)
        if pause > 0:
            await asyncio.sleep(pause)
