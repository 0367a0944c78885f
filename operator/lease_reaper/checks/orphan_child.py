"""`orphan-child`: a process that a worker started has outlived it, and holds a device open.

One that holds no device may be a daemon that was meant to stay, and so may one that does. So it is
reaped only for users who opt in. Only a sidecar can see it.
"""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.checks.check import Check
from lease_reaper.checks.processes import NodeProcesses, process_evidence
from lease_reaper.model.findings import Kind
from lease_reaper.model.graces import Graces
from lease_reaper.model.text import short
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.processes.table import Process
from lease_reaper.processes.tree import Origin
from lease_reaper.reads.look import Look


class OrphanChild(Check):
    """It reads only /proc."""

    kind = Kind.ORPHAN_CHILD
    can_block = False

    def __init__(self, processes: NodeProcesses) -> None:
        self._processes = processes

    async def subjects(self, look: Look) -> list[str]:
        children = (await self._processes.snapshot(look)).children
        return [str(child) for child, origin in children.items() if not origin.worker.is_alive()]

    async def judge(self, look: Look, subject: str) -> Verdict:
        child = Process.parse(subject)
        origin = (await self._processes.snapshot(look)).children.get(child)
        devices = self._processes.open_devices(child)
        if origin is None or not child.is_alive():
            return Gone()
        if subject in look.killed:
            # It may have closed the device on SIGTERM, but SIGKILL is still to come.
            return Leak(look.findings[subject])
        return Healthy() if origin.worker.is_alive() else prove(child, origin, devices, look.graces)


def prove(child: Process, origin: Origin, devices: Sequence[str], graces: Graces) -> Verdict:
    """For a process whose worker has ended."""
    if not devices:
        return Healthy()
    about = process_evidence(Kind.ORPHAN_CHILD, child, origin.worker_id, devices, graces.process)
    reason = (
        f"Pid {child.pid} was started under worker {short(origin.worker_id)} "
        f"(pid {origin.worker.pid}), has outlived it, and holds {', '.join(devices)} open."
    )
    return Leak(replace(about, reason=reason))
