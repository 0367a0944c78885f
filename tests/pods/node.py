"""A one-node Kubernetes with a real kubelet and containerd, in namespaces with no way out."""

import contextlib
import json
import os
import resource
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.pods.cgroups import own_cgroups
from tests.support.control_plane import ControlPlane
from tests.support.tiers import TOOLS, program, require_root, unavailable
from tests.support.waiting import until

TIER = "real pods"
IMAGES = TOOLS / "images"
ADDRESS = "10.244.0.1"

CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""
BRIDGE = {
    "type": "bridge",
    "bridge": "cni0",
    "isGateway": True,
    "hairpinMode": True,
    "ipam": {
        "type": "host-local",
        "ranges": [[{"subnet": "10.244.0.0/24", "gateway": ADDRESS}]],
        "routes": [{"dst": "10.96.0.0/24"}],
    },
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    # Nothing outside the namespace can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/plugins-flex",
}
COREFILE = """.:53 {{
  bind {address}
  kubernetes cluster.local {{
    kubeconfig {kubeconfig} test
    ttl 1
  }}
}}
"""


def images_are_built():
    """Waits for a build that is under way."""
    if IMAGES.exists():
        subprocess.run(["flock", IMAGES / "lock", "true"], check=True)
    names = ("pause", "ray", "ray-lease-reaper")
    return all((IMAGES / f"{name}.inputs").exists() for name in names)


class KubeNode(ControlPlane):
    address = ADDRESS
    server_names = ("10.96.0.1", "kubernetes.default.svc")
    api_server_flags = (
        "--kubelet-preferred-address-types=InternalIP",
        # The controller that would lift the taint does not run.
        "--disable-admission-plugins=TaintNodesByCondition",
    )

    def __init__(self, folder):
        require_root(TIER)
        for name in ("containerd", "runc", "catatonit", "iptables", "conntrack"):
            program(TIER, name)
        program(TIER, "kubelet", "kube")
        if not images_are_built():
            unavailable(TIER, "its images have not been built: run scripts/build-test-images")
        super().__init__(folder)
        self._sandbox = contextlib.ExitStack()

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._sandbox.close()
        shutil.rmtree(self.folder / "var-lib", ignore_errors=True)

    def ctr(self, *arguments):
        """A command line. Unlike `kubectl exec`, it works while the API server is down."""
        inside = ["nsenter", f"--target={self._init}", "--mount", "--pid"]
        return [*inside, "ctr", "--namespace=k8s.io", *arguments]

    def logs(self, pod, container):
        """Of every start of that container, from the node's files."""
        metadata = pod["metadata"]
        name = f"{metadata['namespace']}_{metadata['name']}_{metadata['uid']}"
        files = sorted((self.folder / "var-log/pods" / name / container).glob("*.log"))
        lines = (line for file in files for line in file.read_text().split("\n")[:-1])
        return [line.split(" ", 3)[-1] for line in lines]

    def start_kuberay(self, binary):
        """It calls each RayService's head by its name in the cluster's DNS."""
        (self.folder / "resolv.conf").write_text(f"nameserver {ADDRESS}\n")
        script = 'mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
        enter = (*self.enter, "unshare", "--mount", "sh", "-c", script, "-")
        self._spawn("kuberay", "--enable-leader-election=false", path=binary, enter=enter)

    def start_redis(self):
        flags = ("--bind", ADDRESS, "--protected-mode", "no")
        self._spawn("redis", *flags, path=program(TIER, "redis-server"))

    def _start(self):
        self._start_sandbox()
        super()._start()
        (self.folder / "api-server-is-up").touch()
        shared = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._spawn("kube-scheduler", *shared)
        self._spawn(
            "kube-controller-manager",
            *shared,
            f"--root-ca-file={self.ca_file}",
            "--service-account-private-key-file=signing.key",
            f"--flex-volume-plugin-dir={self.folder}/flex",
            # The one node must not be given up on during an outage of the API server.
            "--controllers=*,-node-lifecycle-controller",
        )
        self._spawn("coredns", "-conf", "Corefile")
        until(self._node_is_ready, "the node", timeout=300)
        until(lambda: self.get("serviceaccount", "default"), "the default ServiceAccount")

    def _node_is_ready(self):
        assert self._holder.poll() is None, (self.folder / "sandbox.log").read_text()
        waited = self.kubectl("wait", "--for=condition=Ready", "node/node", check=False)
        return waited.returncode == 0

    def _start_sandbox(self):
        (self.folder / "cni").mkdir()
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [BRIDGE]}
        files = {
            "cni/pods.conflist": json.dumps(network),
            "containerd.toml": CONTAINERD.format(folder=self.folder),
            "kubelet.json": json.dumps(KUBELET),
            "Corefile": COREFILE.format(address=ADDRESS, kubeconfig=self.kubeconfig),
        }
        for name, content in files.items():
            (self.folder / name).write_text(content)

        groups = self._sandbox.enter_context(own_cgroups(TIER))
        join = "".join(f"echo $$ > {shlex.quote(str(g / 'cgroup.procs'))}\n" for g in groups)
        spaces = "--net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc"
        script = shlex.quote(str(Path(__file__).with_name("sandbox.sh")))
        env = self._environment() | {"IMAGES": str(IMAGES)}
        env["PATH"] = f"{TOOLS}/kube/bin{os.pathsep}/usr/sbin:/usr/bin:/sbin:/bin"
        with (self.folder / "sandbox.log").open("w") as log:
            self._holder = subprocess.Popen(
                ["sh", "-ec", f"{join}exec unshare {spaces} catatonit -- {script}"],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        # Ending it ends its PID namespace, and with that every pod, mount and link.
        self._sandbox.callback(self._holder.wait)
        self._sandbox.callback(self._holder.kill)

        def network_is_up():
            assert self._holder.poll() is None, (self.folder / "sandbox.log").read_text()
            return (self.folder / "network-is-up").exists()

        until(network_is_up, "the node's network")
        self._init = psutil.Process(self._holder.pid).children()[0].pid
        self.enter = ("nsenter", f"--target={self._init}", "--net")
