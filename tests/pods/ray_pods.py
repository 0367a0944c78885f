"""Real Ray in pods. This stands in for KubeRay, unless KUBERAY_OPERATOR names its binary."""

import json
import os
import secrets
import shlex
import subprocess

from lease_reaper.demo import driver
from lease_reaper.demo.scenario import Scenario
from lease_reaper.model.errors import ReadError
from lease_reaper.raycluster.dump import parse_dump
from tests.support import kuberay
from tests.support.local_ray import LEAN_FLAGS, LEAN_START, QUICK_DUMPS
from tests.support.waiting import until

KUBERAY = os.environ.get("KUBERAY_OPERATOR")
DUMP = "/tmp/ray/session_latest/logs/debug_state.txt"


def manifest(name, store, annotations=None):
    def group(parameters, env, **more):
        env |= {"RAY_gcs_rpc_server_reconnect_timeout_s": "600", "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"PYTHONUNBUFFERED": "1"}
        container = {
            "name": "ray",
            "image": "localhost/ray:test",
            "env": [{"name": key, "value": value} for key, value in env.items()],
            "volumeMounts": [{"name": "store", "mountPath": "/store"}],
        }
        pod = {
            "containers": [container],
            "volumes": [{"name": "store", "hostPath": {"path": str(store)}}],
            "terminationGracePeriodSeconds": 1,
        }
        # With no default route Ray cannot work out its own address.
        own_ip = {"fieldRef": {"fieldPath": "status.podIP"}}
        container["env"] += [{"name": "POD_IP", "valueFrom": own_ip}]
        parameters |= {"node-ip-address": "$POD_IP", "object-store-memory": "80000000"}
        return {"rayStartParams": parameters, "template": {"spec": pod}, **more}

    config = shlex.quote(json.dumps(QUICK_DUMPS))
    head = group(
        {"num-cpus": "0", "include-dashboard": "false", "system-config": config},
        {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": "/store/gcs"},
    )
    sizes = {"replicas": 1, "minReplicas": 1, "maxReplicas": 1}
    workers = group({"num-cpus": "2", "num-gpus": "1"}, {}, groupName="gpu", **sizes)
    spec = {"rayVersion": "2.61.0", "authOptions": {"mode": "token"}}
    spec |= {"headGroupSpec": head, "workerGroupSpecs": [workers]}
    return kuberay.ray_object("RayCluster", name, spec, annotations=annotations)


def with_limits(spec, gpus=0):
    """Give a cluster's pods limits, from which the autoscaler works out a group's size."""
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        limits = {"cpu": "2", "memory": "4Gi"}
        limits |= {"nvidia.com/gpu": str(gpus)} if gpus and "groupName" in group else {}
        requests = {"cpu": "10m", "memory": "100Mi"}
        group["template"]["spec"]["containers"][0]["resources"] = {
            "requests": requests,
            "limits": limits,
        }
    return spec


def container_id(pod, name):
    statuses = pod["status"].get("containerStatuses", [])
    status = next((each for each in statuses if each["name"] == name), {})
    return (
        status["containerID"].partition("://")[2] if "running" in status.get("state", {}) else None
    )


def create(kube, pod, *, with_sidecar):
    """The webhook fails open within seconds. A pod that it missed in a stall is made anew."""

    def created():
        [stored] = kube.apply(pod)
        if "initContainers" in stored["spec"] or not with_sidecar:
            return stored
        kube.kubectl("delete", "--filename=-", stdin=json.dumps(pod))
        return None

    return until(created, "the webhook to add a sidecar")


class RayInPods(Scenario):
    def __init__(self, kube, body, *, with_sidecar=False):
        """`body` is a RayCluster or, under KubeRay, a RayJob or RayService that makes one."""
        self.kube, self.applied = kube, f"{body['kind']}/{body['metadata']['name']}"
        [self.body] = kube.apply(body)
        if body["kind"] != "RayCluster":
            made = f"--selector=ray.io/originated-from-cr-name={body['metadata']['name']}"
            [self.body] = until(lambda: kube.list("rayclusters", "default", made), "its cluster")
        self.name = self.body["metadata"]["name"]
        if not KUBERAY:
            token = kuberay.secret(self.name, auth_token=secrets.token_hex(16))
            kube.apply(token, kuberay.head_service(self.body))
            for node_type in ("head", "worker"):
                create(kube, self._pod(node_type), with_sidecar=with_sidecar)
        self.worker = self.running("worker")
        until(lambda: "Ray runtime started" in str(kube.logs(self.worker, "ray")), "Ray", 240)
        program = ["python", "-c", driver.PROGRAM.read_text()]
        given = self.body["spec"]["workerGroupSpecs"][0]["rayStartParams"]["node-ip-address"]
        address = given.replace("$POD_IP", self.worker["status"]["podIP"])
        arguments = [f"{self.name}-head-svc:6379", address]
        exec_in = ["tasks", "exec", "--exec-id=driver", container_id(self.worker, "ray")]
        log = kube.folder / f"{self.name}-driver.log"
        with log.open("w") as errors:
            command = kube.ctr(*exec_in, *program, *arguments)
            self._process = subprocess.Popen(command, stderr=errors, **driver.PIPES)
        self.driver = driver.Driver(self._process, log)

    def close(self):
        # A head that has crashed is one more failover, and explains much that is odd.
        for head in self.kube.list("pods", "default", "--selector=ray.io/node-type=head"):
            print(*self.kube.logs(head, "ray")[-15:], sep="\n")
        self.kube.kubectl("delete", self.applied, "--ignore-not-found")
        self.kube.kubectl("delete", "pods", f"--selector=ray.io/cluster={self.name}")
        self._process.communicate()

    def running(self, node_type, other_than=None):
        def found():
            selector = f"--selector=ray.io/cluster={self.name},ray.io/node-type={node_type}"
            pods = self.kube.list("pods", "default", selector)
            return next((p for p in pods if container_id(p, "ray") not in (None, other_than)), None)

        return until(found, f"the {node_type} pod", timeout=240, interval=1)

    def leak(self, holder, waiting, *, in_place=False):
        """Returns the orphan's pid."""
        self.queue(waiting)
        restarts = until(self.dump, "a dump").gcs_restarts
        head = self.running("head")
        if in_place:
            kill = self.kube.ctr("tasks", "kill", "--signal=KILL", container_id(head, "ray"))
            subprocess.run(kill, check=True)
        else:
            self.kube.kubectl("delete", "pod", head["metadata"]["name"])
            if not KUBERAY:
                self.kube.apply(self._pod("head"))
        new_head = self.running("head", other_than=container_id(head, "ray"))
        assert (new_head["metadata"]["uid"] == head["metadata"]["uid"]) == in_place
        until(lambda: (d := self.dump()) and d.gcs_restarts > restarts, "the new GCS", timeout=240)
        until(lambda: self.queued() == 2, "the request to be repeated")
        return self.release(holder)

    def alive(self, pid):
        return self.driver.run(f"import psutil\npsutil.pid_exists({pid})")

    def report(self):
        return self.kube.get("leasereport", self.name) or {"status": {}}

    def until_report(self, condition, what):
        return until(lambda: condition(self.report()["status"]), what, timeout=180, interval=1)

    def dump(self):
        try:
            return parse_dump(self.driver.run(f"open({DUMP!r}).read()").encode())
        except ReadError:
            return None

    def queued(self):
        return until(self.dump, "a dump").queued

    def _pod(self, node_type):
        spec, service = self.body["spec"], f"{self.name}-head-svc.default.svc.cluster.local:6379"
        group = spec["headGroupSpec"] if node_type == "head" else spec["workerGroupSpecs"][0]
        pod = kuberay.pod_of(self.body, node_type, group["template"])
        flags = " ".join(f"--{key}={value}" for key, value in group["rayStartParams"].items())
        role = "--head" if node_type == "head" else f"--address={service}"
        # A raylet crashes unless its agent is up in 15 s (ray-project/ray#65983). On busy cores it
        # is not, if four more programs load Ray at the same time.
        lean = shlex.join(["python", "-c", LEAN_START, "start", *LEAN_FLAGS])
        start = f"{lean} {role} --block {flags}"
        wait = f"until (</dev/tcp/{service.replace(':', '/')}) 2>/dev/null; do sleep 1; done; "
        ray = pod["spec"]["containers"][0]
        ray["command"] = ["/bin/bash", "-c", "--", start if node_type == "head" else wait + start]
        ray["env"] += kuberay.token_from(self.name)
        return pod
