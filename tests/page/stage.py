"""The page's real server over a fleet that a test can change, with no Kubernetes."""

import asyncio
import contextlib
import queue
import threading
import time

from lease_reaper.page.routes import routes_for
from lease_reaper.page.server import serving
from tests.page import fleets


class Stage:
    def __init__(self, objects):
        self.show(objects)

    def show(self, objects):
        self._snapshot, self._history = fleets.as_read(objects, time.time())

    async def snapshot(self):
        return self._snapshot

    async def history(self):
        return self._history


@contextlib.contextmanager
def staged(objects):
    stage, links, stopped = Stage(objects), queue.Queue(), threading.Event()

    async def serve():
        async with serving(routes_for(stage)) as server:
            links.put(server.link)
            await asyncio.to_thread(stopped.wait)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        stage.link = links.get(timeout=120)
        yield stage
    finally:
        stopped.set()
        thread.join()
