"""The flags of `lease-reaper demo`."""

import typer


def demo() -> None:
    """Cause the leak on a real local Ray cluster, then find and reap it."""
    from lease_reaper.cli.demo import run

    raise typer.Exit(run())
