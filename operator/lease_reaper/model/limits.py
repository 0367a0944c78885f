"""The budget and the breaker bound the harm if the proofs are ever wrong (safety rule 8).

There is no cap on the share of workers: one failover can rightly leak a GPU on every node.
"""

from collections import deque
from dataclasses import dataclass

from lease_reaper.model.facts import Actor
from lease_reaper.model.findings import Finding

_MINUTE = 60


class Budget:
    """So many kills in any one minute."""

    def __init__(self, per_minute: int) -> None:
        self._kills: deque[float] = deque(maxlen=per_minute)

    def is_spent(self, now: float) -> bool:
        return len(self._kills) == self._kills.maxlen and now - self._kills[0] < _MINUTE

    def spend(self, now: float) -> None:
        self._kills.append(now)


@dataclass(frozen=True)
class Harm:
    """The worker of this finding was killed, and the GCS had given it to this actor."""

    finding: Finding
    actor: Actor


class Breaker:
    """Opens when reaps in a row free nothing, or one does harm. Only a person closes it."""

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self.failures = 0
        self.is_open = False

    def record(self, *, freed: bool) -> None:
        self.failures = 0 if freed else self.failures + 1
        self.is_open |= self.failures >= self._threshold

    def reset(self) -> None:
        self.failures, self.is_open = 0, False
