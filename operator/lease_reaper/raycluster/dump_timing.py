"""Works out, on our own clock, when a raylet wrote a dump and when it will write the next.

A raylet writes its dump at a fixed period. The raylet may have been given a different period than
the one in the GCS's system config. Each dump has a serial number, which counts the dumps that the
raylet has written. So the real period follows from any two dumps, or from one dump and the raylet's
start time.
"""

import math
from dataclasses import replace

from lease_reaper.model.dump import Dump
from lease_reaper.runtime import clock

# The HTTP header `Date` has only whole seconds, so our estimate of a node's clock varies by one
# second. A change larger than this tolerance means that the offset must be measured anew.
_CLOCK_TOLERANCE_SECONDS = 2
# A stalled raylet makes one estimate of the period too long, and a step of the node's clock can
# make one too short. The median of three estimates ignores either.
_PERIOD_ESTIMATES_KEPT = 3
# For an earlier dump, most of the raylet's age is its start-up time, so the age does not show the
# period.
_FIRST_USEFUL_SERIAL = 3
_SECONDS_TO_WRITE_A_DUMP = 0.05


class DumpTiming:
    """Tracks one raylet's dump period and clock, and adds the times to each of its dumps.

    Until the dumps show the real period, the period from the GCS's system config is used.
    """

    def __init__(self, period: float, raylet_started: float) -> None:
        self.period = period
        self._estimates: tuple[float, ...] = ()
        # The serial number of the last dump, and when it was written by the node's clock.
        self._last = 0, raylet_started
        # Both offsets are our clock minus the node's clock. `_offset` is kept steady, so that two
        # dumps are as far apart on our clock as on the node's. `_least_offset` is the smallest
        # value seen, which is the most accurate, and is used to predict the next dump.
        self._offset = self._least_offset = math.inf

    def stamped(self, dump: Dump, stamp: float, read: float) -> Dump:
        """Return a new dump with its times on our clock.

        `stamp` is when the dump was written and `read` is when it was read, both by the node's
        clock.
        """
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
        """Return a new dump marked as written now, for a route that gives no times."""
        now = clock.now()
        return replace(dump, written=now, period=self.period, next_due=now + self.period)

    def _update_period(self, serial: int, stamp: float) -> None:
        (last_serial, last_stamp), self._last = self._last, (serial, stamp)
        if not last_serial and (serial < _FIRST_USEFUL_SERIAL or not last_stamp):
            return
        if serial > last_serial and stamp > last_stamp:
            estimate = (stamp - last_stamp) / (serial - last_serial)
            self._estimates = (*self._estimates, estimate)[-_PERIOD_ESTIMATES_KEPT:]
            # Take the median, or the shorter estimate if there are only two.
            self.period = sorted(self._estimates)[(len(self._estimates) - 1) // 2]
