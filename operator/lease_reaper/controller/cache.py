"""The operator's cache of RayClusters, their owners and their pods.

Three sources write to it: watches, periodic lists, and direct reads before a kill. Any of them can
lag behind another. So the higher resourceVersion wins, and a deletion is remembered for a while, to
keep a late update from bringing the object back.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from lease_reaper.kube.ancestors import Ancestors
from lease_reaper.kube.api import CLUSTERS, OWNERS, PODS, Api, Body, Resource
from lease_reaper.kube.objects import Cluster, Owner, Pod

T = TypeVar("T")

# Selects Ray's pods. It leaves out KubeRay's Redis clean-up pod, which is a copy of the head.
RAY_PODS = "ray.io/node-type in (head,worker)"
# A watch that lagged by this many lists would have been restarted, so no older update can arrive.
_LISTS_TO_REMEMBER_A_DELETION = 10


class Store(Generic[T]):
    """The cached objects of one resource, by uid."""

    def __init__(
        self, resource: Resource, read: Callable[[Body], T], changed: asyncio.Event
    ) -> None:
        self.resource = resource
        self.selector = RAY_PODS if resource is PODS else ""
        self.items: dict[str, T] = {}
        # How many lists have found changes since the watch last delivered an event.
        self.missed = 0
        self._read = read
        self._changed = changed
        # The newest resourceVersion seen of each object, deleted ones included.
        self.versions: dict[str, float] = {}
        self._deleted_at_list: dict[str, int] = {}
        self._lists = 0
        # The uids of the objects that were updated or deleted since the latest list began.
        self._seen_since_list: set[str] = set()

    def apply(self, body: Body, *, deleted: bool) -> None:
        """Apply one event of a watch."""
        self.missed = 0
        uid, version = _identity(body)
        if not deleted:
            self.put(body)
        elif uid not in self.items or version >= self.versions[uid]:
            self.drop(uid, version)

    def put(self, body: Body) -> bool:
        """Store an object unless a newer version or a later deletion is known. True if stored."""
        uid, version = _identity(body)
        if version <= self.versions.get(uid, -1):
            return False
        item = self._read(body)
        self._seen_since_list.add(uid)
        self._deleted_at_list.pop(uid, None)
        self.versions[uid] = version
        if self.items.get(uid) != item:
            self._changed.set()
        # Store an equal item too, because some of its fields are not compared.
        self.items[uid] = item
        return True

    def drop(self, uid: str, version: float = math.inf) -> None:
        """Remove an object. If no version is known, only a later list can bring it back."""
        self._seen_since_list.add(uid)
        known = self.versions.get(uid, -1)
        self.versions[uid] = version if math.isinf(known) else max(known, version)
        self._deleted_at_list[uid] = self._lists
        if self.items.pop(uid, None):
            self._changed.set()

    async def resync(self, api: Api, namespaces: Sequence[str | None]) -> None:
        """List all the objects, and correct the cache.

        This is needed because kopf does not report the deletions that it missed while a watch was
        interrupted.
        """
        self._lists += 1
        self._seen_since_list, listed, found_changes = set(), set(), False
        for namespace in namespaces:
            async for body in api.list(self.resource, namespace, self.selector):
                uid, version = _identity(body)
                listed.add(uid)
                if uid not in self._seen_since_list and version != self.versions.get(uid):
                    # The cached version is from before this list began, so trust the list, even if
                    # its version is lower.
                    self.versions.pop(uid, None)
                found_changes |= self.put(body)
        for uid in [
            uid for uid in self.items if uid not in listed and uid not in self._seen_since_list
        ]:
            self.drop(uid)
            found_changes = True
        for uid, deleted_at in list(self._deleted_at_list.items()):
            if self._lists - deleted_at > _LISTS_TO_REMEMBER_A_DELETION:
                del self._deleted_at_list[uid]
                self.versions.pop(uid, None)
        self.missed += found_changes


def _identity(body: Body) -> tuple[str, int]:
    return body["metadata"]["uid"], int(body["metadata"]["resourceVersion"])


class Cache:
    """One store for each resource. `changed` is set whenever a cached value changes."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.clusters = Store(CLUSTERS, Cluster.read, self.changed)
        self.pods = Store(PODS, Pod.read, self.changed)
        self.owners = {
            kind: Store(resource, Owner.read, self.changed) for kind, resource in OWNERS.items()
        }
        self.ancestors = Ancestors(self.changed.set)

    @property
    def stores(self) -> list[Store[Any]]:
        """The stores, in listing order. Clusters are last, so their owners and pods are known."""
        return [*self.owners.values(), self.pods, self.clusters]

    def clusters_by_name(self) -> dict[tuple[str, str], Cluster]:
        """The clusters by namespace and name. If a deletion was missed, the newer cluster wins."""
        oldest_first = sorted(self.clusters.items, key=self.clusters.versions.__getitem__)
        return {each.place: each for each in map(self.clusters.items.__getitem__, oldest_first)}

    def pods_by_cluster(self) -> dict[str, list[Pod]]:
        """The pods, grouped by the uid of the RayCluster that controls them."""
        grouped: dict[str, list[Pod]] = {}
        for pod in self.pods.items.values():
            cluster = self.clusters.items.get(pod.cluster_uid or "")
            if cluster and cluster.namespace == pod.namespace:
                grouped.setdefault(cluster.uid, []).append(pod)
        return grouped
