"""Opens a link in the user's web browser, on a machine that has a screen."""

import os
import subprocess
import sys


def has_browser() -> bool:
    """Whether a graphical browser can start. A text browser would take over the terminal."""
    return sys.platform != "linux" or any(
        os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    )


def open_link(link: str) -> None:
    """Start the browser in a session of its own, so that Ctrl-C does not close its windows."""
    subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", link],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
