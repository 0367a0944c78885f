"""Holds the operator's one copy of the RayClusters, their owners and their pods.

Three sources write to it: watches, periodic lists, and direct reads before a kill. Any may lag
behind another, so each object's resourceVersion decides, and a deletion is remembered for a while.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from lease_reaper.kube.ancestors import Ancestors
from lease_reaper.kube.api import CLUSTERS, OWNERS, PODS, Api, Body, Resource
from lease_reaper.kube.objects import Cluster, Owner, Pod

T = TypeVar("T")

# Not the Redis clean-up pod, which is a copy of the head.
RAY_PODS = "ray.io/node-type in (head,worker)"
# A deletion is remembered for this many lists. No watch lags so far without being restarted.
_LISTS_TO_FORGET = 10


class Store(Generic[T]):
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
        # The newest resourceVersion seen of each object, deleted ones included.
        self.versions: dict[str, float] = {}
        self._deleted_at_list: dict[str, int] = {}
        self._lists = 0
        # What has been heard of since the latest list began.
        self._heard: set[str] = set()

    def apply(self, body: Body, *, deleted: bool) -> None:
        """Take in a watch's event."""
        self.missed = 0
        uid, version = _identity(body)
        if not deleted:
            self.put(body)
        elif uid not in self.items or version >= self.versions[uid]:
            self.drop(uid, version)

    def put(self, body: Body) -> bool:
        """Whether it was news. What is older than the cache, or than a deletion, is ignored."""
        uid, version = _identity(body)
        if version <= self.versions.get(uid, -1):
            return False
        item = self._read(body)
        self._heard.add(uid)
        self._deleted_at_list.pop(uid, None)
        self.versions[uid] = version
        if self.items.get(uid) != item:
            self.items[uid] = item
            self._changed.set()
        return True

    def drop(self, uid: str, version: float = math.inf) -> None:
        """With no version, no event can bring the object back, and only a later list can."""
        self._heard.add(uid)
        known = self.versions.get(uid, -1)
        self.versions[uid] = version if math.isinf(known) else max(known, version)
        self._deleted_at_list[uid] = self._lists
        if self.items.pop(uid, None):
            self._changed.set()

    async def resync(self, api: Api, namespaces: Sequence[str | None]) -> None:
        """List everything. After a watch is resumed, kopf reports no deletion that it missed."""
        self._lists += 1
        self._heard, listed, news = set(), set(), False
        for namespace in namespaces:
            async for body in api.list(self.resource, namespace, self.selector):
                uid, version = _identity(body)
                listed.add(uid)
                if uid not in self._heard and version != self.versions.get(uid):
                    # All that we know of it is from before this list, so the list is right.
                    self.versions.pop(uid, None)
                news |= self.put(body)
        for uid in [uid for uid in self.items if uid not in listed and uid not in self._heard]:
            self.drop(uid)
            news = True
        for uid, deleted_at in list(self._deleted_at_list.items()):
            if self._lists - deleted_at > _LISTS_TO_FORGET:
                del self._deleted_at_list[uid]
                self.versions.pop(uid, None)
        self.missed += news


def _identity(body: Body) -> tuple[str, int]:
    return body["metadata"]["uid"], int(body["metadata"]["resourceVersion"])


class Cache:
    """`changed` is set whenever something that the operator keeps of an object changes."""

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
        """Clusters come last, so that none is seen before its owner and its pods."""
        return [*self.owners.values(), self.pods, self.clusters]

    def clusters_by_name(self) -> dict[tuple[str, str], Cluster]:
        """If a deletion was missed, a name is the newer cluster's."""
        oldest_first = sorted(self.clusters.items, key=self.clusters.versions.__getitem__)
        return {each.place: each for each in map(self.clusters.items.__getitem__, oldest_first)}

    def pods_by_cluster(self) -> dict[str, list[Pod]]:
        grouped: dict[str, list[Pod]] = {}
        for pod in self.pods.items.values():
            cluster = self.clusters.items.get(pod.cluster_uid or "")
            if cluster and cluster.namespace == pod.namespace:
                grouped.setdefault(cluster.uid, []).append(pod)
        return grouped
