"""Tells the actors and placement groups that Ray manages from those that a user manages.

Ray's own holders often look forgotten. Serve's replicas and a job's supervisor are detached, and
the job that started them may have finished long ago. Ending one frees nothing for long, or fails a
healthy run. So `gpus` never marks one, no advice names one, and `release` refuses them.
"""

from collections import deque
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
        self._inside: dict[str | None, list[Actor]] = {}
        for actor in actors:
            self._inside.setdefault(actor.group_id, []).append(actor)

    def manager_of_actor(self, actor: Actor) -> Manager | None:
        """An actor is Ray's own if its class is, or if it is a part of something that is.

        The workers of an LLM replica are an example of such parts: their class is not Ray's.
        """
        return self._first_manager([actor])

    def manager_of_group(self, group_id: str) -> Manager | None:
        """A placement group is Ray's own if Ray made it, or if Ray has an actor inside it."""
        return self._first_manager([self._groups.get(group_id), *self._inside.get(group_id, ())])

    def _first_manager(self, start: Iterable[Actor | PlacementGroup | None]) -> Manager | None:
        """Go from each holder to what it is a part of, until one of those is Ray's own."""
        queue, seen = deque(start), set()
        while queue:
            holder = queue.popleft()
            if holder is None or holder.id in seen:
                continue
            seen.add(holder.id)
            if isinstance(holder, PlacementGroup):
                if holder.name.startswith(_SERVE_GROUP_PREFIXES):
                    return Manager.SERVE
                queue.append(self._by_id.get(holder.creator or ""))
            elif manager := manager_by_class(holder):
                return manager
            else:
                queue.append(self._groups.get(holder.group_id or ""))
                # An actor that is not detached lives only as long as the worker that made it.
                queue.append(None if holder.detached else self._by_worker.get(holder.creator or ""))
        return None


def manager_by_class(actor: Actor) -> Manager | None:
    """The first step of `RaysOwn`, which needs only the actor's row. None is not a final answer."""
    # An actor in Java has no module, so the names that Ray gives its actors count too.
    if actor.belongs_to_serve:
        return Manager.SERVE
    return Manager.JOBS if submission_run_by(actor) else _by_module(actor.module)


@lru_cache(maxsize=256)
def _by_module(module: str) -> Manager | None:
    return next((x for package, x in _PACKAGES.items() if module.startswith(package)), None)
