"""Finds out who may own a task: dead workers from the GCS's table, and live ones by asking them.

Ray records a lease's owner nowhere that we can read, so every worker of the job has to be asked.
These reads are expensive, so all the nodes of a cluster share them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model import deaths
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import (
    MOST_WAITING_OF_A_SHAPE,
    Node,
    Shape,
    Task,
    WorkerRow,
    WorkerTasks,
)
from lease_reaper.model.resources import shape
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks

# An owner lists finished tasks too, and has to build the whole list in its own memory.
MOST_OWNED = 200_000
# Enough for the notices of ten jobs.
_MOST_DEATHS = 10 * deaths.MOST_NOTICES


@dataclass(frozen=True)
class Answers:
    """What the live workers of a job have answered."""

    owned: frozenset[str]
    silent: Sequence[str]
    # The workers that own too many tasks to list them all.
    cut_short: Sequence[str]
    waiting: Sequence[Task]


class _Question(Enum):
    # Most tasks are a driver's, so the drivers are asked first.
    WHAT_DRIVERS_OWN = auto()
    WHAT_ALL_OWN = auto()
    WHAT_WAITS = auto()
    WHO_ANSWERS = auto()


async def missed_deaths(
    snapshot: NodeSnapshot, job_id: str | None, *, at_first: bool
) -> tuple[str, ...]:
    """The dead workers of one job, or of all jobs, whose notices this raylet may have missed.

    Safety rule 5: in the last check these come from rows that have just been read.
    """
    session, node = snapshot.session, snapshot.node
    if session.head is None:
        # A sidecar's scan reads no node but its own.
        await session.shared(_read_head_starts).recent()
    if not (_failovers_outlived(snapshot) or snapshot.dump.gcs_restarts):
        return ()
    read = session.shared(_read_deaths)
    if snapshot.is_last_check:
        dead = await read.fresh()
    else:
        dead = await (read.since(snapshot.dump.written + 1) if at_first else read.recent())
    # A GCS that restarts on the same head leaves no time on record.
    outlived = [moment for moment in session.head_starts if moment > node.started]
    failovers = outlived or [clock.wall_time()]
    if await is_unsubscribed(snapshot):
        session.unsubscribed_at[node.id] = clock.wall_time()
    if node.id in session.unsubscribed_at:
        # The raylet has missed every death until then, however long after the failover.
        failovers.append(session.unsubscribed_at[node.id])
    return deaths.missed_deaths(dead, failovers, job_id)


def may_be_unsubscribed(snapshot: NodeSnapshot) -> bool:
    """Whether the raylet may have missed the call in which a new GCS announces itself.

    On an older Ray it then never subscribes to that GCS, and hears of no death.
    """
    return snapshot.dump.gcs_restarts < _failovers_outlived(snapshot)


async def is_unsubscribed(snapshot: NodeSnapshot) -> bool:
    """Like `may_be_unsubscribed`, after ruling out the harmless reasons for a low count."""
    # With `RAY_event_stats=0` a dump has no serial number, and counts no call either.
    is_counted = snapshot.dump.serial is not None
    # A node can seem older than the very first head, by a moment or by its clock.
    has_failed_over = len(snapshot.session.head_starts) > 1
    if not (is_counted and has_failed_over and may_be_unsubscribed(snapshot)):
        return False
    # No reply gives Ray's version. About when this call came, the GCS began to repeat its own.
    return not await snapshot.ray.supports_kill_local_actor(snapshot.node)


def _failovers_outlived(snapshot: NodeSnapshot) -> int:
    on_record = sum(moment > snapshot.node.started for moment in snapshot.session.head_starts)
    return max(on_record, snapshot.session.outlived_a_gcs(snapshot.node))


async def who_is_silent(snapshot: NodeSnapshot, job_id: str | None) -> Sequence[str]:
    return (await _ask(snapshot, job_id, _Question.WHO_ANSWERS, fresh=False)).silent


async def ask_for_owner(
    snapshot: NodeSnapshot, job_id: str | None, task_id: str, *, fresh: bool
) -> Answers:
    """Ask a job's workers what they own. For a task that is new to us, `fresh` must be true."""
    drivers = await _ask(snapshot, job_id, _Question.WHAT_DRIVERS_OWN, fresh=fresh)
    if task_id in drivers.owned:
        return drivers
    answers = await _ask(snapshot, job_id, _Question.WHAT_ALL_OWN, fresh=fresh)
    if answers.cut_short and task_id not in answers.owned:
        message = (
            f"Worker {answers.cut_short[0]} owns too many tasks to say whether one is its own."
        )
        raise ReadError(Cause.TOO_LARGE, f"A task on it may have lost its owner. {message}")
    return answers


async def ask_what_waits(session: Session, *, fresh: bool) -> Answers:
    """Ask every job's workers what they wait for: a queue does not say whose its requests are."""
    read = session.shared(_ask_workers, None, _Question.WHAT_WAITS)
    return await (read.fresh() if fresh else read.recent())


async def _ask(
    snapshot: NodeSnapshot, job_id: str | None, question: _Question, *, fresh: bool
) -> Answers:
    read = snapshot.session.shared(_ask_workers, job_id, question)
    return await (read.fresh() if fresh or snapshot.is_last_check else read.recent())


async def _read_head_starts(session: Session) -> None:
    session.head_starts = (await session.ray.node_table()).head_starts


async def _read_deaths(session: Session) -> Sequence[WorkerRow]:
    await _read_head_starts(session)
    return await session.ray.dead_workers([*session.head_starts, clock.wall_time()], _MOST_DEATHS)


async def _read_living(session: Session) -> dict[WorkerRow, Node]:
    """The workers are read first, so that the node of each is in the table that follows."""
    rows, nodes = await session.ray.live_workers(), (await session.ray.node_table()).alive
    # Nobody reports the deaths of a dead node's workers. The raylets learn of the node's instead.
    return {row: node for row in rows if (node := nodes.get(row.node_id or ""))}


async def _ask_workers(session: Session, job_id: str | None, question: _Question) -> Answers:
    ray, living = session.ray, await session.shared(_read_living).fresh()
    most_owned = 0 if question is _Question.WHO_ANSWERS else MOST_OWNED
    owned: set[str] = set()
    waiting: list[Task] = []
    waiting_by_shape: Counter[Shape] = Counter()
    silent: list[WorkerRow] = []
    cut_short = []

    async def ask(row: WorkerRow) -> None:
        try:
            answer = await ray.worker_tasks(living[row], row, most_owned)
        except ReadError as error:
            answer = WorkerTasks(is_whole=False) if error.cause is Cause.TOO_LARGE else None
        if answer is None:
            silent.append(row)
            return
        owned.update(answer.owned)
        for task in answer.waiting if question is _Question.WHAT_WAITS else ():
            waiting_by_shape[wanted := shape(task.resources)] += 1
            if waiting_by_shape[wanted] <= MOST_WAITING_OF_A_SHAPE:
                waiting.append(task)
        if most_owned and not answer.is_whole:
            cut_short.append(row.id)

    async def may_be_an_owner(row: WorkerRow) -> bool:
        # In a busy job, some will have exited since the table was read.
        latest = await ray.worker_row(row.id)
        if latest and latest.dead:
            return False
        if job_id is None or row.job_id:
            return True
        # The row of a worker that was started in advance has no job, but its actor's id has.
        actor = (await session.actors.recent()).bound.get(row.id)
        return actor is None or actor.job_id == job_id

    asked = [row for row in living if row.may_be_of(job_id)]
    if question is _Question.WHAT_DRIVERS_OWN:
        asked = [row for row in asked if row.is_driver]
    at_once = session.tuning.workers_at_once
    await tasks.for_each(asked, ask, at_once)
    may_own = await tasks.for_each(silent, may_be_an_owner, at_once)
    silent_ids = sorted(row.id for row, may in zip(silent, may_own, strict=True) if may)
    return Answers(frozenset(owned), silent_ids, cut_short, waiting)
