"""The flags of `lease-reaper usage`."""

from typing import Annotated

import typer

from lease_reaper.cli.flags import Context, Everywhere, Kubeconfig, Namespace, settings_from
from lease_reaper.model.errors import UsageError


def usage(
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    since: Annotated[
        str,
        typer.Option(
            metavar="AGE|DATE", help="Start with the UTC day of this age or date: 30d, 2027-01-01."
        ),
    ] = "7d",
    by: Annotated[
        str, typer.Option(metavar="team|user|namespace|cluster|model", help="What a row sums.")
    ] = "team",
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL=PER_HOUR", help="A GPU-hour's price. Repeat for each model."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="table|json|csv|html")
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show the GPU-hours that were busy, idle, leaked or free, from the operator's records.

    Exits 0, or 2 if nothing is recorded for the period.
    """
    from lease_reaper.cli.fleet import Scope, show_usage
    from lease_reaper.kube.api import Login

    if namespace and everywhere:
        raise UsageError("-n and -A contradict each other. Give one of them.")
    settings = settings_from(namespace=namespace, output=output)
    scope = Scope(settings, Login(context, kubeconfig), everywhere)
    raise typer.Exit(show_usage(scope, since, by, price or ()))
