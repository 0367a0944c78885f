"""Counts the GPU-seconds of every cluster, for the GpuUsage records and for Prometheus.

Every few seconds the leader notes how many GPUs are in each state. It keeps those notes until they
are stored, so a failed write loses nothing. What a crash loses shows as missing time.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lease_reaper.account.states import GpuState
from lease_reaper.kube.api import Api, ApiError
from lease_reaper.reports.gpu_usage import DAY_SECONDS, OTHER, day_of, start_of
from lease_reaper.reports.usage_ledger import Rates, Stretch
from lease_reaper.reports.usage_store import expire_usage, store_usage
from lease_reaper.reports.usage_sums import UNKNOWN
from lease_reaper.runtime import clock, tasks
from lease_reaper.settings import Settings

log = logging.getLogger(__name__)

# The rates of each cluster, by namespace. A cluster whose first read is awaited has None.
RatesByNamespace = Mapping[str, Sequence[Rates | None]]

_TICK_SECONDS = 5
# After a longer gap between two ticks, the process was stopped or the clock jumped.
_LONGEST_TICK_SECONDS = 60
# Counted time that could not be stored for this long is dropped, and shows as missing.
_KEEP_UNSTORED_SECONDS = 7200
# The longest pause between the writes of two namespaces, and the pause after a failed write.
_WRITE_GAP_SECONDS, _RETRY_SECONDS = 3, 60
_WRITES_AT_ONCE_WHEN_STOPPING = 8
# Users choose the names of teams and models, so the metric's series need a limit.
_MOST_SERIES_GROUPS = 1000


@dataclass
class _Namespace:
    unstored: list[Stretch] = field(default_factory=list)
    due: float = 0
    last_error: str | None = None


class UsageCounter:
    """Counts GPU-seconds while this replica leads, and stores them by namespace and day."""

    def __init__(
        self, api: Api, settings: Settings, rates: Callable[[], RatesByNamespace | None]
    ) -> None:
        """`rates` returns None while this replica is not the one that counts."""
        # The GPU-seconds since this process began: by team and model, and then by state.
        self.totals: dict[tuple[str, str], dict[str, float]] = {}
        self._api = api
        self._settings = settings
        self._rates = rates
        self._namespaces: dict[str, _Namespace] = {}
        # A namespace is still counted after its last cluster has gone, so that its time with no
        # cluster reads as zero and not as missing.
        self._counted: set[str] = set()
        self._last_tick: int | None = None
        # A namespace that is not being counted has had no cluster since this time.
        self._unbroken_since = 0
        self._last_used: dict[tuple[str, str], float] = {}

    async def keep_counting(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(min(_TICK_SECONDS, self._settings.usage_interval_seconds))

    def tick(self) -> None:
        """Count the time since the last tick, at the present rates."""
        now, start, by_namespace = int(clock.wall_time()), self._last_tick, self._rates()
        self._last_tick = None if by_namespace is None else now
        if by_namespace is None or start is None or not 0 <= now - start <= _LONGEST_TICK_SECONDS:
            self._unbroken_since = now
            self._counted.update(by_namespace or ())
            return
        for name in sorted(by_namespace.keys() - self._counted):
            self._begin_counting(name, start)
        for name in sorted(self._counted):
            clusters = by_namespace.get(name, ())
            known = tuple(each for each in clusters if each is not None)
            if len(known) == len(clusters):
                self._note(name, Stretch(start, now, known))
            self._add_to_totals(known, now - start)

    def _begin_counting(self, name: str, now: int) -> None:
        """Count a namespace from now on, and note as zero the time in which it had no cluster."""
        self._counted.add(name)
        self._note(name, Stretch(max(self._unbroken_since, start_of(day_of(now))), now, ()))

    def _stop_counting(self, name: str) -> None:
        """Some of the namespace's time may never be stored, and must not pass for zero later."""
        if name in self._counted:
            self._counted.remove(name)
            self._unbroken_since = int(clock.wall_time())

    def _note(self, name: str, new: Stretch) -> None:
        if new.start >= new.end:
            return
        first_write = clock.now() + min(_RETRY_SECONDS, self._settings.usage_interval_seconds)
        unstored = self._namespaces.setdefault(name, _Namespace(due=first_write)).unstored
        last = unstored[-1] if unstored else None
        is_same_day = last and day_of(last.start) == day_of(new.start)
        if last and is_same_day and (last.end, last.rates) == (new.start, new.rates):
            unstored[-1] = last._replace(end=new.end)
        else:
            unstored.append(new)

    def _add_to_totals(self, clusters: Sequence[Rates], seconds: float) -> None:
        now = clock.now()
        for rates in clusters:
            for row, gpus in rates.items():
                key = row.team, row.model or UNKNOWN
                if key not in self.totals:
                    key = key if len(self.totals) < _MOST_SERIES_GROUPS else (OTHER, OTHER)
                    self.totals.setdefault(key, {state.value: 0.0 for state in GpuState})
                self.totals[key][row.state] += gpus * seconds
                self._last_used[key] = now

    async def keep_storing(self) -> None:
        """Write each namespace once in an interval, one at a time, so that writes are spread."""
        interval = self._settings.usage_interval_seconds
        while True:
            await asyncio.sleep(min(_WRITE_GAP_SECONDS, interval / (len(self._namespaces) + 1)))
            waiting = {key: x.due for key, x in self._namespaces.items() if x.unstored}
            name = min(waiting, key=waiting.__getitem__, default=None)
            if name and waiting[name] <= clock.now():
                await self._store(name)

    async def flush(self, seconds: float) -> None:
        """Store all that has been counted, as far as that is possible in this time."""
        names = [name for name, each in self._namespaces.items() if each.unstored]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await tasks.for_each(names, self._store, _WRITES_AT_ONCE_WHEN_STOPPING)

    async def _store(self, name: str) -> None:
        namespace, interval = self._namespaces[name], self._settings.usage_interval_seconds
        began, stretches = clock.now(), list(namespace.unstored)
        namespace.due = began + min(_RETRY_SECONDS, interval)
        try:
            await store_usage(self._api, name, stretches)
        except ApiError as error:
            if str(error) != namespace.last_error:
                hint = " Apply the chart's CRDs." if error.status == 404 else ""
                log.warning("The GpuUsage of %s was not written. %s%s", name, error, hint)
            namespace.last_error = str(error)
            if error.status in (403, 404) and name not in (self._rates() or {}):
                # The namespace has no cluster, and has probably been deleted.
                self._stop_counting(name)
            oldest = clock.wall_time() - _KEEP_UNSTORED_SECONDS
            namespace.unstored = [each for each in namespace.unstored if each.end >= oldest]
            return
        namespace.due, namespace.last_error = began + interval, None
        # The last stretch may have grown meanwhile. Its stored part will not be added again.
        namespace.unstored = [each for each in namespace.unstored if each not in stretches]

    async def keep_expiring(self) -> None:
        """Once a day, delete old records, and stop counting namespaces that no longer use GPUs."""
        done_at, watched = -math.inf, self._settings.watch_namespaces or [None]
        backoff = tasks.Backoff(_TICK_SECONDS, 3600)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._last_tick is None:
                done_at = -math.inf
            elif clock.now() - done_at > DAY_SECONDS:
                try:
                    days = self._settings.usage_retention_days
                    self._keep_only(await expire_usage(self._api, watched, days))
                    done_at = clock.now()
                    backoff.reset()
                except ApiError as error:
                    log.warning("Old GpuUsage records were not cleaned up. %s", error)
                    await asyncio.sleep(backoff.next())

    def _keep_only(self, with_usage: set[str]) -> None:
        if self._last_tick is not None:
            for name in sorted(with_usage - self._counted - set(self._rates() or ())):
                self._begin_counting(name, self._last_tick)
        for name, each in list(self._namespaces.items()):
            has_gpus = any(rates for stretch in each.unstored for rates in stretch.rates)
            if not (has_gpus or name in with_usage or name in (self._rates() or {})):
                self._stop_counting(name)
                del self._namespaces[name]
        for key, used in list(self._last_used.items()):
            if clock.now() - used > DAY_SECONDS:
                del self._last_used[key], self.totals[key]
