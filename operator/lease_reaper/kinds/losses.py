"""The parts that all advice shares: whose something is, what would be lost, and how to end it.

Advice prints no command that changes anything without asking, because people paste commands, and
only the owner of some work knows if it can be spared.
"""

from collections.abc import Mapping

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.facts import Node
from lease_reaper.model.jobs import Job
from lease_reaper.reads.session import Session


async def read_jobs(snapshot: NodeSnapshot) -> Mapping[str, Job]:
    """The job table, which is read at most once in a scan."""
    return await snapshot.session.shared(_read_jobs).recent()


async def _read_jobs(session: Session) -> Mapping[str, Job]:
    return await session.jobs.fresh()


def owner_details(job_id: str, jobs: Mapping[str, Job]) -> dict[str, object]:
    """The fields of a finding's evidence that say whose it is."""
    job = jobs.get(job_id, Job(job_id))
    return {"job_id": job_id, "submission_id": job.submission_id, "user": job.user}


def how_to_release(flag: str, holder_id: str) -> str:
    """`release` asks first. A kind does not know by what name the reader reaches the cluster."""
    return f"To end it, run `lease-reaper release` on this cluster with {flag} {holder_id}."


def of_replacing(node: Node) -> str:
    if node.is_head:
        return (
            "This is the head node: replacing it ends the drivers and the work on it and, unless "
            "the GCS is fault tolerant, every job of the cluster."
        )
    return "Replacing the node ends every actor and task on it, and loses the objects stored there."
