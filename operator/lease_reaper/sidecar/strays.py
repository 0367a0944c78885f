"""Gathers the evidence for `lingering-worker`, `orphan-child` and `idle-device-holder`."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from lease_reaper.core import strays
from lease_reaper.core.docket import Inspection
from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.findings import Claim, Hold, Kind
from lease_reaper.engine.leases import for_each
from lease_reaper.engine.ports import Approve, Look
from lease_reaper.engine.session import Session
from lease_reaper.processes.family import Family
from lease_reaper.processes.signals import terminate
from lease_reaper.processes.table import Process, Table
from lease_reaper.sidecar.local import LocalRay


class Strays:
    kinds = frozenset({Kind.LINGERING_WORKER, Kind.ORPHAN_CHILD, Kind.IDLE_DEVICE_HOLDER})

    def __init__(self, session: Session, family: Family, devices: Sequence[str]) -> None:
        assert isinstance(session.ray, LocalRay)
        self._ray = session.ray
        self._graces = session.tuning.graces
        self._family = family
        self._devices = devices
        self._sweep_is_due = True
        self._claimed: set[str] = set()

    async def prepare(self) -> None:
        self._sweep_is_due = True

    async def inspect(self, look: Look) -> Inspection:
        table, family = Table(), self._family
        self._ray.check_raylet()
        family.update(self._ray.raylet, table)
        live = await self._ray.live_pids(look.node)
        leased = {lease.pid for lease in look.dump.leases}
        # Looking into every pooled worker is too dear for every look.
        sweep, self._sweep_is_due = self._sweep_is_due, False

        def deserves_a_look(worker: Process) -> bool:
            dropped = live is not None and worker.pid not in live
            return worker.pid not in leased and (sweep or dropped or str(worker) in self._claimed)

        workers = filter(deserves_a_look, family.workers)
        found = await for_each(workers, lambda worker: self._judge_worker(look, worker, live))
        found += map(self._judge_child, family.origins)
        claims = [claim for claim in found if claim]
        self._claimed = {claim.subject for claim in claims}
        return Inspection(claims, frozenset(map(str, [*family.workers, *family.origins])))

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        family = self._family
        process = next(p for p in [*family.workers, *family.origins] if str(p) == claim.subject)
        if claim.kind is Kind.ORPHAN_CHILD:
            fresh = self._judge_child(process)
        else:
            fresh = await self._judge_worker(look, process, await self._ray.live_pids(look.node))
        if approve(fresh if process.is_alive() else None):
            family.signalled.add(process)
            terminate(process)

    async def _judge_worker(
        self, look: Look, process: Process, live: set[int] | None
    ) -> Claim | None:
        worker_id, devices = self._family.workers[process], self._open_devices(process)
        dropped = live is not None and process.pid not in live
        if live is not None and not dropped and not devices:
            return None
        try:
            async with self._ray.worker(look.node, worker_id) as line:
                dead, answer = line.written_off, await line.ask()
        except ReadError as error:
            # A worker that is still registering has no row yet, and that proves nothing.
            if error.cause is Cause.PARTIAL and not isinstance(error, GcsError):
                return None
            raise
        lingering = strays.judge_lingering(
            self._about(Kind.LINGERING_WORKER, process, worker_id, devices),
            answer,
            self._graces,
            self._ray.gcs.graceful_shutdown,
            dead_in_gcs=dead,
            dropped_by_raylet=dropped,
        )
        about = self._about(Kind.IDLE_DEVICE_HOLDER, process, worker_id, devices)
        return self._once(process, lingering) or strays.judge_pooled(about, answer, devices)

    def _judge_child(self, process: Process) -> Claim | None:
        origin = self._family.origins[process]
        if origin.worker.is_alive():
            return None
        devices = self._open_devices(process)
        about = self._about(Kind.ORPHAN_CHILD, process, origin.worker_id, devices)
        return self._once(process, strays.judge_orphan(about, origin.worker.pid, devices))

    def _once(self, process: Process, claim: Claim | None) -> Claim | None:
        stuck = claim and process in self._family.signalled
        return replace(claim, hold=Hold.SURVIVED_SIGKILL) if claim and stuck else claim

    def _about(self, kind: Kind, process: Process, worker_id: str, devices: list[str]) -> Claim:
        return strays.process_claim(
            kind, str(process), process.pid, worker_id, devices, self._graces
        )

    def _open_devices(self, process: Process) -> list[str]:
        files = process.open_files()
        return sorted(file for file in files if any(fnmatchcase(file, p) for p in self._devices))
