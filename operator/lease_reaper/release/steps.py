"""The steps of a release, in order. A person answers a question between `look_up` and `release`.

    look_up:  find the one holder -> refuse Ray's own -> read what would be lost
    release:  record -> check the holds -> read it again by id -> end it -> see it freed -> record

Ray has no call that ends a holder only if it is still idle. So the second read comes last of all,
and only milliseconds remain in which a call can reach the holder unseen.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from lease_reaper.model.errors import ReaperError
from lease_reaper.model.policy import Mode, Policy, PolicySource
from lease_reaper.model.waiting import Type
from lease_reaper.reads.ports import Ray, RayControl
from lease_reaper.release import changes, ending, wording
from lease_reaper.release.holding import Holding, Tables, read_holding
from lease_reaper.release.names import Target, find, label
from lease_reaper.release.record import Record, Signer, Step


class NotReleased(ReaperError):
    """A rule or the person has stopped the release. Nothing has been ended."""


async def look_up(ray: Ray, kind: Type, name: str, user_key: str) -> Holding:
    """Find and read the actor or placement group with this name or id. This changes nothing."""
    tables = await Tables.read(ray, user_key)
    if kind is Type.ACTOR:
        return await _read_unless_rays_own(ray, find(name, tables.actors, "actor"), tables)
    return await _read_unless_rays_own(ray, find(name, tables.groups, "placement group"), tables)


def obey(policy: Policy) -> None:
    """Raise NotReleased in a dry run, and under every hold that stops a manual reap."""
    if policy.mode is not Mode.ENFORCE:
        raise NotReleased("This is a dry run.")
    if policy.hold:
        raise NotReleased(f"Kills are held ({policy.hold}). {policy.hold.explanation}")


async def release(
    ray: RayControl,
    shown: Holding,
    *,
    source: PolicySource,
    signer: Signer,
    user_key: str,
    even_if_used: bool,
    warn: Callable[[str], None],
) -> str:
    """End the holder that was shown, and return the sentences that say what is free again.

    Raises Unconfirmed if the holder may have been ended. After any other error it has not been.
    """
    record = Record(ray, shown, signer)

    async def record_result(step: Step, sentence: str) -> None:
        for error in await record.write_result(step, sentence):
            warn(f"The request is on record, but its result could not be recorded. {error}")

    try:
        with _if_interrupted(NotReleased):
            await _record_request(record)
            await record.warn_drivers()
            await source.refresh()
            holding = await _read_again(ray, shown, user_key, even_if_used=even_if_used)
            obey(source.policy)
    except ReaperError as error:
        await record_result(Step.ABANDONED, f"Nothing was ended. {error}")
        raise

    try:
        with _if_interrupted(ending.Unconfirmed):
            await ending.end(ray, holding)
            result = wording.success(holding, await ending.until_free(ray, holding))
    except ReaperError as error:
        await record_result(Step.UNCONFIRMED, str(error))
        raise ending.Unconfirmed(str(error)) from None
    await record_result(Step.RELEASED, f"It has ended. {result}")
    return result


@contextlib.contextmanager
def _if_interrupted(error: type[ReaperError]) -> Iterator[None]:
    """Ctrl-C cancels the task. The record and the person must still learn how far it had come."""
    try:
        yield
    except asyncio.CancelledError:
        raise error("The command was interrupted.") from None


async def _record_request(record: Record) -> None:
    try:
        await record.write_request()
    except ReaperError as error:
        raise NotReleased(f"A release must be recorded first, and that failed. {error}") from None


async def _read_again(ray: Ray, shown: Holding, user_key: str, *, even_if_used: bool) -> Holding:
    """Read the holder by its id, because its name may belong to another by now."""
    tables = await Tables.read(ray, user_key)
    target = next((x for x in tables.targets if x.id == shown.target.id), None)
    if target is None:
        raise NotReleased(f"The {label(shown.target)} that was shown no longer exists.")
    holding = await _read_unless_rays_own(ray, target, tables)
    if loss := changes.new_loss(shown, holding):
        raise NotReleased(f"{loss} Run the command again to see it as it is now.")
    if changes.was_used_since(shown, holding) and not even_if_used:
        raise NotReleased(
            f"The {label(target)} has been used since it was shown, so somebody may need it. "
            "With --yes it is released even so."
        )
    return holding


async def _read_unless_rays_own(ray: Ray, target: Target, tables: Tables) -> Holding:
    if manager := tables.manager_of(target):
        raise NotReleased(wording.refusal(target, manager))
    return await read_holding(ray, target, tables)
