"""The samples of GPU use that the agents publish in the model of Ray."""

import asyncio

from lease_reaper.model.use import Card, Sample

PERIOD = 5


def cards(*percents, memory_mib=30_000):
    return [Card(number, "H100", percent, memory_mib) for number, percent in enumerate(percents)]


class Subscription:
    """Gives `cluster.cards[node id]` every five seconds. A node without an entry sends nothing."""

    def __init__(self, connection):
        self._connection = connection

    async def next(self, node_ids):
        def read():
            published = self._connection.cluster.cards
            return [Sample(key, published[key]) for key in node_ids if key in published]

        await asyncio.sleep(PERIOD - asyncio.get_running_loop().time() % PERIOD)
        return await self._connection._call("samples", read)
