"""A Kubernetes cluster with one RayCluster, and the product's own operator and sidecars in it."""

import asyncio
import contextlib
import contextvars
import json
import logging
import random
from collections import Counter
from unittest import mock

import looptime
from aiohttp import web

from lease_reaper.controller.cluster import Connections
from lease_reaper.controller.operator import Operator
from lease_reaper.kube.api import CLUSTERS, LEASES, PODS, REPORTS
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner.cluster import ClusterScanner
from lease_reaper.settings import Settings
from lease_reaper.sidecar.kinds import sidecar_kinds
from lease_reaper.sidecar.policy import RemotePolicy
from lease_reaper.sidecar.scanner import sidecar_tuning
from lease_reaper.sidecar_contract import SIDECAR_LABEL
from lease_reaper.views.documents import findings_document
from tests.simulation.api_server import ApiClient, ApiServer
from tests.simulation.network import ApiLink, InjectedBug, RayLink, Weather
from tests.support import kuberay
from tests.support.model import Cluster
from tests.support.stories import Stories

NEED_A_REAL_PROC = ("lingering-worker", "orphan-child", "idle-device-holder")
PLACE = ("team", "ray")
OPERATOR = Settings(
    leader_election=True, leader_election_namespace="system", reap_unresponsive_workers=True
)
SIDECAR = Settings(operator_url="http://operator:8080", namespace=PLACE[0], cluster=PLACE[1])

_program = contextvars.ContextVar("program", default=None)


def on_virtual_time(main, seed=0):
    """Run a coroutine function on a virtual clock. The same seed always gives the same run."""

    def make_task(loop, coroutine, context=None, **options):
        task = asyncio.Task(coroutine, loop=loop, context=context, **options)
        if program := context.get(_program) if context else _program.get():
            program.tasks[task] = None
            task.add_done_callback(program.tasks.pop)
        return task

    def make_loop():
        loop = looptime.make_event_loop_class(asyncio.SelectorEventLoop)(start=0, noop_cycles=0)
        loop.set_task_factory(make_task)
        return loop

    random.seed(seed)
    with (
        mock.patch.multiple(clock, _EPOCH=1_800_000_000.0, wall_time=clock.now),
        asyncio.Runner(loop_factory=make_loop) as runner,
    ):
        return runner.run(main())


class Program:
    """A simulated process. It owns every task that it starts, and a crash ends them all at once."""

    def __init__(self):
        self.tasks = {}
        self.running = True

    def start(self, coroutine):
        context = contextvars.copy_context()
        context.run(_program.set, self)
        return asyncio.create_task(coroutine, context=context)

    def crash(self):
        self.running = False
        for task in list(self.tasks):
            task.cancel()


class Replica(Program):
    def __init__(self, platform):
        super().__init__()
        self.link = ApiLink(platform.weather)
        api = ApiClient(platform.api, self.link)
        connections = Connections(
            api,
            api.watch,
            open_ray=lambda target: RayLink(platform, self, target=target),
            ask_sidecar=platform.ask_sidecar,
        )
        self.operator = Operator(connections, OPERATOR)
        self.stopped = asyncio.Event()
        self.main = self.start(self.operator.run(self.stopped))

    @property
    def leads(self):
        return self.running and self.operator.election.leads()

    def findings(self):
        return findings_document(self.operator.statuses(), self.operator.why_not_scanning_all())


class Sidecar(Program):
    """A sidecar that runs every kind except those that need a real /proc."""

    def __init__(self, platform, raylet):
        super().__init__()
        self.raylet = raylet
        self.source = source = RemotePolicy(SIDECAR, platform.ask_operator)

        @contextlib.asynccontextmanager
        async def connect():
            source.raise_if_off()
            await source.introduce(raylet.node.id)
            async with RayLink(platform, self, only=raylet.node.id) as ray:
                yield ray

        kinds = [kind for kind in sidecar_kinds(source) if kind.name not in NEED_A_REAL_PROC]
        tuning = sidecar_tuning(SIDECAR)
        self.scanner = ClusterScanner(connect, kinds, source, tuning, processes=raylet)
        self.start(self._run())

    async def _run(self):
        self.scanner.start()
        await self.source.follow(lambda: self.scanner.prompt(reconnect=True))

    def findings(self):
        return findings_document({PLACE: self.scanner.status()})


class Platform(logging.Handler):
    """The simulated Kubernetes cluster, as an async context manager. It also collects the log."""

    def __init__(self, seed=0, mode="enforce"):
        super().__init__()
        self.weather = Weather(seed)
        self.api = ApiServer()
        self.ray = Cluster()
        self.stories = Stories(self.ray)
        self.replicas = []
        self.sidecars = {}
        # How many firewalls keep the operator from each node, and the sidecars from the operator.
        self.firewalls = Counter()
        self.killed_by = {}
        self.kill_observers = []
        # The workers that the raylets have ended on a death notice or a release of bundles.
        self.ended_by_ray = []
        self.remedy_observers = []
        self.records = []
        annotations = {"leasereaper.dev/mode": mode}
        body = kuberay.ray_object("RayCluster", PLACE[1], {}, PLACE[0], annotations)
        self._cluster = self.api.create(CLUSTERS, body)
        self.add_pod(self.ray.head)

    async def __aenter__(self):
        self._logger = logging.getLogger("lease_reaper")
        self._logger.addHandler(self)
        self._dumping = asyncio.create_task(self.ray.write_dumps())
        return self

    async def __aexit__(self, *_):
        for program in [*self.replicas, *self.sidecars.values()]:
            program.crash()
        await tasks.cancel(self._dumping)
        self._logger.removeHandler(self)

    def emit(self, record):
        self.records.append(record)

    # What KubeRay and people do

    def add_node(self, *, sidecar=False, **fields):
        raylet = self.ray.add_node(**fields)
        self.add_pod(raylet, sidecar)
        if sidecar:
            self.start_sidecar(raylet)
        return raylet

    def add_pod(self, raylet, sidecar=False):
        node_type = "head" if raylet.node.is_head else "worker"
        pod = kuberay.pod_of(self._cluster, node_type, {"spec": {"containers": [{"name": "ray"}]}})
        pod["metadata"]["name"] = raylet.node.id
        pod["metadata"]["labels"] |= {SIDECAR_LABEL: "true"} if sidecar else {}
        pod["status"] = {"phase": "Running", "podIPs": [{"ip": raylet.node.address}]}
        self.api.create(PODS, pod)

    def delete_pod(self, raylet):
        self.api.delete(PODS, self.api.get(PODS, PLACE[0], raylet.node.id))

    def touch_a_pod(self):
        """Change a pod's status, as the restart of a container would."""
        pod = self.api.list(PODS)[-1]
        status = {"name": "ray", "containerID": pod["metadata"]["resourceVersion"]}
        self.api.replace(PODS, pod | {"status": pod["status"] | {"containerStatuses": [status]}})

    def annotate(self, name, value):
        cluster = self.api.get(CLUSTERS, *PLACE)
        cluster["metadata"]["annotations"][f"leasereaper.dev/{name}"] = value
        self.api.replace(CLUSTERS, cluster)

    def start_replica(self):
        self.replicas.append(replica := Replica(self))
        return replica

    def start_sidecar(self, raylet):
        self.sidecars[raylet.node.address] = sidecar = Sidecar(self, raylet)
        return sidecar

    # What can be seen

    @property
    def running_replicas(self):
        return [replica for replica in self.replicas if replica.running]

    @property
    def leader(self):
        return next((replica for replica in self.replicas if replica.leads), None)

    @property
    def lease_holder(self):
        lease = self.api.get(LEASES, "system", OPERATOR.leader_election_name)
        return lease and lease["spec"]["holderIdentity"]

    @property
    def report(self):
        return (self.api.get(REPORTS, *PLACE) or {}).get("status", {})

    def condition(self, name):
        return kuberay.condition({"status": self.report}, name)

    @property
    def errors(self):
        return [record for record in self.records if record.levelno >= logging.ERROR]

    def kill_is_sent(self, reaper, process):
        self.ray.kills.append((process, clock.now()))
        for observe in self.kill_observers:
            observe(reaper, process)

    def remedy_is_sent(self, reaper, said_to_be_dead):
        for observe in self.remedy_observers:
            observe(reaper, said_to_be_dead)

    # HTTP between the operator and the sidecars

    async def ask_sidecar(self, host, key):
        await self.weather.delay(2)
        sidecar = self.sidecars.get(host)
        if not (sidecar and sidecar.running) or self.weather.happens(0.05):
            raise ReadError(Cause.UNREACHABLE, "no answer in time")
        return json.dumps(sidecar.findings()).encode()

    async def ask_operator(self, url, query):
        """Ask the operator through its Service, so that any replica may answer."""
        await self.weather.delay(2)
        if not self.running_replicas or self.firewalls["operator"] or self.weather.happens(0.05):
            raise ReadError(Cause.UNREACHABLE, "no answer in time")
        replica = self.weather.chance.choice(self.running_replicas)
        answering = replica.start(replica.operator.policy_endpoint.answer(query))
        # The sidecar may crash meanwhile, and then nobody reads the answer.
        answering.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([answering], timeout=5)
        if not answering.done() or answering.cancelled():
            answering.cancel()
            raise ReadError(Cause.UNREACHABLE, "no answer in time")
        try:
            return json.dumps(answering.result()).encode()
        except (web.HTTPException, InjectedBug) as error:
            raise ReadError(Cause.UNREACHABLE, repr(error)) from None
