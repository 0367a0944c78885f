"""Reads the GCS's table of jobs, and the Jobs API's record of a submitted job."""

from typing import Any

from lease_reaper.model.jobs import Job, Submission
from lease_reaper.raycluster.gcs import JOBS, GcsClient


async def read_jobs(gcs: GcsClient, user_key: str) -> dict[str, Job]:
    """Return every job by its id. `user_key` is the key of a job's metadata that names its user."""

    def read(reply: Any) -> list[Job]:
        return [_job(row, user_key) for row in reply.job_info_list]

    # Skip the optional fields, for which the GCS would have to call every driver.
    skips = {x: True for x in await gcs.request_fields(JOBS) if x.startswith("skip_")}
    return {job.id: job for job in await gcs.read_table(JOBS, read, **skips)}


def _job(row: Any, user_key: str) -> Job:
    metadata = row.config.metadata
    submission_id, user = metadata.get("job_submission_id"), metadata.get(user_key)
    return Job(row.job_id.hex(), row.is_dead, submission_id or None, user or None)


async def read_submission(gcs: GcsClient, submission_id: str, user_key: str) -> Submission | None:
    """Return a submitted job's status and user, or None if the Jobs API has no record of it."""
    match await gcs.json_value("job", f"_ray_internal_job_info_{submission_id}"):
        case {"status": str(status), "metadata": dict(metadata)}:
            return Submission(status, str(metadata.get(user_key) or "") or None)
        case {"status": str(status)}:
            return Submission(status)
    return None
