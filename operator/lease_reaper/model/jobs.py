"""Ray's jobs, with the names by which people know them."""

from collections.abc import Mapping
from dataclasses import dataclass

from lease_reaper.model.facts import Actor
from lease_reaper.model.text import printable

# The name of a job's supervisor is this, and then the job's submission id.
_SUPERVISOR_PREFIX = "_ray_internal_job_actor_"


@dataclass(frozen=True, slots=True)
class Job:
    """A row of the GCS's job table. It has no entrypoint, because that can hold secrets."""

    id: str
    finished: bool = False
    # Only a job that was submitted through the Jobs API has one.
    submission_id: str | None = None
    # From the job's metadata, if the submitter put it there.
    user: str | None = None


@dataclass(frozen=True, slots=True)
class Submission:
    """What the Jobs API says of a job. The job table has no row for it until it calls ray.init."""

    # PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED.
    status: str
    user: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("STOPPED", "SUCCEEDED", "FAILED")


def submission_run_by(actor: Actor) -> str | None:
    """The submission id of the job that this actor supervises, or None for any other actor.

    A supervisor runs a job's entrypoint, and holds the GPUs of `entrypoint_num_gpus`. Its own job
    id is that of the dashboard agent that started it, and a failover finishes that job.
    """
    is_a_supervisor = actor.name.startswith(_SUPERVISOR_PREFIX)
    return actor.name.removeprefix(_SUPERVISOR_PREFIX) if is_a_supervisor else None


def whose(job_id: str, jobs: Mapping[str, Job]) -> str:
    """Name a job for a sentence, as in "job 03000000 (submission nightly, user alice)"."""
    job = jobs.get(job_id, Job(job_id))
    names = {"submission": job.submission_id, "user": job.user}
    known = ", ".join(f"{word} {printable(name, 40)}" for word, name in names.items() if name)
    return f"job {job_id} ({known})" if known else f"job {job_id}"
