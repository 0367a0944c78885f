"""Counts a GPU as reclaimed once, however many stale requests it passes through (safety rule 7).

A raylet hands what a reap has freed to the next request in its queue, which may be stale too. So
freed resources are kept in doubt until a dump shows that no new suspect has inherited them.
"""

from lease_reaper.model.resources import Resources
from lease_reaper.scanner.finding import AmountsByKind

# On a node that is always starting workers, freed resources are not kept in doubt for ever.
_LONGEST_DOUBT_SECONDS = 60


class FreedResources:
    """What reaps on one node have freed, and has not been counted yet."""

    def __init__(self) -> None:
        self.in_doubt: AmountsByKind = {}
        self._last_freed = 0.0

    def add(self, amounts: AmountsByKind, now: float) -> None:
        for key, amount in amounts.items():
            self._change(key, amount)
            self._last_freed = now

    def inherit(self, resources: Resources) -> AmountsByKind:
        """Remove and return the freed resources that a new suspect has taken over."""
        wanted, inherited = dict(resources), {}
        for (kind, name), amount in list(self.in_doubt.items()):
            if taken := min(amount, wanted.get(name, 0)):
                inherited[kind, name] = taken
                wanted[name] -= taken
                self._change((kind, name), -taken)
        return inherited

    def reclaim(self, now: float, *, suspects_may_follow: bool) -> AmountsByKind:
        """Remove and return the freed resources that now count as reclaimed."""
        if suspects_may_follow and now - self._last_freed <= _LONGEST_DOUBT_SECONDS:
            return {}
        reclaimed, self.in_doubt = self.in_doubt, {}
        return reclaimed

    def _change(self, key: tuple[str, str], amount: float) -> None:
        if total := round(self.in_doubt.pop(key, 0) + amount, 4):
            self.in_doubt[key] = total
