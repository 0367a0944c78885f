"""Owners of tasks, and their tasks. This runs inside a Ray driver, with GATE and OPTIONS set."""

import os
import time
from pathlib import Path

import ray

GATE: str = globals()["GATE"]
OPTIONS: dict = globals()["OPTIONS"]


def run_until_let_go(name):
    """Run until the file GATE.NAME.go exists."""
    Path(f"{GATE}.{name}").write_text(str(os.getpid()))
    while not Path(f"{GATE}.{name}.go").exists():
        time.sleep(0.1)


@ray.remote(max_retries=0)
def train(name):
    run_until_let_go(name)
    return os.getpid()


def submit(name):
    # With num_gpus in the decorator, a worker would exit after each task.
    return train.options(num_gpus=1, num_cpus=0, **OPTIONS).remote(name)


class Child:
    def __init__(self, name):
        run_until_let_go(name)

    def pid(self):
        return os.getpid()


@ray.remote(num_cpus=0, resources={"home": 1})
class Owner:
    def __init__(self):
        self.tasks = []

    def submit(self, name):
        self.tasks.append(submit(name))
        return os.getpid()

    def results(self):
        return ray.get(self.tasks)

    def adopt(self, name):
        ray.remote(Child).options(name=name, lifetime="detached", num_cpus=0.1).remote(name)
