"""A model of the GCS's gRPC channels to one raylet, with the counters that channelz shows."""

import contextlib
import math
from enum import Enum, auto

from lease_reaper.model.replies import Channel, Link
from lease_reaper.runtime import clock

KEEPALIVE_TIMEOUT = 20
SECONDS_TO_REPEAT_REQUESTS = 1


class Layout(Enum):
    """How the polls and the lease requests are spread over channels and connections."""

    OLD_RAY = auto()  # One channel.
    NEW_RAY = auto()  # Two channels on one connection.
    NEW_RAY_WITH_TLS = auto()  # Two channels, each with its own connection.


class GcsLink:
    """The link from the GCS to one raylet.

    The GCS starts a poll each second, and one call for each actor that waits for the node.
    """

    def __init__(self):
        self.layout = Layout.NEW_RAY
        self.connected_at, self.state_changes = -math.inf, 7
        # Set while replies are delayed: when the delay began, and its length in seconds.
        self._delay = None
        self._polls_are_answered = True
        self._waiting = set()
        self._succeeded = self._failed = 0

    @contextlib.contextmanager
    def delaying(self, seconds=math.inf, *, only_grants=False):
        """Delay the raylet's replies, by default forever. The GCS keeps making calls."""
        assert not self._delay
        assert self.layout is Layout.NEW_RAY_WITH_TLS or not only_grants
        self._delay, self._polls_are_answered = (clock.now(), seconds), only_grants
        try:
            yield
        finally:
            self._delay, self._polls_are_answered = None, True

    def reconnect(self):
        """Replace the connection. Open requests fail, and the GCS repeats them a second later."""
        self.connected_at, self.state_changes = clock.now(), self.state_changes + 3
        self._failed += len(self._waiting)
        self._waiting.clear()

    def health_check(self):
        """Count a health check, which Ray sends now and then on the channel of lease requests."""
        self._failed += bool(self._delay)
        self._succeeded += not self._delay

    def counters(self, waiting_actor_ids):
        now = answered_until = clock.now()
        if not self._delay:
            self._succeeded += len(self._waiting - waiting_actor_ids)
            self._waiting &= waiting_actor_ids
        elif not self._polls_are_answered:
            began, seconds = self._delay
            answered_until = max(began, now - seconds)
        if now >= self.connected_at + SECONDS_TO_REPEAT_REQUESTS:
            self._waiting |= waiting_actor_ids

        polls = int(now), int(answered_until), 0
        done = self._succeeded, self._failed
        requests = len(self._waiting) + sum(done), *done
        match self.layout:
            case Layout.OLD_RAY:
                counts = [(1, map(sum, zip(polls, requests, strict=True)))]
            case Layout.NEW_RAY:
                counts = [(1, requests), (1, polls)]
            case Layout.NEW_RAY_WITH_TLS:
                counts = [(1, requests), (2, polls)]
        channels = (Channel(connection, self.state_changes, *x) for connection, x in counts)
        return Link(dict(enumerate(channels)), now - self.connected_at)
