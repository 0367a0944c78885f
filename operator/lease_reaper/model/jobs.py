"""Ray's jobs, with the names by which people know them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Job:
    """A row of the GCS's job table. It has no entrypoint, because that can hold secrets."""

    id: str
    finished: bool = False
    # Only a job that was submitted through the Jobs API has one.
    submission_id: str | None = None
    # From the job's metadata, if the submitter put it there.
    user: str | None = None
