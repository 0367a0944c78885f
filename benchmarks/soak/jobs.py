"""Healthy jobs, each in a loop. This runs inside a Ray driver, beside the names of `job.py`.

None has a retry that could hide a kill, except the actor whose job is to restart.
"""

import contextlib
import os
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

# Only the nodes that stay have this resource.
STEADY = {"num_cpus": 0.1, "resources": {"steady": 0.01}}
finished, broken = Counter(), Counter()
# The workers of actors that a job was done with. Ray now and then fails to end one.
dismissed = []
stopping = threading.Event()
threads = []


class Lull:
    """A request that is on its way when the head dies can become a leak of its own.

    So the jobs place and end no actor at that instant, and every leak is one that the soak counts.
    """

    def __init__(self):
        self._open, self._inside = threading.Event(), set()
        self._open.set()

    @contextlib.contextmanager
    def outside(self):
        while True:
            self._open.wait()
            self._inside.add(threading.get_ident())
            if self._open.is_set():
                break
            self._inside.discard(threading.get_ident())
        try:
            yield
        finally:
            self._inside.discard(threading.get_ident())

    def begin(self):
        self._open.clear()
        return not self._inside

    def end(self):
        self._open.set()


lull = Lull()


def _unpickle(seconds, marker):
    Path(marker).touch()
    time.sleep(seconds)
    return seconds


class SlowToUnpickle:
    """Meanwhile the worker has a lease, and the title `ray::IDLE`."""

    def __init__(self, seconds):
        self.seconds, self.marker = seconds, Path(tempfile.mkdtemp()) / "begun"

    def __reduce__(self):
        return _unpickle, (self.seconds, str(self.marker))


@ray.remote(max_retries=0)
def echo(value):
    return value


@ray.remote(max_retries=0)
def put(value):
    return [ray.put(value)]


@ray.remote
class Adder:
    def __init__(self, total=0):
        self.total = total

    def add(self, amount):
        self.total += amount
        return self.total

    def pid(self):
        return os.getpid()

    def worker_id(self):
        return ray.get_runtime_context().get_worker_id()


def dismiss(adder):
    dismissed.append(ray.get(adder.worker_id.remote()))
    ray.kill(adder)


def task(chance):
    seconds = chance.randint(0, 15)
    assert ray.get(echo.options(num_gpus=1, **STEADY).remote(SlowToUnpickle(seconds))) == seconds


def actor(chance):
    argument = SlowToUnpickle(chance.randint(0, 25))
    with lull.outside():
        adder = Adder.options(num_gpus=1, **STEADY).remote(argument)
        first = adder.add.remote(1)
        while not (argument.marker.exists() or ray.wait([first], timeout=0.2)[0]):
            pass
    assert ray.get(first) == argument.seconds + 1
    time.sleep(chance.uniform(0, 10))
    assert ray.get(adder.add.remote(1)) == argument.seconds + 2
    with lull.outside():
        dismiss(adder)


def idle_actor(chance):
    """It holds a GPU and does nothing, across a failover or two."""
    with lull.outside():
        adder = Adder.options(num_gpus=1, **STEADY).remote()
        ray.get(adder.add.remote(1))
    stopping.wait(chance.uniform(60, 150))
    assert ray.get(adder.add.remote(1)) == 2
    with lull.outside():
        dismiss(adder)


def restarting_actor(chance):
    with lull.outside():
        adder = Adder.options(max_restarts=1, max_task_retries=-1, **STEADY).remote()
        first = ray.get(adder.pid.remote())
    time.sleep(chance.uniform(0, 20))
    with lull.outside():
        os.kill(first, 9)
        assert ray.get(adder.pid.remote()) != first
        dismiss(adder)


def placement_group(chance):
    with lull.outside():
        group = ray.util.placement_group([{"GPU": 1, "CPU": 0.1, "steady": 0.01}])
    try:
        with lull.outside():
            inside = PlacementGroupSchedulingStrategy(group, 0)
            adder = Adder.options(num_gpus=1, scheduling_strategy=inside, **STEADY).remote()
            ray.get(adder.add.remote(1))
        time.sleep(chance.uniform(0, 30))
        assert ray.get(adder.add.remote(1)) == 2
        dismissed.append(ray.get(adder.worker_id.remote()))
    finally:
        with lull.outside():
            ray.util.remove_placement_group(group)


def object_owner(chance):
    value = chance.randbytes(200_000)
    [owned] = ray.get(put.options(**STEADY).remote(value))
    time.sleep(chance.uniform(5, 30))
    assert ray.get(owned) == value


@serve.deployment(ray_actor_options={"num_gpus": 1, **STEADY})
class Doubler:
    def __call__(self, number):
        return 2 * number


def serve_application(chance):
    for replicas in (3, 1):
        with lull.outside():
            handle = serve.run(Doubler.options(num_replicas=replicas).bind(), route_prefix=None)
            while sum(_replica_states().values()) != replicas:
                time.sleep(0.5)
        for number in range(chance.randint(10, 30)):
            assert handle.remote(number).result() == 2 * number
            time.sleep(1)


def _replica_states():
    return serve.status().applications["default"].deployments["Doubler"].replica_states


JOBS = task, actor, idle_actor, restarting_actor, placement_group, object_owner, serve_application


def begin_jobs(seed):
    def repeat(job):
        chance = random.Random(f"{seed} {job.__name__}")
        while not stopping.wait(chance.uniform(1, 10)):
            with recorded(job.__name__):
                job(chance)

    serve.start(proxy_location="Disabled")
    for job in JOBS:
        threads.append(threading.Thread(target=repeat, args=[job], name=job.__name__, daemon=True))
        threads[-1].start()


@contextlib.contextmanager
def recorded(name):
    try:
        yield
    except Exception as error:
        broken[f"{name}: {type(error).__name__}"] += 1
    else:
        finished[name] += 1


def end_jobs(patience):
    stopping.set()
    deadline = time.monotonic() + patience
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            broken[f"{thread.name}: never ended"] += 1
