"""The cluster of the soak: two worker nodes, a driver with the jobs, and a killer beside them."""

import contextlib
import itertools
from pathlib import Path

from benchmarks.soak.leaks import SLOTS
from lease_reaper.account.balance import reservations_in
from lease_reaper.demo.cluster import LocalCluster
from lease_reaper.demo.scenario import Scenario
from lease_reaper.model.resources import beyond, without_memory
from lease_reaper.raycluster.client import RayClient
from tests.support.links import mark_connections_of_later_heads
from tests.support.recipes import Tasks, load_strays
from tests.support.waiting import until

# Seconds for two long grace periods and a fault, with time to spare.
MISSED_AFTER = 480
_STARTED = """
def has_one_started(names):
    return bool(ray.wait([actors[name].pid.remote() for name in names], timeout=0.2)[0])
"""


class BusyCluster(LocalCluster):
    def spawn(self, node, command, **options):
        """Give a joining node a higher CPU priority than the jobs, or Ray gives up on its start."""
        if "--head" not in command and node not in self.nodes[3:]:
            return super().spawn(node, command, **options)
        process = super().spawn(node, ["nice", "--adjustment=-10", *command], **options)
        # Linux may share the cores out by session first.
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text("-10")
        return process


class Stage:
    """The soak's nodes and driver. The driver and the owners of tasks are on the second node."""

    def __init__(self, cluster):
        self.cluster = cluster
        mark_connections_of_later_heads(cluster)
        cluster.start_head()
        slots = list(SLOTS.items())
        own = dict(slots[:4], first=1), dict(slots[4:], home=100, cut=1)
        self.nodes = [
            Scenario(cluster, cluster.add_node(cpus=6, gpus=24, steady=1, **each)) for each in own
        ]
        self.driver = self.nodes[1].driver
        self.tasks = Tasks(self.nodes[0], self.nodes[1].node, "resources={'first': 0.01}")
        self.device = cluster.folder / "accelerator0"
        self.device.touch()
        load_strays(self.driver, self.device)
        self.driver.run(Path(__file__).with_name("jobs.py").read_text() + _STARTED)
        self._numbers = itertools.count()

    def new_name(self):
        return f"name{next(self._numbers)}"

    def ask_for(self, slot):
        name = self.new_name()
        self.driver.run(f"start({name!r}, num_cpus=0.1, resources={{{slot!r}: 1}})")
        return name

    def until_started(self, name):
        started = lambda: self.driver.run(f"pid_of({name!r})")  # noqa: E731
        return until(started, f"actor {name} to start", MISSED_AFTER)

    def has_one_started(self, names):
        if not self.driver.run(f"has_one_started({names})"):
            return False
        # An actor that has died answers too, with its error.
        return any(self.driver.run(f"pid_of({name!r}, 0.2)") for name in names)

    def end(self, name, *, after_its_answer=False):
        if after_its_answer:
            self.driver.run(f"with recorded('holder'): assert pid_of({name!r}, 120)")
        self.driver.run(f"ray.kill(actors.pop({name!r}))")

    def loads(self):
        return [until(lambda x=x: x.read(RayClient.load), "a raylet's load") for x in self.nodes]

    def still_taken(self):
        """For each node, what its raylet does not have free: resources, bundles and requests."""
        taken = (
            (without_memory(beyond(x.total, x.available)), reservations_in(x.total, {}), x.queued)
            for x in self.loads()
        )
        return [each for each in taken if any(each)]

    @property
    def needed_pids(self):
        return {int(file.name) for file in (self.cluster.folder / "needed").iterdir()}
