"""Commands and flags."""

import os
import re
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from lease_reaper.core.errors import ReaperError, UsageError
from lease_reaper.core.policy import Mode
from lease_reaper.settings import Settings

app = typer.Typer(
    help="Find and free the GPUs that Ray leaks after a GCS failover. "
    "It only audits, unless a flag, a variable or an annotation sets the mode to enforce.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Where `helm install ray-lease-reaper -n ray-system` puts it.
_USUAL_OPERATOR = "http://ray-lease-reaper.ray-system.svc:8080"

AddressFlag = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The GCS. Default: RAY_ADDRESS.")
]
Enforce = Annotated[bool, typer.Option("--enforce", help="Reap what is proven to be a leak.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Never kill, whatever variables or annotations say.")
]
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


@app.command()
def sidecar(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The GCS. Default: the raylet's.")
    ] = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Follow the one raylet in this PID namespace, and its processes."""
    from lease_reaper.cli.sidecar import run

    run(_settings(enforce, dry_run, address=address, listen=listen))


@app.command()
def inject(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Default: stdin.")] = "-",
    image: Annotated[str | None, typer.Option(help="The reaper's image. Required.")] = None,
    operator_url: Annotated[
        str | None, typer.Option(metavar="URL", help=f"Default: {_USUAL_OPERATOR}")
    ] = None,
    standalone: Annotated[bool, typer.Option("--standalone", help="Use no operator.")] = False,
    enforce: Annotated[bool, typer.Option("--enforce", help="With --standalone: reap.")] = False,
    uid: Annotated[int | None, typer.Option(min=0, help="Ray's, if the pod does not say.")] = None,
    gid: Annotated[int | None, typer.Option(min=0, help="Ray's, if the pod does not say.")] = None,
) -> None:
    """Print a RayCluster, RayService or RayJob manifest with the sidecar added."""
    from lease_reaper.cli.inject import run
    from lease_reaper.sidecar.inject import Options

    if standalone and operator_url:
        raise UsageError("--standalone and --operator-url contradict each other. Give one of them.")
    if enforce and not standalone:
        raise UsageError("The operator sets the mode. Give --enforce only with --standalone.")
    settings = _settings(image=image, operator_url=operator_url)
    url = None if standalone else settings.operator_url or _USUAL_OPERATOR
    # There is no default: an image that cannot be pulled would hold up every Ray pod.
    if not re.fullmatch(r"\w\S*", settings.image or ""):
        raise UsageError("Give --image the reaper's image, as REGISTRY/ray-lease-reaper:TAG.")
    run(file, Options(str(settings.image), url, enforce, uid, gid))


@app.command()
def report(
    namespace: Annotated[str | None, typer.Option("--namespace", "-n")] = None,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="table|json|csv|markdown")
    ] = None,
    context: Annotated[str | None, typer.Option(help="A context of the kubeconfig.")] = None,
) -> None:
    """Show what the operator has found, from the LeaseReports."""
    from lease_reaper.cli.report import run

    if namespace and everywhere:
        raise UsageError("-n and -A contradict each other. Give one of them.")
    run(_settings(namespace=namespace, output=output), everywhere=everywhere, context=context)


def kubectl_plugin() -> None:
    """`kubectl lease-reaper`, which is `report` unless it names another command."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.argv.insert(1, "report")
    main("kubectl lease-reaper")


def main(name: str = "lease-reaper") -> None:
    # gRPC's own log would repeat, less clearly, what our errors say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name=name)
    except ReaperError as error:
        print(f"lease-reaper: {error}", file=sys.stderr)
        sys.exit(2)
