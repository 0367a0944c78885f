"""When an actor was last called, and when a placement group last had work inside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# The most task events that one read asks for. The GCS stores ten times as many.
MOST_RECORDED_TASKS = 10_000


@dataclass(frozen=True, slots=True)
class RecordedTask:
    """A task, a constructor or a call to an actor, as Ray's task events have it."""

    # When it last changed its state. If `has_ended`, that is its end.
    changed: float
    # The placement group of a task or a constructor. Ray records none for a call.
    group_id: str | None = None
    actor_id: str | None = None
    # Whether its caller has recorded its end. A call can outlive its caller by hours. The GCS then
    # records it as failed at the time of the caller's exit, and nobody records its real end.
    has_ended: bool = True


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """Ray's task events, the latest change first.

    The record can have gaps. A failover wipes it, Ray drops the oldest tasks from it, and users can
    turn it off for a cluster, an actor or a task.
    """

    tasks: Sequence[RecordedTask] = ()
    # Tasks that ended before this time may have been dropped. 0 if none has been.
    reaches_back_to: float = 0


@dataclass(frozen=True, slots=True)
class LastUse:
    """What is known of a holder's last use. With every field at its default, nothing is."""

    is_running: bool = False
    # The latest use that is known. There may have been a later one, unless `unused_since` is set.
    latest: float | None = None
    # It has had no use from this time on.
    unused_since: float | None = None


@dataclass
class QuietWatch:
    """What a scanner has seen for itself under one GCS. It fills the gaps of the task record."""

    # By the id of an actor's worker: its count of calls, or None while one runs, and since when it
    # has had no call.
    calls: dict[str, tuple[int | None, float]] = field(default_factory=dict)
    # By the id of an empty placement group: since when it has been empty at every read. None
    # before the first read.
    empty_since: dict[str, float] | None = None
