"""Works out a RayCluster's policy from the Helm values, the annotations and the leadership."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lease_reaper.controller.cache import Cache, Store
from lease_reaper.kube.ancestors import Ancestor, Ancestors
from lease_reaper.kube.annotations import PREFIX, Annotations
from lease_reaper.kube.api import Api, ApiError
from lease_reaper.kube.objects import Cluster, Owner
from lease_reaper.kube.precedence import DRY_RUN, Annotated, Decision, decide
from lease_reaper.kube.team import team_of
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.reads.shared import SharedRead
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings

log = logging.getLogger(__name__)

_AUDIT = {f"{PREFIX}mode": Mode.AUDIT}


def ancestors_of(cluster: Cluster, owner: Owner | None) -> list[Ancestor]:
    return Ancestor.of_cluster(cluster.namespace, owner.cron_job if owner else None)


def decision_for(
    cluster: Cluster, owner: Owner | None, known: Ancestors, default: Mode
) -> Decision:
    """Combine the annotations of a cluster, its owner and its ancestors.

    If the cluster has an owner that could not be found, the owner counts as `audit`.
    """
    ancestors = ancestors_of(cluster, owner)
    main = own = Annotated(f"raycluster/{cluster.name}", cluster.annotations)
    if cluster.owner:
        main = Annotated(str(cluster.owner), owner.annotations if owner else _AUDIT)
    above = [known[each] for each in ancestors]
    decision = decide(main, above, own if cluster.owner else None, default)
    unread = (
        f"Any annotation on {each} is ignored: the operator may not get {each.resource.plural}."
        for each in ancestors
        if known.is_forbidden(each)
    )
    return replace(decision, ignored=(*decision.ignored, *unread))


class AnnotationPolicy:
    """The source of one cluster's policy, which reads the annotations from the cache.

    If the cluster or its owner is missing from the cache, it counts as annotated with `audit`.
    """

    def __init__(
        self,
        cluster: Cluster,
        api: Api,
        cache: Cache,
        settings: Settings,
        leads: Callable[[], bool],
    ) -> None:
        self._first_seen = cluster
        self._api = api
        self._cache = cache
        self._settings = settings
        self._leads = leads
        self._confirmed = True
        # The ancestors that had annotations when the report was last written.
        self.remembered: Sequence[str] = ()
        self._reads = SharedRead(self._read)

    @property
    def decision(self) -> Decision:
        return decision_for(*self._objects, self._cache.ancestors, self._settings.mode)

    @property
    def annotations(self) -> Annotations:
        return self.decision.annotations

    @property
    def mode_source(self) -> str:
        """The object or the Helm value that sets the mode."""
        decision = self.decision
        is_overridden = (decision.annotations.mode or self._settings.mode) is not self.policy.mode
        return DRY_RUN if is_overridden else decision.mode_source

    @property
    def team(self) -> str:
        cluster, owner = self._objects
        labels = self._cache.ancestors.labels_of_namespace(cluster.namespace)
        return team_of(cluster, owner, labels, self._settings.team_label)

    @property
    def labels(self) -> dict[str, str]:
        """The labels of the cluster, of its owner, and for its team."""
        cluster, owner = self._objects
        inherited = owner.labels if owner else {}
        return {**inherited, **cluster.labels, self._settings.team_label: self.team}

    @property
    def annotated_ancestors(self) -> list[str]:
        """The ancestors that have annotations, for the report.

        If the next leader may not read one of them, it then holds all kills, instead of overlooking
        a pause.
        """
        known = self._cache.ancestors
        unread = (x for x in self._ancestors if str(x) in self.remembered and not self._is_read(x))
        return sorted(
            {*map(str, unread), *(str(x) for x in self._ancestors if known[x].annotations)}
        )

    @property
    def is_known(self) -> bool:
        """Whether the cluster and its owner still exist, and each ancestor has been read."""
        cluster, owner = self._objects
        exists = cluster.uid in self._cache.clusters.items and bool(owner or not cluster.owner)
        return exists and all(each in self._cache.ancestors for each in self._ancestors)

    @property
    def policy(self) -> Policy:
        annotations, hold = self.annotations, None
        if not self._leads():
            hold = Hold.NOT_LEADER
        elif not (self._confirmed and all(map(self._is_read, self._ancestors))):
            hold = Hold.POLICY_UNKNOWN
        elif clock.wall_time() < annotations.paused_until:
            hold = Hold.PAUSED
        return replace(self._settings.policy(annotations.mode), hold=hold)

    async def refresh(self) -> None:
        """Read the objects from the API server before a kill, since a watch can lag unnoticed."""
        await self._reads.fresh()

    async def poll(self) -> None:
        """Read the ancestors, which no watch covers. After a failed read, read everything again."""
        if not self._confirmed:
            await self.refresh()
            return
        try:
            for ancestor in filter(self._cache.ancestors.is_due, self._ancestors):
                await self._cache.ancestors.read(self._api, ancestor)
        except ApiError as error:
            self._mark_unknown(error)

    @property
    def _objects(self) -> tuple[Cluster, Owner | None]:
        cluster = self._cache.clusters.items.get(self._first_seen.uid)
        if cluster is None:
            return replace(self._first_seen, annotations=_AUDIT, owner=None), None
        owner = cluster.owner
        return cluster, self._cache.owners[owner.kind].items.get(owner.uid) if owner else None

    @property
    def _ancestors(self) -> list[Ancestor]:
        return ancestors_of(*self._objects)

    def _is_read(self, ancestor: Ancestor) -> bool:
        """Whether an ancestor's annotations are known, or are forbidden but never had any."""
        known = self._cache.ancestors
        return ancestor in known and not (
            known.is_forbidden(ancestor) and str(ancestor) in self.remembered
        )

    async def _read(self) -> None:
        uid, name = self._first_seen.uid, self._first_seen.name
        try:
            await self._reread(self._cache.clusters, name, uid)
            cluster = self._cache.clusters.items.get(uid)
            if cluster and (owner := cluster.owner):
                await self._reread(self._cache.owners[owner.kind], owner.name, owner.uid)
            for ancestor in self._ancestors:
                await self._cache.ancestors.read(self._api, ancestor)
        except ApiError as error:
            self._mark_unknown(error)
        else:
            self._confirmed = True

    def _mark_unknown(self, error: ApiError) -> None:
        if self._confirmed:
            name = self._first_seen.name
            log.warning("Kills in %s are held until its mode can be read. %s", name, error)
        self._confirmed = False

    async def _reread(self, store: Store[Any], name: str, uid: str) -> None:
        known = store.versions.get(uid)
        body = await self._api.get(store.resource, self._first_seen.namespace, name)
        if body and body["metadata"]["uid"] == uid:
            if store.versions.get(uid) == known:
                # Nothing has updated the cache during this read, so trust the read, even if a
                # restore of etcd has lowered the version.
                store.versions.pop(uid, None)
            store.put(body)
        else:
            store.drop(uid)
