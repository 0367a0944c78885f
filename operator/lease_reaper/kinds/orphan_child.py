"""`orphan-child`: a process that a worker started has outlived that worker, and has a device open.

Such a process may be a daemon that was meant to stay. So this kind is reaped only for users who opt
in. Only a sidecar can see it.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Earlier, LeakKind, Scope
from lease_reaper.kinds.processes import process_details, processes_of, ray_processes
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy, Leak, Verdict
from lease_reaper.model.policy import Policy
from lease_reaper.model.text import short
from lease_reaper.processes.table import Process
from lease_reaper.remedies.signal_process import SignalProcess


class OrphanChild(LeakKind):
    """Finds the children of dead workers that hold a device. It reads only /proc."""

    name = "orphan-child"
    scope = Scope.PROCESSES
    can_block = False

    def is_enabled(self, policy: Policy) -> bool:
        return policy.reap_orphan_children

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        children = (await ray_processes(snapshot)).children
        return [str(child) for child, origin in children.items() if not origin.worker.is_alive()]

    async def judge(self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None) -> Verdict:
        child = Process.parse(subject)
        origin = (await ray_processes(snapshot)).children.get(child)
        devices = processes_of(snapshot).open_devices(child)
        if origin is None or not child.is_alive():
            return Gone()
        if origin.worker.is_alive() or not devices:
            return Healthy()
        evidence = Evidence(
            reason=f"Pid {child.pid} was started under worker {short(origin.worker_id)} "
            f"(pid {origin.worker.pid}), has outlived it, and holds {', '.join(devices)} open.",
            grace=snapshot.graces.process,
            remedy=SignalProcess(child),
            worker_id=origin.worker_id,
            pid=child.pid,
            details=process_details(child, devices),
        )
        return Leak(evidence)
