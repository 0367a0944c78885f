"""The RayClusters, owners and pods that exist, as the watches and the periodic lists tell."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from lease_reaper.kube.api import CLUSTERS, OWNERS, PODS, Api, Body, Resource
from lease_reaper.kube.objects import Cluster, Owner, Pod

T = TypeVar("T")

# Not the Redis clean-up pod, which is a copy of the head.
RAY_PODS = "ray.io/node-type in (head,worker)"


class Shelf(Generic[T]):
    """The objects of one resource, by uid."""

    def __init__(
        self, resource: Resource, read: Callable[[Body], T], changed: asyncio.Event
    ) -> None:
        self.resource = resource
        self.selector = RAY_PODS if resource is PODS else ""
        self.items: dict[str, T] = {}
        # Lists in a row that had news, with not a word from the watch in between.
        self.missed = 0
        self._read = read
        self._changed = changed
        self._versions: dict[str, int] = {}
        self._touched: set[str] = set()

    def hear(self, body: Body, *, deleted: bool) -> None:
        """Take in what a watch has said."""
        self.missed = 0
        if deleted:
            self.drop(body["metadata"]["uid"])
        else:
            self.put(body)

    def put(self, body: Body) -> bool:
        """Whether it was news. A watch may lag behind a direct read, and must not undo it."""
        uid, version = body["metadata"]["uid"], int(body["metadata"]["resourceVersion"])
        self._touched.add(uid)
        if version <= self._versions.get(uid, -1):
            return False
        self._versions[uid], item = version, self._read(body)
        if self.items.get(uid) != item:
            self.items[uid] = item
            self._changed.set()
        return True

    def drop(self, uid: str) -> None:
        self._versions.pop(uid, None)
        if self.items.pop(uid, None):
            self._changed.set()

    async def relist(self, api: Api, namespaces: Sequence[str | None]) -> None:
        """After a watch is resumed, kopf reports no deletion of what went in the meantime."""
        self._touched, news = set(), False
        for namespace in namespaces:
            async for body in api.list(self.resource, namespace, self.selector):
                news |= self.put(body)
        for uid in self.items.keys() - self._touched:
            self.drop(uid)
        self.missed += news


class Inventory:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.clusters = Shelf(CLUSTERS, Cluster.read, self.changed)
        self.pods = Shelf(PODS, Pod.read, self.changed)
        self.owners = {
            kind: Shelf(resource, Owner.read, self.changed) for kind, resource in OWNERS.items()
        }

    def current_clusters(self) -> dict[str, Cluster]:
        """By uid. If a deletion was missed, a name is the newer cluster's."""
        newest = {(c.namespace, c.name): c for c in self.clusters.items.values()}
        return {cluster.uid: cluster for cluster in newest.values()}

    def named(self, namespace: str, name: str) -> Cluster | None:
        clusters = reversed(self.clusters.items.values())
        return next((c for c in clusters if (c.namespace, c.name) == (namespace, name)), None)

    def pods_by_cluster(self) -> dict[str, list[Pod]]:
        grouped: dict[str, list[Pod]] = {}
        for pod in self.pods.items.values():
            cluster = self.clusters.items.get(pod.cluster_uid or "")
            if cluster and cluster.namespace == pod.namespace:
                grouped.setdefault(cluster.uid, []).append(pod)
        return grouped
