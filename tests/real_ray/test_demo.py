"""Tests of the demo, on the default settings."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from lease_reaper.demo.cluster import is_running
from tests.support.local_ray import command_lines
from tests.support.product import COMMAND, environment


def play(tmp_path, interrupt_at=None):
    """Run the demo, check that it leaves nothing behind, and return its exit code and output."""
    home, seen, folders, output = tmp_path / "home", set(), set(), ""
    home.mkdir()
    with subprocess.Popen(
        [*COMMAND, "demo"],
        env=environment({"HOME": str(home)}),
        cwd=home,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as demo:
        for line in demo.stdout:
            output += line
            if line[:3] in ("2/8", "3/8", "4/8"):
                seen.update(psutil.Process(demo.pid).children(recursive=True))
            if line.startswith("2/8"):
                folders.update(temp_dirs(seen))
            if interrupt_at and line.startswith(interrupt_at):
                os.killpg(demo.pid, signal.SIGINT)
    print(output)
    assert len(seen) > 5
    assert [process for process in seen if is_running(process)] == []
    assert [folder.exists() for folder in folders] == [False]
    assert list(home.iterdir()) == []
    assert "Traceback" not in output
    return demo.returncode, output


def temp_dirs(processes):
    for _, words in command_lines(processes):
        for word in words:
            if word.startswith("--temp-dir="):
                yield Path(word.partition("=")[2]).parent


def test_the_demo_shows_the_audit_the_reap_and_the_start_of_the_waiting_actor(tmp_path):
    code, output = play(tmp_path)
    assert code == 0
    steps = ["[L]", "a leak holds what it needs", "would-reap", "It blocks actor B"]
    steps += ["nothing was changed", "reclaimed 1 GPU", "Actor B has started", "[A]"]
    assert sorted(steps, key=output.index) == steps


@pytest.mark.long
def test_interrupting_the_demo_leaves_nothing_behind(tmp_path):
    assert play(tmp_path, interrupt_at="3/8")[0] == 130
