"""Tests of `make playground` as a person runs it, and of `idle-gpu` on its real operator."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lease_reaper.demo.cluster import is_running
from tests.page.markup import figures
from tests.support import product
from tests.support.tiers import ROOT
from tests.support.waiting import eventually, until

ENFORCE = "leasereaper.dev/mode=enforce"
EXEMPT_UNTIL = "leasereaper.dev/idle-exempt-until=2999-01-01T00:00:00Z"
EXEMPT_REASON = "leasereaper.dev/idle-exempt-reason=standby"


class Terminal:
    """A second terminal, in which a person follows the playground's instructions."""

    def __init__(self, instructions):
        self.source, *self.commands = re.findall(r"  ((?:source|lease-reaper) .*)", instructions)

    def run(self, command):
        shell = ["bash", "-c", f"{self.source} && {command}"]
        done = subprocess.run(shell, env=product.environment(), capture_output=True, text=True)
        print(f"$ {command}\n{done.stdout}{done.stderr}")
        assert done.returncode == 0
        return done.stdout

    def until(self, command, is_right):
        until(lambda: is_right(self.run(command)), command, interval=2)

    def until_event(self, namespace, reason, words):
        events = f"kubectl get events -n {namespace} --field-selector reason={reason}"
        self.until(events, lambda text: words in text)


def check_idle_advice(terminal):
    """Under `enforce`, idle work stays and a leak goes, even beside a bad exemption."""
    terminal.until_event("research", "GpuIdle", "Actor scratch-model of job")
    terminal.run(f"kubectl annotate raycluster/embeddings -n search {ENFORCE} {EXEMPT_UNTIL}")
    terminal.run(f"kubectl annotate raycluster/training -n research {ENFORCE}")
    terminal.until_event("search", "AnnotationIgnored", "idle-exempt-reason is missing")
    terminal.until_event("search", "LeakReaped", "stale-lease")

    report = "kubectl get leasereport training -n research -o jsonpath={.status}"
    status = json.loads(terminal.run(report))
    assert (status["mode"], "idle-gpu" in json.dumps(status)) == ("enforce", True)
    terminal.run(f"kubectl annotate raycluster/training -n research {EXEMPT_UNTIL} {EXEMPT_REASON}")
    terminal.until(report, lambda text: "idle-gpu" not in text)
    assert "scratch-model" in terminal.run("lease-reaper gpus training -n research")


def check_the_cures_on_the_page(terminal, link):
    """Once the leak is reaped and a person has released the idle actor, nothing waits."""
    terminal.run("lease-reaper release training -n research --actor scratch-model --yes")

    def check():
        for cluster, holder in (
            ("search/embeddings", "reranker"),
            ("research/training", "evaluation"),
        ):
            page = product.get(f"{link}?view=cluster&cluster={cluster}")[1]
            assert f"<b>{holder}</b>" in page
            assert "No work waits for a GPU." in page
            assert figures(page)["leaked"] == "0"
        assert "<b>2 GPUs</b> freed by reaping" in product.get(f"{link}?view=usage")[1]

    eventually(check)


@pytest.mark.long
def test_its_instructions_work_and_ctrl_c_leaves_nothing_behind():
    command = [sys.executable, "-m", "tests.playground"]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            instructions = ""
            for line in process.stdout:
                instructions += line
                if "Ctrl-C" in line:
                    break
            print(instructions)
            started = psutil.Process(process.pid).children(recursive=True)
            kubeconfig = Path(re.search(r"Kubeconfig: (.*)", instructions)[1])
            assert kubeconfig.exists()
            terminal = Terminal(instructions)
            fleet, cluster, why, usage = map(terminal.run, terminal.commands)
            assert ("training" in fleet, "embeddings" in fleet) == (True, True)
            assert ("alice" in usage, "made up" in usage) == (True, True)
            assert ("busy 93%" in cluster, "evaluation" in why) == (True, True)
            check_idle_advice(terminal)
            check_the_cures_on_the_page(terminal, re.search("Page: +(.*)", instructions)[1])
        finally:
            # A terminal sends Ctrl-C to the whole process group.
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 0
    assert [each for each in started if is_running(each)] == []
    assert not kubeconfig.exists()
