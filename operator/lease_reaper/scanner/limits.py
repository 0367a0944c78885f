"""The budget and the breaker, which limit the harm if a proof is ever wrong (safety rule 8).

There is no limit on the share of a cluster's workers, because one failover really can leak a GPU
on every node.
"""

from collections import deque

_SECONDS_PER_MINUTE = 60


class Budget:
    """Allows a fixed number of kills in any one minute."""

    def __init__(self, per_minute: int) -> None:
        self._kills: deque[float] = deque(maxlen=per_minute)

    def is_spent(self, now: float) -> bool:
        is_full = len(self._kills) == self._kills.maxlen
        return is_full and now - self._kills[0] < _SECONDS_PER_MINUTE

    def spend(self, now: float) -> None:
        self._kills.append(now)


class Breaker:
    """Stops all kills after several in a row have freed nothing, or one has hit a live actor.

    Only a person can close it again.
    """

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self.failures = 0
        self.is_open = False

    def record(self, *, freed: bool) -> None:
        self.failures = 0 if freed else self.failures + 1
        self.is_open |= self.failures >= self._threshold

    def reset(self) -> None:
        self.failures, self.is_open = 0, False
