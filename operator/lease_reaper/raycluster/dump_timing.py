"""Works out when each of a raylet's dumps was written, and when the next will be, on our clock.

A raylet may have a period of its own, which the GCS does not know of. Each dump says how many the
raylet has written, so the period follows from any two of them, or from one and the raylet's start.
"""

import math
from dataclasses import replace

from lease_reaper.model.dump import Dump
from lease_reaper.runtime import clock

# `Date` is cut to whole seconds, so our estimate of a node's clock wobbles by one.
_CLOCK_TOLERANCE_SECONDS = 2
# A stall makes one estimate of the period too long, and a step of the node's clock one too short.
_PERIOD_ESTIMATES_KEPT = 3
# Before this, the time that a raylet takes to start would be most of its age.
_FIRST_USEFUL_SERIAL = 3
_SECONDS_TO_WRITE_A_DUMP = 0.05


class DumpTiming:
    """Until the dumps tell, the period is the one in the GCS's system config."""

    def __init__(self, period: float, raylet_started: float) -> None:
        self.period = period
        self._estimates: tuple[float, ...] = ()
        # The serial number and the stamp of the last dump.
        self._last = 0, raylet_started
        # Our clock less the node's. One stays put, so that two dumps are as far apart as their
        # stamps. The other is the least that has been seen, and so the nearest to the truth.
        self._offset = self._least_offset = math.inf

    def stamped(self, dump: Dump, stamp: float, read: float) -> Dump:
        """For a new dump, with the times at which it was written and read by the node's clock."""
        now = clock.now()
        if abs(now - read - self._offset) > _CLOCK_TOLERANCE_SECONDS:
            self._offset = self._least_offset = now - read
        self._least_offset = min(self._least_offset, now - read)
        if dump.serial is not None:
            self._update_period(dump.serial, stamp)
        return replace(
            dump,
            written=min(stamp + self._offset, now + _CLOCK_TOLERANCE_SECONDS),
            period=self.period,
            next_due=min(stamp + self._least_offset, now) + self.period + _SECONDS_TO_WRITE_A_DUMP,
        )

    def just_written(self, dump: Dump) -> Dump:
        """For a new dump that came with no times."""
        now = clock.now()
        return replace(dump, written=now, period=self.period, next_due=now + self.period)

    def _update_period(self, serial: int, stamp: float) -> None:
        (last_serial, last_stamp), self._last = self._last, (serial, stamp)
        if not last_serial and (serial < _FIRST_USEFUL_SERIAL or not last_stamp):
            return
        if serial > last_serial and stamp > last_stamp:
            estimate = (stamp - last_stamp) / (serial - last_serial)
            self._estimates = (*self._estimates, estimate)[-_PERIOD_ESTIMATES_KEPT:]
            # The median, or the shorter of two.
            self.period = sorted(self._estimates)[(len(self._estimates) - 1) // 2]
