"""Builds what the commands share from their flags: a connection, a scanner and a listen address."""

import contextlib
import ctypes
import os
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.model.errors import UsageError
from lease_reaper.model.names import ClusterNames, RayName, arguments_for
from lease_reaper.model.policy import Mode, PolicySource, StaticPolicy
from lease_reaper.model.tuning import Tuning
from lease_reaper.raycluster.address import Address, gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.reads.ports import Connect
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.scanner.events import Listener
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.scanner.reap import Journal
from lease_reaper.settings import Settings
from lease_reaper.views import log

# Parameters of glibc's mallopt, from malloc.h.
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


@dataclass(frozen=True)
class Where:
    """The Ray resource named on the command line, and the login for it. Empty with --address."""

    name: RayName | None = None
    context: str | None = None
    kubeconfig: str | None = None


@dataclass(frozen=True)
class Way:
    """A connection to one cluster, and the policy that applies there."""

    connect: Connect
    source: PolicySource
    tuning: Tuning
    # The cluster's namespace and name, for metric labels and the log.
    place: tuple[str, str]
    # For a cluster given by name, these record each kill in Kubernetes Events. `announce` runs
    # before the kill is sent, and the listeners record its result.
    announce: Journal | None = None
    listeners: Sequence[Listener] = ()
    names: Callable[[], ClusterNames] = ClusterNames

    @property
    def held_notice(self) -> str | None:
        """A message for a user who has asked for --enforce, if every kill is being held."""
        policy = self.source.policy
        if policy.mode is Mode.ENFORCE and policy.hold:
            return f"Nothing will be killed ({policy.hold}): {policy.hold.explanation}"
        return None


@contextlib.asynccontextmanager
async def way_to(settings: Settings, where: Where) -> AsyncIterator[Way]:
    """Open the connection to a cluster, by its name or by its GCS address."""
    if where.name is None:
        yield _by_address(settings)
        return
    # Import the Kubernetes client only when needed, since that takes a second and 170 MiB.
    from lease_reaper.cli.by_name import NamedCluster
    from lease_reaper.kube.api import Login

    login = Login(where.context, where.kubeconfig)
    async with NamedCluster.open(where.name, login, settings) as named:
        # Every connection is a request to the API server. So a slow node keeps its slot until the
        # call times out, instead of letting more nodes be read at once.
        tuning = replace(settings.tuning(), slow_node=settings.call_timeout_seconds)
        place = named.namespace, settings.cluster or where.name.name
        arguments = arguments_for(named.namespace, where.name, where.context, where.kubeconfig)

        def names() -> ClusterNames:
            return ClusterNames(named.team, arguments)

        yield Way(named.connect, named, tuning, place, named.announce, [named.record], names)


def _by_address(settings: Settings) -> Way:
    gcs, dashboard = gcs_address(settings.address or os.environ.get("RAY_ADDRESS")), None
    if settings.dashboard_address:
        dashboard = Address.parse(settings.dashboard_address.removeprefix("http://").rstrip("/"))
        if not dashboard:
            raise UsageError("LEASE_REAPER_DASHBOARD_ADDRESS must be HOST:PORT.")

    def target() -> Target:
        credentials = Credentials.from_environment(os.environ)
        return Target(gcs, credentials, settings.call_timeout_seconds, dashboard)

    # Read the credentials once now, so that a wrong file name ends the command at once.
    target()
    source = StaticPolicy(settings.policy())
    place = settings.namespace, settings.cluster or str(gcs)
    names = ClusterNames(arguments=shlex.join(["--address", str(gcs)]))
    return Way(lambda: RayClient(target()), source, settings.tuning(), place, names=lambda: names)


def scanner(way: Way, listener: Listener, *, once: bool = False) -> ClusterScanner:
    """Build a command's scanner. With `once`, no node's expensive reads wait for a later scan."""
    if way.source.policy.mode is Mode.OFF:
        raise UsageError(
            "LEASE_REAPER_MODE is off, so there is nothing to do. Use audit or enforce."
        )
    tuning = replace(way.tuning, nodes_in_turn=None) if once else way.tuning
    write_to_stderr = log.journal(listener)

    async def journal(kill: PendingKill) -> bool:
        return await write_to_stderr(kill) and (not way.announce or await way.announce(kill))

    listeners = [listener, *way.listeners]
    return ClusterScanner(
        way.connect, remote_kinds(), way.source, tuning, listeners, journal, names=way.names
    )


def listen_address(settings: Settings, default: str) -> Address:
    text = settings.listen or default
    if address := Address.parse(text, any_host=True):
        return address
    raise UsageError(f"Cannot listen on {text!r}. Give HOST:PORT, or :PORT for every address.")


def keep_the_heap_small() -> None:
    """Make glibc return the memory of large replies, which it would keep in each thread's arena."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
