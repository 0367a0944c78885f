"""Healthy tasks and placement groups that keep changing a node's balance.

This runs inside a Ray driver, with GATE set. Each workload continues until the file GATE exists,
and then checks its own result.
"""

import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

GATE: str = globals()["GATE"]


def is_over():
    return Path(GATE).exists()


def say_begun():
    Path(f"{GATE}.begun.{os.getpid()}").touch()


def wait_at_gate():
    say_begun()
    while not is_over():
        time.sleep(0.1)
    return 42


class SlowToUnpickle:
    def __reduce__(self):
        return wait_at_gate, ()


@ray.remote(num_cpus=0.1, max_retries=0)
def call(function, *arguments):
    return function(*arguments)


def on(place, gpus=0.1):
    return call.options(num_gpus=gpus, resources={place: 0.01})


def blocked_and_nested(place):
    def parent():
        return ray.get(on(place).remote(wait_at_gate))

    return ray.get(on(place).remote(parent)) == 42


def generator_under_back_pressure(place):
    def count():
        say_begun()
        yield from (number for number in range(5))

    options = {"num_cpus": 0.1, "num_gpus": 0.1, "resources": {place: 0.01}, "max_retries": 0}
    numbers = ray.remote(_generator_backpressure_num_objects=1, **options)(count).remote()
    wait_at_gate()
    return [ray.get(each) for each in numbers] == [0, 1, 2, 3, 4]


def stream_of_short_tasks(place):
    for number in itertools.takewhile(lambda _: not is_over(), itertools.count()):
        assert ray.get(on(place, 0.25).remote(abs, -number)) == number
        time.sleep(0.05)
    return True


def slow_to_unpickle(place):
    return ray.get(on(place).remote(abs, SlowToUnpickle())) == 42


def slow_runtime_environment(place):
    wrapper = Path(f"{GATE}.{place}.python")
    wait = f"touch {GATE}.begun.$$\nuntil [ -e {GATE} ]; do sleep 0.2; done"
    wrapper.write_text(f'#!/bin/sh\n{wait}\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    slow = {"runtime_env": {"py_executable": str(wrapper)}, "resources": {place: 0.01}}
    return ray.get(call.options(num_gpus=0.1, **slow).remote(os.getpid)) > 0


def groups_that_come_and_go(place):
    while not is_over():
        group = ray.util.placement_group([{"CPU": 0.1, "GPU": 0.1, place: 0.01}])
        inside = call.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
        assert ray.get(inside.remote(abs, -1)) == 1
        time.sleep(1.5)
        ray.util.remove_placement_group(group)
        time.sleep(1)
    return True


threads = ThreadPoolExecutor(32)
running = {}


def begin(places, *workloads):
    for place, workload in itertools.product(places, workloads):
        running[f"{workload.__name__} on {place}"] = threads.submit(workload, place)


def before_failover(places):
    begin(places, blocked_and_nested, generator_under_back_pressure, stream_of_short_tasks)
    begin(places, slow_to_unpickle, slow_runtime_environment)


def have_all_begun(places):
    """Whether the driver and each place's nested task, generator and two slow tasks have begun."""
    return len(list(Path(GATE).parent.glob("*.begun.*"))) > 4 * len(places)


def after_failover(places):
    """Start the placement groups only now: a group that is created as the GCS dies can leak."""
    begin(places, groups_that_come_and_go)


def wrong_results():
    return [name for name, future in running.items() if not future.result()]
