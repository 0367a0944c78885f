"""Builds the sidecar's scanner.

This is the same scanner as the operator's, with extra checks that look at processes. The scanner
finds the GCS's address and the credentials through the raylet's process. It inspects only its own
node, because a thousand sidecars may share one GCS.
"""

import contextlib
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.names import ClusterNames, RayName, arguments_for
from lease_reaper.model.tuning import Tuning
from lease_reaper.processes.node import NodeProcesses
from lease_reaper.processes.raylet import find_raylet
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.client import Hosts, RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.gcs import SHUTDOWN_VARIABLE, shutdown_seconds
from lease_reaper.raycluster.rpc import SizeLimits
from lease_reaper.reads.ports import RayControl
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.scanner.events import Listener
from lease_reaper.settings import Settings
from lease_reaper.sidecar.dump_file import node_id_of, read_dump_file
from lease_reaper.sidecar.kinds import sidecar_kinds
from lease_reaper.sidecar.policy import RemotePolicy
from lease_reaper.views.log import journal

# These limits keep a sidecar well inside its container's memory limit, however large the cluster
# is.
_SIZE_LIMITS = SizeLimits(message_bytes=4 << 20, rows=50_000)


class _OwnPod(Hosts):
    """Adds the name of the sidecar's own pod to its node."""

    def describe(self, node: Node) -> Node:
        """If KubeRay has not told Ray the pod's name, use the host name, which is the same."""
        is_in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        return replace(node, pod=node.pod or socket.gethostname()) if is_in_a_pod else node


def sidecar_scanner(
    settings: Settings, gcs: Address | None, source: RemotePolicy, listener: Listener
) -> ClusterScanner:
    """Build the scanner. If `gcs` is None, the address comes from the raylet's command line."""
    processes = NodeProcesses(settings.device_patterns)

    @contextlib.asynccontextmanager
    async def connect() -> AsyncIterator[RayControl]:
        source.raise_if_off()
        raylet = processes.raylet = find_raylet(settings.ray_temp_dir)
        address = gcs or Address.parse(raylet.flags["gcs_address"])
        if address is None:
            message = "The raylet's --gcs-address is not HOST:PORT. Give the sidecar --address."
            raise ReadError(Cause.NOT_RAY, message)
        raylet_env = raylet.ray_environment()
        sidecar_env = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        shutdown = shutdown_seconds(raylet_env.get(SHUTDOWN_VARIABLE, ""))
        node_id = await node_id_of(raylet)
        await source.introduce(node_id)
        target = Target(
            address,
            Credentials.from_environment(raylet_env | sidecar_env),
            settings.call_timeout_seconds,
            graceful_shutdown=lambda: max(shutdown, source.graceful_shutdown),
            hosts=_OwnPod(),
            only_node=node_id,
            dump_file=partial(read_dump_file, raylet),
            limits=_SIZE_LIMITS,
        )
        async with RayClient(target) as ray:
            yield ray

    kinds, tuning = sidecar_kinds(source), sidecar_tuning(settings)
    names = ClusterNames()
    if settings.namespace and settings.cluster:
        cluster = RayName("RayCluster", settings.cluster)
        names = ClusterNames(arguments=arguments_for(settings.namespace, cluster))
    return ClusterScanner(
        connect, kinds, source, tuning, [listener], journal(listener), processes, lambda: names
    )


def sidecar_tuning(settings: Settings) -> Tuning:
    """Return the user's tuning, adjusted to use little memory and to spare the GCS."""
    return replace(
        settings.tuning(),
        check_interval=settings.look_interval_seconds,
        # The sidecar calls every actor's worker once per scan, and each open connection takes
        # memory.
        workers_at_once=6,
        reads_one_node=True,
    )
