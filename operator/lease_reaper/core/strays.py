"""The proofs for what only the node can see: processes that Ray has lost, or has written off."""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.core.facts import Lease, Worker
from lease_reaper.core.findings import Claim, Hold, Kind
from lease_reaper.core.grace import Graces
from lease_reaper.core.proofs import lease_claim, shutdown_allowance, testimony
from lease_reaper.core.text import short

# TERM, 10 s, KILL, and time for a driver to give a device back.
_SIGNALS_TAKE = 18


def ghost_subject(worker_id: str) -> str:
    return f"ghost of {worker_id}"


def judge_ghost(
    lease: Lease, answer: Worker | None, graces: Graces, *, pid_exists: bool, raylet_kills: bool
) -> Claim | None:
    """If any process has the pid there is no claim: Ray would release the lease by killing it."""
    if pid_exists or answer or not lease.worker_id:
        return None
    but = "that process no longer exists, and the worker does not answer"
    hold = None if raylet_kills else Hold.NO_RAYLET_KILL
    claim = lease_claim(Kind.GHOST_LEASE, lease, but, graces.ghost_lease, hold, worker=None)
    return replace(claim, subject=ghost_subject(lease.worker_id))


def judge_lingering(
    about: Claim,
    answer: Worker | None,
    graces: Graces,
    cluster_shutdown: float,
    *,
    dead_in_gcs: bool,
    dropped_by_raylet: bool,
) -> Claim | None:
    if not (dead_in_gcs or dropped_by_raylet) or (answer and not answer.runs_tasks):
        return None
    shutdown, hold = shutdown_allowance(graces, cluster_shutdown)
    says = "the GCS says that it is dead" if dead_in_gcs else "the raylet no longer lists it"
    return replace(
        about,
        reason=f"Worker {short(about.worker_id or '')} is still running as pid {about.pid}, "
        f"but {says}.",
        grace=max(graces.process, shutdown),
        hold=Hold.WORKER_IN_USE if answer and (answer.owned or answer.tasks_running) else hold,
        evidence={
            **about.evidence,
            "dead_in_gcs": dead_in_gcs,
            "dropped_by_raylet": dropped_by_raylet,
            "worker": answer and testimony(answer),
        },
    )


def judge_orphan(about: Claim, worker_pid: int, devices: Sequence[str]) -> Claim | None:
    """One that holds no device may be a daemon that was meant to stay."""
    if not devices:
        return None
    reason = (
        f"Pid {about.pid} was started under worker {short(about.worker_id or '')} "
        f"(pid {worker_pid}), has outlived it, and holds {', '.join(devices)} open."
    )
    return replace(about, reason=reason)


def judge_pooled(about: Claim, answer: Worker | None, devices: Sequence[str]) -> Claim | None:
    """The dump leaves out blocked workers, so the worker must confirm that it has no lease."""
    if not devices or answer is None or answer.actor_id or answer.tasks_running:
        return None
    reason = (
        f"Pooled worker pid {about.pid} has no lease, yet holds {', '.join(devices)} open and "
        "may hold its memory. Set max_calls=1 on the tasks that use the device."
    )
    return replace(about, reason=reason)


def process_claim(
    kind: Kind, subject: str, pid: int, worker_id: str, devices: Sequence[str], graces: Graces
) -> Claim:
    """What a claim about a process says before it is judged."""
    return Claim(
        kind=kind,
        subject=subject,
        reason="",
        grace=graces.process,
        evidence={"process": subject, "devices": list(devices)},
        worker_id=worker_id,
        pid=pid,
        kill_takes=_SIGNALS_TAKE,
    )
