"""Healthy work that looks like a leak. This runs inside a Ray driver, with GATE set.

Each piece stays in its suspicious state until the file GATE exists.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ray

GATE: str = globals()["GATE"]
VERSION = tuple(map(int, ray.__version__.split(".")[:2]))
HAS_PY_EXECUTABLE, HAS_SHUTDOWN_HOOK = VERSION >= (2, 46), VERSION >= (2, 52)


def wait_at_gate(name):
    Path(f"{GATE}.{name}").write_text(str(os.getpid()))
    while not Path(GATE).exists():
        time.sleep(0.1)
    return os.getpid()


class SlowToUnpickle:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return wait_at_gate, (self.name,)


@ray.remote(num_cpus=0.1)
class Plain:
    def __init__(self, given=None):
        self.given = given

    def pid(self):
        return os.getpid()

    def adopt(self):
        self.child = Plain.remote()
        return self.child


@ray.remote(num_cpus=0.1)
class SlowToShutDown:
    def pid(self):
        return os.getpid()

    def __ray_shutdown__(self):
        Path(f"{GATE}.shutting-down").touch()
        time.sleep(25)
        Path(f"{GATE}.shut-down").touch()


@ray.remote(num_cpus=0.1)
def echo(value):
    return value


@ray.remote(num_cpus=0.1, max_retries=0)
def make_objects():
    return [ray.put("owned by a pooled worker")]


@ray.remote(num_cpus=0.1, max_retries=0)
def __init__():
    return wait_at_gate("task-called-init")


@ray.remote(num_cpus=1, resources={"slot": 1}, max_retries=0)
def blocked_in_get(refs):
    Path(f"{GATE}.blocked").touch()
    return ray.get(refs[0])


@ray.remote(num_cpus=1, max_retries=0)
def takes_the_lent_cpu():
    return wait_at_gate("borrower")


def pid_at_gate(name):
    return int(Path(f"{GATE}.{name}").read_text())


def before_failover():
    global owned, named_init, blocked, spilled, restarting, adopted, borrower
    [owned] = ray.get(make_objects.remote())
    named_init = __init__.remote()
    blocked = blocked_in_get.remote([named_init])
    borrower = takes_the_lent_cpu.remote()
    spilled = [ray.put(bytes([n]) * 40_000_000) for n in range(4)]
    restarting = Plain.options(max_restarts=-1, max_task_retries=-1).remote()
    ray.get(restarting.pid.remote())
    adopted = ray.get_actor("child-of-a-finished-job")


def after_failover():
    """Start the later look-alikes. Returns the names of the files that show each is in place."""
    global unpickling_actor, unpickling_task, slow_environment, reborn, pids
    unpickling_actor = Plain.remote(SlowToUnpickle("actor-unpickling"))
    unpickling_task = echo.options(max_retries=0).remote(SlowToUnpickle("task-unpickling"))
    wrapper = Path(f"{GATE}.python")
    wrapper.write_text(
        f"#!/bin/sh\necho $$ > {GATE}.environment\n"
        f'until [ -e {GATE} ]; do sleep 0.1; done\nexec {sys.executable} "$@"\n'
    )
    subprocess.run(["chmod", "+x", wrapper], check=True)
    begun = ["actor-unpickling", "task-unpickling"]
    if HAS_PY_EXECUTABLE:
        slow_environment = Plain.options(runtime_env={"py_executable": str(wrapper)}).remote()
        begun.append("environment")

    os.kill(ray.get(restarting.pid.remote()), signal.SIGKILL)
    first = Plain.options(name="reused").remote()
    ray.get(first.pid.remote())
    ray.kill(first)
    reborn = Plain.options(name="reused").remote()
    pids = ray.get([each.pid.remote() for each in (reborn, adopted)])

    if HAS_SHUTDOWN_HOOK:
        leaving = SlowToShutDown.remote()
        ray.get(leaving.pid.remote())
        del leaving
        begun.append("shutting-down")
    return begun


def results():
    """Return whether each look-alike came to its right result, by name."""
    unpickled_in = ray.get(unpickling_actor.pid.remote())
    right = {
        "actor that was unpickling": unpickled_in == pid_at_gate("actor-unpickling"),
        "task that was unpickling": ray.get(unpickling_task) == pid_at_gate("task-unpickling"),
        "pooled owner": ray.get(owned) == "owned by a pooled worker",
        "task called __init__": ray.get(named_init) == pid_at_gate("task-called-init"),
        "task blocked in get": ray.get(blocked) == pid_at_gate("task-called-init"),
        "task on a lent CPU": ray.get(borrower) == pid_at_gate("borrower"),
        "spilled objects": [ray.get(each)[0] for each in spilled] == [0, 1, 2, 3],
        "restarted actor": ray.get(restarting.pid.remote()) > 0,
        "reused name, adopted child": ray.get([a.pid.remote() for a in (reborn, adopted)]) == pids,
    }
    if HAS_PY_EXECUTABLE:
        started = ray.get(slow_environment.pid.remote())
        right["slow environment"] = started == pid_at_gate("environment")
    if HAS_SHUTDOWN_HOOK:
        right["slow shutdown"] = Path(f"{GATE}.shut-down").exists()
    return right
