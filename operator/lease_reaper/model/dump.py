"""What a raylet's dump says: its leases, its grants, and its counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from lease_reaper.model.resources import Resources

# The total and the free amount of each device, for accelerators and their shares in groups.
Devices = Mapping[str, Sequence[tuple[float, float]]]


class Listing(Enum):
    """How it is known that a worker has a lease."""

    LISTED = auto()
    # The dump leaves the lease out, but the worker says what it runs and holds.
    AT_WORK = auto()
    # The dump leaves the lease out, but the dump's counts prove that it exists.
    COUNTED = auto()
    # As COUNTED, but the worker may be younger than the dump. The next dump will tell.
    PRESUMED = auto()


# These stand for the function of a lease that is AT_WORK, since a worker does not name it.
UNLISTED_ACTOR = "an actor that its dump leaves out"
UNLISTED_TASK = "a task that its dump leaves out"


@dataclass(frozen=True, slots=True)
class Lease:
    """A worker and resources that a raylet has granted, for an actor or a task."""

    language: str
    function: str
    pid: int
    worker_id: str | None
    resources: Resources
    listing: Listing = Listing.LISTED

    @property
    def subject(self) -> str:
        """The subject of its findings. An old Ray has no id for a worker that has exited."""
        return self.worker_id or f"pid {self.pid}"

    @property
    def class_name(self) -> str | None:
        """The class, if the lease is for a Python constructor and not a task named `__init__`."""
        name, _, method = self.function.rpartition(".")
        return name if method == "__init__" and name and self.language == "PYTHON" else None

    @property
    def may_be_for_an_actor(self) -> bool:
        """A dump does not tell a Java or C++ constructor from a task."""
        if self.listing is Listing.AT_WORK:
            return self.function == UNLISTED_ACTOR
        return self.language != "PYTHON" or self.class_name is not None

    @property
    def may_be_for_a_task(self) -> bool:
        return self.class_name is None and self.function != UNLISTED_ACTOR


@dataclass(frozen=True, slots=True)
class Grant:
    """A task or an unfinished constructor that has been given resources. It names no worker.

    A dump counts every grant, however many leases it leaves out. It can also go on counting the
    grant of a worker that Ray has killed.
    """

    function: str
    resources: Resources = field(hash=False)

    @property
    def is_constructor(self) -> bool:
        return self.function.endswith(".__init__")


@dataclass(frozen=True, slots=True)
class Dump:
    """A raylet's `debug_state.txt`."""

    node_id: str
    # Tells one dump from the next.
    digest: str
    leases: tuple[Lease, ...] = ()
    # The digest of only the text that the leases and the amounts were parsed from.
    holdings_digest: str = ""
    queued: int = 0
    # Requests that have been given their resources, and wait for a worker to start.
    starting: int = 0
    draining: bool = False
    workers: int = 0
    idle_workers: int = 0
    gcs_restarts: int = 0
    # When it was written, on the reader's clock.
    written: float = 0
    # The time from one of this raylet's dumps to the next, and when the next can be fetched.
    period: float = 10
    next_due: float = 0
    # How many dumps the raylet has written. None if it keeps no statistics.
    serial: int | None = None
    total: Resources = field(default_factory=dict)
    free: Resources = field(default_factory=dict)
    # Read only if a worker is starting or unlisted, or memory is short. None if in an unknown form.
    grants: Sequence[Grant] | None = ()
    devices: Devices = field(default_factory=dict)
    # Requests whose arguments have no room in the object store, and the bytes that are pinned.
    waiting_for_memory: int = 0
    pinned_bytes: int = 0
    # The size of the objects that were created on this node, and that their owners still need.
    primary_object_bytes: int = 0
    # How many workers have ever been started here and then not registered in time.
    failed_registrations: int = 0

    @property
    def unlisted_workers(self) -> int:
        """How many workers are neither idle nor listed, whatever the raylet's limit on its list."""
        return max(0, self.workers - self.idle_workers - len(self.leases))


def oldest_dump(period: float) -> float:
    """The greatest age of a usable dump. A raylet that misses one is frozen, dead or too busy."""
    return 2 * period + 3
