"""The flags of `lease-reaper gpus`."""

from typing import Annotated

import typer

from lease_reaper.cli.commands.sample import Sample, check_sample
from lease_reaper.cli.flags import (
    AddressFlag,
    Context,
    Kubeconfig,
    Name,
    Namespace,
    Output,
    settings_from,
    skip_loading_ca_bundle,
    where_from,
)


def gpus(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    resource: Annotated[str, typer.Option(metavar="NAME", help="Such as TPU or CPU.")] = "GPU",
    sample: Sample = None,
    output: Output = None,
) -> None:
    """Show who holds each GPU, and who waits for one. This changes nothing.

    Exits 0, or 2 if part of the cluster could not be read.
    """
    check_sample(sample, resource)
    if name is None:
        skip_loading_ca_bundle()
    from lease_reaper.cli.gpus import run

    settings = settings_from(address=address, namespace=namespace, output=output)
    raise typer.Exit(
        run(settings, where_from(name, address, context, kubeconfig), resource.strip(), sample)
    )
