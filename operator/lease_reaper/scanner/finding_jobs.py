"""Looks up the job of each finding, for the submission id and the user that people know it by.

This runs in a task of its own, for which no check and no kill waits. The job table is read only for
a finding whose job is not known yet, so a cluster with no new finding never has it read.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from weakref import WeakSet

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.errors import ReadError
from lease_reaper.model.jobs import Job
from lease_reaper.runtime import clock
from lease_reaper.scanner.tracker import TrackedFinding

log = logging.getLogger(__name__)

# For this long a read of the job table is reused, and a failed read is not tried again.
_REUSE_SECONDS = 300


class JobFinder:
    """Finds the jobs of one node's findings, each only once."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._task: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._looked_up: WeakSet[TrackedFinding] = WeakSet()

    def start(self, findings: Iterable[TrackedFinding], snapshot: NodeSnapshot) -> None:
        """Begin to look up the jobs that these findings lack, and return at once."""
        # Most suspects are gone at the next check without being reported, and need no names.
        wanted = (x for x in findings if x.reported or x.kind.is_advice)
        new = [each for each in wanted if each.job is None and each not in self._looked_up]
        if new and (self._task is None or self._task.done()) and clock.now() >= self._retry_at:
            self._task = self._group.create_task(self._try_to_find(new, snapshot))

    async def _try_to_find(self, findings: Sequence[TrackedFinding], node: NodeSnapshot) -> None:
        try:
            await _find(findings, node)
            self._looked_up.update(findings)
        except Exception as error:
            # An exception that escaped would end the session, and restart every grace period.
            self._retry_at = clock.now() + _REUSE_SECONDS
            message = "Some findings lack their job's name and user. Reaping is not affected. %s"
            log.warning(message, error, exc_info=not isinstance(error, ReadError))


async def _find(findings: Sequence[TrackedFinding], snapshot: NodeSnapshot) -> None:
    ids = {each: job_id for each in findings if (job_id := await _job_id(each, snapshot))}
    if not ids:
        return
    table = snapshot.session.jobs
    jobs = await table.recent(_REUSE_SECONDS)
    if not jobs.keys() >= set(ids.values()):
        jobs = await table.since(max(each.first_seen for each in ids))
    for finding, job_id in ids.items():
        finding.name(finding.cluster, jobs.get(job_id) or Job(job_id))
    if snapshot.session.tuning.reads_one_node:
        # A sidecar has little memory.
        table.forget()


async def _job_id(finding: TrackedFinding, snapshot: NodeSnapshot) -> str | None:
    """A worker learns its job from its first task. Before that, only its row in the GCS may say."""
    evidence = finding.evidence
    if evidence.job_id or not evidence.worker_id:
        return evidence.job_id
    row = await snapshot.find_worker_row(evidence.worker_id)
    return row.job_id if row else None
