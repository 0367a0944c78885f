"""Reads the annotations of a cluster's ancestors: its Namespace, and its RayCronJob if it has one.

These annotations set the policy of all the clusters below them. Ancestors are read one at a time
instead of being watched. A Role can grant `get` on its own Namespace, so no ClusterRole is needed.
If the permission has never been granted, the annotations are ignored with a warning.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from lease_reaper.kube.annotations import reaper_annotations
from lease_reaper.kube.api import CRON_JOBS, NAMESPACES, Api, ApiError, Resource
from lease_reaper.kube.precedence import Annotated
from lease_reaper.runtime import clock

# How long a read is reused, and so how soon a change shows in the report. A kill never relies on
# this, because the ancestors are read again before each one.
_REREAD_SECONDS = 10
# An ancestor that has not been read for this long is dropped from the cache.
_FORGET_SECONDS = 3600


class Ancestor(NamedTuple):
    """Identifies a Namespace or a RayCronJob."""

    resource: Resource
    namespace: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.resource.plural.removesuffix('s')}/{self.name}"

    @classmethod
    def of_cluster(cls, namespace: str, cron_job: str | None) -> list[Self]:
        """List a cluster's ancestors, with the nearest first."""
        nearer = [cls(CRON_JOBS, namespace, cron_job)] if cron_job else []
        return [*nearer, cls(NAMESPACES, None, namespace)]


class _Read(NamedTuple):
    serial: int
    began: float
    # None if the API server has always forbidden the read.
    annotations: Mapping[str, str] | None
    labels: Mapping[str, str]


class Ancestors:
    """A cache of the latest read of each ancestor, shared by all the clusters below it."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self._changed = changed
        self._reads: dict[Ancestor, _Read] = {}
        self._begun = 0

    def __contains__(self, ancestor: Ancestor) -> bool:
        return ancestor in self._reads

    def __getitem__(self, ancestor: Ancestor) -> Annotated:
        read = self._reads.get(ancestor)
        return Annotated(str(ancestor), (read and read.annotations) or {})

    def labels_of_namespace(self, name: str) -> Mapping[str, str]:
        """Empty if the Namespace has not been read, or may not be."""
        read = self._reads.get(Ancestor(NAMESPACES, None, name))
        return read.labels if read else {}

    def is_forbidden(self, ancestor: Ancestor) -> bool:
        return ancestor in self and self._reads[ancestor].annotations is None

    def is_due(self, ancestor: Ancestor) -> bool:
        return ancestor not in self or clock.now() - self._reads[ancestor].began > _REREAD_SECONDS

    async def read(self, api: Api, ancestor: Ancestor) -> None:
        """Read an ancestor's annotations into the cache.

        A 403 raises ApiError only if an earlier read was allowed. The ancestor may carry a pause,
        which must not end just because the permission was taken away.
        """
        self._begun += 1
        serial, began, annotations = self._begun, clock.now(), None
        labels: Mapping[str, str] = {}
        try:
            metadata = (await api.get(*ancestor) or {}).get("metadata", {})
            annotations, labels = reaper_annotations(metadata), metadata.get("labels") or {}
        except ApiError as error:
            if error.status != 403 or (ancestor in self and not self.is_forbidden(ancestor)):
                raise
        last = self._reads.get(ancestor)
        if last is None:
            self._reads = {
                k: x for k, x in self._reads.items() if began - x.began < _FORGET_SECONDS
            }
        # Replies can arrive out of order, so keep the one whose request began last.
        if last is None or last.serial < serial:
            self._reads[ancestor] = _Read(serial, began, annotations, labels)
            if last is None or last.annotations != annotations:
                self._changed()
