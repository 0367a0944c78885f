"""Lists the commands, and turns an error into one line and exit code 2."""

import gc
import os
import sys
import traceback
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from lease_reaper.cli.commands.demo import demo
from lease_reaper.cli.commands.gpus import gpus
from lease_reaper.cli.commands.inject import inject
from lease_reaper.cli.commands.reaping import operator, scan, sidecar, watch
from lease_reaper.cli.commands.release import release
from lease_reaper.cli.commands.report import report
from lease_reaper.cli.commands.ui import ui
from lease_reaper.cli.commands.usage import usage
from lease_reaper.cli.commands.why import why
from lease_reaper.model.errors import ReaperError
from lease_reaper.runtime import streams

app = typer.Typer(
    help="See who holds a Ray cluster's GPUs, and free those that have leaked. "
    "It only audits, unless a flag, a variable or an annotation sets the mode to enforce.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_KUBECTLS_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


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


app.command(short_help="Cause the leak on a local Ray cluster, and reap it.")(demo)
app.command()(gpus)
app.command()(why)
app.command(short_help="Show the GPU-hours of each team, user or cluster.")(usage)
app.command()(ui)
app.command()(report)
app.command(short_help="End an actor or a placement group, after asking.")(release)
app.command()(scan)
app.command()(watch)
app.command()(operator)
app.command()(sidecar)
app.command(short_help="Add the sidecar to a manifest.")(inject)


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
