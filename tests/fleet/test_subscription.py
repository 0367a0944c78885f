"""Tests of the subscription to samples, against a stand-in for the GCS's publisher."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from lease_reaper.raycluster.samples import Subscription

pytestmark = pytest.mark.looptime


class Publisher:
    """Repeats its messages at every poll, and sends nothing to a subscriber that it lacks."""

    caller = SimpleNamespace(timeout=10)

    def __init__(self):
        self.id = b"first"
        self.keys, self.messages = set(), []

    def fail_over(self):
        self.id, self.keys, self.messages = b"second", set(), []

    def publish(self, percent):
        text = json.dumps({"gpus": [{"index": 0, "utilizationGpu": percent}]})
        for key in self.keys:
            fields = {"key_id": key, "node_resource_usage_message": SimpleNamespace(json=text)}
            self.messages.append(SimpleNamespace(sequence_id=len(self.messages) + 1, **fields))

    async def first_offered(self, *names):
        return names[0]

    async def call(self, name, read, *_, commands=(), **request):
        for each in commands:
            (self.keys.add if "subscribe_message" in each else self.keys.discard)(each["key_id"])
        if commands:
            return None
        if not self.messages:
            await asyncio.Event().wait()
        return read(SimpleNamespace(publisher_id=self.id, pub_messages=self.messages))


async def percents(subscription):
    return [each.cards[0].utilization for each in await subscription.next(["node"])]


async def test_samples_come_once_each_and_come_again_after_a_failover():
    gcs = Publisher()
    async with Subscription(gcs) as subscription:
        assert await percents(subscription) == []
        for percent in (0, 1):
            gcs.publish(percent)
            assert await percents(subscription) == [percent]
        gcs.fail_over()
        assert await percents(subscription) == []
        gcs.publish(90)
        assert await percents(subscription) == [90]
    assert gcs.keys == set()
