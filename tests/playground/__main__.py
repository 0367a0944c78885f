"""`make playground`: runs the playground until Ctrl-C."""

import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.page.command import running_ui
from tests.playground.fleet import SETTINGS, playground
from tests.playground.teams import TEAMS
from tests.support.tiers import TOOLS

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main():
    for number in _SIGNALS:
        signal.signal(number, _stop)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="playground-") as folder,
            playground(folder, _say) as fleet,
            running_ui("-A", "--no-browser", env=fleet.env, **SETTINGS) as link,
        ):
            _say(_instructions(fleet, Path(folder), link))
            while fleet.operator.process.poll() is None:
                time.sleep(1)
            sys.exit(f"The operator has exited: {fleet.operator.output[-2000:]}")
    except KeyboardInterrupt:
        _say("The playground has stopped, and its files are deleted.")
    except (AssertionError, pytest.skip.Exception, pytest.fail.Exception) as error:
        sys.exit(f"The playground could not start: {error}")


def _stop(*_):
    # A second Ctrl-C must not leave half of the playground running.
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _say(text):
    print(text, flush=True)


def _instructions(fleet, folder, link):
    programs = shlex.quote(f"{Path(sys.executable).parent}:{TOOLS / 'kube/bin'}")
    exports = [f"{name}={shlex.quote(value)}" for name, value in fleet.env.items()]
    script = folder / "env"
    script.write_text(
        "".join(f"export {each}\n" for each in [*exports, f'PATH={programs}:"$PATH"'])
    )
    team = TEAMS[0]
    return f"""
The playground is ready. Its GPUs are stand-ins, and its past week is made up.

  Page:       {link}
  Kubeconfig: {fleet.plane.kubeconfig}
  Metrics:    {fleet.operator.url}/metrics

In another terminal:

  source {script}
  lease-reaper gpus -A
  lease-reaper gpus {team.cluster} -n {team.name}
  lease-reaper why {team.cluster} -n {team.name}
  lease-reaper usage -A --by user

Press Ctrl-C to stop it."""


if __name__ == "__main__":
    main()
