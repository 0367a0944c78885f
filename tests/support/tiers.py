"""Tiers of tests that need more than Python, and what happens where that is missing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"


def unavailable(tier, why):
    """Skip by the tier's name. In CI every tier must run."""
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


def released_files(folder, path, commit="a28f81f"):
    """A folder of a release, from this repository's history."""
    archive = [program("upgrade", "git"), "-C", ROOT, "archive", commit, path]
    source = subprocess.run(archive, capture_output=True)
    if source.returncode:
        unavailable("upgrade", f"this checkout does not have the commit {commit}")
    subprocess.run(["tar", "--extract", "--directory", folder], input=source.stdout, check=True)
    return folder / path
