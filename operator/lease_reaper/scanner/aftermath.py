"""Checks whether a kill has done harm (safety rule 8).

A wrong kill frees its lease too, so a reap proves nothing. But the worker could only have been
meant for an actor that was waiting for its node. Those actors are followed until each has a worker.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from lease_reaper.model.facts import Actor
from lease_reaper.model.findings import Finding
from lease_reaper.model.limits import Harm
from lease_reaper.reads.look import Look
from lease_reaper.runtime import clock

# The reply to a grant may be held up behind a cut link, and name the worker long after its death.
_FOLLOW_FOR = 600


@dataclass
class _Kill:
    finding: Finding
    sent: float
    # As they were at the last check.
    waiting: list[Actor]
    grantees: frozenset[str]
    # Until the actors have been read after the GCS had the worker's death.
    is_fresh: bool = True


class Aftermath:
    """The recent kills on one node."""

    def __init__(self) -> None:
        self._kills: list[_Kill] = []

    def watch(self, killed: Finding) -> None:
        if (grantees := killed.evidence.grantees) and grantees.waiting:
            self._kills.append(_Kill(killed, clock.now(), list(grantees.waiting), grantees.ids))

    async def harms(self, look: Look) -> AsyncIterator[Harm]:
        """A fresh kill takes a read of the actors. For older ones, that of each scan will do."""
        self._kills = [x for x in self._kills if x.waiting and clock.now() < x.sent + _FOLLOW_FOR]
        if not self._kills:
            return
        fresh = [kill for kill in self._kills if kill.is_fresh]
        ended = [kill for kill in fresh if await _has_ended(look, kill.finding.evidence.subject)]
        actors = look.session.actors
        live = await (actors.fresh() if fresh else actors.recent())
        waiting = {actor.id: actor for actor in live.waiting.get(look.node.id, ())}
        for kill in self._kills:
            worker_id = kill.finding.evidence.subject
            for before in list(kill.waiting):
                now = waiting.get(before.id) or await look.once(look.ray.actor, before.id)
                # A restart wipes the worker from an actor's row, and may have other causes.
                could_be_ours = kill.is_fresh and before.id in kill.grantees
                restarted = now and could_be_ours and now.restarts > before.restarts
                is_harmed = restarted or (now and now.worker_id == worker_id)
                if is_harmed or before.id not in waiting:
                    kill.waiting.remove(before)
                if is_harmed:
                    yield Harm(kill.finding, before)
        for kill in ended:
            kill.is_fresh = False


async def _has_ended(look: Look, worker_id: str) -> bool:
    """Whether the GCS has had the worker's death, or the kill has come to nothing."""
    if worker_id in look.findings and worker_id not in look.killed:
        return True
    # Behind a cut link the death may reach the GCS long after the dump has shown it.
    row = await look.find_worker_row(worker_id)
    return row is None or row.dead
