"""Helpers for the kinds that look at a node's processes."""

from collections.abc import Sequence

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.processes.node import NodeProcesses, RayProcesses
from lease_reaper.processes.table import Process


def processes_of(snapshot: NodeSnapshot) -> NodeProcesses:
    processes = snapshot.session.processes
    assert processes, "Only a sidecar runs the kinds whose scope is PROCESSES."
    return processes


async def ray_processes(snapshot: NodeSnapshot) -> RayProcesses:
    return await snapshot.once(processes_of(snapshot).read)


async def unleased_workers(snapshot: NodeSnapshot) -> dict[Process, str]:
    """The worker processes for which the dump lists no lease, with their workers' ids."""
    leased = {lease.pid for lease in snapshot.dump.leases}
    workers = (await ray_processes(snapshot)).workers
    return {process: workers[process] for process in workers if process.pid not in leased}


async def is_dropped(snapshot: NodeSnapshot, process: Process) -> bool | None:
    """Whether the raylet has stopped counting a worker as alive. None if this Ray cannot say."""
    live = await snapshot.live_pids()
    return None if live is None else process.pid not in live


def process_details(process: Process, devices: Sequence[str]) -> dict[str, object]:
    return {"process": str(process), "devices": list(devices)}
