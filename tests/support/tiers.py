"""Finds the programs that some tiers of tests need, and skips a tier if one is missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
# 0.2.0, the oldest release from which an upgrade is supported.
RELEASED_COMMIT = "a1c5e64"


def unavailable(tier, why):
    """Skip the test and name its tier. In CI the test fails instead, since every tier must run."""
    message = f"the {tier} tier cannot run: {why}"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(tier, name, folder=None, inside="bin"):
    """The path of a program, from `.tools/FOLDER/INSIDE` if a folder is named, else from PATH."""
    path = str(TOOLS / folder / inside) if folder else f"{os.environ['PATH']}:/usr/sbin:/sbin"
    return shutil.which(name, path=path) or unavailable(tier, f"{name} is not installed")


def require_root(tier):
    if os.geteuid() != 0:
        unavailable(tier, "it needs root to make namespaces")


def released_files(folder, path):
    """Extract one folder of the last release from this repository's history."""
    archive = [program("upgrade", "git"), "-C", ROOT, "archive", RELEASED_COMMIT, path]
    source = subprocess.run(archive, capture_output=True)
    if source.returncode:
        unavailable("upgrade", f"this checkout does not have the commit {RELEASED_COMMIT}")
    subprocess.run(["tar", "--extract", "--directory", folder], input=source.stdout, check=True)
    return folder / path


def released_environment(folder):
    """The variables with which `python -m lease_reaper` runs the code of the last release."""
    env = {"PYTHONPATH": str(released_files(folder, "operator"))}
    where = [sys.executable, "-c", "import lease_reaper; print(lease_reaper.__file__)"]
    imported = subprocess.check_output(where, env=env, text=True)
    assert imported.startswith(env["PYTHONPATH"]), "This is not the released code."
    return env
