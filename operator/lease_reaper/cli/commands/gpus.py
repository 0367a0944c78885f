"""The flags of `lease-reaper gpus`."""

from typing import Annotated

import typer

from lease_reaper.cli.commands.sample import Sample, check_sample
from lease_reaper.cli.flags import (
    AddressFlag,
    Context,
    Everywhere,
    Kubeconfig,
    Name,
    Namespace,
    settings_from,
    skip_loading_ca_bundle,
    uses_an_address,
    where_from,
)
from lease_reaper.model.errors import UsageError


def gpus(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    everywhere: Everywhere = False,
    selector: Annotated[
        str | None,
        typer.Option("--selector", "-l", help="Only clusters with these labels: team=search."),
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    resource: Annotated[str, typer.Option(metavar="NAME", help="Such as TPU or CPU.")] = "GPU",
    sample: Sample = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="table|json|html")] = None,
) -> None:
    """Show who holds each GPU, and who waits for one. This changes nothing.

    With no cluster and no address, show every cluster of a namespace, or with -A of all
    namespaces, from the operator's GpuReports.

    Exits 0, or 2 if something could not be read or a report is stale.
    """
    check_sample(sample, resource)
    settings = settings_from(address=address, namespace=namespace, output=output)
    has_fleet_flags = everywhere or selector is not None
    if has_fleet_flags and (name is not None or address):
        raise UsageError(
            "-A and -l choose among many clusters. Give no name or --address with them."
        )
    if namespace and everywhere:
        raise UsageError("-n and -A contradict each other. Give one of them.")
    is_by_address = uses_an_address(settings, address, (namespace, context, kubeconfig))
    if has_fleet_flags or (name is None and not is_by_address):
        if sample or resource.strip().upper() != "GPU":
            raise UsageError("--sample and --resource need one cluster. Give its name or address.")
        from lease_reaper.cli.fleet import Scope, show_gpus
        from lease_reaper.kube.api import Login

        scope = Scope(settings, Login(context, kubeconfig), everywhere)
        raise typer.Exit(show_gpus(scope, selector or ""))

    if name is None:
        skip_loading_ca_bundle()
    from lease_reaper.cli.gpus import run

    raise typer.Exit(
        run(settings, where_from(name, address, context, kubeconfig), resource.strip(), sample)
    )
