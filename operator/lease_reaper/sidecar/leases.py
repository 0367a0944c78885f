"""The kinds that are about leases: the operator's own, when it cannot see them, and ghosts."""

from collections.abc import Mapping
from dataclasses import replace

from lease_reaper.core import strays
from lease_reaper.core.docket import Inspection
from lease_reaper.core.facts import Lease, LiveActors, Load
from lease_reaper.core.findings import Claim, Kind
from lease_reaper.engine.advice import Adviser
from lease_reaper.engine.leases import LeaseInspector, for_each, still_leased
from lease_reaper.engine.ports import Approve, Look, WorkerLine
from lease_reaper.engine.session import Session
from lease_reaper.processes.table import read_row
from lease_reaper.sidecar.warden import SidecarWarden


def _exists(pid: int | None) -> bool:
    return pid is not None and read_row(pid) is not None


class OwnLeases(LeaseInspector):
    """Asks the GCS for one actor at a time. The table is read only while there is a suspect."""

    # It calls every actor's worker once a sweep, and each open connection takes memory.
    at_once = 6

    def __init__(self, session: Session, warden: SidecarWarden) -> None:
        super().__init__(session)
        self._warden = warden
        self.known = LiveActors()

    async def prepare(self) -> None:
        self.known = LiveActors()

    async def inspect(self, look: Look) -> Inspection:
        if not (self._warden.stands_in or any(c.kind in self.kinds for c in look.killed.values())):
            return Inspection()
        found = await super().inspect(look)
        return replace(found, claims=[claim for claim in found.claims if self._is_ours(claim)])

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        def approve_if_ours(fresh: Claim | None) -> bool:
            return approve(fresh if fresh and self._is_ours(fresh) else None)

        await super().reap(look, claim, approve_if_ours)

    def _is_ours(self, claim: Claim) -> bool:
        # A lease with no process is a ghost, which has its own proof.
        return self._warden.stands_in and _exists(claim.pid)

    async def _known_actors(self, look: Look) -> LiveActors:
        return await super()._known_actors(look) if look.killed else self.known


class OwnAdvice(Adviser):
    """From what this raylet knows: requests that wait on other nodes are not seen."""

    def __init__(self, session: Session, warden: SidecarWarden, leases: OwnLeases) -> None:
        super().__init__(session)
        self._warden = warden
        self._leases = leases

    async def inspect(self, look: Look) -> Inspection:
        return await super().inspect(look) if self._warden.stands_in else Inspection()

    async def _loads(self) -> Mapping[str, Load]:
        nodes = await self._session.nodes.recent() if self._warden.stands_in else {}
        return {key: await self._session.ray.load(node) for key, node in nodes.items()}

    async def _actors(self) -> LiveActors:
        return self._leases.known


class Ghosts:
    kinds = frozenset({Kind.GHOST_LEASE})

    def __init__(self, session: Session, warden: SidecarWarden) -> None:
        self._session = session
        self._warden = warden

    async def prepare(self) -> None:
        """Nothing is shared."""

    async def inspect(self, look: Look) -> Inspection:
        leases = {lease.worker_id: lease for lease in look.dump.leases if lease.worker_id}

        async def examine(worker_id: str) -> Claim | None:
            async with self._session.ray.worker(look.node, worker_id) as line:
                return await self._judge(look, leases[worker_id], line)

        gone = (key for key, lease in leases.items() if not _exists(lease.pid))
        claims = [claim for claim in await for_each(gone, examine) if claim]
        leased = await still_leased(self._session.ray, look, self.kinds)
        return Inspection(claims, frozenset(map(strays.ghost_subject, leased)))

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        assert claim.worker_id
        lease = next(each for each in look.dump.leases if each.worker_id == claim.worker_id)
        async with self._session.ray.worker(look.node, claim.worker_id) as line:
            if approve(await self._judge(look, lease, line)):
                await line.kill(None)

    async def _judge(self, look: Look, lease: Lease, line: WorkerLine) -> Claim | None:
        if line.written_off or await self._is_the_operators(lease):
            return None
        kills = await self._session.ray.raylet_kills(look.node)
        answer, graces = await line.ask(), self._session.tuning.graces
        exists = _exists(lease.pid)
        return strays.judge_ghost(lease, answer, graces, pid_exists=exists, raylet_kills=kills)

    async def _is_the_operators(self, lease: Lease) -> bool:
        """With no actor bound to it, the operator reports it as an `unresponsive-worker`."""
        if self._warden.stands_in or lease.class_name is None:
            return False
        actors = await self._session.actors.recent(self._session.tuning.sweep_interval)
        return lease.worker_id not in actors.bound
