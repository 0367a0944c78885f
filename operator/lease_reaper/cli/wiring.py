"""What the commands share: from settings to a running engine, and from a signal to a clean stop."""

import asyncio
import ctypes
import os
import signal

from lease_reaper.core.errors import UsageError
from lease_reaper.core.policy import Mode
from lease_reaper.engine.cluster import ClusterWatch
from lease_reaper.engine.events import Listener
from lease_reaper.engine.ports import FixedWarden
from lease_reaper.raycluster.address import Address, gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.settings import Settings

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def address_of(settings: Settings) -> Address:
    return gcs_address(settings.address or os.environ.get("RAY_ADDRESS"))


def listen_address(settings: Settings, default: str) -> Address:
    text = settings.listen or default
    if address := Address.parse(text, any_host=True):
        return address
    raise UsageError(f"Cannot listen on {text!r}. Give HOST:PORT, or :PORT for every address.")


def one_cluster(settings: Settings, listener: Listener) -> ClusterWatch:
    """The engine for the cluster at `--address`."""
    if settings.mode is Mode.OFF:
        raise UsageError(
            "LEASE_REAPER_MODE is off, so there is nothing to do. Use audit or enforce."
        )
    gcs, dashboard = address_of(settings), None
    if settings.dashboard_address:
        dashboard = Address.parse(settings.dashboard_address.removeprefix("http://").rstrip("/"))
        if not dashboard:
            raise UsageError("LEASE_REAPER_DASHBOARD_ADDRESS must be HOST:PORT.")

    def target() -> Target:
        credentials = Credentials.from_environment(os.environ)
        return Target(gcs, credentials, settings.call_timeout_seconds, dashboard)

    # A wrong file name should end the command now, not be retried for ever.
    target()
    warden = FixedWarden(settings.policy())
    return ClusterWatch(lambda: RayClient(target()), warden, settings.tuning(), [listener])


def keep_the_heap_small() -> None:
    """Left alone, glibc keeps the room of each large reply, in every thread that has read one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def stop_signal() -> asyncio.Event:
    """Set by SIGINT or SIGTERM. A second signal changes nothing (safety rule 10)."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return signalled
