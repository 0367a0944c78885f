"""Turns SIGINT and SIGTERM into an asyncio event, so that a command can shut down in order."""

import asyncio
import signal


class StopSignal(asyncio.Event):
    """An event that is set when the process gets SIGINT or SIGTERM.

    A second signal has no effect, so shutdown runs only once (safety rule 10).
    """

    def __init__(self) -> None:
        super().__init__()
        self.listen()

    def listen(self) -> None:
        """Install the signal handlers. Call this again if a library has installed its own."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.set)
