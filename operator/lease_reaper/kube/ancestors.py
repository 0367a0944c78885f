"""Reads the annotations of Namespaces and RayCronJobs, which set the policy of clusters below them.

They are read one at a time, and not watched. A Role can grant `get` on its own Namespace, so this
needs no ClusterRole, and an install whose roles lack the right goes on working and says so.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from lease_reaper.kube.annotations import ours
from lease_reaper.kube.api import CRON_JOBS, NAMESPACES, Api, ApiError, Resource
from lease_reaper.kube.precedence import Annotated
from lease_reaper.runtime import clock

# A change shows in the report after about this long. Each kill is preceded by a read of its own.
_GOOD_FOR = 10
_FORGOTTEN_AFTER = 3600


class Ancestor(NamedTuple):
    """Where to find a Namespace or a RayCronJob."""

    resource: Resource
    namespace: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.resource.plural.removesuffix('s')}/{self.name}"

    @classmethod
    def of_cluster(cls, namespace: str, cron_job: str | None) -> list[Self]:
        """Nearest first."""
        nearer = [cls(CRON_JOBS, namespace, cron_job)] if cron_job else []
        return [*nearer, cls(NAMESPACES, None, namespace)]


class _Read(NamedTuple):
    serial: int
    began: float
    # None if the API server has never let it be read.
    annotations: Mapping[str, str] | None


class Ancestors:
    """The latest read of each. All the clusters of a namespace share it."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self._changed = changed
        self._reads: dict[Ancestor, _Read] = {}
        self._begun = 0

    def __contains__(self, ancestor: Ancestor) -> bool:
        return ancestor in self._reads

    def __getitem__(self, ancestor: Ancestor) -> Annotated:
        read = self._reads.get(ancestor)
        return Annotated(str(ancestor), (read and read.annotations) or {})

    def is_forbidden(self, ancestor: Ancestor) -> bool:
        return ancestor in self and self._reads[ancestor].annotations is None

    def is_due(self, ancestor: Ancestor) -> bool:
        return ancestor not in self or clock.now() - self._reads[ancestor].began > _GOOD_FOR

    async def read(self, api: Api, ancestor: Ancestor) -> None:
        """A right that is taken away is an error, since a pause may be behind it."""
        self._begun += 1
        serial, began, annotations = self._begun, clock.now(), None
        try:
            annotations = ours((await api.get(*ancestor) or {}).get("metadata", {}))
        except ApiError as error:
            if error.status != 403 or (ancestor in self and not self.is_forbidden(ancestor)):
                raise
        last = self._reads.get(ancestor)
        if last is None:
            self._reads = {
                k: x for k, x in self._reads.items() if began - x.began < _FORGOTTEN_AFTER
            }
        # Replies may overtake each other.
        if last is None or last.serial < serial:
            self._reads[ancestor] = _Read(serial, began, annotations)
            if last is None or last.annotations != annotations:
                self._changed()
