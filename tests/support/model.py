"""A model of a GCS, raylets and workers on a virtual clock, for faults too hard to cause in Ray.

`Cluster` is the state of Ray. A `World` is a cluster with one scanner beside it, which is what the
scripted tests need.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from lease_reaper.kinds.registry import remote_kinds
from lease_reaper.model.autoscaler import Activity, Autoscaler
from lease_reaper.model.dump import Dump, Grant, Lease
from lease_reaper.model.facts import (
    Actor,
    ActorState,
    Bundle,
    Demand,
    Gcs,
    Load,
    Node,
    PlacementGroup,
    WorkerRow,
    WorkerStats,
)
from lease_reaper.model.last_use import RecordedTask
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.resources import Name, added, shape, without_memory
from lease_reaper.model.tuning import Tuning
from lease_reaper.raycluster.death_cause import reaper_named_in
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events
from lease_reaper.scanner.cluster import ClusterScanner
from tests.support.connection import ScriptedConnection
from tests.support.gcs_link import GcsLink

GPU = {"GPU": 1, "CPU": 1}
JOB = "01000000"
PERIOD = 10


@dataclass(eq=False)
class Process:
    """A worker process. It holds its lease unless it is in the idle pool."""

    raylet: "Raylet"
    lease: Lease
    says: WorkerStats
    answers: bool = True
    # The worker answers its raylet, but no reaper can reach it.
    firewalled: bool = False
    dies: bool = True
    # False for a ghost lease: the process is gone, but its lease remains.
    exists: bool = True
    # The raylet's connection to a silent worker has failed, so its calls no longer hang.
    given_up_on: bool = False
    pooled: bool = False
    # The worker was started in advance, so its row in the GCS has no job.
    prestarted: bool = False
    # The worker waits in `ray.get`. It has given its CPUs back, and the dump leaves it out.
    blocked: bool = False
    # For a task's lease: who asked for it, and what it runs. For an owner: its unfinished tasks.
    owner: "Process | None" = None
    task_id: str | None = None
    owns: set = field(default_factory=set)
    # The tasks that this worker owns and that have no lease yet.
    waits_for: list = field(default_factory=list)
    started: float = field(default_factory=clock.now)

    @property
    def id(self):
        return self.says.id

    @property
    def alive(self):
        return self.id in self.raylet.processes

    @property
    def is_cut_off(self):
        return not self.exists or (self.given_up_on and not self.answers)

    @property
    def stats(self):
        held = without_memory(self.lease.resources) if self.says.is_at_work else {}
        groups = (Name.parse(name).group_id for name in self.lease.resources if held)
        known = {"pid": self.lease.pid, "language": self.lease.language}
        return replace(self.says, **known, resources=held, group_id=next(groups, None))

    @property
    def resources(self):
        return self.lease.resources

    @property
    def holds(self):
        held = {} if self.pooled else self.lease.resources
        return {name: x for name, x in held.items() if not (self.blocked and "CPU" in name)}

    def finish(self):
        """End the worker's task. An owner that is alive would then give the lease back."""
        self.owner.owns.discard(self.task_id)
        self.blocked = False
        self.become(tasks_running=0)

    def become(self, **changes):
        self.says = replace(self.says, **changes)


@dataclass(eq=False)
class Raylet:
    node: Node
    processes: dict = field(default_factory=dict)
    # Requests of a dead GCS, each granted when a lease ends.
    stale_requests: list = field(default_factory=list)
    live_requests: list = field(default_factory=list)
    # More entries for its load, such as requests with labels or with a backlog.
    demands: list = field(default_factory=list)
    link: GcsLink = field(default_factory=GcsLink)
    kills: bool = True
    # Overrides for the `available` and `total` of the raylet's load, for tests of advice.
    resources: dict = field(default_factory=dict)
    # `in_dumps` overrides fields of later dumps. `fault` is an error for a fetch to raise, or
    # "hang".
    in_dumps: dict = field(default_factory=dict)
    fault: object = None
    frozen: bool = False
    dump: Dump | None = None
    # The most workers that a dump lists. It takes the oldest first.
    cap: int = 129
    gcs_restarts: int = 0
    # False once the raylet has missed a new GCS's announcement. It then learns of no death.
    subscribed: bool = True
    # The resources reserved for each placement group, by the group's id.
    bundles: dict = field(default_factory=dict)
    # Grants whose workers have not started, and grants that the raylet still counts although Ray
    # has killed their workers.
    starting: list = field(default_factory=list)
    overcounted: list = field(default_factory=list)
    # Resources that are in use and have no known holder.
    lost: list = field(default_factory=list)

    @property
    def amounts(self):
        """The raylet's total and free amounts. Tests may lease more than the total."""
        held = [each.holds for each in self.processes.values()]
        held += [grant.resources for grant in self.starting]
        used = added([*held, *self.bundles.values(), *self.lost])
        total = dict.fromkeys(used, 0) | self.node.resources
        for group_id, reserved in self.bundles.items():
            for index in ("", "0_"):
                named = (reserved | {"bundle": 1000}).items()
                total |= {f"{name}_group_{index}{group_id}": amount for name, amount in named}
        return total, {name: amount - used.get(name, 0) for name, amount in total.items()}

    @property
    def load(self):
        total, free = self.amounts
        queued = Counter(map(shape, self.stale_requests + self.live_requests))
        demands = [Demand(key, ready=count) for key, count in queued.items()] + self.demands
        return Load(queued, demands=demands, **{"total": total, "available": free} | self.resources)

    def ask(self, resources=GPU):
        """Add a live request to the raylet's queue."""
        self.live_requests.append(resources)

    def exists(self, pid):
        """Whether a process exists. This lets a raylet stand in for a sidecar's process table."""
        return any(each.lease.pid == pid and each.exists for each in self.processes.values())

    def write_dump(self, period=PERIOD):
        if self.frozen:
            return
        workers = list(self.processes.values())
        granted = (each.lease for each in workers if not (each.pooled or each.says.actor_id))
        grants = [Grant(lease.function, without_memory(lease.resources)) for lease in granted]
        total, free = self.amounts
        dump = Dump(
            self.node.id,
            str(clock.now()),
            tuple(each.lease for each in workers[: self.cap] if not (each.pooled or each.blocked)),
            queued=len(self.stale_requests + self.live_requests + self.starting),
            starting=len(self.starting),
            workers=len(workers),
            idle_workers=sum(each.pooled for each in workers),
            gcs_restarts=self.gcs_restarts,
            written=clock.now(),
            period=period,
            next_due=clock.now() + period + 0.05,
            total=total,
            free=free,
            grants=[*grants, *self.starting, *self.overcounted],
        )
        self.dump = replace(dump, **self.in_dumps)


class Cluster:
    def __init__(self):
        self.gcs = Gcs("cluster", "1")
        self.raylets = {}
        self.dump_period = PERIOD
        self.actors = {}
        self.groups = []
        # Ray's task events by state, and whether each job has finished.
        self.task_events, self.jobs = {}, {}
        # Ray's record of tasks, which begins with a driver, and the Jobs API's record of jobs.
        self.recorded_tasks, self.submissions = [RecordedTask(1)], {}
        # What each node's agent reads from its GPUs, by node id.
        self.cards = {}
        self.autoscaler, self.activity = Autoscaler(), Activity()
        # What Kubernetes says of the cluster, and each worker's `OwnedObjects` by its id.
        self.kubernetes, self.objects = None, {}
        # The ids of nodes that the GCS has as dead, though their raylets run.
        self.unlisted = set()
        # The exit detail of each worker that the GCS has as dead.
        self.dead = {}
        self.gcs_is_up = True
        self.broken = asyncio.Event()
        # Each kill that was sent, as the process and the time.
        self.kills = []
        # The worker ids of each publication of deaths, and the group of each release of bundles.
        self.notices, self.releases = [], []
        # The raylets that were told to subscribe again.
        self.resubscribed = []
        # An old Ray cannot publish deaths or release bundles, and cannot confirm a kill.
        self.is_old = False
        self.head_starts = [1000]
        self._ended = {}
        self._ids = itertools.count(100)
        self._workers = {}
        self._dumping = False
        self.head = self.add_node(is_head=True, started=1000)

    def new_id(self):
        """Return a hex id whose first digits differ from those of every other id."""
        return f"{next(self._ids):06d}".ljust(32, "a")

    def add_node(self, *, started=0, **fields):
        """Add a node. By default it is older than the head, and so has outlived a GCS."""
        number = next(self._ids)
        address = f"10.0.{number // 250}.{number % 250 + 1}"
        node = Node(self.new_id(), address, resources=GPU, started=started, **fields)
        raylet = self.raylets[node.id] = Raylet(node)
        if self._dumping:
            raylet.write_dump(self.dump_period)
        return raylet

    def orphan(self, raylet, resources=GPU, function="Model.__init__", language="PYTHON", **says):
        lease = Lease(language, function, next(self._ids), self.new_id(), resources)
        process = Process(raylet, lease, WorkerStats(lease.worker_id, **says))
        raylet.processes[process.id] = self._workers[process.id] = process
        return process

    def grant(self, raylet, queue):
        """Give a worker to the first request in the queue."""
        return self.orphan(raylet, queue.pop(0))

    def healthy_actor(self, raylet, **options):
        process = self.orphan(raylet, **options)
        self.start_actor_on(process)
        return process

    def start_actor_on(self, process):
        # An actor's id ends with its job's.
        new_id = self.new_id()[:-8] + (process.says.job_id or "a" * 8)
        process.become(actor_id=process.says.actor_id or new_id, tasks_run=1)
        self.bind(process, process.says.actor_id, ActorState.ALIVE)

    def bind(self, process, actor_id, state):
        self.actors[actor_id] = Actor(actor_id, state, process.id, process.raylet.node.id)

    def zombie(self, raylet):
        process = self.healthy_actor(raylet)
        self.bind(process, process.says.actor_id, ActorState.DEAD)
        return process

    def idle_worker(self, raylet, **says):
        process = self.orphan(raylet, **says)
        process.pooled = True
        return process

    def owner(self, raylet, job_id=JOB):
        return self.healthy_actor(raylet, resources={}, job_id=job_id)

    def task(self, raylet, owner, resources=GPU, *, runs=True):
        """Lease a worker for a task. If `runs` is false, the worker has not been sent the task."""
        says = {"tasks_run": 1, "tasks_running": 1, "job_id": owner.says.job_id} if runs else {}
        process = self.orphan(raylet, resources, "train", **says)
        process.owner, process.task_id = owner, self.new_id()
        owner.owns.add(process.task_id)
        return process

    def die_unheard(self, owner):
        """End an owner during a failover. The raylets subscribe too late to learn of its death."""
        self.bind(owner, owner.says.actor_id, ActorState.DEAD)
        self.end(owner)
        self._ended[owner.id] = self.head.node.started - 5
        for raylet in self.raylets.values():
            raylet.gcs_restarts += raylet.node.started < self.head.node.started

    def group(self, raylet, resources=GPU, state="CREATED"):
        """Add a placement group. Returns its id, and the resources of work that would fill it."""
        group_id = self.new_id().ljust(36, "0")
        self.groups.append(PlacementGroup(group_id, "", 0, [Bundle(0, raylet.node.id, resources)]))
        self.change_group(group_id, state=state)
        raylet.bundles[group_id] = resources
        inside = (resources | {"bundle": 0.001}).items()
        return group_id, {f"{name}_group_{group_id}": amount for name, amount in inside}

    def change_group(self, group_id, **changes):
        self.groups = [replace(x, **changes) if x.id == group_id else x for x in self.groups]

    def waiting_actor(self, raylet, resources=GPU, class_name="Model"):
        actor_id, state = self.new_id(), ActorState.PENDING_CREATION
        row = Actor(actor_id, state, None, raylet.node.id, "", resources, class_name)
        self.actors[actor_id] = row
        return actor_id

    def end(self, process, exit_detail=""):
        """End a worker. Returns the worker of the stale request that is granted next, if any."""
        raylet = process.raylet
        del raylet.processes[process.id]
        self.dead[process.id] = exit_detail
        self._ended[process.id] = self.head.node.started + 500
        return self.grant(raylet, raylet.stale_requests) if raylet.stale_requests else None

    def deliver_kill(self, process, actor_id, cause):
        """Apply a kill, and return whether it ended the worker.

        A silent worker gets SIGKILL, and leaves no death cause.
        """
        matches = process.says.actor_id == actor_id if process.answers else not process.given_up_on
        # A kill with no cause is the raylet dropping the worker, which ends any worker.
        matches = matches or not cause
        if ends := process.alive and process.dies and matches:
            self.end(process, cause if process.answers else "")
        return ends

    def deliver_notices(self, worker_ids):
        """Apply death notices, and return the workers that end. Raylets do not verify a notice."""
        owned = (x for x in self._workers.values() if x.owner and x.owner.id in worker_ids)
        owned = (each for each in owned if each.raylet.subscribed)
        ended = [each for each in owned if each.alive and each.dies and not each.pooled]
        for process in ended:
            self.end(process)
            grant = Grant(process.lease.function, without_memory(process.lease.resources))
            process.raylet.overcounted.append(grant)
        return ended

    def deliver_release(self, raylet, group_id):
        """Release a placement group's bundles, and return the workers inside, which are killed."""
        inside = [x for x in raylet.processes.values() if group_id in str(x.lease.resources)]
        for process in inside:
            self.end(process)
        raylet.bundles.pop(group_id, None)
        return inside

    def worker(self, worker_id):
        return self._workers[worker_id]

    def row_of(self, worker_id):
        process = self.worker(worker_id)
        return WorkerRow(
            worker_id,
            worker_id in self.dead,
            process.raylet.node.id,
            reaped_by=reaper_named_in(self.dead.get(worker_id, "")),
            job_id=None if process.prestarted else process.says.job_id,
            is_driver=not process.says.runs_tasks,
            ended=self._ended.get(worker_id, 0),
            started=process.started,
        )

    def rows(self):
        return [self.row_of(worker_id) for worker_id in self._workers]

    def break_connection(self):
        self.broken.set()
        self.broken = asyncio.Event()

    def restart_gcs(self, **differences):
        self.gcs = replace(self.gcs, **differences)
        self.break_connection()

    def replace_head(self):
        del self.raylets[self.head.node.id]
        self.head = self.add_node(is_head=True, started=self.head.node.started + 1000)
        self.head_starts.append(self.head.node.started)

    def fail_over(self):
        """Replace the head and keep the GCS's pid, as often happens in a pod."""
        self.replace_head()
        self.break_connection()

    async def write_dumps(self):
        self._dumping = True
        while True:
            for raylet in self.raylets.values():
                raylet.write_dump(self.dump_period)
            await asyncio.sleep(self.dump_period)


class World(Cluster):
    """A cluster with one scanner beside it. It is also the scanner's source of policy."""

    def __init__(self):
        super().__init__()
        self.policy = Policy(Mode.ENFORCE)
        self.kinds = remote_kinds()
        self.processes = None
        self.calls = []
        self.events = []
        self.listeners = [self.events.append]
        # Actions by the name of a call. Each runs once: `before` when the next such call arrives,
        # and `after` while its reply is on the way.
        self.before = defaultdict(list)
        self.after = defaultdict(list)
        self._tasks = []

    def connect(self):
        return ScriptedConnection(self)

    async def refresh(self):
        await ScriptedConnection(self).request("refresh")

    def new_scanner(self, journal=None, **tuning):
        parts = self.kinds, self, Tuning(**tuning), self.listeners, journal, self.processes
        return ClusterScanner(lambda: self.connect(), *parts)

    def start(self, once=False, scanner=None, **options):
        self.scanner = scanner or self.new_scanner(**options)
        self.began = clock.now()
        if not self._tasks:
            self._tasks.append(asyncio.create_task(self.write_dumps()))
        self._tasks.append(self.scanner.start(once=once))
        return self._tasks[-1]

    async def run(self, seconds, **options):
        if not self._tasks:
            self.start(**options)
        await asyncio.sleep(seconds)
        return self.scanner.status()

    async def close(self):
        await tasks.cancel(*self._tasks)

    def in_the_last_check(self, call, action, skip=0):
        """Act at a call of the last check, which begins when the policy is refreshed."""
        self.before["refresh"].append(lambda: self.before[call].extend([*[None] * skip, action]))

    @property
    def outcomes(self):
        return [(each.outcome, each.hold) for each in self.scanner.status().findings]

    @property
    def reclaimed_gpus(self):
        reclaimed = self.scanner.status().tally.reclaimed
        return sum(amount for (_, name), amount in reclaimed.items() if name == "GPU")

    def changes_to(self, outcome: Outcome):
        changes = self.heard(events.FindingChanged)
        return [each.finding for each in changes if each.finding.outcome is outcome]

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def seconds_to_kill(self):
        return self.kills[0][1] - self.began
