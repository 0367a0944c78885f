"""Knows which addresses are a RayCluster's pods, since a scanner connects to no others (rule 9)."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.kube.objects import Pod
from lease_reaper.model.facts import Node
from lease_reaper.raycluster.address import ip_of, is_host
from lease_reaper.raycluster.client import Hosts
from lease_reaper.runtime import tasks

# For all the names of one node table. What is left is tried again with the next.
_LOOKUPS, _AT_ONCE = 3, 4


class PodHosts(Hosts):
    """Pods on the host's network may share an address.

    Ray may know a node by a DNS name, as under Istio. A name can move to another pod, and a raylet
    cannot. So it is resolved once for each node, and only the address that was checked is dialled.
    """

    def __init__(self) -> None:
        self.pods: Sequence[Pod] = ()
        self._by_ip: dict[str, list[Pod]] = {}
        # By node id: its address, and the pods that had it then.
        self._resolved: dict[str, tuple[str, set[str]]] = {}

    def update(self, pods: Sequence[Pod]) -> None:
        self.pods, self._by_ip = pods, {}
        for pod in pods:
            for ip in pod.ips:
                self._by_ip.setdefault(ip, []).append(pod)

    @property
    def head(self) -> Pod | None:
        heads = [pod for pod in self.pods if pod.is_head and pod.ips]
        return min(heads, key=lambda pod: pod.terminating, default=None)

    def at(self, host: str) -> Sequence[Pod]:
        return self._by_ip.get(str(ip_of(host)), ())

    async def refresh(self, nodes: Sequence[Node]) -> None:
        self._resolved = {x.id: self._resolved[x.id] for x in nodes if x.id in self._resolved}
        named = (each for each in nodes if is_host(each.address) and not ip_of(each.address))
        if new := [each for each in named if each.id not in self._resolved]:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(tasks.for_each(new, self._resolve, _AT_ONCE), _LOOKUPS)

    def host_of(self, node: Node) -> str | None:
        if node.id in self._resolved:
            ip, uids = self._resolved[node.id]
            return ip if any(pod.uid in uids for pod in self.at(ip)) else None
        return node.address if self.at(node.address) else None

    def describe(self, node: Node) -> Node:
        pods = self.at(self.host_of(node) or "")
        draining = node.draining or any(pod.terminating for pod in pods)
        own = next((pod for pod in pods if len(pods) == 1 or pod.name == node.pod), None)
        return replace(node, draining=draining, pod=own.name if own else node.pod)

    async def look_up(self, name: str) -> Sequence[str]:
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return ()
        return [str(ip_of(str(address[0]))) for *_, address in found]

    async def _resolve(self, node: Node) -> None:
        """A Service's name gives several pods, and says nothing of which one has this raylet."""
        ips = await self.look_up(node.address)
        owners = [{pod.uid for pod in self.at(ip)} for ip in ips]
        if owners and owners[0] and all(each == owners[0] for each in owners):
            self._resolved[node.id] = ips[0], owners[0]
