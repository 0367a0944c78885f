"""Tells the actors and placement groups that Ray manages from those that a user manages.

Ray's own holders often look forgotten. Serve's replicas and a job's supervisor are detached, and
the job that started them may have finished long ago. Ending one frees nothing for long, or fails a
healthy run. So `gpus` never marks one, no advice names one, and `release` refuses them.
"""

from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

from lease_reaper.model.facts import Actor, PlacementGroup
from lease_reaper.model.jobs import submission_run_by


class Manager(StrEnum):
    """The part of Ray that starts and ends an actor or a placement group."""

    JOBS = "jobs"
    SERVE = "serve"
    TRAIN = "train"
    TUNE = "tune"
    DATA = "data"


# The packages that define the classes of each manager's actors.
_PACKAGES = {
    "ray.dashboard.modules.job.": Manager.JOBS,
    "ray.serve.": Manager.SERVE,
    "ray.train.": Manager.TRAIN,
    "ray.tune.": Manager.TUNE,
    "ray.data.": Manager.DATA,
}
_SERVE_GROUP_PREFIXES = ("SERVE_REPLICA::", "SERVE_GANG::")


class RaysOwn:
    """Says which part of Ray manages an actor or a placement group. None means that a user does."""

    def __init__(self, actors: Iterable[Actor], groups: Iterable[PlacementGroup]) -> None:
        """Take the whole rows of all the live actors, and the groups that are not removed."""
        actors = list(actors)
        self._by_worker = {x.worker_id: x for x in actors if x.worker_id}
        self._by_id = {x.id: x for x in actors}
        self._groups = {x.id: x for x in groups}
        self._of_actors_inside = {
            x.group_id: manager for x in actors if x.group_id and (manager := manager_by_class(x))
        }

    def manager_of_actor(self, actor: Actor) -> Manager | None:
        """An actor is Ray's own if its class is, or if it is a part of something that is.

        The workers of an LLM replica are an example of such parts: their class is not Ray's.
        """
        seen = set()
        link: Actor | None = actor
        while link and link.id not in seen:
            seen.add(link.id)
            if manager := manager_by_class(link) or self._maker_of(link.group_id):
                return manager
            # An actor that is not detached lives only as long as the worker that made it.
            link = None if link.detached else self._by_worker.get(link.creator or "")
        return None

    def manager_of_group(self, group_id: str) -> Manager | None:
        """A placement group is Ray's own if Ray made it, or if Ray has an actor inside it."""
        return self._maker_of(group_id) or self._of_actors_inside.get(group_id)

    def _maker_of(self, group_id: str | None) -> Manager | None:
        group = self._groups.get(group_id or "")
        if group is None:
            return None
        if group.name.startswith(_SERVE_GROUP_PREFIXES):
            return Manager.SERVE
        creator = self._by_id.get(group.creator or "")
        return manager_by_class(creator) if creator else None


def manager_by_class(actor: Actor) -> Manager | None:
    """The first step of `RaysOwn`, which needs only the actor's row. None is not a final answer."""
    # An actor in Java has no module, so the names that Ray gives its actors count too.
    if actor.belongs_to_serve:
        return Manager.SERVE
    return Manager.JOBS if submission_run_by(actor) else _by_module(actor.module)


@lru_cache(maxsize=256)
def _by_module(module: str) -> Manager | None:
    return next((x for package, x in _PACKAGES.items() if module.startswith(package)), None)
