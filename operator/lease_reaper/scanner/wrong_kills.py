"""The wrong-kill check: finds out whether a kill has hit a live actor (safety rule 8).

A wrong kill frees its lease just as a right one does, so a successful reap proves nothing. But the
worker can only have been meant for an actor that was waiting for its node. So those actors are
followed until each has a worker.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.facts import Actor
from lease_reaper.runtime import clock
from lease_reaper.scanner.finding import Finding, WrongKill
from lease_reaper.scanner.open_findings import OpenFindings
from lease_reaper.scanner.tracker import State

# A grant's reply can be delayed behind a broken link, and name the worker long after its death.
_FOLLOW_FOR_SECONDS = 600


@dataclass
class _Kill:
    finding: Finding
    sent: float
    # The actors that waited for the node at the last check, and those that might own the lease.
    waiting: list[Actor]
    possible_owners: frozenset[str]
    # True until the actors have been read after the GCS recorded the worker's death.
    is_recent: bool = True


class WrongKillCheck:
    """Follows the kills of the last ten minutes on one node."""

    def __init__(self) -> None:
        self._kills: list[_Kill] = []

    def watch(self, killed: Finding) -> None:
        if (pending := killed.evidence.pending_actors) and pending.waiting:
            self._kills.append(_Kill(killed, clock.now(), list(pending.waiting), pending.ids))

    async def find(
        self, snapshot: NodeSnapshot, findings: OpenFindings
    ) -> AsyncIterator[WrongKill]:
        """A recent kill costs a fresh read of the actors. Older ones use each scan's read."""
        oldest = clock.now() - _FOLLOW_FOR_SECONDS
        self._kills = [kill for kill in self._kills if kill.waiting and kill.sent > oldest]
        if not self._kills:
            return
        recent = [kill for kill in self._kills if kill.is_recent]
        settled = [x for x in recent if await _is_settled(x.finding.subject, snapshot, findings)]
        actors = snapshot.session.actors
        live = await (actors.fresh() if recent else actors.recent())
        waiting = {actor.id: actor for actor in live.waiting.get(snapshot.node.id, ())}
        for kill in self._kills:
            for before in list(kill.waiting):
                now = waiting.get(before.id) or await snapshot.once(snapshot.ray.actor, before.id)
                # A restart removes the worker from an actor's row, but it can have other causes.
                could_be_ours = kill.is_recent and before.id in kill.possible_owners
                has_restarted = now and could_be_ours and now.restarts > before.restarts
                was_hit = has_restarted or (now and now.worker_id == kill.finding.subject)
                if was_hit or before.id not in waiting:
                    kill.waiting.remove(before)
                if was_hit:
                    yield WrongKill(kill.finding, before)
        for kill in settled:
            kill.is_recent = False


async def _is_settled(worker_id: str, snapshot: NodeSnapshot, findings: OpenFindings) -> bool:
    """Whether the GCS has recorded the worker's death, or the kill has failed."""
    finding = findings.open.get(worker_id)
    if finding and finding.state is not State.KILLED:
        return True
    # Behind a broken link, the death can reach the GCS long after the dump has shown it.
    row = await snapshot.find_worker_row(worker_id)
    return row is None or row.dead
