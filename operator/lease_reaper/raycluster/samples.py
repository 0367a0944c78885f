"""Subscribes to the samples of GPU use that each node's agent publishes through the GCS."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Collection, Iterable
from typing import Any, Self

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.use import Card, Sample
from lease_reaper.raycluster.gcs import GcsClient

# Ray 2.58.0 moved the channel to the first of these services.
_SERVICES = ("ObservabilityPubSubService", "InternalPubSubGcsService")
_CHANNEL = "RAY_NODE_RESOURCE_USAGE_CHANNEL"
_KEY_PREFIX = b"RAY_REPORTER:"
_SUBSCRIBER_ID_BYTES = 28
# The GCS answers a poll only when it has a sample. This is three times the agents' period.
_SILENCE_SECONDS = 15
_UNSUBSCRIBE_SECONDS = 1
_GPUS_KEY = '"gpus":'
_DECODER = json.JSONDecoder()


class Subscription:
    """A subscription to the samples of some nodes. Use it as an async context manager.

    It implements the protocol `Samples`. The GCS keeps queueing samples for a subscriber that has
    gone, for up to 15 minutes, so the subscription is ended on the way out.
    """

    def __init__(self, gcs: GcsClient) -> None:
        self._gcs = gcs
        self._id = secrets.token_bytes(_SUBSCRIBER_ID_BYTES)
        self._node_ids: set[str] = set()
        self._publisher_id, self._last_sequence_id = b"", 0

    async def __aenter__(self) -> Self:
        poll = await self._gcs.first_offered(*(f"{x}/GcsSubscriberPoll" for x in _SERVICES))
        if poll is None:
            raise ReadError(Cause.UNSUPPORTED, "This version of Ray publishes no samples.")
        self._service = poll.partition("/")[0]
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(ReadError, TimeoutError):
            async with asyncio.timeout(_UNSUBSCRIBE_SECONDS):
                await self._send("unsubscribe_message", self._node_ids)

    async def next(self, node_ids: Collection[str]) -> list[Sample]:
        new, gone = set(node_ids) - self._node_ids, self._node_ids - set(node_ids)
        # Note the nodes first, because the GCS may carry out a request whose reply is lost.
        self._node_ids |= new
        await self._send("subscribe_message", new)
        await self._send("unsubscribe_message", gone)
        self._node_ids -= gone
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return await self._poll()
        except TimeoutError:
            # After a failover, the new GCS does not know this subscriber, and gives no error.
            await self._send("subscribe_message", self._node_ids)
            return []

    async def _send(self, command: str, node_ids: Iterable[str]) -> None:
        keys = (_KEY_PREFIX + each.encode() for each in node_ids)
        if commands := [{"channel_type": _CHANNEL, "key_id": key, command: {}} for key in keys]:
            name = f"{self._service}/GcsSubscriberCommandBatch"
            await self._gcs.call(name, lambda _: None, subscriber_id=self._id, commands=commands)

    async def _poll(self) -> list[Sample]:
        return await self._gcs.call(
            f"{self._service}/GcsSubscriberPoll",
            self._read,
            2 * _SILENCE_SECONDS / self._gcs.caller.timeout,
            subscriber_id=self._id,
            publisher_id=self._publisher_id,
            max_processed_sequence_id=self._last_sequence_id,
        )

    def _read(self, reply: Any) -> list[Sample]:
        if reply.publisher_id != self._publisher_id:
            self._publisher_id, self._last_sequence_id = reply.publisher_id, 0
        samples = []
        for message in reply.pub_messages:
            if message.sequence_id > self._last_sequence_id:
                self._last_sequence_id = message.sequence_id
                node_id = message.key_id.removeprefix(_KEY_PREFIX).decode(errors="replace")
                samples.append(
                    Sample(node_id, read_cards(message.node_resource_usage_message.json))
                )
        return samples


def read_cards(report: str) -> list[Card]:
    """Return the cards in an agent's report, or none if they are not in a known form.

    A report is about 50 KB of JSON, mostly the command lines of processes. Only its list of GPUs is
    parsed. The key cannot be confused with text in a string, where a quote has a backslash.
    """
    if (key := report.rfind(_GPUS_KEY)) < 0:
        return []
    try:
        gpus, _ = _DECODER.raw_decode(report[key + len(_GPUS_KEY) :].lstrip())
        return [_card(each) for each in gpus]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return []


def _card(gpu: dict[str, Any]) -> Card:
    percent, memory = gpu.get("utilizationGpu"), gpu.get("memoryUsed")
    # NVML does not measure a MIG slice. Ray gives -1 or null for whatever it could not read.
    is_measured = type(percent) is int and 0 <= percent <= 100
    is_a_slice = str(gpu.get("uuid")).startswith("MIG")
    return Card(
        int(gpu["index"]),
        str(gpu.get("name")),
        percent if is_measured and not is_a_slice else None,
        memory if type(memory) is int and memory >= 0 else None,
        tuple(int(process["pid"]) for process in gpu.get("processesPids") or ()),
    )
