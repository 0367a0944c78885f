"""The two contestants. Each has the set of workers that it has killed."""

import contextlib
import threading

import psutil

from tests.support.product import Service

# The reaper runs in this group, so that a firewall rule can pick out its packets.
GROUP = 4242


class Reaper:
    """`lease-reaper watch --enforce`, on default settings."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._lives = []
        self._start()

    @property
    def killed(self):
        return {
            kill["finding"]["worker_id"] for life in self._lives for kill in life.logged("kill")
        }

    def crash(self):
        self.stop()
        self._start()

    def stop(self):
        self._lives[-1].process.kill()
        self._lives[-1].process.wait()
        assert "Traceback" not in self._lives[-1].output, self._lives[-1].output

    def _start(self):
        cluster, enter = self._cluster, ("setpriv", f"--regid={GROUP}", "--clear-groups")
        arguments = ("watch", "--address", cluster.address, "--enforce")
        self._lives.append(Service(cluster.folder, *arguments, env=cluster.env, enter=enter))


class Workaround:
    """SIGKILL for every worker of this cluster that is titled `ray::IDLE`, every 20 s."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._stopped = threading.Event()
        self.killed = set()
        threading.Thread(target=self._run, daemon=True).start()

    def crash(self):
        """It remembers nothing, so a crash changes nothing."""

    def stop(self):
        self._stopped.set()

    def _run(self):
        while not self._stopped.wait(20):
            running = [node for node in self._cluster.nodes if node.launched]
            for process in (each for node in running for each in node.processes()):
                with contextlib.suppress(psutil.Error):
                    if process.cmdline()[:1] == ["ray::IDLE"]:
                        process.kill()
                        self.killed = self.killed | {(process.pid, process.create_time())}


KILLERS = {"reaper": Reaper, "workaround": Workaround}
