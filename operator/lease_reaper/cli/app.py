"""Commands and flags."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from lease_reaper.core.errors import ReaperError, UsageError
from lease_reaper.core.policy import Mode
from lease_reaper.settings import Settings

app = typer.Typer(
    help="Find and free the GPUs that Ray leaks after a GCS failover. "
    "Nothing is killed without --enforce.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AddressFlag = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The GCS. Default: RAY_ADDRESS.")
]
Enforce = Annotated[bool, typer.Option("--enforce", help="Reap what is proven to be a leak.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only report. This is the default.")]
Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics and /findings.")
]


def _settings(enforce: bool = False, dry_run: bool = False, **flags: object) -> Settings:
    if enforce and dry_run:
        raise UsageError("--enforce and --dry-run contradict each other. Give one of them.")
    return Settings.load(mode=Mode.ENFORCE if enforce else None, dry_run=dry_run or None, **flags)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lease-reaper {version('ray-lease-reaper')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Cause the leak on a real local Ray cluster, then find and reap it."""
    from lease_reaper.cli.demo import run

    raise typer.Exit(run())


@app.command()
def scan(
    address: AddressFlag = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="table|json")] = None,
) -> None:
    """Look once, and wait out the grace of any suspect.

    Exits 0 if no leak is left, 1 if one is, and 2 if it could not see everything.
    """
    from lease_reaper.cli.scan import run

    raise typer.Exit(run(_settings(enforce, dry_run, address=address, output=output)))


@app.command()
def watch(
    address: AddressFlag = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Follow one Ray cluster without end."""
    from lease_reaper.cli.watch import run

    run(_settings(enforce, dry_run, address=address, listen=listen))


@app.command()
def operator(dry_run: DryRun = False, listen: Listen = None) -> None:
    """Follow every RayCluster in the watched namespaces."""
    from lease_reaper.cli.operator import run

    run(_settings(dry_run=dry_run, listen=listen))


def main() -> None:
    # gRPC's own log would repeat, less clearly, what our errors say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="lease-reaper")
    except ReaperError as error:
        print(f"lease-reaper: {error}", file=sys.stderr)
        sys.exit(2)
