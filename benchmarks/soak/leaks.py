"""Causes leaks of each kind around one failover.

Each class prepares its leaks in its constructor, and `spring` causes them once the new head is up.
`is_over` reads Ray and the processes, never the product. `clear` ends whatever is still running.
"""

import os
import signal

from lease_reaper.raycluster.client import RayClient
from tests.support.local_ray import alive
from tests.support.recipes import reserve
from tests.support.waiting import until

SLOTS = {f"slot{number}": 1 for number in range(8)}
REQUESTS = 4
SLOW_CONSTRUCTOR = """
class Slow(Model):
    def __init__(self, gate):
        open(f"{gate}.reached", "w").close()
        while not os.path.exists(gate):
            time.sleep(0.1)
"""


class Leaks:
    # Processes that nobody needs, and so may be killed.
    pids = ()

    def is_over(self):
        return not any(map(alive, self.pids))

    def clear(self):
        pass


class StaleLeases(Leaks):
    """Each slot is a resource that one actor holds while others wait, so each request goes stale.

    For half of the slots the actors then give up. For the rest, one must get to run in the end.
    """

    def __init__(self, stage):
        self._stage, self._driver = stage, stage.driver
        holders = {slot: stage.ask_for(slot) for slot in SLOTS}
        self._holders = {name: stage.until_started(name) for name in holders.values()}
        self._waiters = {slot: [stage.ask_for(slot) for _ in range(REQUESTS)] for slot in SLOTS}
        self._until_queued(REQUESTS)
        self.count = len(SLOTS) * REQUESTS

    def spring(self):
        self._until_queued(2 * REQUESTS)
        for slot in list(SLOTS)[::2]:
            for name in self._waiters.pop(slot):
                self._stage.end(name)
        for name in self._holders:
            self._stage.end(name, after_its_answer=True)

    def is_over(self):
        return all(self._stage.has_one_started(names) for names in self._waiters.values())

    def clear(self):
        for names in self._waiters.values():
            for name in names:
                self._stage.end(name)

    def _until_queued(self, times):
        def are_queued():
            queues = [load.queued.items() for load in self._stage.loads()]
            counts = (sum(n for x in queues for key, n in x if slot in dict(key)) for slot in SLOTS)
            return all(count >= times for count in counts)

        until(are_queued, "the raylets' queues", interval=1)


class OrphanedTasks(Leaks):
    """Two tasks whose raylet misses their owner's death. One task then ends, and one runs on."""

    count = 2

    def __init__(self, stage):
        self._tasks, owner = stage.tasks, stage.new_name()
        self._names = [stage.new_name() for _ in range(self.count)]
        self.pids = []
        for name in self._names:
            self.owner_pid = self._tasks.submit(owner, name)
            self.pids.append(self._tasks.until_running(name))

    def spring(self):
        self._tasks.let_go(self._names[0])


class Zombie(Leaks):
    """An actor whose constructor ran across the failover outlives `ray.kill`."""

    count = 1

    def __init__(self, stage):
        self._stage, self._name = stage, stage.new_name()
        self._gate = stage.cluster.folder / self._name
        slow = f"ray.remote(Slow).options(num_gpus=1, **STEADY).remote({str(self._gate)!r})"
        stage.driver.run(f"{SLOW_CONSTRUCTOR}\nactors[{self._name!r}] = {slow}")
        until(self._gate.with_suffix(".reached").exists, "the constructor")

    def spring(self):
        self._gate.touch()
        self.pids = [self._stage.until_started(self._name)]
        self._stage.end(self._name)


class LeakedBundle(Leaks):
    """A bundle that outlives its placement group. The round's check of resources sees it."""

    count = 1

    def __init__(self, stage):
        self._ray = ray = stage.nodes[0]
        self._id = ray.driver.run(
            "group = ray.util.placement_group([{'GPU': 1, 'first': 0.01}])\n"
            "assert group.wait(120)\ngroup.id.hex()"
        )

    def spring(self):
        def is_removed():
            load = self._ray.read(RayClient.load)
            return load and self._id not in str(load.total)

        self._ray.driver.run("ray.util.remove_placement_group(group)")
        until(is_removed, "the bundle to go", interval=1)
        reserve(self._ray, self._id)


class Strays(Leaks):
    """What only a sidecar sees: a ghost lease, a lingering worker and an orphan child."""

    count = 3

    def __init__(self, stage):
        self._driver = stage.driver
        self._ghost, self._fork = self._driver.run("forked_gpu_actor()")
        self._parent, self._child = self._driver.run("parent_and_child(DEVICE)")

    def spring(self):
        os.kill(self._ghost, signal.SIGKILL)
        os.kill(self._parent, signal.SIGKILL)
        self.pids = [self._child, self._driver.run("hung_worker(deaf=False)")]

    def clear(self):
        if alive(self._fork):
            os.kill(self._fork, signal.SIGKILL)
