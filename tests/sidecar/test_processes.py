"""Tests the reading of /proc and the sending of signals, on real processes."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from lease_reaper.kinds import ghost_lease, idle_device_holder, lingering_worker
from lease_reaper.kinds.kind import Advice
from lease_reaper.kinds.verdicts import Healthy, Leak
from lease_reaper.model.dump import Lease
from lease_reaper.model.errors import KillRefused
from lease_reaper.model.facts import WorkerStats
from lease_reaper.model.graces import Graces
from lease_reaper.model.outcomes import Hold
from lease_reaper.processes.raylet import Raylet
from lease_reaper.processes.table import Process, Table, read_row
from lease_reaper.processes.tree import Origin, WorkerProcessTree
from lease_reaper.remedies.signal_process import terminate
from tests.support import product
from tests.support.product import Service
from tests.support.tiers import ROOT, require_root
from tests.support.waiting import until

PID_REUSE = """
import asyncio, os, subprocess
from pathlib import Path
from lease_reaper.remedies.signal_process import terminate
from lease_reaper.processes.table import Table, read_row

async def main():
    first = subprocess.Popen(["sleep", "600"])
    suspect = read_row(first.pid).process
    # Start times are in clock ticks, and the two must not share one.
    await asyncio.sleep(2 / os.sysconf("SC_CLK_TCK"))
    first.kill()
    first.wait()
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
    second = subprocess.Popen(["sleep", "600"])
    assert second.pid == suspect.pid
    assert suspect not in Table()
    assert terminate(suspect) is None
    assert second.poll() is None
asyncio.run(main())
"""
# This script starts a child on SIGUSR1. A thread waits for the signal, because a signal handler
# could run inside the main thread's `print`, and fail.
LATE_CHILD = """
import subprocess
def start_child():
    signal.sigwait([signal.SIGUSR1])
    print(subprocess.Popen(["sleep", "60"]).pid, flush=True)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
threading.Thread(target=start_child).start()
"""


@pytest.fixture
def start():
    started = []

    def start(code=""):
        script = f"import signal, threading, time\n{code}\nprint(flush=True)\ntime.sleep(600)"
        started.append(subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1], read_row(started[-1].pid).process

    yield start
    for child in started:
        child.kill()
        child.communicate()


@pytest.mark.parametrize(
    ("code", "ended_by"),
    [("", signal.SIGTERM), ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", signal.SIGKILL)],
)
async def test_a_process_gets_sigkill_only_if_it_survives_sigterm(start, code, ended_by):
    child, process = start(code)
    await terminate(process, wait=0.2 if code else 600)
    assert await asyncio.to_thread(child.wait) == -ended_by


def test_a_new_process_that_reuses_a_suspects_pid_survives():
    require_root("pid reuse")
    own_pids = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    subprocess.run([*own_pids, sys.executable, "-c", PID_REUSE], cwd=ROOT, check=True)


def test_a_signal_that_is_not_permitted_is_a_refusal_with_its_cause(start):
    require_root("another user's process")
    child, process = start()
    os.setresuid(65534, 65534, 0)
    try:
        with pytest.raises(
            KillRefused, match=f"SIGTERM .* pid {child.pid}: Operation not permitted"
        ):
            terminate(process)
    finally:
        os.setresuid(0, 0, 0)
    assert child.poll() is None


def test_a_defunct_process_counts_as_gone(start):
    child, process = start()
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert process.folder.exists()
    assert not process.is_alive()


def test_a_process_name_cannot_be_mistaken_for_other_fields_of_proc_stat(start):
    child, process = start("open('/proc/self/comm', 'w').write(') Z 1 (')")
    assert (Table().rows[child.pid].name, process.is_alive()) == (") Z 1 (", True)
    assert process in Table().children(read_row(os.getpid()).process)


def test_a_process_that_an_orphan_starts_later_is_not_tracked_as_the_workers(start):
    child, orphan = start(LATE_CHILD)
    tree, gone = WorkerProcessTree(), Process(0, 0)
    tree.origins[orphan] = Origin(gone, "worker")
    child.send_signal(signal.SIGUSR1)
    grandchild = int(child.stdout.readline())
    tree.update(Raylet(gone, {}), Table())
    os.kill(grandchild, signal.SIGKILL)
    assert list(tree.origins) == [orphan]


def test_a_sidecar_that_sees_no_raylet_says_so_and_stays_ready(tmp_path):
    with Service(tmp_path, "sidecar", "--enforce", ray_temp_dir=tmp_path) as sidecar:
        [line] = until(lambda: sidecar.logged("not-inspected"), "the complaint")
        assert "shareProcessNamespace" in line["message"]
        assert (sidecar.document()["complete"], sidecar.findings()) == (False, [])
        assert sidecar.get("/readyz")[0] == 200


def test_the_sidecar_imports_neither_kopf_nor_kubernetes_nor_ray():
    code = "import sys, lease_reaper.cli.app, lease_reaper.cli.sidecar; print(*sys.modules)"
    modules = product.run("-c", code, command=[sys.executable]).stdout.split()
    assert "lease_reaper.sidecar.scanner" in modules
    assert {"kopf", "kubernetes", "ray"}.isdisjoint(modules)


class TestProofs:
    """Tests the sidecar's checks directly, for states in which real Ray cannot be kept."""

    lease = Lease("PYTHON", "Model.__init__", 7, "worker", {"GPU": 1})

    def lingering(self, worker, shutdown=0, dropped=True):
        signs = {"dead_in_gcs": False, "dropped_by_raylet": dropped}
        suspect = lingering_worker.Suspect(Process(7, 1), "worker", [], worker, **signs)
        return lingering_worker.prove(suspect, Graces(), shutdown)

    def test_a_lease_is_not_a_ghost_while_its_pid_exists_or_its_worker_answers(self):
        def ghost(worker, exists):
            return ghost_lease.prove(self.lease, worker, Graces(), pid_exists=exists, killable=True)

        assert isinstance(ghost(None, False), Leak)
        assert ghost(None, True) == ghost(WorkerStats("worker"), False) == Healthy()

    def test_a_lingering_worker_is_not_killed_while_it_owns_objects(self):
        assert self.lingering(WorkerStats("worker", tasks_run=3)).evidence.hold is None
        assert self.lingering(WorkerStats("worker", owned=1)).evidence.hold is Hold.WORKER_IN_USE
        assert self.lingering(WorkerStats("worker", runs_tasks=False)) == Healthy()
        assert self.lingering(None, dropped=False) == Healthy()

    def test_a_lingering_workers_grace_is_longer_than_the_graceful_shutdown(self):
        assert self.lingering(None).evidence.grace == 120
        assert self.lingering(None, shutdown=600).evidence.grace > 605

    def test_a_worker_with_a_running_task_is_not_an_idle_device_holder(self):
        def pooled(**says):
            worker = WorkerStats("worker", **says)
            return idle_device_holder.advice_on(Process(7, 1), worker, ["/dev/nvidia0"], Graces())

        assert isinstance(pooled(), Advice)
        assert pooled(tasks_running=1) is None
