"""The flags of `lease-reaper report`."""

from typing import Annotated

import typer

from lease_reaper.cli.flags import (
    Context,
    Everywhere,
    Kubeconfig,
    Namespace,
    settings_from,
)
from lease_reaper.model.errors import UsageError


def report(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A RayCluster, or rayservice/NAME or rayjob/NAME."),
    ] = None,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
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
    settings = settings_from(namespace=namespace, output=output)
    run(settings, Login(context, kubeconfig), name, since, everywhere=everywhere)
