"""A model of a GCS, raylets and workers on a virtual clock, for faults that Ray cannot give."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.facts import Actor, ActorState, Dump, Gcs, Lease, Load, Node, Worker
from lease_reaper.core.findings import Outcome
from lease_reaper.core.policy import Mode, Policy
from lease_reaper.core.resources import shape
from lease_reaper.engine import clock, events
from lease_reaper.engine.cluster import ClusterWatch
from lease_reaper.engine.tuning import Tuning

GPU = {"GPU": 1, "CPU": 1}
PERIOD = 10


@dataclass
class Process:
    """A worker with a lease."""

    raylet: "Raylet"
    lease: Lease
    says: Worker
    answers: bool = True
    dies: bool = True

    @property
    def id(self):
        return self.says.id

    @property
    def alive(self):
        return self.id in self.raylet.processes

    def become(self, **changes):
        self.says = replace(self.says, **changes)


@dataclass
class Raylet:
    node: Node
    processes: dict = field(default_factory=dict)
    # Requests of a dead GCS, each granted when a lease ends.
    stale_requests: list = field(default_factory=list)
    live_requests: list = field(default_factory=list)
    # Grants of a GPU that the GCS has not heard of, and so still sees in the queue.
    unheard: int = 0
    kills: bool = True
    # Overrides for the dumps to come, an error to raise, or "hang".
    in_dumps: dict = field(default_factory=dict)
    fault: object = None
    frozen: bool = False
    dump: Dump | None = None

    @property
    def load(self):
        return Load(Counter(map(shape, self.stale_requests + self.live_requests)))

    @property
    def load_seen_by_gcs(self):
        return Load(self.load.queued + Counter({shape(GPU): self.unheard}))

    def write_dump(self):
        if not self.frozen:
            leases = tuple(process.lease for process in self.processes.values())
            queued = len(self.stale_requests + self.live_requests)
            dump = Dump(self.node.id, str(clock.now()), leases, queued, written=clock.now())
            self.dump = replace(dump, **self.in_dumps)


class World:
    """It is also the engine's `Ray` port and its warden."""

    def __init__(self):
        self.gcs = Gcs("cluster", "1")
        self.policy = Policy(Mode.ENFORCE)
        self.raylets = {}
        self.actors = {}
        self.groups = []
        self.gcs_is_up = True
        self.calls = []
        self.kills = []
        self.events = []
        # Run once, just before the next call of that name.
        self.before = defaultdict(list)
        self._ids = itertools.count(100)
        self._broken = asyncio.Event()
        self._tasks = []
        self.head = self.add_node(is_head=True, started=1000)

    # Setting the scene

    def add_node(self, *, started=0, **fields):
        """By default it is older than the head, and so has outlived a GCS."""
        node = Node(f"node{next(self._ids)}", "10.0.0.1", resources=GPU, started=started, **fields)
        raylet = self.raylets[node.id] = Raylet(node)
        if self._tasks:
            raylet.write_dump()
        return raylet

    def orphan(self, raylet, resources=GPU, function="Model.__init__", language="PYTHON", **says):
        number = next(self._ids)
        lease = Lease(language, function, number, f"worker{number}", resources)
        process = Process(raylet, lease, Worker(lease.worker_id, **says))
        raylet.processes[process.id] = process
        return process

    def healthy_actor(self, raylet, **options):
        process = self.orphan(raylet, **options)
        self.start_actor_on(process)
        return process

    def start_actor_on(self, process):
        process.become(actor_id=f"actor{process.lease.pid}", tasks_run=1)
        self.bind(process, process.says.actor_id, ActorState.ALIVE)

    def bind(self, process, actor_id, state):
        self.actors[actor_id] = Actor(actor_id, state, process.id, process.raylet.node.id)

    def zombie(self, raylet):
        process = self.healthy_actor(raylet)
        self.bind(process, process.says.actor_id, ActorState.DEAD)
        return process

    def waiting_actor(self, raylet, resources=GPU):
        actor_id = f"actor{next(self._ids)}"
        state = ActorState.PENDING_CREATION
        self.actors[actor_id] = Actor(actor_id, state, None, raylet.node.id, resources=resources)

    def end(self, process):
        raylet = process.raylet
        del raylet.processes[process.id]
        if raylet.stale_requests:
            self.orphan(raylet, raylet.stale_requests.pop(0))

    def break_connection(self):
        self._broken.set()

    def restart_gcs(self, **differences):
        self.gcs = replace(self.gcs, **differences)
        self.break_connection()

    def replace_head(self):
        del self.raylets[self.head.node.id]
        self.head = self.add_node(is_head=True, started=self.head.node.started + 1000)

    def fail_over(self):
        """As in a pod, where the new GCS often has the pid of the old."""
        self.replace_head()
        self.break_connection()

    # Running the engine

    def start(self, once=False, **tuning):
        self.engine = ClusterWatch(self._connect, self, Tuning(**tuning), [self.events.append])
        self.began = clock.now()
        self._tasks = [asyncio.create_task(self._write_dumps()), self.engine.start(once=once)]
        return self._tasks[-1]

    async def _write_dumps(self):
        while True:
            for raylet in self.raylets.values():
                raylet.write_dump()
            await asyncio.sleep(PERIOD)

    async def run(self, seconds, **tuning):
        if not self._tasks:
            self.start(**tuning)
        await asyncio.sleep(seconds)
        return self.engine.status()

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def outcomes(self):
        return [(each.outcome, each.hold) for each in self.engine.status().findings]

    @property
    def reclaimed_gpus(self):
        reclaimed = self.engine.status().tally.reclaimed
        return sum(amount for (_, name), amount in reclaimed.items() if name == "GPU")

    def changes_to(self, outcome: Outcome):
        changes = self.heard(events.FindingChanged)
        return [each.finding for each in changes if each.finding.outcome is outcome]

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def seconds_to_kill(self):
        return self.kills[0][1] - self.began

    # The ports

    async def refresh(self):
        await self._call("refresh")

    @contextlib.asynccontextmanager
    async def _connect(self):
        if not self.gcs_is_up:
            raise GcsError(Cause.UNREACHABLE, "The GCS is down.")
        self._broken = asyncio.Event()
        yield self

    async def _call(self, name):
        self.calls.append(name)
        await asyncio.sleep(0.001)
        if self.before[name] and (action := self.before[name].pop(0)):
            action()

    async def until_broken(self):
        await self._broken.wait()
        raise GcsError(Cause.UNREACHABLE, "The GCS went away.")

    async def nodes(self):
        await self._call("nodes")
        return [raylet.node for raylet in self.raylets.values()]

    async def live_actors(self):
        await self._call("live_actors")
        return [actor for actor in self.actors.values() if actor.state is not ActorState.DEAD]

    async def actor(self, actor_id):
        await self._call("actor")
        return self.actors.get(actor_id)

    async def placement_groups(self):
        await self._call("placement_groups")
        return self.groups

    async def loads(self):
        await self._call("loads")
        return {key: raylet.load_seen_by_gcs for key, raylet in self.raylets.items()}

    async def load(self, node):
        await self._call("load")
        return self.raylets[node.id].load

    async def raylet_kills(self, node):
        return self.raylets[node.id].kills

    async def dump(self, node):
        await self._call(f"dump {node.id}")
        raylet = self.raylets.get(node.id)
        if raylet is None or raylet.fault == "hang":
            await asyncio.sleep(10)
            raise ReadError(Cause.UNREACHABLE, "Its agent did not answer in time.")
        if raylet.fault:
            raise raylet.fault
        return raylet.dump

    @contextlib.asynccontextmanager
    async def worker(self, node, worker_id):
        await self._call("worker row")
        yield Line(self, self.raylets[node.id].processes.get(worker_id))


@dataclass
class Line:
    world: World
    process: Process | None

    @property
    def written_off(self):
        return self.process is None

    async def ask(self):
        await self.world._call("ask")
        return self.process.says if self.process.alive and self.process.answers else None

    async def kill(self, actor_id):
        process = self.process
        self.world.kills.append((process, clock.now()))
        await self.world._call("kill")
        matches = process.says.actor_id == actor_id or not process.answers
        if process.alive and process.dies and matches:
            self.world.end(process)
