"""The killers that the soak compares. Each is a context manager, and knows the pids it killed."""

import contextlib
import threading
from collections import Counter

import psutil

from benchmarks.soak.leaks import LeakedBundle, OrphanedTasks, StaleLeases, Strays, Zombie
from lease_reaper.demo.cluster import free_port
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SIDECAR_PORT
from tests.kube.site import ENFORCE, Site, control_plane
from tests.support import kuberay
from tests.support.local_ray import QUICK
from tests.support.product import Service

# The reaper runs in this Unix group, so that a firewall rule can pick out its packets.
GROUP = 4242
IN_THE_GROUP = ("setpriv", f"--regid={GROUP}", "--clear-groups")


class Killer(contextlib.ExitStack):
    # The leaks that this killer is expected to cure.
    cures = (StaleLeases,)

    def __init__(self, stage):
        super().__init__()
        self.stage = stage
        self._lives = []

    @property
    def killed(self):
        return {pid for life in self._lives for pid in life.killed_pids()}

    @property
    def reaps(self):
        """Count the reaps by kind. A leak counts once, however many reapers claim it."""
        lines = (line["finding"] for life in self._lives for line in life.logged("finding"))
        reaped = {(x["kind"], x["subject"]) for x in lines if x["outcome"] == "reaped"}
        return Counter(kind for kind, _ in reaped)

    @property
    def breakers_opened(self):
        return sum(len(life.logged("breaker-opened")) for life in self._lives)

    def crash(self):
        pass

    def head_lost(self):
        pass

    def node_joined(self, node, node_type="worker"):
        pass

    def _keep(self, life):
        self._lives.append(life)
        self.callback(self._end, life)
        return life

    def _end(self, life):
        life.process.kill()
        life.process.wait()
        assert "Traceback" not in life.output, life.output


class Watch(Killer):
    """`lease-reaper watch --enforce`, on default settings."""

    cures = (StaleLeases, OrphanedTasks, Zombie, LeakedBundle)

    def __enter__(self):
        self._start()
        return self

    def crash(self):
        self._end(self._lives[-1])
        self._start()

    def _start(self):
        cluster = self.stage.cluster
        arguments = ("watch", "--address", cluster.address, "--enforce")
        opted_in = {"reap_unresponsive_workers": True, "enter": IN_THE_GROUP}
        self._keep(Service(cluster.folder, *arguments, env=cluster.env, **opted_in))


class Operator(Killer):
    """Two replicas, a sidecar per worker node and a real API server, on default grace periods."""

    cures = (*Watch.cures, Strays)

    def __enter__(self):
        stage, folder = self.stage, self.stage.cluster.folder
        (folder / "kube").mkdir()
        self._site = site = Site(self.enter_context(control_plane(folder / "kube")), folder)
        self._cluster = site.stand_for(stage.nodes[0], annotations=ENFORCE)
        site.pod(self._cluster, "worker", stage.nodes[1].node.ip)
        site.kubectl("label", "pods", "--selector=ray.io/node-type=worker", f"{SIDECAR_LABEL}=true")
        self._replicas = [self._start(f"127.0.0.1:{free_port()}") for _ in range(2)]
        for ray, replica in zip(stage.nodes, self._replicas, strict=True):
            settings = {"namespace": site.namespace, "cluster": "ray", "operator_url": replica.url}
            settings |= {"ray_temp_dir": ray.node.folder, "device_patterns": stage.device}
            self._keep(
                Service(folder, "sidecar", listen=f"{ray.node.ip}:{SIDECAR_PORT}", **settings)
            )
        return self

    def crash(self):
        """Crash the leader, and start a new replica in its place."""
        for leader in [each for each in self._replicas if each.metric("leader")]:
            self._end(leader)
            self._replicas.remove(leader)
            self._replicas.append(self._start(leader.listen))

    def head_lost(self):
        self._site.kubectl("delete", "pods", "--selector=ray.io/node-type=head")

    def node_joined(self, node, node_type="worker"):
        self._site.pod(self._cluster, node_type, node.ip, kuberay.token_from("ray"))

    def _start(self, listen):
        # An empty setting has its default.
        settings = dict.fromkeys(QUICK, "") | {"listen": listen, "enter": IN_THE_GROUP}
        settings |= {"reap_unresponsive_workers": True, "reap_orphan_children": True}
        settings |= {"leader_election_namespace": self._site.namespace}
        return self._keep(self._site.operator({"leaderElectionEnabled": True}, **settings))


class Workaround(Killer):
    """SIGKILL for every worker of this cluster that is titled `ray::IDLE`, every 20 s."""

    killed = frozenset()

    def __enter__(self):
        stopped = threading.Event()
        self.callback(stopped.set)
        threading.Thread(target=self._run, args=[stopped], daemon=True).start()
        return self

    def _run(self, stopped):
        while not stopped.wait(20):
            running = [node for node in self.stage.cluster.nodes if node.launched]
            for process in (each for node in running for each in node.processes()):
                with contextlib.suppress(psutil.Error):
                    if process.cmdline()[:1] == ["ray::IDLE"]:
                        process.kill()
                        self.killed |= {process.pid}


KILLERS = {"operator": Operator, "watch": Watch, "workaround": Workaround}
