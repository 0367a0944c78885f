"""Starts and stops the playground: an API server, the operator, and each team's Ray cluster."""

import contextlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lease_reaper.demo.cluster import INTERRUPTED, DemoError, free_port
from lease_reaper.demo.scenario import Scenario
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session
from lease_reaper.reports.gpu_usage import day_of
from lease_reaper.scanner.allocation import AllocationReader
from tests.kube.site import CONTAINER, REPORTS_API, cluster_spec, control_plane
from tests.playground.made_up_usage import week_before
from tests.playground.teams import TEAMS, job_environment
from tests.support import chart, kuberay, product
from tests.support.control_plane import MINIMAL_RAY_CRDS, ControlPlane
from tests.support.kubelet import kubelet
from tests.support.local_ray import QUICK, QUICK_DUMPS, LeanCluster
from tests.support.setup_failures import SetupFailed
from tests.support.stand_in_cards import StandInCards, card
from tests.support.waiting import eventually, until

WORKER_GROUP = "gpu-workers"
NODE = "this-machine"
# The operator's usual minutes become seconds, so that there is something to see at once.
SETTINGS = QUICK | {
    "use_window_seconds": 5,
    "idle_gpu_seconds": 10,
    "gpu_report_interval_seconds": 2,
    "usage_interval_seconds": 10,
}
_RBAC = ("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")


@dataclass
class Playground:
    """A running playground."""

    plane: ControlPlane
    operator: product.Service
    # Each team's cluster, by the name of its namespace.
    rays: dict[str, Scenario]
    # The administrator's kubeconfig, and the token that both Ray clusters take.
    env: dict[str, str]

    def gpu_report(self, team):
        path = f"{REPORTS_API}/namespaces/{team.name}/gpureports/{team.cluster}"
        return (self.plane.read(path) or {}).get("status", {})


@contextlib.contextmanager
def playground(folder, say=lambda _: None):
    """Yield a `Playground` once its reports show all its work. `say` is told of each step.

    Start it before Playwright, beside whose event loop the stand-in kubelet cannot start its own.
    """
    folder = Path(folder)
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Reserve this process's ports before any thread asks for one.
    free_port()
    with contextlib.ExitStack() as stack:
        clusters = [
            stack.enter_context(LeanCluster(system_config=QUICK_DUMPS, env=auth)) for _ in TEAMS
        ]
        say("Starting an API server and two Ray clusters.")
        with _threads() as pool:
            starting = [
                pool.submit(_start_ray, *x, folder) for x in zip(TEAMS, clusters, strict=True)
            ]
            plane = stack.enter_context(control_plane(folder, ray_crds=MINIMAL_RAY_CRDS))
            stack.enter_context(kubelet(plane, NODE))
            say("Starting the operator.")
            operator = stack.enter_context(_operator(plane, folder))
            say("Starting the teams' work, and failing over one head to make a leak.")
            rays = {team.name: x.result() for team, x in zip(TEAMS, starting, strict=True)}
        for team in TEAMS:
            _register(plane, team, rays[team.name])
        say("Waiting for the operator to measure the GPUs.")
        fleet = Playground(plane, operator, rays, {"KUBECONFIG": str(plane.kubeconfig), **auth})
        eventually(lambda: _check_reports(fleet), timeout=180)
        yield fleet


@contextlib.contextmanager
def _threads():
    """A pool whose threads stop waiting for Ray as soon as the main thread fails."""
    pool = ThreadPoolExecutor()
    try:
        yield pool
    except DemoError as error:
        # The operator does not know the clusters yet, so it cannot be the cause.
        raise SetupFailed(str(error)) from error
    finally:
        INTERRUPTED.set()
        pool.shutdown()
        INTERRUPTED.clear()


def _start_ray(team, cluster, folder):
    cards = StandInCards(folder / team.name, team.gpus, team.model, period_seconds=1)
    cluster.start_head()
    node = cluster.add_node(cpus=4, gpus=team.gpus, env=cards.env)
    ray = Scenario(cluster, node, job_environment(team.user, team.job))
    readings = team.start_work(ray)

    async def readings_by_slot(client, _):
        [account] = (await AllocationReader(Session(client, Tuning()), "GPU", 1).read()).nodes
        placed = [x for x in account.holders if x.name in readings and x.devices]
        is_whole = len(placed) == len(readings)
        return is_whole and {slot: readings[x.name] for x in placed for slot in x.devices}

    by_slot = until(lambda: ray.read(readings_by_slot), "Ray to say which cards the work has")
    cards.show(*(by_slot.get(slot, card()) for slot in range(team.gpus)))
    return ray


@contextlib.contextmanager
def _operator(plane, folder):
    """Run the operator in `audit`, with only the rights that the chart gives it."""
    objects = chart.render({"leaderElectionEnabled": False})
    plane.apply(_namespace(chart.NAMESPACE), *chart.of_kind(objects, *_RBAC))
    kubeconfig = plane.service_account_kubeconfig(chart.NAMESPACE, chart.NAME)
    env = chart.operator_environment(objects) | {"KUBECONFIG": str(kubeconfig)}
    operator = product.Service(folder, "operator", env=env, **SETTINGS)
    try:
        yield operator
    finally:
        # The API server is about to go too, so a graceful stop would save nothing.
        operator.process.kill()
        operator.process.wait()


def _register(plane, team, ray):
    """Make the objects that KubeRay would have made for a team's cluster, and its past week."""
    local = ray.cluster
    with_gpus = {**CONTAINER, "resources": {"limits": {"nvidia.com/gpu": str(team.gpus)}}}
    worker = {"spec": {"containers": [with_gpus]}}
    head = {"spec": {"containers": [{**CONTAINER, "env": kuberay.token_from(team.cluster)}]}}
    sizes = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), 1)
    group = {"groupName": WORKER_GROUP, **sizes, "template": worker}
    spec = cluster_spec(local.port, workerGroupSpecs=[group])
    _, cluster, *_ = plane.apply(
        _namespace(team.name, team=team.name),
        kuberay.ray_object("RayCluster", team.cluster, spec, team.name),
        kuberay.secret(team.cluster, team.name, auth_token=local.env["RAY_AUTH_TOKEN"]),
        *week_before(day_of(time.time()), team),
    )
    worker |= {"metadata": {"labels": {"ray.io/group": WORKER_GROUP}}}
    pods = [kuberay.pod_of(cluster, "worker", worker), kuberay.pod_of(cluster, "head", head)]
    pods = [pod | {"spec": pod["spec"] | {"nodeName": NODE}} for pod in pods]
    for pod, ip in zip(plane.apply(*pods), (ray.node.ip, local.head.ip), strict=True):
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}
        plane.set_status("pod", pod["metadata"]["name"], status, team.name)


def _namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def _check_reports(fleet):
    if fleet.operator.process.poll() is not None:
        raise RuntimeError(f"The operator has exited: {fleet.operator.output[-2000:]}")
    for team in TEAMS:
        report = fleet.gpu_report(team)
        states = {state: n for state, n in report.get("gpus", {}).items() if n and state != "total"}
        found = states, report.get("waitingCount"), report.get("complete")
        assert found == (team.states, team.waiting, True), f"{team.cluster} shows {report}"
