"""Looks up the jobs of findings and of the work that they block, for the names that people know.

The lookup runs in a task of its own, for which no check and no kill waits. The job table is read
only for a job that is not known yet, so a finding that lasts for days costs one read.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakSet

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.errors import ReadError
from lease_reaper.model.jobs import Job
from lease_reaper.model.waiting import Waiting
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock
from lease_reaper.scanner.tracker import TrackedFinding

log = logging.getLogger(__name__)

# For this long a read of the job table is reused, and a failed read is not tried again.
_REUSE_SECONDS = 300
# As many as a LeaseReport keeps of the work that a finding blocks.
_MOST_NAMED = 3


class JobFinder:
    """Gives the findings of one node their jobs' submission ids and users."""

    def __init__(self) -> None:
        # The jobs that the findings and their blocked work had at the last lookup.
        self._jobs: dict[str, Job] = {}
        self._looked_up: WeakSet[TrackedFinding] = WeakSet()
        self._task: asyncio.Task[None] | None = None
        self._retry_at = 0.0

    def start(
        self, findings: Iterable[TrackedFinding], snapshot: NodeSnapshot, group: asyncio.TaskGroup
    ) -> None:
        """Begin to look up the jobs that these findings lack, and return at once."""
        # Most suspects are gone at the next check without being reported, and need no names.
        wanted = [each for each in findings if each.reported or each.kind.is_advice]
        is_free = (self._task is None or self._task.done()) and clock.now() >= self._retry_at
        if is_free and any(map(self._is_due, wanted)):
            self._task = group.create_task(self._try_to_find(wanted, snapshot))

    def name_blocked_work(self, finding: TrackedFinding) -> None:
        """Add the names that are known already. This reads nothing."""

        def named(waiting: Waiting) -> Waiting:
            job = self._jobs.get(waiting.job_id or "")
            return (
                replace(waiting, submission_id=job.submission_id, user=job.user) if job else waiting
            )

        finding.block([named(each) for each in finding.blocks])

    def _is_due(self, finding: TrackedFinding) -> bool:
        return finding not in self._looked_up or not _blocked_jobs([finding]) <= self._jobs.keys()

    async def _try_to_find(self, findings: Sequence[TrackedFinding], node: NodeSnapshot) -> None:
        try:
            await self._find(findings, node)
        except Exception as error:
            # An exception that escaped would end the session, and restart every grace period.
            self._retry_at = clock.now() + _REUSE_SECONDS
            message = "Some findings lack their job's name and user. Reaping is not affected. %s"
            log.warning(message, error, exc_info=not isinstance(error, ReadError))

    async def _find(self, findings: Sequence[TrackedFinding], snapshot: NodeSnapshot) -> None:
        own = {each: job_id for each in findings if (job_id := await _job_id(each, snapshot))}
        wanted, known = {*own.values(), *_blocked_jobs(findings)}, self._jobs
        if missing := wanted - known.keys():
            known = known | await _read_jobs(snapshot.session, missing)
        self._jobs = {job_id: known[job_id] for job_id in wanted}
        for finding in findings:
            finding.name(finding.cluster, self._jobs.get(own.get(finding, "")))
            self.name_blocked_work(finding)
            self._looked_up.add(finding)


def _blocked_jobs(findings: Iterable[TrackedFinding]) -> set[str]:
    """The jobs of the blocked work. A busy queue has ever new ones, so only its oldest counts."""
    return {x.job_id for each in findings for x in each.blocks[:_MOST_NAMED] if x.job_id}


async def _read_jobs(session: Session, ids: set[str]) -> dict[str, Job]:
    began = clock.now()
    jobs = await session.jobs.recent(_REUSE_SECONDS)
    if not ids <= jobs.keys():
        # The table has every job that had started when it was read.
        jobs = await session.jobs.since(began)
    if session.tuning.reads_one_node:
        # A sidecar has little memory.
        session.jobs.forget()
    return {job_id: jobs.get(job_id) or Job(job_id) for job_id in ids}


async def _job_id(finding: TrackedFinding, snapshot: NodeSnapshot) -> str | None:
    """A worker learns its job from its first task. Before that, only its row in the GCS may say."""
    evidence = finding.evidence
    if evidence.job_id or not evidence.worker_id:
        return evidence.job_id
    row = await snapshot.find_worker_row(evidence.worker_id)
    return row.job_id if row else None
