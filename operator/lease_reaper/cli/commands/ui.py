"""The flags of `lease-reaper ui`."""

from typing import Annotated

import typer

from lease_reaper.cli.flags import (
    AddressFlag,
    Context,
    Everywhere,
    Kubeconfig,
    Namespace,
    settings_from,
    uses_an_address,
    where_from,
)
from lease_reaper.model.errors import UsageError


def ui(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[CLUSTER]", help="A RayCluster, rayservice/NAME or rayjob/NAME."),
    ] = None,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    address: AddressFlag = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the link.")] = False,
    port: Annotated[
        int | None,
        typer.Option(min=1024, max=65535, help="The port on 127.0.0.1. Default: any free one."),
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show the GPUs on a page in your browser. This changes nothing.

    The page is served from this machine, with your own rights, until Ctrl-C. Its link is the first
    line on stdout.
    """
    from lease_reaper.cli.ui import run
    from lease_reaper.cli.wiring import Where

    if everywhere and (namespace or name):
        raise UsageError(f"{name or '-n'} and -A contradict each other. Give one of them.")
    if address and (namespace or everywhere):
        raise UsageError("--address names one cluster with no Kubernetes. Leave out -n and -A.")
    where = Where(None, context, kubeconfig)
    if name is not None or address:
        where = where_from(name, address, context, kubeconfig)
    settings = settings_from(address=address, namespace=namespace)
    in_kubernetes = name, namespace, everywhere, context, kubeconfig
    run(
        settings,
        where,
        by_address=uses_an_address(settings, address, in_kubernetes),
        everywhere=everywhere,
        port=port or 0,
        browser=not no_browser,
    )
