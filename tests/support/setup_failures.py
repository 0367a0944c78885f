"""Distinguishes a scenario that could not be set up from a fault of the product.

pytest runs a test once more if it fails with `SetupFailed`, and for no other failure. See
`only_rerun` in pyproject.toml. If the second attempt fails too, the test fails.
"""

import contextlib

import psutil

from lease_reaper.demo.cluster import DemoError
from tests.support.product import COMMAND
from tests.support.waiting import TimedOut


class SetupFailed(AssertionError):
    """Ray did not start, or did not leak."""


@contextlib.contextmanager
def setting_up():
    """Mark steps that only drive Ray. A wait that times out among them becomes `SetupFailed`.

    If a reaper is already running, it may be what broke the step, so the test is then not run
    again.
    """
    beside_a_reaper = any(map(_is_a_reaper, psutil.Process().children()))
    try:
        yield
    except (DemoError, TimedOut) as error:
        if beside_a_reaper:
            raise
        raise SetupFailed(str(error)) from error


def _is_a_reaper(process):
    try:
        return COMMAND[-1] in process.cmdline()
    except psutil.NoSuchProcess:
        return False
