"""Helpers that wait for a condition, so that no test has to sleep for a fixed time."""

import contextlib
import time


class TimedOut(AssertionError):
    """A condition did not come true in time."""


def until(condition, what, timeout=120, interval=0.25):
    """Return the first true value of `condition()`. The timeout only ends a failing test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimedOut(f"timed out after {timeout} s waiting for {what}")
        time.sleep(interval)
    return value


def eventually(check, timeout=120):
    """Call `check()` until its assertions hold. At the timeout, it fails with their own message."""

    def holds():
        with contextlib.suppress(AssertionError):
            check()
            return True

    try:
        until(holds, "the assertions to hold", timeout)
    except AssertionError:
        check()
