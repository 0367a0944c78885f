"""Stories of the model's workers in a random history: leaks, and healthy work that looks leaked.

A story depends only on its own random generator, `chance`, and never on what a reaper does.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace

from lease_reaper.model.dump import Grant
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.runtime import clock
from tests.support.gcs_link import KEEPALIVE_TIMEOUT, SECONDS_TO_REPEAT_REQUESTS, Layout
from tests.support.model import GPU, JOB

# In seconds. A cut link can outlast every grace period. The default grace periods are meant to
# outlast a shutdown.
LONGEST_CUT, LONGEST_SHUTDOWN = 300, 35


@dataclass(eq=False)
class Loss:
    """A leak that is not a worker. It has the attributes of `Process` that the invariants read."""

    raylet: object
    id: str
    resources: dict
    lasts: object
    exists = True

    @property
    def alive(self):
        return self.lasts()


class Stories:
    def __init__(self, cluster):
        self.cluster = cluster
        # The time at which each true leak began. Every other worker is healthy.
        self.leaked_at = {}
        self._one_cut_at_a_time = defaultdict(asyncio.Lock)
        self.leaks = [self.stale_grant, self.zombie]
        # These leaks need no kill: see `Loss` and `Cluster.deliver_notices`.
        self.other_leaks = [self.orphaned_task, self.leaked_bundle, self.unknown_leak]
        self.other_lookalikes = [
            *(self.stream_of_tasks, self.blocked_task, self.stopped_owner),
            *(self.slow_environment, self.live_group),
        ]
        self.lookalikes = [self.slow_grant, self.slow_shutdown, self.silence, self.busy_worker]

    def worker(self, node, **says):
        """Start a worker with the lowest free pid, so that pids are reused all the time."""
        return self._with_lowest_pid(self.cluster.orphan(node, **says))

    def _with_lowest_pid(self, process):
        node = process.raylet
        taken = {each.lease.pid for each in node.processes.values()}
        process.lease = replace(process.lease, pid=min(set(range(1, 100)) - taken))
        return process

    def actor(self, node):
        process = self.worker(node)
        self.cluster.start_actor_on(process)
        return process

    def leak(self, process):
        self.leaked_at[process] = clock.now()
        return process

    def _end(self, process):
        if process.alive:
            self.cluster.end(process)

    async def stale_grant(self, node, chance):
        process = self.leak(self.worker(node))
        process.answers, process.given_up_on = chance.random() < 0.8, chance.random() < 0.5

    async def zombie(self, node, chance):
        process = self.actor(node)
        await asyncio.sleep(chance.uniform(0, 30))
        self.cluster.bind(self.leak(process), process.says.actor_id, ActorState.DEAD)

    async def slow_grant(self, node, chance):
        """The raylet grants a live request, and its reply is held up on the way to the GCS."""
        actor_id = self.cluster.waiting_actor(node)
        node.ask()
        await asyncio.sleep(chance.uniform(0, 20))
        cuts = [self._replies_stop, self._replies_lag, self._reply_is_lost_and_sent_again]
        if node.link.layout is Layout.NEW_RAY_WITH_TLS:
            cuts.append(self._only_grants_stop)
        async with self._one_cut_at_a_time[node]:
            process = await chance.choice(cuts)(node, chance)
            self.cluster.bind(process, actor_id, ActorState.PENDING_CREATION)
        await asyncio.sleep(chance.uniform(0, 200))
        process.become(actor_id=actor_id)
        self.cluster.start_actor_on(process)

    # One-way cuts, in which the GCS's calls still reach the raylet. Each method returns the worker
    # that the actor gets.

    def _grant(self, node):
        return self._with_lowest_pid(self.cluster.grant(node, node.live_requests))

    async def _replies_stop(self, node, chance):
        with node.link.delaying():
            await asyncio.sleep(chance.uniform(0, 2))
            process = self._grant(node)
            await asyncio.sleep(chance.choice([20, 100, LONGEST_CUT]) * chance.random())
        return process

    async def _replies_lag(self, node, chance):
        """Old replies keep arriving, while the reply with the grant is still on its way."""
        lag = chance.uniform(1, KEEPALIVE_TIMEOUT)
        with node.link.delaying(lag):
            await asyncio.sleep(lag)
            process = self._grant(node)
            await asyncio.sleep(lag)
        return process

    async def _reply_is_lost_and_sent_again(self, node, chance):
        """A new connection works for a moment, and stops as the GCS repeats its request."""
        process = await self._replies_stop(node, chance)
        node.link.reconnect()
        await asyncio.sleep(SECONDS_TO_REPEAT_REQUESTS)
        with node.link.delaying():
            await asyncio.sleep(chance.uniform(0, 100))
        return process

    async def _only_grants_stop(self, node, chance):
        """Only the polls are answered. If the raylet drops the connection, the lease goes stale."""
        with node.link.delaying(only_grants=True):
            process = self._grant(node)
            await asyncio.sleep(KEEPALIVE_TIMEOUT)
            if chance.random() < 0.5:
                return process
            self.leak(process)
            await asyncio.sleep(chance.uniform(0, 100))
        node.link.reconnect()
        return self.worker(node)

    async def slow_shutdown(self, node, chance):
        process = self.actor(node)
        await asyncio.sleep(chance.uniform(0, 60))
        state = chance.choice([ActorState.DEAD, ActorState.RESTARTING])
        self.cluster.actors[process.says.actor_id] = Actor(process.says.actor_id, state)
        process.answers = chance.random() < 0.5
        await asyncio.sleep(chance.uniform(0, LONGEST_SHUTDOWN))
        self._end(process)

    async def silence(self, node, chance):
        process = self.actor(node)
        process.answers, process.given_up_on = False, chance.random() < 0.5
        await asyncio.sleep(chance.uniform(0, 200))
        process.answers = True

    async def busy_worker(self, node, chance):
        process = self.worker(node, **chance.choice([{"tasks_running": 1}, {"owned": 1}]))
        await asyncio.sleep(chance.uniform(0, 200))
        self._end(process)

    # Tasks and bundles

    def _task(self, node, resources=GPU, **options):
        """Start a task whose owner is on the same node, so that the owner lasts as long."""
        owner = self.worker(node, resources={}, job_id=JOB)
        self.cluster.start_actor_on(owner)
        return self._with_lowest_pid(self.cluster.task(node, owner, resources, **options))

    async def orphaned_task(self, node, chance):
        if node.node.started > self.cluster.head.node.started:
            return
        task = self._task(node, runs=chance.random() < 0.7)
        task.blocked = task.says.tasks_running and chance.random() < 0.3
        published = len(self.cluster.notices)
        await asyncio.sleep(chance.uniform(0, 100))
        if len(self.cluster.notices) > published and not task.says.tasks_running:
            # It is too late to date the death back to the failover. The reaper has taken the idle
            # lease for an orphan, and has already published that failover's deaths.
            self._end(task)
            return
        self.cluster.die_unheard(task.owner)
        self.leak(task)
        if chance.random() < 0.5:
            await asyncio.sleep(chance.uniform(0, 200))
            task.finish()

    async def leaked_bundle(self, node, chance):
        group_id, inside = self.cluster.group(node)
        tenant = self.worker(node, resources=inside)
        self.cluster.start_actor_on(tenant)
        await asyncio.sleep(chance.uniform(0, 60))
        self.cluster.change_group(group_id, state="REMOVED")
        self.leak(Loss(node, f"bundles of {group_id}", GPU, lambda: group_id in node.bundles))
        await asyncio.sleep(chance.choice([0, chance.uniform(0, 300)]))
        self._end_actor(tenant)

    async def unknown_leak(self, node, chance):
        """Resources are lost in a way that only a person can cure, and a person finally does.

        The loss is never of CPUs alone, because a blocked task can hide those. See docs/safety.md.
        """
        lost, cured = chance.choice([{"GPU": 1}, {"TPU": 4}, {"licence": 0.5}]), []
        node.lost.append(lost)
        self.leak(Loss(node, "balance", lost, lambda: not cured))
        await asyncio.sleep(chance.uniform(200, 500))
        node.lost.remove(lost)
        cured.append(True)

    def _end_actor(self, process):
        self.cluster.bind(process, process.says.actor_id, ActorState.DEAD)
        self._end(process)

    async def stream_of_tasks(self, node, chance):
        """A worker runs a stream of tasks, and then joins the idle pool for a while."""
        worker = self._task(node, chance.choice([GPU, {"CPU": 1}]))
        for number in range(2, chance.randint(2, 60)):
            await asyncio.sleep(4)
            worker.become(tasks_run=number, tasks_running=chance.randint(0, 1))
        worker.finish()
        worker.pooled = True
        await asyncio.sleep(chance.uniform(0, 200))
        self._end(worker)

    async def blocked_task(self, node, chance):
        task = self._task(node)
        task.blocked = True
        await asyncio.sleep(chance.uniform(0, 300))
        self._end(task)

    async def stopped_owner(self, node, chance):
        """An owner is stopped, so its task's lease looks orphaned until the owner resumes."""
        task = self._task(node, runs=False)
        task.owner.answers = False
        await asyncio.sleep(chance.uniform(0, 300))
        task.owner.answers = True
        task.become(tasks_run=1, tasks_running=1)
        await asyncio.sleep(chance.uniform(0, 60))
        self._end(task)

    async def slow_environment(self, node, chance):
        grant = Grant(chance.choice(["train", "Slow.__init__"]), GPU)
        actor_id = grant.is_constructor and self.cluster.waiting_actor(node, class_name="Slow")
        node.starting.append(grant)
        await asyncio.sleep(chance.uniform(0, 300))
        node.starting.remove(grant)
        self.cluster.actors.pop(actor_id, None)

    async def live_group(self, node, chance):
        group_id, _ = self.cluster.group(node)
        await asyncio.sleep(chance.uniform(0, 300))
        self.cluster.change_group(group_id, state="REMOVED")
        await asyncio.sleep(chance.uniform(0, 20))
        node.bundles.pop(group_id, None)
