"""Times a finding's grace period (safety rule 3).

A leak must be seen twice, a grace period apart, with no failed read in between. The first sighting
is in a dump. The second is in a later dump, or in the raylet's live figures.
"""

from dataclasses import dataclass, replace

from lease_reaper.model.dump import Dump

# A file's time moves in kernel ticks of up to 10 ms. So two dumps that are exactly one grace period
# apart can seem to be slightly less.
_FILE_TIME_SLACK_SECONDS = 0.011


@dataclass(frozen=True)
class _Timer:
    grace: float
    started: float
    first_dump: Dump

    def seconds_left(
        self, dump: Dump, now: float, *, raylet_confirms: bool = False
    ) -> float | None:
        first = self.first_dump
        is_later = dump.written - first.written >= self.grace - _FILE_TIME_SLACK_SECONDS
        if not (raylet_confirms or (is_later and dump.digest != first.digest)):
            return None
        # A dump's time comes from another machine, whose clock may jump. Ours must agree with it.
        return max(0, self.started + self.grace - now)


class GracePeriod:
    """The grace period of one finding, whose length can change from one check to the next.

    Say a lease is first seen with a grace of 10 s, and the next check asks for 120 s. The timer is
    stretched to 120 s, counted from the first sighting. If a later check allows 10 s again, a
    second timer starts then. The period is over when either timer has run out.
    """

    def __init__(self) -> None:
        self._timers: list[_Timer] = []

    @property
    def first_dump(self) -> Dump:
        return self._timers[0].first_dump

    def stop(self) -> None:
        """Forget the time so far. The next `keep_running` starts the period again."""
        self._timers = []

    def keep_running(self, grace: float, dump: Dump, now: float) -> None:
        """Note that a check has seen the leak, and asks for this grace."""
        timers = [timer for timer in self._timers if timer.grace >= grace]
        if self._timers and not timers:
            timers = [replace(self._timers[0], grace=grace)]
        elif not any(timer.grace == grace for timer in timers):
            timers.append(_Timer(grace, now, dump))
        self._timers = timers

    def seconds_left(self, dump: Dump, now: float, *, raylet_confirms: bool) -> float | None:
        """None if the period cannot end without a later dump than this one."""
        waits = (x.seconds_left(dump, now, raylet_confirms=raylet_confirms) for x in self._timers)
        return min((wait for wait in waits if wait is not None), default=None)

    def has_lasted(self, seconds: float, dump: Dump, now: float) -> bool:
        return any(replace(x, grace=seconds).seconds_left(dump, now) == 0 for x in self._timers)
