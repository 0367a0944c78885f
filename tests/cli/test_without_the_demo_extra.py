"""Checks that only the demo needs the packages of the extra `demo`. The image has neither."""

import sys

from tests.cli.test_bad_input import refusal
from tests.support import product

# Python refuses to import a module whose entry in `sys.modules` is None.
HIDE_THE_EXTRA = "import sys; sys.modules.update(psutil=None, ray=None)\n"
IMPORT_ALL_BUT_THE_DEMO = """
import importlib, pathlib, lease_reaper
package = pathlib.Path(lease_reaper.__file__).parent
for file in package.rglob("*.py"):
    parts = file.relative_to(package.parent).with_suffix("").parts
    if not {"demo", "__init__", "__main__"} & set(parts):
        print(importlib.import_module(".".join(parts)).__name__)
"""


def test_the_demo_says_what_to_install_if_the_extra_is_missing():
    code = f"{HIDE_THE_EXTRA}from lease_reaper.cli.app import main; main()"
    said = refusal("demo", command=[sys.executable, "-c", code])
    assert "pip install 'ray[default]>=2.61' psutil" in said


def test_every_module_outside_the_demo_imports_without_the_extra():
    done = product.run("-c", HIDE_THE_EXTRA + IMPORT_ALL_BUT_THE_DEMO, command=[sys.executable])
    assert done.returncode == 0
    assert "lease_reaper.processes.table" in done.stdout.split()
