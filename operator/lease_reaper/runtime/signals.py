"""Turns SIGINT and SIGTERM into an event, so that a command can stop in its own time."""

import asyncio
import signal


class StopSignal(asyncio.Event):
    """A second signal changes nothing (safety rule 10)."""

    def __init__(self) -> None:
        super().__init__()
        self.listen()

    def listen(self) -> None:
        """Call it again after a library has installed handlers of its own."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.set)
