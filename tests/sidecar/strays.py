"""Defines actors and tasks that leave stray processes behind, for the sidecar to find.

This code runs inside a Ray driver. DEVICE is set to a plain file that stands in for a GPU.
"""

import atexit
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ray

DEVICE: str = globals()["DEVICE"]
SLEEPER = "import sys, time; held = [open(path) for path in sys.argv[1:]]; time.sleep(3600)"
kept = []


@ray.remote(num_cpus=0.1)
class Unruly:
    def pid(self):
        return os.getpid()

    def start_child(self, *files):
        command = [sys.executable, "-c", SLEEPER, *files]
        return subprocess.Popen(command, start_new_session=True).pid

    def fork(self):
        """Fork a child, which keeps the worker's socket to the raylet open."""
        if child := os.fork():
            return child
        os.setsid()
        time.sleep(3600)
        os._exit(0)

    def hang_at_exit(self, deaf):
        def hang():
            signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else signal.SIG_DFL)
            time.sleep(3600)

        atexit.register(hang)
        ray.actor.exit_actor()


@ray.remote(num_cpus=0.1)
class SlowToShutDown:
    def pid(self):
        return os.getpid()

    def __ray_shutdown__(self):
        time.sleep(12)
        Path(f"{DEVICE}.shut-down").touch()


@ray.remote(num_cpus=0.1, max_retries=0)
def leave_device_open():
    os.open(DEVICE, os.O_RDONLY)
    return os.getpid(), [ray.put("owned by a pooled worker")]


def unruly(**options):
    kept.append(actor := Unruly.options(**options).remote())
    return actor, ray.get(actor.pid.remote())


def hung_worker(deaf):
    actor, pid = unruly()
    actor.hang_at_exit.remote(deaf)
    return pid


def parent_and_child(*files):
    actor, pid = unruly()
    return pid, ray.get(actor.start_child.remote(*files))


def forked_gpu_actor():
    actor, pid = unruly(num_gpus=1)
    return pid, ray.get(actor.fork.remote())
