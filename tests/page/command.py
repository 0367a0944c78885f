"""Runs `lease-reaper ui` as a user would."""

import contextlib
import subprocess
from urllib.parse import urlsplit

from tests.support import product


@contextlib.contextmanager
def running_ui(*flags, env=None, command=product.COMMAND, cwd=None, **settings):
    """Run `ui`, and yield its link. It must end cleanly, and print its token only once."""
    with subprocess.Popen(
        [*command, "ui", *map(str, flags)],
        env=product.environment(env, **settings),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:"), link or process.stderr.read()
            yield link
        finally:
            process.terminate()
            output = "".join(process.communicate(timeout=60))
    assert process.returncode == 0, output
    assert "Traceback" not in output, output
    assert urlsplit(link).path.strip("/") not in output
