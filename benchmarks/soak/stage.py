"""Causes leaks, and knows without the product's word how many it caused and how many ended.

Each slot is a resource that one GPU actor holds while a second waits. After a failover the raylet
has that request twice, the stale one first. So once the holder ends, the second actor can start
only if one worker, the orphan, is killed. Any kill beyond one a slot was of a healthy worker,
unless a job had ended that worker's actor.
"""

import contextlib
import itertools
from pathlib import Path

from lease_reaper.demo.cluster import LocalCluster, until
from lease_reaper.demo.scenario import Scenario
from lease_reaper.raycluster.client import RayClient
from tests.support import waiting

# Two long graces, and a fault.
_MISSED_AFTER = 300
_STARTED = """
def started(name, slot):
    try:
        return pid_of(name, 0.2)
    except ray.exceptions.RayActorError as error:
        broken[f"waiting_actor: {type(error).__name__}"] += 1
        actors[name] = RemoteModel.options(num_gpus=1, num_cpus=1, resources={slot: 1}).remote()
"""


class BusyCluster(LocalCluster):
    def spawn(self, node, command, **options):
        """A node that joins goes ahead of the jobs, since Ray gives up on a slow start."""
        if "--head" not in command and node not in self.nodes[3:]:
            return super().spawn(node, command, **options)
        process = super().spawn(node, ["nice", "--adjustment=-10", *command], **options)
        # Linux may share the cores out by session first.
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text("-10")
        return process


class Stage:
    def __init__(self, cluster, killer):
        self.cluster = cluster
        cluster.start_head()
        self.slots = {}
        for names in (("slot0", "slot1"), ("slot2", "slot3")):
            node = cluster.add_node(cpus=4, gpus=12, steady=1, **dict.fromkeys(names, 1))
            self.slots |= dict.fromkeys(names, Scenario(cluster, node))
        self.nodes = cluster.nodes[1:]
        self.driver = self.slots["slot0"].driver
        self.driver.run(Path(__file__).with_name("jobs.py").read_text() + _STARTED)
        self._names = (f"actor{number}" for number in itertools.count())
        self._holders = {slot: self.ask_for(next(self._names), slot) for slot in self.slots}
        for slot, name in self._holders.items():
            self.until_started(name, slot)
        self.killer = killer(cluster)

    def ask_for(self, name, slot):
        self.driver.run(f"start({name!r}, resources={{{slot!r}: 1}})")
        return name

    def until_started(self, name, slot):
        started = lambda: self.driver.run(f"started({name!r}, {slot!r})")  # noqa: E731
        waiting.until(started, f"an actor to get {slot}", _MISSED_AFTER, interval=1)

    def leak_every_slot(self):
        heirs = {slot: self.ask_for(next(self._names), slot) for slot in self.slots}
        self._until_queued(1)
        self.driver.until("lull.begin()", "a lull in the jobs")
        self.cluster.head.kill()
        self.driver.run("lull.end()")
        self.cluster.start_head()
        self._until_queued(2)
        for name in self._holders.values():
            self.driver.run(f"with recorded('holder'): assert pid_of({name!r}, 60)")
            self.driver.run(f"ray.kill(actors.pop({name!r}))")
        self._holders = heirs

    def reclaimed(self):
        """How many of the slots come back."""
        count = 0
        for slot, name in self._holders.items():
            try:
                self.until_started(name, slot)
                count += 1
            except AssertionError as missed:
                print(missed, flush=True)
        return count

    def zombies_killed(self):
        return len(self.killer.killed & set(self.driver.run("dismissed")))

    def _until_queued(self, times):
        def queued(slot):
            load = self.slots[slot].read(RayClient.load)
            return load and sum(n for shape, n in load.queued.items() if slot in dict(shape))

        until(lambda: all(queued(slot) == times for slot in self.slots), "the raylets' queues")
