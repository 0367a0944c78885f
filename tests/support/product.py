"""Runs `lease-reaper` as a user would: a process, its output, and its HTTP routes."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from lease_reaper.demo.cluster import free_port
from tests.support.waiting import until

COMMAND = (sys.executable, "-m", "lease_reaper")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(env=None, **settings):
    """Build an environment with none of the caller's kubeconfig, Ray token or settings."""
    named = {f"LEASE_REAPER_{name.upper()}": str(value) for name, value in settings.items()}
    return {"PATH": os.environ["PATH"], "HOME": "/nonexistent", **(env or {}), **named}


def run(*arguments, env=None, stdin="", command=COMMAND, **settings):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(env, **settings),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def scan(cluster, *flags, without="stale-request", **settings):
    """Run `scan`, and return its exit code and its JSON.

    Most scenarios keep stale requests queued for later tests, so that kind is left out by default.
    """
    arguments = ("scan", "--address", cluster.address, "--output", "json", *flags)
    done = run(*arguments, env=cluster.env, **settings)
    print(done.stderr)
    result = json.loads(done.stdout)
    result["findings"] = [each for each in result["findings"] if each["kind"] != without]
    return done.returncode, result


def outcomes(findings):
    return [(finding["kind"], finding["outcome"]) for finding in findings]


def get(url, token=None):
    """Return the HTTP status and the text. The status is None if nothing listens yet."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with _DIRECT.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def token_in(kubeconfig):
    return json.loads(Path(kubeconfig).read_text())["users"][0]["user"]["token"]


def total(exposition, name, **labels):
    """The sum of the samples that have these labels, or None if there are none."""
    families = text_string_to_metric_families(exposition)
    values = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"lease_reaper_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


class Service:
    """A running `watch`, `operator` or `sidecar` process."""

    def __init__(
        self, folder, *arguments, env=None, listen=None, enter=(), command=COMMAND, **settings
    ):
        self.listen = listen or f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.listen}"
        self._kubeconfig = (env or {}).get("KUBECONFIG") if arguments[0] == "operator" else None
        self._log = folder / f"{arguments[0]}-{free_port()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*enter, *command, *arguments, "--listen", self.listen],
                env=environment(env, **settings),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        try:
            until(lambda: self.get("/healthz")[0], "the reaper to listen")
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, failure, *_):
        killed = self.process.poll() == -9
        self.process.terminate()
        try:
            code = self.process.wait(60)
        finally:
            self.process.kill()
            print(self.output)
        if not failure and not killed:
            assert code == 0
            assert "Traceback" not in self.output

    @property
    def output(self):
        return self._log.read_text()

    def logged(self, event):
        lines = map(json.loads, self.output.split("\n")[:-1])
        return [line for line in lines if line.get("event") == event]

    def killed_pids(self):
        return [line["finding"]["pid"] for line in self.logged("kill")]

    def peer_ports(self):
        connections = psutil.Process(self.process.pid).net_connections()
        return {each.raddr.port for each in connections if each.raddr}

    def get(self, route, token=None):
        assert self.process.poll() is None, self.output
        return get(self.url + route, token)

    def metric(self, name, **labels):
        return total(self.get("/metrics")[1], name, **labels)

    def document(self):
        """Fetch `/findings`. An operator is sent its own token, which may read all its reports."""
        token = self._kubeconfig and token_in(self._kubeconfig)
        return json.loads(self.get("/findings", token)[1])

    def findings(self, **wanted):
        return [each for each in self.document()["findings"] if wanted.items() <= each.items()]

    def finding(self, **wanted):
        return until(lambda: self.findings(**wanted), f"a finding with {wanted}", timeout=180)[0]

    def until_inspected(self, nodes):
        inspected = lambda: self.metric("nodes", state="inspected") == nodes  # noqa: E731
        until(inspected, f"{nodes} nodes to be inspected")

    def until_swept(self, times=3):
        """Wait for more scans, so that a test can show that something does not happen."""
        sweeps = lambda: self.metric("scan_duration_seconds_count") or 0  # noqa: E731
        target = sweeps() + times
        until(lambda: sweeps() >= target, f"{times} more sweeps")
