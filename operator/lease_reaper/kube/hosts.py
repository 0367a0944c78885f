"""Maps Ray nodes to the pods of one RayCluster.

A scanner connects only to the addresses of those pods (safety rule 9).
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from lease_reaper.kube.objects import Pod
from lease_reaper.model.facts import Node
from lease_reaper.model.kubernetes import KubernetesView
from lease_reaper.raycluster.address import ip_of, is_host
from lease_reaper.raycluster.client import Hosts
from lease_reaper.runtime import tasks

# The time allowed for resolving all the names of one node table. Any name that is still unresolved
# is tried again with the next table.
_LOOKUP_SECONDS = 3
_CONCURRENT_LOOKUPS = 4


class PodHosts(Hosts):
    """The pods of one RayCluster, by address. Pods on the host's network may share an address.

    Ray may know a node by a DNS name, as it does under Istio. A name can move to another pod, but a
    raylet cannot. So each node's name is resolved once, and connections go only to the address that
    was checked then.
    """

    def __init__(self, read_view: Callable[[], Awaitable[KubernetesView]] | None = None) -> None:
        self._read_view = read_view
        self.pods: Sequence[Pod] = ()
        self._by_ip: dict[str, list[Pod]] = {}
        # For each node id with a DNS name: the address, and the uids of the pods that had it then.
        self._resolved: dict[str, tuple[str, set[str]]] = {}

    def update(self, pods: Sequence[Pod]) -> None:
        self.pods, self._by_ip = pods, {}
        for pod in pods:
            for ip in pod.ips:
                self._by_ip.setdefault(ip, []).append(pod)

    @property
    def head(self) -> Pod | None:
        """The running head pod. If there are two, one that is not terminating is preferred."""
        heads = [pod for pod in self.pods if pod.is_head and pod.ips]
        return min(heads, key=lambda pod: pod.terminating, default=None)

    def at(self, host: str) -> Sequence[Pod]:
        """The pods that have an IP address."""
        return self._by_ip.get(str(ip_of(host)), ())

    async def refresh(self, nodes: Sequence[Node]) -> None:
        self._resolved = {x.id: self._resolved[x.id] for x in nodes if x.id in self._resolved}
        named = (each for each in nodes if is_host(each.address) and not ip_of(each.address))
        if new := [each for each in named if each.id not in self._resolved]:
            with contextlib.suppress(TimeoutError):
                lookups = tasks.for_each(new, self._resolve, _CONCURRENT_LOOKUPS)
                await asyncio.wait_for(lookups, _LOOKUP_SECONDS)

    def host_of(self, node: Node) -> str | None:
        """The address at which to reach a node, or None if it is not one of the cluster's pods."""
        if node.id in self._resolved:
            ip, uids = self._resolved[node.id]
            return ip if any(pod.uid in uids for pod in self.at(ip)) else None
        return node.address if self.at(node.address) else None

    def describe(self, node: Node) -> Node:
        """Add the pod's name to a node, and mark the node as draining if the pod terminates."""
        pods = self.at(self.host_of(node) or "")
        draining = node.draining or any(pod.terminating for pod in pods)
        own = next((pod for pod in pods if len(pods) == 1 or pod.name == node.pod), None)
        if own:
            group = own.group or node.worker_group
            node = replace(node, pod=own.name, has_sidecar=own.has_sidecar, worker_group=group)
        renumbers_gpus = any(pod.renumbers_gpus for pod in ([own] if own else pods))
        return replace(node, draining=draining, renumbers_gpus=renumbers_gpus)

    async def kubernetes(self) -> KubernetesView | None:
        return await self._read_view() if self._read_view else None

    async def look_up(self, name: str) -> Sequence[str]:
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return ()
        return [str(ip_of(str(address[0]))) for *_, address in found]

    async def _resolve(self, node: Node) -> None:
        """Resolve a node's DNS name, and keep the result if all its addresses are the same pods'.

        A Service's name resolves to several pods, and does not tell which of them runs this raylet.
        """
        ips = await self.look_up(node.address)
        owners = [{pod.uid for pod in self.at(ip)} for ip in ips]
        if owners and owners[0] and all(each == owners[0] for each in owners):
            self._resolved[node.id] = ips[0], owners[0]
