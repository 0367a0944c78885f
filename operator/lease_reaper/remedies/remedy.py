"""The interface of a remedy, and the results that one can have."""

import contextlib
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.errors import Cause, KillRefused, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.reads.ports import RayControl, Rpc

Connection = TypeVar("Connection")

# A raylet gives a silent worker 5 s before it sends SIGKILL, and a dump's time is accurate to 2 s.
SECONDS_FOR_RAY_TO_KILL = 8
# See `Remedy.is_harmless_despite`.
HOLD_TIMEOUT_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Done:
    """The leak has ended."""

    # The reaper that Ray's record of the worker's death names, if it names one.
    reaped_by: str | None = None


@dataclass(frozen=True, slots=True)
class Spared:
    """Ray did not end the worker, because real work reached it first."""


@dataclass(frozen=True, slots=True)
class StillThere:
    """The remedy has had no visible effect yet."""


Result = Done | Spared | StillThere


class Remedy(ABC, Generic[Connection]):
    """A way to end one leak.

    Remedies are frozen dataclasses. If a finding's remedy is not equal to the one before, its
    grace period starts again.
    """

    # The remedy has failed if a dump written this long after it was sent still shows the leak.
    timeout_seconds: ClassVar[float] = SECONDS_FOR_RAY_TO_KILL
    # Set if a remedy that arrived and failed is not worth sending again: the hold to report.
    hold_after_failure: ClassVar[Hold | None] = None
    # Whether a remedy that arrived and had no effect is a sign of a wrong proof (safety rule 8).
    failure_counts_for_breaker: ClassVar[bool] = True

    def is_harmless_despite(self, hold: Hold | None) -> bool:
        """Whether the remedy can do no harm even if the doubt behind this hold is justified.

        Such a hold does not last for ever. After `HOLD_TIMEOUT_SECONDS`, the remedy is sent once.
        """
        return False

    @abstractmethod
    def prepare(
        self, ray: RayControl, snapshot: NodeSnapshot
    ) -> AbstractAsyncContextManager[Connection]:
        """Connect before the last check, so that `send` has nothing to wait for after it."""

    async def is_target_unchanged(self, connection: Connection) -> bool:
        """Whether the target is as it was before the last check. This is the last read of all."""
        return True

    @abstractmethod
    async def send(self, connection: Connection, cause: str) -> str | None:
        """Send the remedy once. Return the error if the call may not have arrived.

        `cause` is the text for Ray's record of a worker's death. Raises `KillRefused` if the call
        has certainly done nothing. A success proves nothing: only `result` can tell.
        """

    @abstractmethod
    async def result(self, snapshot: NodeSnapshot) -> Result:
        """What a later snapshot of the node shows to have come of the remedy (safety rule 7)."""

    def also_does(self, other: "Remedy[Any]") -> bool:
        """Whether sending this remedy does all that another finding's remedy would do."""
        return False

    @property
    def action(self) -> str:
        """The start of a sentence that announces the remedy. The finding's name follows it."""
        return "Killing"


@dataclass(frozen=True)
class NoRemedy(Remedy[None]):
    """The remedy of advice, and of a leak that only a person can cure. It is never sent."""

    def prepare(self, ray: RayControl, snapshot: NodeSnapshot) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def send(self, connection: None, cause: str) -> str | None:
        raise KillRefused("The finding has no remedy. Please report this as a bug.")

    async def result(self, snapshot: NodeSnapshot) -> Result:
        return StillThere()


async def call_once(server: Rpc, name: str | None, /, **fields: object) -> str | None:
    """Make a remedy's call to Ray. Return the error if the call may not have arrived."""
    if name is None:
        raise KillRefused("This version of Ray does not have the call.")
    try:
        await server.call(name, lambda _: None, 1, **fields)
    except ReadError as error:
        if error.cause is not Cause.UNREACHABLE:
            raise KillRefused(str(error)) from None
        # A kill that works can look like this too, because the worker exits before it replies.
        return str(error)
    return None
