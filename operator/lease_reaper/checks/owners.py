"""Finds out who may own a task: the dead from the GCS's worker table, the living by asking them.

No ledger names a lease's owner, so every worker of the job has to be asked. These reads are dear,
and are shared by all the nodes of a cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lease_reaper.model import deaths
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node, Task, WorkerRow, WorkerTasks
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session
from lease_reaper.runtime import clock, tasks

# An owner lists finished tasks too, and a reply of this many is some MiB.
MOST_OWNED = 20_000
# Enough for the notices of ten jobs.
_MOST_DEATHS = 10 * deaths.MOST_NOTICES


@dataclass(frozen=True)
class _Deaths:
    head_starts: Sequence[float]
    workers: Sequence[WorkerRow]


@dataclass(frozen=True)
class Survey:
    """What the live workers of a job have answered."""

    owned: frozenset[str]
    silent: Sequence[str]
    # Those that own too many tasks to list them all.
    cut_short: Sequence[str]
    waiting: Sequence[Task]


class _Question(Enum):
    # Most tasks are a driver's, so the drivers are asked first.
    WHAT_DRIVERS_OWN = auto()
    WHAT_ALL_OWN = auto()
    WHO_ANSWERS = auto()


async def missed_deaths(look: Look, job_id: str | None, *, at_first: bool) -> tuple[str, ...]:
    """The dead workers of a job, or of any, whose notices this raylet may have missed.

    Safety rule 5: in the last check these come from rows that have just been read.
    """
    session, node = look.session, look.node
    if not (session.outlived_a_gcs(node) or look.dump.gcs_restarts):
        return ()
    read = session.shared(_read_deaths)
    if look.is_last_check:
        recorded = await read.fresh()
    else:
        recorded = await (read.since(look.dump.written + 1) if at_first else read.recent())
    # A GCS that restarts on the same head leaves no time on record.
    failovers = recorded.head_starts if session.outlived_a_gcs(node) else [clock.wall_time()]
    return deaths.missed_deaths(recorded.workers, failovers, node, job_id)


async def who_is_silent(look: Look, job_id: str | None) -> Sequence[str]:
    return (await _ask(look, job_id, _Question.WHO_ANSWERS, fresh=False)).silent


async def ask_for_owner(look: Look, job_id: str | None, task_id: str, *, fresh: bool) -> Survey:
    """To show that nobody owns a task, the survey must begin after the task was seen to run."""
    drivers = await _ask(look, job_id, _Question.WHAT_DRIVERS_OWN, fresh=fresh)
    if task_id in drivers.owned:
        return drivers
    survey = await _ask(look, job_id, _Question.WHAT_ALL_OWN, fresh=fresh)
    if survey.cut_short and task_id not in survey.owned:
        message = f"Worker {survey.cut_short[0]} owns too many tasks to say whether one is its own."
        raise ReadError(Cause.TOO_LARGE, f"A task on it may have lost its owner. {message}")
    return survey


async def ask_what_waits(session: Session, *, fresh: bool) -> Survey:
    """Of every job, since a raylet's queue does not say whose its requests are."""
    read = session.shared(_survey, None, _Question.WHAT_ALL_OWN)
    return await (read.fresh() if fresh else read.recent())


async def _ask(look: Look, job_id: str | None, question: _Question, *, fresh: bool) -> Survey:
    read = look.session.shared(_survey, job_id, question)
    return await (read.fresh() if fresh or look.is_last_check else read.recent())


async def _read_deaths(session: Session) -> _Deaths:
    head_starts = (await session.ray.node_table()).head_starts
    moments = [*head_starts, clock.wall_time()]
    return _Deaths(head_starts, await session.ray.dead_workers(moments, _MOST_DEATHS))


async def _read_living(session: Session) -> dict[WorkerRow, Node]:
    """The workers are read first, so that the node of each is in the table that follows."""
    rows, nodes = await session.ray.live_workers(), (await session.ray.node_table()).alive
    # Nobody reports the deaths of a dead node's workers. The raylets learn of the node's instead.
    return {row: node for row in rows if (node := nodes.get(row.node_id or ""))}


async def _survey(session: Session, job_id: str | None, question: _Question) -> Survey:
    ray, living = session.ray, await session.shared(_read_living).fresh()
    most_owned = 0 if question is _Question.WHO_ANSWERS else MOST_OWNED
    owned: set[str] = set()
    waiting: list[Task] = []
    silent, cut_short = [], []

    async def ask(row: WorkerRow) -> None:
        try:
            answer = await ray.worker_tasks(living[row], row, most_owned)
        except ReadError as error:
            answer = WorkerTasks(is_whole=False) if error.cause is Cause.TOO_LARGE else None
        if answer is None:
            silent.append(row.id)
            return
        owned.update(answer.owned)
        waiting.extend(answer.waiting[: MOST_OWNED - len(waiting)])
        if most_owned and not answer.is_whole:
            cut_short.append(row.id)

    async def is_alive(worker_id: str) -> bool:
        row = await ray.worker_row(worker_id)
        return row is None or not row.dead

    asked = [row for row in living if row.may_be_of(job_id)]
    if question is _Question.WHAT_DRIVERS_OWN:
        asked = [row for row in asked if row.is_driver]
    at_once = session.tuning.workers_at_once
    await tasks.for_each(asked, ask, at_once)
    # In a busy job, some will have exited since the table was read.
    alive = await tasks.for_each(silent, is_alive, at_once)
    silent = [worker_id for worker_id, is_so in zip(silent, alive, strict=True) if is_so]
    return Survey(frozenset(owned), sorted(silent), cut_short, waiting)
