"""Compares a holder with what a person was shown. Their answer was about that, and no more."""

from lease_reaper.model.facts import Actor
from lease_reaper.release.holding import Holding
from lease_reaper.release.names import Target, label


def new_loss(shown: Holding, now: Holding) -> str | None:
    """A sentence on something that would end now, and that the person did not see."""
    seen = {each.id: each for each in (*shown.actors, *shown.dependents)}
    for each in (*now.actors, *now.dependents):
        before = seen.get(each.id)
        if before is None:
            return f"The {label(each)} would now end too, and was not shown."
        if _worker_of(before) != _worker_of(each):
            return f"The {label(each)} has started or restarted since it was shown."
    return None


def was_used_since(shown: Holding, now: Holding) -> bool:
    """Whether a holder that was shown at rest has had work since. A busy one may go on."""
    if shown.use.is_running:
        return False
    is_in_the_record = (now.use.latest or 0) > max(
        shown.use.latest or 0, shown.use.unused_since or 0
    )
    has_submitted = bool(now.submitted) and shown.submitted == 0
    return now.use.is_running or is_in_the_record or has_submitted or _calls(now) != _calls(shown)


def _worker_of(target: Target) -> str | None:
    return target.worker_id if isinstance(target, Actor) else None


def _calls(holding: Holding) -> dict[str, int] | None:
    workers = holding.workers
    return None if workers is None else {worker.id: worker.tasks_run for worker in workers}
