"""A remedy cures a finding. A check only names one, and `scanner/reap.py` carries it out.

Each says how long it `takes`. It has failed if a dump written that much later shows the subject.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from lease_reaper.model.facts import Bundle

# The raylet gives a silent worker 5 s before SIGKILL, and a dump's stamp is good to 2 s.
RAYS_KILL_TAKES = 8


@dataclass(frozen=True, slots=True)
class KillWorker:
    """Ray's compare-and-kill: the worker exits only if it is still this actor, or no actor."""

    worker_id: str
    actor_id: str | None = None
    takes: ClassVar[float] = RAYS_KILL_TAKES


@dataclass(frozen=True, slots=True)
class ReleaseLease:
    """For a worker that is gone, or that its raylet cannot connect to. The raylet drops it."""

    worker_id: str
    actor_id: ClassVar[None] = None
    takes: ClassVar[float] = RAYS_KILL_TAKES


@dataclass(frozen=True, slots=True)
class PublishDeaths:
    """Tell the raylets again that these workers are dead. Each then ends the leases they owned."""

    # More may die while the grace runs. It is the same remedy still.
    worker_ids: tuple[str, ...] = field(default=(), compare=False)
    # The node whose raylet has to subscribe to the GCS again first, or it would not hear them.
    resubscribe: str | None = field(default=None, compare=False)
    takes: ClassVar[float] = RAYS_KILL_TAKES


@dataclass(frozen=True, slots=True)
class ReleaseBundles:
    """The call that the GCS makes when a group is removed, for that group on one raylet."""

    group_id: str
    bundles: tuple[Bundle, ...]
    takes: ClassVar[float] = RAYS_KILL_TAKES


@dataclass(frozen=True, slots=True)
class SignalProcess:
    """SIGTERM and, 10 s later, SIGKILL, for a process that Ray no longer knows."""

    pid: int
    start: int
    # Both signals, and time for a driver to give a device back.
    takes: ClassVar[float] = 18


@dataclass(frozen=True, slots=True)
class NoRemedy:
    """Nothing may be done: it is advice, or a leak that only a person can cure."""

    takes: ClassVar[float] = 0


Remedy = KillWorker | ReleaseLease | PublishDeaths | ReleaseBundles | SignalProcess | NoRemedy
