"""`lease-reaper release` shows a holder, asks, and then has `release/steps.py` end it.

It connects once to show the holder, and again to end it. So nothing is open while a person thinks.
"""

import asyncio
import contextlib
import getpass
import os
import socket
import sys
from collections.abc import AsyncIterator

from lease_reaper.cli import wiring
from lease_reaper.model.errors import ReaperError, UsageError
from lease_reaper.model.policy import Policy
from lease_reaper.model.waiting import Type
from lease_reaper.release import steps, wording
from lease_reaper.release.ending import Unconfirmed
from lease_reaper.release.holding import Holding
from lease_reaper.release.names import NoSingleMatch, label
from lease_reaper.release.record import Signer
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings

_RELEASED, _NOT_RELEASED, _ERROR = 0, 1, 2
_WHAT_NEXT = "`lease-reaper gpus` shows who holds the resources now."


def run(settings: Settings, where: wiring.Where, kind: Type, name: str, *, yes: bool) -> int:
    try:
        shown, policy = asyncio.run(_look_up(settings, where, kind, name))
        print(*wording.description(shown, clock.wall_time()), sep="\n")
        steps.obey(policy)
        if not yes:
            _ask()
        result = _release(settings, where, shown, yes=yes)
    except NoSingleMatch as error:
        _tell(f"{error} Candidates:" if error.candidates else f"{error} The cluster has none.")
        for line in wording.candidates(error.candidates):
            print(f"  {line}", file=sys.stderr)
        return _ERROR
    except steps.NotReleased as why:
        _tell(f"Nothing was ended. {why}")
        return _NOT_RELEASED
    except Unconfirmed as doubt:
        _tell(f"The release was sent, but is not confirmed. {doubt} {_WHAT_NEXT}")
        return _ERROR
    except ReaperError as error:
        _tell(f"Nothing was ended. {error}")
        return _ERROR
    print(f"Released the {label(shown.target)}. {result}")
    return _RELEASED


async def _look_up(
    settings: Settings, where: wiring.Where, kind: Type, name: str
) -> tuple[Holding, Policy]:
    async with wiring.way_to(settings, where) as way, way.connect() as ray:
        return await steps.look_up(ray, kind, name, settings.user_key), way.source.policy


def _ask() -> None:
    if not sys.stdin.isatty():
        raise UsageError("There is no terminal on which to ask. To release it unasked, add --yes.")
    try:
        print("Release it? [y/N] ", end="", flush=True)
        answer = sys.stdin.readline()
    except (KeyboardInterrupt, UnicodeDecodeError):
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise steps.NotReleased("The answer was not yes.")


def _release(settings: Settings, where: wiring.Where, shown: Holding, *, yes: bool) -> str:
    async def connect_and_release() -> str:
        async with (
            wiring.way_to(settings, where) as way,
            _signer(way, where) as signer,
            way.connect() as ray,
        ):
            return await steps.release(
                ray,
                shown,
                source=way.source,
                signer=signer,
                user_key=settings.user_key,
                # With --yes, nobody has relied on the last use that was shown.
                even_if_used=yes,
                warn=_tell,
            )

    try:
        return asyncio.run(connect_and_release())
    except KeyboardInterrupt:
        raise Unconfirmed("The command was interrupted, perhaps before its calls.") from None


@contextlib.asynccontextmanager
async def _signer(way: wiring.Way, where: wiring.Where) -> AsyncIterator[Signer]:
    """By name, the API server says who the user is. By address, only this machine can."""
    if where.name is None:
        yield Signer(_local_user())
        return
    # Import the Kubernetes client only when needed, since that takes a second.
    from lease_reaper.cli.by_name import NamedCluster
    from lease_reaper.controller.events import EventRecorder
    from lease_reaper.controller.manual_reaps import user_name
    from lease_reaper.kube.api import Api, Login

    named = way.source
    assert isinstance(named, NamedCluster)
    async with Api(Login(where.context, where.kubeconfig)) as api:

        async def post_event(reason: str, message: str) -> None:
            await EventRecorder(api).post_now(named.cluster, reason, message)

        yield Signer(await user_name(api) or _local_user(), post_event)


def _local_user() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container's uid may have no name.
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def _tell(message: str) -> None:
    print(f"lease-reaper: {message}", file=sys.stderr)
