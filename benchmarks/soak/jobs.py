"""Healthy jobs, each in a loop. This runs inside a Ray driver, beside the names of `job.py`.

No job has a retry that could hide a kill, except the actor whose purpose is to restart.
"""

import contextlib
import os
import random
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

# Only the permanent nodes have this resource.
STEADY = {"num_cpus": 0.1, "resources": {"steady": 0.01}}
finished, broken = Counter(), Counter()
stopping = threading.Event()
threads = []
# This folder has a file for the pid of each worker that a job needs at the moment.
NEEDED = Path(tempfile.gettempdir()) / "needed"


def need():
    (NEEDED / str(os.getpid())).touch()


def done_with(pid):
    (NEEDED / str(pid)).unlink(missing_ok=True)


def _unpickle(seconds):
    need()
    time.sleep(seconds)
    return seconds


class SlowToUnpickle:
    """A value that is slow to unpickle. Meanwhile its worker is leased and titled `ray::IDLE`."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        return _unpickle, (self.seconds,)


@ray.remote(max_retries=0)
def echo(value):
    done_with(os.getpid())
    return value


@ray.remote(max_retries=0)
def put(value):
    need()
    return os.getpid(), [ray.put(value)]


@ray.remote
class Adder:
    def __init__(self, total=0):
        need()
        self.total = total

    def add(self, amount):
        self.total += amount
        return self.total

    def pid(self):
        return os.getpid()


def dismiss(adder):
    done_with(ray.get(adder.pid.remote()))
    ray.kill(adder)


def task(chance):
    seconds = chance.randint(0, 15)
    assert ray.get(echo.options(num_gpus=1, **STEADY).remote(SlowToUnpickle(seconds))) == seconds


def actor(chance):
    seconds = chance.randint(0, 25)
    adder = Adder.options(num_gpus=1, **STEADY).remote(SlowToUnpickle(seconds))
    assert ray.get(adder.add.remote(1)) == seconds + 1
    time.sleep(chance.uniform(0, 10))
    assert ray.get(adder.add.remote(1)) == seconds + 2
    dismiss(adder)


def idle_actor(chance):
    """An actor holds a GPU and does nothing for the whole round."""
    adder = Adder.options(num_gpus=1, **STEADY).remote()
    ray.get(adder.add.remote(1))
    stopping.wait()
    assert ray.get(adder.add.remote(1)) == 2
    dismiss(adder)


def restarting_actor(chance):
    adder = Adder.options(max_restarts=1, max_task_retries=-1, **STEADY).remote()
    first = ray.get(adder.pid.remote())
    time.sleep(chance.uniform(0, 20))
    done_with(first)
    os.kill(first, 9)
    assert ray.get(adder.pid.remote()) != first
    dismiss(adder)


def placement_group(chance):
    group = ray.util.placement_group([{"GPU": 1, "CPU": 0.1, "steady": 0.01}])
    try:
        inside = PlacementGroupSchedulingStrategy(group, 0)
        adder = Adder.options(num_gpus=1, scheduling_strategy=inside, **STEADY).remote()
        ray.get(adder.add.remote(1))
        time.sleep(chance.uniform(0, 30))
        assert ray.get(adder.add.remote(1)) == 2
        done_with(ray.get(adder.pid.remote()))
    finally:
        ray.util.remove_placement_group(group)


def object_owner(chance):
    value = chance.randbytes(200_000)
    pid, [owned] = ray.get(put.options(**STEADY).remote(value))
    time.sleep(chance.uniform(5, 30))
    assert ray.get(owned) == value
    done_with(pid)


@serve.deployment(ray_actor_options={"num_gpus": 1, **STEADY})
class Doubler:
    def __call__(self, number):
        return 2 * number


def serve_application(chance):
    for replicas in (2, 1):
        handle = _of_the_controller(_deploy, replicas)
        for number in range(chance.randint(10, 30)):
            assert handle.remote(number).result() == 2 * number
            if stopping.wait(1):
                return


def _deploy(replicas):
    return serve.run(Doubler.options(num_replicas=replicas).bind(), route_prefix=None)


def _of_the_controller(call, *arguments):
    """Call Serve's controller, and retry if it has died with the head."""
    while True:
        with contextlib.suppress(ray.exceptions.RayActorError):
            return call(*arguments)
        time.sleep(1)


def actors_as_the_head_dies():
    """Create actors whose requests are in flight, or whose workers are starting, on return."""

    def finish():
        for adder in adders:
            with recorded("actor_as_the_head_dies"):
                assert ray.get(adder.add.remote(1)) == 1
                dismiss(adder)

    adders = [Adder.options(num_gpus=1, **STEADY).remote() for _ in range(3)]
    _run(finish, "actors_as_the_head_dies")


JOBS = task, actor, idle_actor, restarting_actor, placement_group, object_owner, serve_application


def begin_jobs(seed):
    def repeat(job):
        chance = random.Random(f"{seed} {job.__name__}")
        while not stopping.wait(chance.uniform(1, 10)):
            with recorded(job.__name__):
                job(chance)

    NEEDED.mkdir(exist_ok=True)
    stopping.clear()
    _of_the_controller(lambda: serve.start(proxy_location="Disabled"))
    for job in JOBS:
        _run(lambda job=job: repeat(job), job.__name__)


def _run(target, name):
    threads.append(threading.Thread(target=target, name=name, daemon=True))
    threads[-1].start()


@contextlib.contextmanager
def recorded(name):
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        broken[f"{name}: {type(error).__name__}"] += 1
    else:
        finished[name] += 1


def unfinished_jobs():
    stopping.set()
    return [thread.name for thread in threads if thread.is_alive()]


def end_jobs():
    broken.update(f"{name}: never ended" for name in unfinished_jobs())
    threads.clear()
    _of_the_controller(serve.delete, "default")
