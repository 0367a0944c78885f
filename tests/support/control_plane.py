"""A real etcd and kube-apiserver on free loopback ports, with RBAC and an audit log.

They do not need root. No controller runs, so nothing is garbage-collected, no pod is scheduled, and
a test may write any pod's status. The pod tier adds the rest of a cluster around this class.

    with ControlPlane(tmp_path) as plane:
        plane.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "me"}})
        run_something(KUBECONFIG=plane.service_account_kubeconfig("default", "me"))
        assert plane.requests_by("default", "me") == []
"""

import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import trustme

from lease_reaper.demo.cluster import free_port
from tests.support.tiers import program
from tests.support.waiting import until

TIER = "Kubernetes API"
HELM_FOLDERS = {3: "helm3", 4: "kube"}
# KubeRay's own CRDs cost each API server 14 s of CPU time. The tests of discovery and reports, the
# chart and the pod tier use them. The other servers take the minimal ones.
MINIMAL_RAY_CRDS = Path(__file__).with_name("ray-crds.yaml")
RAY_CRDS = os.environ.get("KUBERAY_CRDS") or MINIMAL_RAY_CRDS

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


class ControlPlane:
    # A subclass overrides these to run inside a network of its own.
    address = "127.0.0.1"
    server_names = ()
    enter = ()
    api_server_flags = (
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",
    )

    def __init__(self, folder, *, ray_crds=RAY_CRDS):
        self.folder = Path(folder) / "control-plane"
        self.kubeconfig = self.folder / "admin.kubeconfig"
        self._ray_crds = ray_crds
        self._processes = {}

    def __enter__(self):
        self.folder.mkdir(parents=True)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._processes)):
            self._end(name)

    # Clients

    def run(self, *command, stdin=None, check=True, timeout=300):
        """Run a client as the administrator. It never sees the caller's home or kubeconfig."""
        done = subprocess.run(
            [*self.enter, *map(str, command)],
            env=self._environment(),
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and done.returncode), f"{command} failed:\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, **options):
        return self.run(program(TIER, "kubectl", "kube"), *arguments, **options)

    def helm(self, *arguments, major=4, **options):
        return self.run(program(TIER, "helm", HELM_FOLDERS[major]), *arguments, **options)

    def apply(self, *objects, manager="kubectl"):
        """Create or update objects, and return them as stored."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        flags = (
            "--server-side",
            "--force-conflicts",
            "--output=json",
            f"--field-manager={manager}",
        )
        stored = json.loads(self.kubectl("apply", *flags, "--filename=-", stdin=listed).stdout)
        return stored.get("items", [stored])

    def get(self, kind, name, namespace="default"):
        """One object, or None if it does not exist."""
        found = self.kubectl("get", kind, name, "-n", namespace, "--ignore-not-found", "-o=json")
        return json.loads(found.stdout or "null")

    def read(self, path):
        """Read one object by its API path. Polling with kubectl would take a fifth of a core."""
        trusted = ssl.create_default_context(cafile=self.ca_file)
        connection = http.client.HTTPSConnection(
            self.address, self._port, timeout=60, context=trusted
        )
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
            reply = connection.getresponse()
            text = reply.read()
        assert reply.status in (200, 404), text
        return json.loads(text) if reply.status == 200 else None

    def list(self, kind, namespace="default", *flags):
        found = self.kubectl("get", kind, "-n", namespace, "-o=json", *flags)
        return json.loads(found.stdout)["items"]

    def set_status(self, kind, name, status, namespace="default"):
        """Merge into an object's status, as the controller that is not running would."""
        patch = f"--patch={json.dumps({'status': status})}"
        self.kubectl(
            "patch", kind, name, "-n", namespace, "--subresource=status", "--type=merge", patch
        )

    def install_crds(self, path):
        self.kubectl("apply", "--server-side", "--filename", path)
        until(self._crds_are_served, f"the CRDs of {path}")

    def _crds_are_served(self):
        waited = self.kubectl("wait", "--for=condition=Established", "crd", "--all", check=False)
        return waited.returncode == 0

    # Identities

    def service_account_token(self, namespace, name):
        # The default of an hour is too short for the playground.
        created = self.kubectl("create", "token", name, "-n", namespace, "--duration=720h")
        return created.stdout.strip()

    def service_account_kubeconfig(self, namespace, name):
        """The path of a kubeconfig with a fresh token of an existing ServiceAccount."""
        path = self.folder / f"{namespace}.{name}.kubeconfig"
        self._write_kubeconfig(path, self.service_account_token(namespace, name), namespace)
        return path

    def requests_by(self, namespace, name):
        """A ServiceAccount's audit entries: verb, requestURI, objectRef, responseStatus."""
        # The last piece is empty, or a line that is still being written.
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        user = f"system:serviceaccount:{namespace}:{name}"
        return [entry for entry in map(json.loads, lines) if entry["user"].get("username") == user]

    # Processes

    def stop_api_server(self):
        self._end("kube-apiserver")

    def start_api_server(self):
        """Start the API server on the same port and store, and wait until it is ready."""
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self._port}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=signing.key",
            "--service-account-signing-key-file=signing.key",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-path=audit.log",
            *self.api_server_flags,
        )
        until(self._is_ready, "the API server", timeout=180, interval=0.5)

    def _is_ready(self):
        for name, process in self._processes.items():
            log = self.folder / f"{name}.log"
            assert process.poll() is None, f"{name} exited:\n{log.read_text()[-2000:]}"
        return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0

    def _start(self):
        self._port, client_port, peer_port = (free_port() for _ in range(3))
        self.url = f"https://{self.address}:{self._port}"
        self._etcd_url = f"http://127.0.0.1:{client_port}"
        self._write_credentials()
        (self.folder / "audit-policy.json").write_text(json.dumps(AUDIT_POLICY))
        self._spawn(
            "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        )
        self.start_api_server()
        until(lambda: self.get("namespace", "default"), "the default namespace")
        if self._ray_crds:
            self.install_crds(self._ray_crds)

    def _write_credentials(self):
        authority = trustme.CA()
        self.ca_file = self.folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        server = authority.issue_cert(self.address, *self.server_names, common_name="server")
        server.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self.folder / "signing.key")
        self._token = token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._write_kubeconfig(self.kubeconfig, token, "default")

    def _write_kubeconfig(self, path, token, namespace):
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))

    def _environment(self):
        return {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.kubeconfig),
        }

    def _spawn(self, name, *arguments, path=None, enter=None):
        command = [*(enter or self.enter), path or program(TIER, name, "kube"), *arguments]
        with (self.folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _end(self, name):
        # A graceful stop would wait a minute for open watches, and no state here needs saving.
        process = self._processes.pop(name)
        process.kill()
        process.wait()
