"""Defines the commands and their flags, and turns an error into one line and exit code 2."""

import gc
import os
import re
import sys
import traceback
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from lease_reaper.model.errors import ReaperError, UsageError
from lease_reaper.model.names import RayName
from lease_reaper.model.policy import Mode
from lease_reaper.runtime import streams
from lease_reaper.settings import Settings

if TYPE_CHECKING:
    from lease_reaper.cli.wiring import Where

app = typer.Typer(
    help="See who holds a Ray cluster's GPUs, and free those that have leaked. "
    "It only audits, unless a flag, a variable or an annotation sets the mode to enforce.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# The operator's URL after `helm install ray-lease-reaper -n ray-system`.
_DEFAULT_OPERATOR_URL = "http://ray-lease-reaper.ray-system.svc:8080"
_KUBECTLS_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")

AddressFlag = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The GCS's address. Default: RAY_ADDRESS.")
]
Enforce = Annotated[bool, typer.Option("--enforce", help="Free proven leaks, by killing them.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Never kill, whatever variables or annotations say.")
]
Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics and /findings.")
]
Name = Annotated[
    str | None,
    typer.Argument(
        metavar="[TYPE/NAME]",
        help="raycluster/NAME, rayservice/NAME or rayjob/NAME, reached by port forwarding.",
    ),
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: the context's namespace.")
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context to use.")]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", help="Default: KUBECONFIG.")]
Output = Annotated[str | None, typer.Option("--output", "-o", metavar="table|json")]


def _where(
    name: str | None, address: str | None, context: str | None, kubeconfig: str | None
) -> "Where":
    from lease_reaper.cli.wiring import Where

    if name is not None and address:
        raise UsageError(f"{name} and --address each name a cluster. Give one of them.")
    if name is None and (context or kubeconfig):
        raise UsageError("--context and --kubeconfig go with a name, such as raycluster/NAME.")
    try:
        return Where(None if name is None else RayName.parse(name), context, kubeconfig)
    except UsageError as error:
        raise UsageError(f"{error} Or else give --address HOST:PORT.") from None


def _skip_loading_ca_bundle() -> None:
    """Keep aiohttp from parsing the system's CA bundle on import, which costs 70 ms and 2 MiB.

    OpenSSL still finds each CA certificate in the system's folder, if it ever needs one.
    """
    os.environ.setdefault("SSL_CERT_FILE", os.devnull)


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


@app.command(short_help="Cause the leak on a local Ray cluster, and reap it.")
def demo() -> None:
    """Cause the leak on a real local Ray cluster, then find and reap it."""
    from lease_reaper.cli.demo import run

    raise typer.Exit(run())


@app.command()
def gpus(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    resource: Annotated[str, typer.Option(metavar="NAME", help="Such as TPU or CPU.")] = "GPU",
    output: Output = None,
) -> None:
    """Show who holds each GPU, and who waits for one. This changes nothing.

    Exits 0, or 2 if part of the cluster could not be read.
    """
    if name is None:
        _skip_loading_ca_bundle()
    from lease_reaper.cli.gpus import run

    settings = _settings(address=address, namespace=namespace, output=output)
    raise typer.Exit(run(settings, _where(name, address, context, kubeconfig), resource.strip()))


@app.command()
def scan(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    output: Output = None,
) -> None:
    """Check one Ray cluster for leaks, once.

    If it finds a possible leak, it waits for the grace period to confirm or clear it.

    Exits 0 if no leak is left, 1 if one is, and 2 if part of the cluster could not be checked.
    """
    from lease_reaper.cli.scan import run

    settings = _settings(enforce, dry_run, address=address, namespace=namespace, output=output)
    raise typer.Exit(run(settings, _where(name, address, context, kubeconfig)))


@app.command()
def watch(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Check one Ray cluster for leaks continuously."""
    from lease_reaper.cli.watch import run

    settings = _settings(enforce, dry_run, address=address, namespace=namespace, listen=listen)
    run(settings, _where(name, address, context, kubeconfig))


@app.command()
def operator(dry_run: DryRun = False, listen: Listen = None) -> None:
    """Check every RayCluster in the watched namespaces."""
    from lease_reaper.cli.operator import run

    run(_settings(dry_run=dry_run, listen=listen))


@app.command()
def sidecar(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: the raylet's own GCS.")
    ] = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Check the raylet and the processes of this Ray pod."""
    _skip_loading_ca_bundle()
    # Collect garbage often. The sidecar has few objects, and its memory counts in every pod.
    gc.set_threshold(700, 5, 5)
    from lease_reaper.cli.sidecar import run

    run(_settings(enforce, dry_run, address=address, listen=listen))


@app.command(short_help="Add the sidecar to a manifest.")
def inject(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Default: stdin.")] = "-",
    image: Annotated[str | None, typer.Option(help="The reaper's image. Required.")] = None,
    operator_url: Annotated[
        str | None, typer.Option(metavar="URL", help=f"Default: {_DEFAULT_OPERATOR_URL}")
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Run without an operator.")
    ] = False,
    enforce: Annotated[
        bool, typer.Option("--enforce", help="With --standalone: kill proven leaks.")
    ] = False,
    uid: Annotated[
        int | None, typer.Option(min=0, help="Ray's uid, if the pod does not say.")
    ] = None,
    gid: Annotated[
        int | None, typer.Option(min=0, help="Ray's gid, if the pod does not say.")
    ] = None,
    assigned_uid: Annotated[
        bool, typer.Option("--assigned-uid", help="Let the platform assign the uid.")
    ] = False,
    sidecar_cpu: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTITY", help="The sidecar's CPU request and limit. Default: 200m."
        ),
    ] = None,
    sidecar_memory: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTITY", help="The sidecar's memory request and limit. Default: 192Mi."
        ),
    ] = None,
    allow_recreate: Annotated[
        bool,
        typer.Option(
            "--allow-recreate", help="Inject even if KubeRay will then recreate every pod."
        ),
    ] = False,
) -> None:
    """Print a RayCluster, RayService, RayJob or RayCronJob manifest with the sidecar added."""
    from lease_reaper.cli.inject import run
    from lease_reaper.inject.pod import Options

    if standalone and operator_url:
        raise UsageError("--standalone and --operator-url contradict each other. Give one of them.")
    if enforce and not standalone:
        raise UsageError("The operator sets the mode. Give --enforce only with --standalone.")
    if assigned_uid and uid is not None:
        raise UsageError("--assigned-uid and --uid contradict each other. Give one of them.")
    settings = _settings(
        image=image,
        operator_url=operator_url,
        sidecar_cpu=sidecar_cpu,
        sidecar_memory=sidecar_memory,
    )
    url = None if standalone else settings.operator_url or _DEFAULT_OPERATOR_URL
    # The image has no default, because one that cannot be pulled keeps every Ray pod from starting.
    if not re.fullmatch(r"\w\S*", settings.image or ""):
        raise UsageError("Give --image the reaper's image, as REGISTRY/ray-lease-reaper:TAG.")
    cpu, memory = settings.sidecar_cpu, settings.sidecar_memory
    options = Options(str(settings.image), url, cpu, memory, enforce, uid, gid, assigned_uid)
    run(file, options, allow_recreate=allow_recreate)


@app.command()
def report(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A RayCluster, or rayservice/NAME or rayjob/NAME."),
    ] = None,
    namespace: Namespace = None,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="table|json|csv|markdown")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="AGE|TIME", help="Hide findings that ended before: 24h, 7d or a time."
        ),
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show what the operator has found, from the LeaseReports."""
    from lease_reaper.cli.report import run
    from lease_reaper.kube.api import Login

    if namespace and everywhere:
        raise UsageError("-n and -A contradict each other. Give one of them.")
    settings = _settings(namespace=namespace, output=output)
    run(settings, Login(context, kubeconfig), name, since, everywhere=everywhere)


def kubectl_plugin() -> None:
    """The entry point of `kubectl lease-reaper`, which runs `report` unless given a command."""
    arguments = sys.argv[1:]
    if arguments in (["-h"], ["--help"], ["--version"]):
        return main("kubectl lease-reaper")
    # Like kubectl, accept these flags before the command too.
    at = 0
    while at < len(arguments) and arguments[at].partition("=")[0] in _KUBECTLS_FLAGS:
        at += 1 if "=" in arguments[at] else 2
    has_command = at < len(arguments) and not arguments[at].startswith("-")
    sys.argv[1:] = [arguments.pop(at) if has_command else "report", *arguments]
    return main("kubectl lease-reaper")


def main(name: str = "lease-reaper") -> None:
    # Silence gRPC's own log, which would only repeat our errors less clearly.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A scan creates hundreds of thousands of objects, but hardly any reference cycles. With
    # Python's default threshold, the garbage collector would run all the time.
    gc.set_threshold(100_000, 5, 5)
    stdout = streams.guard()
    try:
        app(prog_name=name)
    except ReaperError as error:
        _fail(str(error))
    except Exception:
        # Python's exit code for an exception is 1, which for `scan` would mean that a leak is left.
        traceback.print_exc()
        _fail("This is a bug. Please report it, with the lines above.")
    finally:
        # Skip the garbage collection that Python would run over every object at exit.
        gc.freeze()
        sys.stdout.flush()
        # A broken pipe is not an error: a reader such as `head` has had all that it wanted.
        if stdout.first_error and not isinstance(stdout.first_error, BrokenPipeError):
            _fail(f"The output cannot be written: {stdout.first_error.strerror}.")


def _fail(message: str) -> NoReturn:
    print(f"lease-reaper: {message}", file=sys.stderr)
    sys.exit(2)
