"""The flags of `lease-reaper demo`."""

from typing import Annotated

import typer


def demo(
    ui: Annotated[
        bool, typer.Option("--ui", help="Show it on the page too, and pause for you to look.")
    ] = False,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="With --ui, only print the page's link.")
    ] = False,
) -> None:
    """Cause the leak on a real local Ray cluster, then find and reap it."""
    from lease_reaper.cli.demo import run

    raise typer.Exit(run(ui=ui, browser=not no_browser))
