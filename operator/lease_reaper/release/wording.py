"""What `release` tells a person: before the question, in a refusal, and at the end."""

from collections.abc import Iterator, Sequence

from lease_reaper.model.facts import Actor, PlacementGroup
from lease_reaper.model.jobs import Job, submission_run_by
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.resources import added, describe
from lease_reaper.model.text import counted, duration, printable
from lease_reaper.release.ending import Freed
from lease_reaper.release.holding import Holding, Place
from lease_reaper.release.names import Target, label, resources_of

_MOST_LISTED = 10
_LONGEST_RESULT = 500
_THREADS = "(a background thread may be at work: `gpus --sample 30` would show it)"
_INSTEAD = {
    Manager.SERVE: "Serve would only start it again. To free its resources, lower the deployment's "
    "replicas or remove the application, in the RayService or in Serve's config.",
    Manager.TRAIN: "Train would fail the run, or start its workers again. To free its resources, "
    "ask the run's owner to stop the run.",
    Manager.TUNE: "Tune would fail the trial, or start it again. To free its resources, ask the "
    "run's owner to stop the run.",
    Manager.DATA: "Data would fail the pipeline, or start the actor again. To free its resources, "
    "ask the pipeline's owner to stop it.",
}


def refusal(target: Target, manager: Manager) -> str:
    """Why one of Ray's own holders is not ended, and what to do instead."""
    if manager is not Manager.JOBS:
        return f"The {label(target)} belongs to Ray {manager.title()}. {_INSTEAD[manager]}"
    submission_id = submission_run_by(target) if isinstance(target, Actor) else None
    return (
        f"The {label(target)} supervises the submitted job {printable(submission_id or '', 80)}. "
        "Without it the job's entrypoint would run on, on GPUs that Ray gives to other work. To "
        "free its resources, ask the job's owner to stop the job through Ray's Jobs API."
    )


def candidates(targets: Sequence[Target]) -> Iterator[str]:
    """A line for each holder that a person may have meant."""

    def line(each: Target) -> str:
        where = f", namespace {printable(each.namespace, 40)}" if isinstance(each, Actor) else ""
        return f"{each.id}  {_with_resources(each)}, job {each.job_id}{where}"

    return _first_few([line(each) for each in targets])


def description(holding: Holding, now: float) -> Iterator[str]:
    """The lines that come before the question."""
    target = holding.target
    job = holding.jobs.get(target.job_id)
    may_have_threads = bool(holding.workers) and not holding.use.is_running
    rows = {
        "Id": [target.id],
        "User": [printable(job.user) if job and job.user else "not in the job's metadata"],
        "Job": [_job(job) if job else target.job_id],
        "Holds": [_place(each, target) for each in holding.places] or ["nothing yet"],
        "Last use": [_last_use(holding, now), *[_THREADS] * may_have_threads],
        "Inside": _inside(holding),
        "May end too": _may_end_too(holding),
    }
    title = label(target)
    yield f"{title[0].upper()}{title[1:]}{', detached' if target.detached else ''}"
    for heading, lines in rows.items():
        for number, line in enumerate(_first_few(lines)):
            yield f"  {'' if number else heading:<11} {line}"
    if isinstance(target, PlacementGroup):
        yield "Removing it ends all the work inside for good, and fails any work sent to it later."
    else:
        restarts = " It will not restart." if target.max_restarts else ""
        yield f"Ending it loses its state and the objects it owns, and fails its calls.{restarts}"


def success(holding: Holding, freed: Sequence[Freed]) -> str:
    """The sentences that say what has come back."""
    target, sentences = holding.target, []
    for is_free, words in ((True, "Free now"), (False, "Taken by waiting work")):
        if parts := [each for each in freed if each.is_still_free is is_free and each.resources]:
            where = _node(parts[0].place) if len(parts) == 1 else counted(len(parts), "node")
            sentences.append(f"{words}: {describe(added(x.resources for x in parts))} on {where}.")
    if sentences and isinstance(target, Actor) and target.group_id:
        sentences.append(f"Its placement group {target.group_id} still reserves that.")
    return printable(" ".join(sentences), _LONGEST_RESULT) or "It held no resources."


def _first_few(lines: Sequence[str]) -> Iterator[str]:
    yield from lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        yield f"and {len(lines) - _MOST_LISTED} more"


def _with_resources(target: Target) -> str:
    return f"{label(target)}, {printable(describe(resources_of(target)))}"


def _job(job: Job) -> str:
    submission = f", submitted as {printable(job.submission_id)}" if job.submission_id else ""
    return f"{job.id}{submission}, {'finished' if job.finished else 'still running'}"


def _node(place: Place) -> str:
    return printable(place.node.pod or place.node.address)


def _place(place: Place, target: Target) -> str:
    group_id = target.group_id if isinstance(target, Actor) else None
    inside = f", inside placement group {group_id}" if group_id else ""
    return f"{printable(describe(place.held))} on {_node(place)}{inside}"


def _last_use(holding: Holding, now: float) -> str:
    use, target = holding.use, holding.target
    if use.is_running:
        return "NOW: it is running work"
    if holding.workers is None:
        return "unknown, because a worker does not answer or is still starting"
    if use.latest:
        gaps = "" if use.latest == use.unused_since else " or later, since Ray's record has gaps"
        return f"{duration(now - use.latest)} ago{gaps}"
    if isinstance(target, Actor) and not target.worker_id:
        return "none, because it is waiting to start"
    if not use.unused_since:
        return "unknown, because Ray's record of tasks is turned off or was lost in a failover"
    if isinstance(target, Actor):
        return f"never called since it started, {duration(now - use.unused_since)} ago"
    return f"Ray has recorded no work in it in the last {duration(now - use.unused_since)}"


def _may_end_too(holding: Holding) -> list[str]:
    lines = [f"{_with_resources(each)} ({each.id})" for each in holding.dependents]
    if holding.submitted is None:
        return ["any unfinished tasks that it has submitted", *lines]
    tasks = f"{counted(holding.submitted, 'unfinished task')} that it has submitted"
    return [tasks, *lines] if holding.submitted else lines


def _inside(holding: Holding) -> list[str]:
    if isinstance(holding.target, Actor):
        return []

    def actor(each: Actor) -> str:
        state = "" if each.worker_id else ", waiting to start"
        job = holding.jobs.get(each.job_id)
        user = f", of {printable(job.user)}" if job and job.user else ""
        return f"{_with_resources(each)}{user}{state} ({each.id})"

    lines = [actor(each) for each in holding.actors]
    if holding.workers is None:
        return ["perhaps tasks, on a worker that does not answer or is still starting", *lines]
    running = (each for each in holding.workers if not each.actor_id)
    lines += [f"a running task, {printable(describe(x.resources))}, pid {x.pid}" for x in running]
    return lines or ["nothing"]
