"""Works out from the GCS's gRPC counters whether it has received a raylet's earlier replies.

The GCS counts the calls that it has started on each channel, and those that have succeeded or
failed. If more calls succeed than were open at some moment, one of them was started after that
moment. TCP keeps order, so every reply that was sent on that connection before has arrived too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

# After it reconnects, the GCS repeats its lost requests within about a second.
_SECONDS_TO_REPEAT_REQUESTS = 3
# The GCS polls each raylet once a second, so a link that works is never silent for this long.
_LONGEST_SILENCE_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Channel:
    """One gRPC channel from the GCS to a raylet. Several channels can share a TCP connection."""

    # Channels on the same connection have the same number here. None if it is not connected.
    connection: int | None
    # Rises whenever the channel loses or gains a connection.
    state_changes: int
    started: int
    succeeded: int
    failed: int

    @property
    def open_calls(self) -> int:
        return self.started - self.succeeded - self.failed


@dataclass(frozen=True, slots=True)
class Link:
    """The GCS's channels to one raylet, by their ids."""

    channels: Mapping[int, Channel] = field(default_factory=dict)
    # Seconds since one of the channels lost or gained a connection.
    age: float = 0

    @property
    def is_settled(self) -> bool:
        """Whether it is connected, and the GCS has repeated any request that it lost before."""
        connections = {channel.connection for channel in self.channels.values()}
        is_connected = bool(connections) and None not in connections
        return is_connected and self.age >= _SECONDS_TO_REPEAT_REQUESTS

    @property
    def successes(self) -> int:
        return sum(channel.succeeded for channel in self.channels.values())

    @property
    def connections(self) -> set[tuple[int, int | None, int]]:
        """Equal in two readings under one GCS only if no connection was lost or made between."""
        return {(key, each.connection, each.state_changes) for key, each in self.channels.items()}


@dataclass(frozen=True, slots=True)
class ReplyWatch:
    """Two readings of a link that has kept its connections: the first one, and the latest."""

    first: Link
    latest: Link
    started: float
    # The time of the last reading that showed a new reply.
    last_reply: float

    @classmethod
    def start(cls, link: Link, now: float) -> Self | None:
        """None while the link has not settled."""
        return cls(link, link, now, now) if link.is_settled else None

    def updated(self, link: Link, now: float) -> Self | None:
        """Add a reading. None if a connection was lost or made since the first."""
        if link.connections != self.first.connections:
            return None
        has_new_reply = link.successes > self.latest.successes
        return replace(self, latest=link, last_reply=now if has_new_reply else self.last_reply)

    @property
    def earlier_replies_have_arrived(self) -> bool:
        """Whether the GCS has every reply that the raylet sent before the first reading.

        Nothing says which channel carries the grants, so each connection that had an open call
        must have brought the reply to a later call.
        """
        waiting, proven = set(), set()
        for key, first in self.first.channels.items():
            if first.open_calls > 0:
                waiting.add(first.connection)
            if self.latest.channels[key].succeeded - first.succeeded > max(first.open_calls, 0):
                proven.add(first.connection)
        return waiting <= proven

    def has_lasted(self, seconds: float, now: float) -> bool:
        """Whether the link has kept its connections for so long, and still brings replies."""
        return now >= self.started + seconds and not self.is_stalled(now)

    def is_stalled(self, now: float) -> bool:
        """Whether replies are seen not to arrive: none on any channel, or only failures on one."""
        pairs = ((first, self.latest.channels[key]) for key, first in self.first.channels.items())
        only_fails = any(b.failed > a.failed and b.succeeded == a.succeeded for a, b in pairs)
        return only_fails or now - self.last_reply >= _LONGEST_SILENCE_SECONDS
