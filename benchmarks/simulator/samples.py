"""The samples of GPU use that a simulated GCS publishes for its nodes' agents."""

import asyncio
import functools
import heapq
import json
import random
import time
from collections import defaultdict

# Ray's own period, and the size of a real report from a node with nine processes.
PERIOD = 5.1
REPORT_BYTES = 54_000


@functools.cache
def report(cards, busy):
    """An agent's report in which the first `busy` cards work, and the others read 0%."""

    def gpu(index):
        percent = 80 if index < busy else 0
        process = {"pid": 4_000_000 + index, "gpuMemoryUsage": 30_000, "gpuUtilization": percent}
        return {
            "index": index,
            "name": "NVIDIA H100",
            "uuid": f"GPU-{index:036}",
            "utilizationGpu": percent,
            "memoryUsed": 30_000,
            "memoryTotal": 81_920,
            "processesPids": [process],
            "powerMw": 100_000,
            "temperatureC": 40,
        }

    workers = [{"pid": 100, "cmdline": ["ray::Model", *[""] * 1000]}] * (REPORT_BYTES // 4000)
    return json.dumps({"workers": workers, "gpus": [gpu(x) for x in range(cards)]})


class Publisher:
    """Answers the two calls of a subscriber. Each node that it has named reports once a period."""

    def __init__(self, replay, cards, busy):
        self._replay, self._report = replay, report(cards, busy)
        # For each subscriber, a heap of the time at which each key is next due.
        self._due = defaultdict(list)
        self._sequence_id = 0

    @property
    def answers(self):
        return {"GcsSubscriberCommandBatch": self._command, "GcsSubscriberPoll": self._poll}

    def _command(self, request):
        due = {key: when for when, key in self._due[request.subscriber_id]}
        for command in request.commands:
            if command.HasField("unsubscribe_message"):
                due.pop(command.key_id, None)
            else:
                due.setdefault(command.key_id, time.monotonic() + random.uniform(0, PERIOD))
        self._due[request.subscriber_id] = sorted((when, key) for key, when in due.items())
        return b""

    async def _poll(self, request):
        reply = self._replay.empty("GcsSubscriberPoll")
        due = self._due[request.subscriber_id]
        await asyncio.sleep(due[0][0] - time.monotonic() if due else PERIOD)
        while due and due[0][0] <= time.monotonic():
            when, key = due[0]
            heapq.heapreplace(due, (when + PERIOD, key))
            self._sequence_id += 1
            message = reply.pub_messages.add(key_id=key, sequence_id=self._sequence_id)
            message.node_resource_usage_message.json = self._report
        return reply
